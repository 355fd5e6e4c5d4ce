//! What the kernel programs do with each kind of packet, in both families. These tests also run on Linux 6.1.

mod flows;
mod loading;
mod node;
mod odd_packets;
mod policy;
mod services;

use tidegate_packets::{Family, Rig};

/// Runs the test for each family on one rig, with the manifests applied afresh.
fn in_both_families(manifests: &[String], test: impl Fn(&mut Rig, Family) + Send) {
    let run = move |rig: &mut Rig| {
        for family in Family::ALL {
            rig.apply(&manifests.concat())?;
            test(rig, family);
        }
        Ok(())
    };
    Rig::with(run).unwrap();
}
