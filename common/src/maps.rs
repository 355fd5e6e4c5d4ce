//! The registry of maps: one row for each, from which every list of names and capacities is derived.
//!
//! To add a map, add its row here, declare it in the kernel programs' `kernel/maps.rs`, and, if it is pinned, add
//! what the layout test prints to `controller/datapath/tests/layouts/`. A planned map also needs its key and value
//! types in the core's `maps.rs`, which does not compile without them.

use core::fmt;

use self::Kind::*;
use self::Table::{Filter, Nat};
use crate::{COUNTER_SLOTS, Settings, dns, dsr, filter, outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Map {
    /// In the programs, and as the file name of its pin.
    pub name: &'static str,
    pub kind: Kind,
    /// The default on the largest nodes: entries, or bytes of a ring buffer.
    pub capacity: usize,
    /// How often the default is halved on the smallest nodes.
    pub halvings: u32,
    /// Its entries may be lost, so they never keep it from shrinking.
    pub is_expendable: bool,
    /// The programs fill it, so a sweep counts its entries for the metrics.
    pub is_swept: bool,
    pub handover: Handover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The controller plans its entries and keeps a copy. It has a [`MapId`].
    Planned(Option<Table>),
    /// The agent writes it outside any plan.
    Control,
    /// The flow table's own maps, which the loader sizes and pins together.
    FlowTable,
    /// A share of the flow table. Only in layout 1 is it a map with a pin.
    FlowShare,
    /// Other state that the programs keep about flows.
    FlowState,
    /// Counters that are pinned as soon as they are loaded, so that a standby agent can read them.
    Counters,
    /// What else the programs report.
    Report,
    /// It has no pin: each agent's programs start with an empty one.
    Unpinned,
}

/// What happens to a pinned map's entries when a map of another capacity replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handover {
    /// They are copied once.
    Copied,
    /// They are counters: copied as far as they fit, and later raised to what old programs have counted since.
    Merged,
    /// New programs use both maps until no hook has an old program. This flag of [`Settings`] tells them to.
    Doubled(u32),
}

/// The iptables table whose job a map does, for kube-proxy's `table` label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Table {
    Nat,
    Filter,
}

impl Table {
    pub const ALL: [Self; 2] = [Self::Nat, Self::Filter];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nat => "nat",
            Self::Filter => "filter",
        }
    }
}

const fn map(name: &'static str, kind: Kind, capacity: usize) -> Map {
    Map {
        name,
        kind,
        capacity,
        halvings: 0,
        is_expendable: false,
        is_swept: false,
        handover: Handover::Copied,
    }
}

impl Map {
    const fn scaled(self, halvings: u32) -> Self {
        Self { halvings, ..self }
    }

    const fn swept(self) -> Self {
        Self { is_swept: true, ..self }
    }

    const fn expendable(self) -> Self {
        Self { is_expendable: true, ..self }
    }

    const fn merged(self) -> Self {
        Self { handover: Handover::Merged, ..self }
    }

    const fn doubled(self, flag: u32) -> Self {
        Self { handover: Handover::Doubled(flag), ..self }
    }

    pub fn is_pinned(&self) -> bool {
        !matches!(self.kind, FlowShare | Unpinned)
    }

    /// Whether `--map-capacity` takes it.
    pub fn is_adjustable(&self) -> bool {
        matches!(self.kind, Planned(_) | FlowShare) || self.is_expendable
    }
}

macro_rules! registry {
    (planned { $($id:ident: $planned:ident = $planned_row:expr;)+ } $($other:ident = $other_row:expr;)+) => {
        $(pub const $planned: Map = $planned_row;)+
        $(pub const $other: Map = $other_row;)+

        /// The planned maps come first, in the order of [`MapId`].
        pub const ALL: &[Map] = &[$($planned,)+ $($other,)+];

        /// A map whose entries the controller owns.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum MapId {
            $($id,)+
        }

        impl MapId {
            pub const ALL: [Self; [$(Self::$id,)+].len()] = [$(Self::$id,)+];
        }
    };
}

