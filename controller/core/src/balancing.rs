//! How a Service picks its backends, and how its packets reach them.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::model::Service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Algorithm {
    Random,
    RoundRobin,
    LeastConnection,
    Maglev,
}

impl Algorithm {
    pub const ALL: &[Self] = &[Self::Random, Self::RoundRobin, Self::LeastConnection, Self::Maglev];

    pub fn as_str(self) -> &'static str {
        ["random", "round-robin", "least-connection", "maglev"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Forwarding {
    Snat,
    /// Direct server return.
    Dsr,
}

impl Forwarding {
    pub const ALL: &[Self] = &[Self::Snat, Self::Dsr];

    pub fn as_str(self) -> &'static str {
        ["snat", "dsr"][self as usize]
    }
}

/// `None` leaves the choice to the agent's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Balancing {
    /// Where [`Service::maglev`] says so, Maglev comes first for outside clients.
    pub algorithm: Option<Algorithm>,
    pub forwarding: Option<Forwarding>,
}

impl Balancing {
    pub fn new(algorithm: Option<Algorithm>, forwarding: Option<Forwarding>) -> Self {
        Self { algorithm, forwarding }
    }

    pub fn or(self, other: Self) -> Self {
        Self::new(self.algorithm.or(other.algorithm), self.forwarding.or(other.forwarding))
    }

    /// Released callers build [`Service`], so it can gain no field. This is the host part of a last source range,
    /// `ff00::/8`, which no client has. The ranges of an object have no host part.
    fn to_range(self) -> Option<IpNet> {
        let mut octets = [0; 16];
        octets[0] = 0xff;
        octets[14] = self.algorithm.map_or(0, |it| it as u8 + 1);
        octets[15] = self.forwarding.map_or(0, |it| it as u8 + 1);
        (self != Self::default()).then(|| Ipv6Net::new_assert(Ipv6Addr::from(octets), 8).into())
    }

    fn of_range(range: &IpNet) -> Option<Self> {
        let IpAddr::V6(address) = range.addr() else { return None };
        let [.., algorithm, forwarding] = address.octets().map(|number| usize::from(number).wrapping_sub(1));
        let read =
            Self::new(Algorithm::ALL.get(algorithm).copied(), Forwarding::ALL.get(forwarding).copied());
        Some(read).filter(|it| it.to_range() == Some(*range))
    }
}

impl Service {
    pub fn balancing(&self) -> Balancing {
        self.source_ranges.last().and_then(Balancing::of_range).unwrap_or_default()
    }

    pub fn set_balancing(&mut self, balancing: Balancing) {
        self.source_ranges.truncate(self.client_ranges().len());
        self.source_ranges.extend(balancing.to_range());
    }

    /// [`Self::source_ranges`], without the one that holds [`Self::balancing`].
    pub fn client_ranges(&self) -> &[IpNet] {
        &self.source_ranges
            [..self.source_ranges.len() - usize::from(self.balancing() != Balancing::default())]
    }
}

#[test]
fn every_balancing_is_kept_beside_the_ranges() {
    let ranges = Vec::from(["10.0.0.0/8", "ff00::/8", "ff00::101/128"].map(|it| it.parse().unwrap()));
    let mut service = Service { source_ranges: ranges.clone(), ..Service::default() };
    for algorithm in Algorithm::ALL.iter().copied().map(Some).chain([None]) {
        for forwarding in Forwarding::ALL.iter().copied().map(Some).chain([None]) {
            service.set_balancing(Balancing::new(algorithm, forwarding));
            assert_eq!(
                (service.balancing(), service.client_ranges()),
                (Balancing::new(algorithm, forwarding), &ranges[..])
            );
        }
    }
    assert_eq!(service.source_ranges, ranges);
}
