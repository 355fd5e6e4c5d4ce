//! What a Service would take of the maps, counted without making an entry.

use std::ops::{AddAssign, SubAssign};

use crate::model::{EndpointSlice, Family, Service, TrafficPolicy};
use crate::{Config, MapId};

/// The maps that a Service needs in order to be served. A Maglev table is optional.
pub(super) const MAPS: [MapId; 5] =
    [MapId::Frontends, MapId::BackendSets, MapId::BackendSlots, MapId::BackendMembers, MapId::SourceRanges];

/// Selecting an endpoint for a set costs this many steps. Comparing two port names costs one.
const STEPS_PER_ENDPOINT: usize = 50;

/// Upper bounds on the entries of a Service, or of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Demand {
    frontends: usize,
    sets: usize,
    backends: usize,
    source_ranges: usize,
    pub maglev_rows: usize,
}

impl Demand {
    /// Also returns the steps that it takes to find each set's endpoints.
    pub(super) fn of<'a>(
        service: &Service,
        slices: impl Iterator<Item = &'a EndpointSlice>,
        config: &Config,
    ) -> (Self, usize) {
        // By family, then by scope.
        let (mut endpoints, mut backends, mut slice_ports) = ([[0; 2]; 2], [[0; 2]; 2], 0);
        for slice in slices {
            slice_ports += 1 + slice.ports.len();
            for endpoint in &slice.endpoints {
                let family = usize::from(Family::of(endpoint.address) == Family::V6);
                for scope in 0..=usize::from(endpoint.node == config.node_name) {
                    endpoints[family][scope] += 1;
                    backends[family][scope] += slice.ports.len();
                }
            }
        }

        let ports = service.ports.len();
        let node_ports = service.ports.iter().filter(|port| port.node_port.is_some()).count();
        let (mut demand, mut looked_at, mut passed_over) = (Self::default(), 0, 0);
        for &family in &service.families {
            let [cluster_ips, external_ips, balancers] =
                [&service.cluster_ips, &service.external_ips, &service.load_balancer_ips]
                    .map(|ips| ips.iter().filter(|ip| Family::of(ip.to_canonical()) == family).count());
            let ranges = service.client_ranges().iter().filter(|it| Family::of(it.addr()) == family).count();
            demand.frontends += ports * (cluster_ips + external_ips + balancers) + node_ports;
            demand.source_ranges += ports * balancers * ranges;

            let is_external = external_ips + balancers + node_ports > 0;
            for scope in [TrafficPolicy::Cluster, TrafficPolicy::Local] {
                let inside = cluster_ips > 0 && scope == service.internal_policy;
                let outside = is_external && scope == service.external_policy;
                let (family, place) = (usize::from(family == Family::V6), scope as usize);
                if inside || outside || (is_external && scope == TrafficPolicy::Cluster) {
                    demand.sets += ports;
                    demand.backends += backends[family][place];
                    // A set looks at all endpoints, whichever it keeps.
                    looked_at += backends[family][0];
                    passed_over += backends[1 - family][0];
                }
                let is_hashed =
                    service.maglev.map_or(config.maglev && outside, |on| on && (inside || outside));
                if is_hashed {
                    demand.maglev_rows += ports * super::maglev::rows_for(endpoints[family][place]);
                }
            }
        }
        (demand, demand.sets * slice_ports + STEPS_PER_ENDPOINT * looked_at + passed_over)
    }

    pub(super) fn in_map(&self, map: MapId) -> usize {
        match map {
            MapId::Frontends => self.frontends,
            MapId::BackendSets => self.sets,
            MapId::BackendSlots | MapId::BackendMembers => self.backends,
            MapId::SourceRanges => self.source_ranges,
            MapId::MaglevRows => self.maglev_rows,
            _ => 0,
        }
    }

    /// The entries in all maps, without Maglev tables.
    pub(super) fn entries(&self) -> usize {
        MAPS.iter().map(|&map| self.in_map(map)).sum()
    }

    fn combine(&mut self, other: Self, operation: fn(usize, usize) -> usize) {
        self.frontends = operation(self.frontends, other.frontends);
        self.sets = operation(self.sets, other.sets);
        self.backends = operation(self.backends, other.backends);
        self.source_ranges = operation(self.source_ranges, other.source_ranges);
        self.maglev_rows = operation(self.maglev_rows, other.maglev_rows);
    }
}

impl AddAssign for Demand {
    fn add_assign(&mut self, other: Self) {
        self.combine(other, |one, other| one + other);
    }
}

impl SubAssign for Demand {
    fn sub_assign(&mut self, other: Self) {
        self.combine(other, |one, other| one - other);
    }
}
