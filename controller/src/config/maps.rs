//! The flags that size the maps and share them out.

use clap::value_parser;
use tidegate_common::LAYOUT_VERSION;
use tidegate_datapath::bpf::Capacity;

use super::balancing::BalancingOptions;
use super::quotas::QuotaOptions;

#[derive(Clone, Debug, clap::Args)]
pub struct MapOptions {
    /// How many entries a map holds; repeatable [default: as it is pinned, or by the node's memory]
    #[arg(long = "map-capacity", value_name = "MAP=ENTRIES", value_delimiter = ',')]
    pub capacities: Vec<Capacity>,

    /// How many entries of `flows` one pod may take [default: half]
    #[arg(long, value_name = "ENTRIES", value_parser = value_parser!(u32).range(2..))]
    pub pod_flow_quota: Option<u32>,

    /// How many flows one pod may open in a second
    #[arg(long, value_name = "FLOWS", default_value_t = 40_000, value_parser = value_parser!(u32).range(1..))]
    pub pod_flow_rate: u32,

    /// The layout to keep flows in. 1 prepares a return to a release of that layout, and is much slower
    #[arg(long = "map-layout", value_name = "VERSION", default_value_t = LAYOUT_VERSION)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(LAYOUT_VERSION)))]
    pub layout: u32,

    #[command(flatten)]
    pub quotas: QuotaOptions,

    // These two are here since released callers may take `Options` apart, so that it can gain no field.
    #[command(flatten)]
    pub(super) balancing: BalancingOptions,

    /// Let connections between pods skip the node's stack, and so its firewall
    #[arg(long, conflicts_with = "only")]
    pub(super) host_routing: bool,
}
