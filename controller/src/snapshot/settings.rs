//! The agent's settings travel in the snapshot, so that a unit which runs at boot needs no flags.

use std::num::NonZeroU16;

use crate::config::SOURCE_PORTS;
use crate::config::proxy::{DetectLocal, NodePortAddresses, ProxySettings};
use crate::config::{Options, XdpMode};
use crate::snapshot::file::{PodDetection, Settings, Xdp};

/// Version 1 has no field for these ranges. They go among the capacities, where a release passes over what it does not know.
const BESIDE_PRIMARY: &str = "nodeport-addresses=";

pub(super) fn save(options @ Options { uplinks, xdp, source_ports, proxy, maps, .. }: &Options) -> Settings {
    let source_ports = NonZeroU16::new(*source_ports.start()).zip(NonZeroU16::new(*source_ports.end()));
    let beside_primary = match &proxy.node_port_addresses {
        NodePortAddresses::Primary(ranges) => &ranges[..],
        NodePortAddresses::Within(_) => &[],
    };
    let others =
        maps.quotas.save().into_iter().chain(beside_primary.iter().map(|it| format!("{BESIDE_PRIMARY}{it}")));
    Settings {
        uplinks: uplinks.clone(),
        xdp: match xdp {
            XdpMode::Auto => Xdp::Auto,
            XdpMode::Native => Xdp::Native,
            XdpMode::Off => Xdp::Off,
        },
        source_ports: source_ports.map(Into::into),
        cluster_cidrs: proxy.cluster_cidrs.clone(),
        pod_detection: match proxy.detect_local {
            DetectLocal::ClusterCidr => PodDetection::ClusterCidr,
            DetectLocal::NodeCidr => PodDetection::NodeCidr,
            DetectLocal::BridgeInterface | DetectLocal::InterfaceNamePrefix => PodDetection::Interface,
        },
        masquerade_all: proxy.masquerade_all,
        node_port_ranges: match &proxy.node_port_addresses {
            NodePortAddresses::Primary(_) => None,
            NodePortAddresses::Within(ranges) => Some(ranges.clone()),
        },
        primary_address: proxy.primary_address,
        maglev: options.uses_maglev(),
        capacities: maps.capacities.iter().map(ToString::to_string).chain(others).collect(),
    }
}

/// Changes only what the command line left at its default.
pub(super) fn restore(
    Options { uplinks, xdp, source_ports, proxy, maps, maglev, .. }: &mut Options,
    saved: Settings,
) {
    fn fill<T: PartialEq>(setting: &mut T, default: T, saved: T) {
        if *setting == default {
            *setting = saved;
        }
    }
    let saved_xdp = match saved.xdp {
        Xdp::Auto => XdpMode::Auto,
        Xdp::Native => XdpMode::Native,
        Xdp::Off => XdpMode::Off,
    };
    let saved_ports = saved.source_ports.map(|[first, last]| first.get()..=last.get());
    let detect_local = match saved.pod_detection {
        PodDetection::ClusterCidr => DetectLocal::ClusterCidr,
        PodDetection::NodeCidr => DetectLocal::NodeCidr,
        PodDetection::Interface => DetectLocal::BridgeInterface,
    };
    let beside_primary =
        saved.capacities.iter().filter_map(|it| it.strip_prefix(BESIDE_PRIMARY)?.parse().ok());
    let primary = NodePortAddresses::Primary(beside_primary.collect());
    let node_ports = saved.node_port_ranges.map_or(primary, NodePortAddresses::Within);

    let default = ProxySettings::default();
    fill(maglev, false, saved.maglev);
    fill(uplinks, Vec::new(), saved.uplinks);
    fill(xdp, XdpMode::default(), saved_xdp);
    fill(source_ports, SOURCE_PORTS, saved_ports.filter(|ports| !ports.is_empty()).unwrap_or(SOURCE_PORTS));
    fill(&mut proxy.cluster_cidrs, default.cluster_cidrs, saved.cluster_cidrs);
    fill(&mut proxy.detect_local, default.detect_local, detect_local);
    fill(&mut proxy.masquerade_all, default.masquerade_all, saved.masquerade_all);
    fill(&mut proxy.node_port_addresses, default.node_port_addresses, node_ports);
    fill(&mut proxy.primary_address, default.primary_address, saved.primary_address);
    maps.quotas.restore(&saved.capacities);
    // One may be for a map that only a later release has. The flags come last, so they win.
    maps.capacities.splice(..0, saved.capacities.iter().filter_map(|capacity| capacity.parse().ok()));
}
