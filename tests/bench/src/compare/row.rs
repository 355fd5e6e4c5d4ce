//! One measure on every side, and how Tidegate's figure stands to its targets.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Dataplane;
use crate::report::verdict;
use crate::spread::Spread;

#[derive(Clone, Default)]
pub struct Samples(BTreeMap<Dataplane, Vec<f64>>);

impl Samples {
    pub fn add(&mut self, side: Dataplane, value: f64) {
        self.0.entry(side).or_default().push(value);
    }

    pub fn of(&self, side: Dataplane) -> &[f64] {
        self.0.get(&side).map_or(&[], Vec::as_slice)
    }

    pub fn spreads(&self) -> BTreeMap<Dataplane, Spread> {
        self.0.iter().map(|(&side, values)| (side, Spread::of(values.iter().copied()))).collect()
    }

    /// Round by round if both sides were in every round, and otherwise to the other's median.
    fn ratio_to(&self, other: Dataplane) -> Spread {
        let (ours, theirs) = (self.of(Dataplane::Tidegate), self.of(other));
        if ours.len() == theirs.len() {
            return Spread::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs));
        }
        let theirs = Spread::of(theirs.iter().copied()).median;
        Spread::of(ours.iter().map(|ours| ours / theirs))
    }
}

#[derive(Clone, Copy)]
pub enum Rival {
    NoDataplane,
    /// Its better mode for the row.
    KubeProxy,
    Nftables,
}

/// On the ratio of Tidegate's figure to a rival's.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
struct Target {
    against: Dataplane,
    ratio: Spread,
    #[serde(flatten)]
    limit: Limit,
    met: bool,
}

#[derive(Serialize)]
pub struct Row {
    /// With its unit.
    pub measure: String,
    pub sides: BTreeMap<Dataplane, Spread>,
    targets: Vec<Target>,
    #[serde(skip)]
    samples: Samples,
}

impl Row {
    pub const HEADINGS: [&str; 7] = [
        "Measure",
        Dataplane::None.name(),
        Dataplane::Tidegate.name(),
        Dataplane::Iptables.name(),
        Dataplane::Nftables.name(),
        "Ratio",
        "Target",
    ];

    pub fn new(measure: impl Into<String>, samples: &Samples) -> Self {
        Self {
            measure: measure.into(),
            sides: samples.spreads(),
            targets: Vec::new(),
            samples: samples.clone(),
        }
    }

    /// A rival that did not run sets no target.
    pub fn target(mut self, rival: Rival, limit: Limit) -> Self {
        let sides: &[_] = match rival {
            Rival::NoDataplane => &[Dataplane::None],
            Rival::KubeProxy => &[Dataplane::Iptables, Dataplane::Nftables],
            Rival::Nftables => &[Dataplane::Nftables],
        };
        let cost = |side: &Dataplane| match limit {
            Limit::AtMost(_) => self.sides[side].median,
            Limit::AtLeast(_) => -self.sides[side].median,
        };
        let present = sides.iter().copied().filter(|side| self.sides.contains_key(side));
        if let Some(against) = present.min_by(|one, other| cost(one).total_cmp(&cost(other))) {
            let ratio = self.samples.ratio_to(against);
            let met = match limit {
                Limit::AtMost(limit) => ratio.median <= limit,
                Limit::AtLeast(limit) => ratio.median >= limit,
            };
            self.targets.push(Target { against, ratio, limit, met });
        }
        self
    }

    pub fn cells(&self) -> [String; 7] {
        let [none, tidegate, iptables, nftables] =
            Dataplane::ALL.map(|side| self.sides.get(&side).map(rounded).unwrap_or_default());
        let each = |cell: fn(&Target) -> String| Vec::from_iter(self.targets.iter().map(cell)).join("; ");
        let ratios = each(|Target { against, ratio, .. }| {
            format!("{} of {}", rounded(ratio), format!("{against:?}").to_lowercase())
        });
        let verdicts = each(|target| match target.limit {
            Limit::AtMost(limit) => verdict(format!("at most {limit}"), target.met),
            Limit::AtLeast(limit) => verdict(format!("at least {limit}"), target.met),
        });
        [self.measure.clone(), none, tidegate, iptables, nftables, ratios, verdicts]
    }
}

/// To about three digits.
pub fn rounded(spread: &Spread) -> String {
    let digits = match spread.median.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        0.01.. => 3,
        _ => 4,
    };
    format!("{spread:.digits$}")
}

#[test]
fn the_rival_is_the_better_mode_for_the_row() {
    let mut samples = Samples::default();
    for (side, value) in [(Dataplane::Tidegate, 3.0), (Dataplane::Iptables, 2.0), (Dataplane::Nftables, 6.0)]
    {
        samples.add(side, value);
    }
    let judged = |rival, limit| Row::new("", &samples).target(rival, limit).cells()[5..].join(" ");
    assert_eq!(judged(Rival::KubeProxy, Limit::AtMost(1.0)), "1.50 of iptables at most 1: MISSED");
    assert_eq!(judged(Rival::KubeProxy, Limit::AtLeast(0.5)), "0.50 of nftables at least 0.5: met");
    assert_eq!(judged(Rival::NoDataplane, Limit::AtMost(1.0)), " ");
}
