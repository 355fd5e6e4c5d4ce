//! The result of a soak: what is printed, and what fails it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, ensure};

use super::Plan;
use super::cases::Demand;
use super::counters::{Counters, OPENED, POD_ENTRIES, QUOTA_REACHED};
use super::generator::Measured;
use super::load::Load;
use super::tally::{Cause, Harm, RULE, Tally, is_beyond_chance};

const SIDES: [&str; 2] = ["Tidegate", "kube-proxy"];
const MOST_CAUSES: usize = 12;
const ANY_HARM: &[Harm] = &[Harm::Lost, Harm::Delayed];

#[non_exhaustive]
pub struct Report {
    pub(super) plan: Plan,
    /// In the order of [`SIDES`].
    pub(super) outcomes: [Measured; 2],
    /// For each node, of both sides.
    pub(super) counters: [Counters; 2],
}

impl Report {
    /// The error names everything that fails.
    pub fn judge(&self) -> Result<()> {
        let failures = [self.worse_than_kube_proxy(), self.unmet_demand()].concat();
        ensure!(failures.is_empty(), "the soak failed:\n  {}", failures.join("\n  "));
        Ok(())
    }

    fn rows(&self) -> impl Iterator<Item = (&Load, [&Tally; 2])> {
        self.plan
            .loads()
            .enumerate()
            .map(|(row, load)| (load, self.outcomes.each_ref().map(|it| &it.tallies[row])))
    }

    /// Each row by itself, each kind, and all together: a small loss on every path shows only in a sum.
    fn worse_than_kube_proxy(&self) -> Vec<String> {
        let mut groups = BTreeMap::<String, Vec<[&Tally; 2]>>::new();
        for (load, tallies) in self.rows() {
            let kind = load.kind_name();
            for group in [format!("{kind}; {}", load.path_name()), kind, "all flows".into()] {
                groups.entry(group).or_default().push(tallies);
            }
        }
        let failure = |(group, rows): (String, Vec<[&Tally; 2]>)| {
            [(&[Harm::Lost][..], "lost"), (ANY_HARM, "lost or delayed")].into_iter().find_map(
                |(harms, verb)| {
                    let [ours, theirs] =
                        [0, 1].map(|side| rows.iter().map(|row| row[side].count(harms)).sum());
                    is_beyond_chance(ours, theirs)
                        .then(|| format!("{group}: Tidegate {verb} {ours}, and kube-proxy {theirs}"))
                },
            )
        };
        groups.into_iter().filter_map(failure).collect()
    }

    fn unmet_demand(&self) -> Vec<String> {
        let highest = |name: &str| self.counters.iter().map(|node| node.0[name]).max().unwrap_or_default();
        let checks = match self.plan.demand {
            None => Vec::new(),
            Some(Demand::NoLoss) => {
                let harmed: usize = self.rows().map(|(_, [ours, _])| ours.count(ANY_HARM)).sum();
                vec![(
                    harmed == 0,
                    format!("Tidegate lost or delayed {harmed} flows, and this case allows none"),
                )]
            }
            Some(Demand::LastingEntries(limit)) => {
                let (entries, refusals) = (highest(POD_ENTRIES), highest(QUOTA_REACHED));
                vec![
                    (
                        entries <= limit,
                        format!("{POD_ENTRIES} rose to {entries}, and this case allows {limit}"),
                    ),
                    (refusals == 0, format!("{QUOTA_REACHED} is {refusals}, and this case allows none")),
                ]
            }
            Some(Demand::Turnover(capacity)) => {
                let entries = 2 * highest(OPENED);
                vec![(
                    entries >= 3 * capacity,
                    format!("{entries} entries do not fill {capacity} three times"),
                )]
            }
        };
        checks.into_iter().filter(|(holds, _)| !holds).map(|(_, failure)| failure).collect()
    }

    fn write_flows(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{:71}{:>18}{:>18}", "", SIDES[0], SIDES[1])?;
        writeln!(out, "{:28}{:34}{:>9}{}", "Kind", "Path", "tried", "     lost  delayed".repeat(2))?;
        for (load, tallies) in self.rows() {
            write!(out, "{:28}{:34}{:9}", load.kind_name(), load.path_name(), tallies[0].tried)?;
            for tally in tallies {
                write!(out, "{:9}{:9}", tally.count(&[Harm::Lost]), tally.count(&[Harm::Delayed]))?;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    fn write_causes(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (side, name) in SIDES.iter().enumerate() {
            let causes =
                self.rows().flat_map(|(load, tallies)| tallies[side].causes.iter().map(move |it| (load, it)));
            let mut causes = Vec::from_iter(causes);
            causes.sort_by_key(|(_, (_, cause))| Reverse(cause.flows));
            causes.truncate(MOST_CAUSES);
            if !causes.is_empty() {
                writeln!(out, "\nThe commonest causes with {name}")?;
            }
            for (load, ((harm, cause), Cause { flows, example, times })) in causes {
                let [first, last] = times.map(|time| time.as_secs());
                let harm = if *harm == Harm::Lost { "lost" } else { "delayed" };
                writeln!(
                    out,
                    "{flows:9} {harm} from {first} to {last} s: {}; {}",
                    load.kind_name(),
                    load.path_name()
                )?;
                writeln!(out, "{:9} {cause}. The first: {example}", "")?;
            }
        }
        Ok(())
    }

    fn write_rates(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "\n{:28}{:>12}{:>12}{:>12}", "New flows a second", "planned", SIDES[0], SIDES[1])?;
        for (number, phase) in self.plan.phases.iter().enumerate() {
            let flows: usize = phase.loads.iter().map(|load| phase.flows_of(load)).sum();
            write!(out, "{:28}", format!("phase {}", number + 1))?;
            for length in [phase.length, self.outcomes[0].lengths[number], self.outcomes[1].lengths[number]] {
                write!(out, "{:12.0}", flows as f64 / length.as_secs_f64())?;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    /// Of the reasons for a drop, only those that occurred.
    fn write_counters(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "\n{:56}{:>12}{:>12}", "Highest value", "node-a", "node-b")?;
        for name in BTreeSet::from_iter(self.counters.iter().flat_map(|node| node.0.keys())) {
            let [a, b] = self.counters.each_ref().map(|node| node.0.get(name).copied().unwrap_or_default());
            if a + b > 0 || !name.contains("reason=") {
                writeln!(out, "{name:56}{a:12}{b:12}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.write_flows(out)?;
        self.write_causes(out)?;
        self.write_rates(out)?;
        self.write_counters(out)?;
        writeln!(out, "\n{RULE}: in a row, a kind or the total; for lost flows, or with the delayed ones.")
    }
}