registry! {
    planned {
        Frontends: FRONTENDS = map("frontends", Planned(Some(Nat)), 1 << 18).scaled(2);
        BackendSets: BACKEND_SETS = map("backend_sets", Planned(Some(Nat)), 1 << 18).scaled(2);
        BackendSlots: BACKEND_SLOTS = map("backend_slots", Planned(Some(Nat)), 1 << 20).scaled(2);
        BackendMembers: BACKEND_MEMBERS = map("backend_members", Planned(Some(Nat)), 1 << 20).scaled(2);
        SourceRanges: SOURCE_RANGES = map("source_ranges", Planned(Some(Nat)), 1 << 18);
        NodeAddresses: NODE_ADDRESSES = map("node_addresses", Planned(None), 1 << 12);
        PodRanges: POD_RANGES = map("pod_ranges", Planned(None), 1 << 8);
        Interfaces: INTERFACES = map("interfaces", Planned(None), DEVICES);
        PolicyPods: POLICY_PODS = map("policy_pods", Planned(Some(Filter)), DEVICES);
        PolicyPeers: POLICY_PEERS = map("policy_peers", Planned(Some(Filter)), 1 << 20);
        PolicyRules: POLICY_RULES = map("policy_rules", Planned(Some(Filter)), 1 << 21);
        MaglevRows: MAGLEV_ROWS = map("maglev_rows", Planned(Some(Nat)), 1 << 18).scaled(2);
    }

    FRONTEND_FILTER = map("frontend_filter", Control, filter::WORDS);
    WRITE_TURN = map("write_turn", Control, 1);
    POLICY_EPOCH = map("policy_epoch", Control, 1);

    // The loader sizes it for the two shares.
    FLOW_TABLE = map("flow_table", FlowTable, 1);
    FLOW_STATE = map("flow_state", FlowTable, 1);
    FLOWS = map("flows", FlowShare, 3 << 19).scaled(4).swept();
    FLOWS_PENDING = map("flows_pending", FlowShare, 1 << 19).scaled(4).swept().expendable();
    FLOW_USAGE = map("flow_usage", FlowState, DEVICES).swept();
    PORT_CURSORS = map("port_cursors", FlowState, 1 << 14);
    FRAGMENTS = map("fragments", FlowState, 1 << 13).swept().expendable()
        .doubled(Settings::OUTGOING_FRAGMENTS);
    AFFINITY = map("affinity", FlowState, 1 << 16).scaled(2).swept().expendable()
        .doubled(Settings::OUTGOING_AFFINITY);
    BACKEND_LOADS = map("backend_loads", FlowState, 1 << 16).scaled(3).expendable();
    OLDER_FLOWS = map("older_flows", Control, 1 << 16);
    OLDER_KINDS = map("older_kinds", Control, 1);

    DNS_SERVERS = map("dns_servers", Control, 64);
    DNS_IN_USE = map("dns_in_use", Control, 1 << 18);
    DNS_CLIENTS = map("dns_clients", FlowState, DNS_PODS);
    DNS_BUFFERS = map("dns_buffers", FlowState, DNS_PODS * dns::Client::ASSEMBLIES as usize);
    DNS_ADDRESSES = map("dns_addresses", FlowState, DNS_PODS * dns::Bucket::OF_A_POD as usize);
    DNS_NAMES = map("dns_names", FlowState, DNS_PODS * dns::LearntName::OF_A_POD as usize);

    DSR_STATE = map("dsr_state", Control, 1);
    DSR_NODES = map("dsr_nodes", Control, 1 << 16);
    DSR_FLOWS = map("dsr_flows", FlowState, dsr::Page::COUNT as usize);

    DROPS = map("drops", Counters, COUNTER_SLOTS);
    EVENTS = map("events", Counters, COUNTER_SLOTS);
    RULE_COUNTERS = map("rule_counters", Report, 1 << 16).scaled(2).swept().expendable().merged();
    VERDICTS = map("verdicts", Report, 1 << 19);
    PATHS = map("paths", Report, 1 << 12).scaled(3).expendable();
    VERDICT_LEASES = map("verdict_leases", Control, outcome::COUNT);

    // The node's routing, which the agent writes.
    HAZARDS = map(".data.routing", Unpinned, 1);
    DSR_IS_ON = map(".data.dsr", Unpinned, 1);
    ENCRYPTED = map("encrypted", Unpinned, 1 << 16);
    SOURCE_ADDRESSES = map("source_addresses", Unpinned, 1 << 14);
    BRIDGE_PORTS = map("bridge_ports", Unpinned, PODS);
    FIRST_VETHS = map("first_veths", Unpinned, PODS);
    BRIDGED_PODS = map("bridged_pods", Unpinned, 2 * PODS);
    ROUTED_PODS = map("routed_pods", Unpinned, 2 * PODS);
    UPPER_DEVICES = map("upper_devices", Unpinned, DEVICES);
    ARRIVALS = map("arrivals", Unpinned, 1 << 9);
    TUNNEL_ENDS = map("tunnel_ends", Unpinned, 1 << 15);
    FDB_LEASE = map("fdb_lease", Unpinned, 1);

    // The programs' caches and scratch space.
    NEXT_HOPS = map("next_hops", Unpinned, 6 << 10);
    ROUTE_CACHE = map("route_cache", Unpinned, 1 << 15);
    EXIT_CACHE = map("exit_cache", Unpinned, 1 << 12);
    XDP_NOTES = map("xdp_notes", Unpinned, 1);
    VERDICT_BUDGETS = map("verdict_budgets", Unpinned, outcome::COUNT);
    WORKSPACE = map("workspace", Unpinned, 4);
    OTHER_KEY = map("other_key", Unpinned, 2);
    DRAFT = map("draft", Unpinned, 1);
    COPIED = map("copied", Unpinned, 1);
    DNS_READING = map("dns_reading", Unpinned, 1);
    DNS_MATCHING = map("dns_matching", Unpinned, 2);
}

/// For maps with an entry for each interface or local pod.
const DEVICES: usize = 1 << 13;
/// For those that only some of a node's veths have an entry in. An empty hash map takes memory for its capacity.
const PODS: usize = 1 << 10;
/// The pods that can learn names. The maps have room for the whole quota of each.
const DNS_PODS: usize = 1 << 10;

impl MapId {
    /// The file name of the map's pin.
    pub fn name(self) -> &'static str {
        ALL[self as usize].name
    }

    /// On the largest nodes.
    pub fn default_capacity(self) -> usize {
        ALL[self as usize].capacity
    }

    /// `None` for the maps that describe the node.
    pub fn table(self) -> Option<Table> {
        if let Planned(table) = ALL[self as usize].kind { table } else { None }
    }
}

impl fmt::Display for MapId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
