//! What the kernel programs do with each kind of packet, in both families. These tests also run on Linux 6.1.

mod attached;
mod audit;
mod dns;
mod dry_run;
mod dsr;
mod floods;
mod flows;
mod history;
mod late_syns;
mod loading;
mod maglev;
mod memory;
mod node;
mod observing;
mod odd_packets;
mod older;
mod policy;
mod ports;
mod quick;
mod reference;
mod resizing;
mod schedulers;
mod sequences;
mod services;
mod settings;
mod tcp;
mod turnover;
mod udp;

use tidegate_common::{RuleId, Settings};
use tidegate_core::Config;
use tidegate_packets::{Family, Rig};

/// Runs the test for each family on one rig, with the manifests applied afresh.
fn in_both_families(manifests: &[String], test: impl Fn(&mut Rig, Family) + Send) {
    with_settings(Settings::DEFAULT, manifests, test);
}

fn with_settings(settings: Settings, manifests: &[String], test: impl Fn(&mut Rig, Family) + Send) {
    let run = move |rig: &mut Rig| {
        for family in Family::ALL {
            rig.apply(&manifests.concat())?;
            test(rig, family);
        }
        Ok(())
    };
    Rig::with_settings(settings, run).unwrap();
}

/// Runs the test for each family on empty maps, so that it can count from zero.
fn from_scratch(config: &Config, manifests: &[String], test: impl Fn(&mut Rig, Family) + Sync) {
    for family in Family::ALL {
        let run = |rig: &mut Rig| {
            rig.restart(config.clone())?;
            rig.apply(&manifests.concat())?;
            test(rig, family);
            Ok(())
        };
        Rig::with(run).unwrap();
    }
}

/// The rule in force whose name ends like this.
#[track_caller]
fn rule(rig: &Rig, name: &str) -> RuleId {
    let found = rig.engine.rules_in_force().find(|(_, rule)| rule.to_string().ends_with(name));
    found.unwrap_or_else(|| panic!("no rule {name} is in force")).0
}
