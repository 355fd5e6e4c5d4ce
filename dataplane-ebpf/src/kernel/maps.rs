//! The maps, and safe ways to use them. Each has a row in [`tidegate_common::maps`].

use core::ptr::NonNull;

use aya_ebpf::bindings::{BPF_ANY, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_RB_NO_WAKEUP};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, RingBuf};
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use tidegate_common::host_routing::RoutedPod;
use tidegate_common::routing::{Bridge, Covered, NextHop};
use tidegate_common::*;

use super::is_set;
use crate::packet::Packet;

/// Takes memory as it fills.
pub(super) type Hash<K, V, const CAPACITY: usize> = HashMap<K, V, CAPACITY, { BPF_F_NO_PREALLOC as usize }>;

// Written by the controller.
#[btf_map(name = "frontends")]
pub static FRONTENDS: Hash<FrontendKey, Frontend, { maps::FRONTENDS.capacity }> = Hash::new();
#[btf_map(name = "frontend_filter")]
static FRONTEND_FILTER: Array<u64, { maps::FRONTEND_FILTER.capacity }> = Array::new();
#[btf_map(name = "backend_sets")]
pub static BACKEND_SETS: Hash<SetId, BackendSet, { maps::BACKEND_SETS.capacity }> = Hash::new();
#[btf_map(name = "backend_slots")]
pub static BACKEND_SLOTS: Hash<SlotKey, Backend, { maps::BACKEND_SLOTS.capacity }> = Hash::new();
#[btf_map(name = "backend_members")]
pub static BACKEND_MEMBERS: Hash<MemberKey, Member, { maps::BACKEND_MEMBERS.capacity }> = Hash::new();
#[btf_map(name = "maglev_rows")]
pub static MAGLEV_ROWS: Hash<maglev::RowKey, maglev::Row, { maps::MAGLEV_ROWS.capacity }> = Hash::new();
#[btf_map(name = "source_ranges")]
pub static SOURCE_RANGES: LpmTrie<FrontendClient, Present, { maps::SOURCE_RANGES.capacity }> = LpmTrie::new();
#[btf_map(name = "node_addresses")]
pub static NODE_ADDRESSES: Hash<Address, Present, { maps::NODE_ADDRESSES.capacity }> = Hash::new();
#[btf_map(name = "pod_ranges")]
pub static POD_RANGES: LpmTrie<Network, Present, { maps::POD_RANGES.capacity }> = LpmTrie::new();
#[btf_map(name = "interfaces")]
pub static INTERFACES: Hash<InterfaceIndex, Interface, { maps::INTERFACES.capacity }> = Hash::new();
#[btf_map(name = "policy_pods")]
pub static POLICY_PODS: Hash<InterfaceIndex, StagedPod, { maps::POLICY_PODS.capacity }> = Hash::new();
#[btf_map(name = "policy_peers")]
pub static POLICY_PEERS: LpmTrie<Network, StagedClass, { maps::POLICY_PEERS.capacity }> = LpmTrie::new();
#[btf_map(name = "policy_rules")]
pub static POLICY_RULES: LpmTrie<RuleMatch, StagedVerdict, { maps::POLICY_RULES.capacity }> = LpmTrie::new();
#[btf_map(name = "policy_epoch")]
static POLICY_EPOCH: Array<Epoch, 1> = Array::new();
#[btf_map(name = "write_turn")]
static WRITE_TURN: Array<u64, 1, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map(name = "verdict_leases")]
pub static VERDICT_LEASES: Array<Lease, { maps::VERDICT_LEASES.capacity }> = Array::new();
#[btf_map(name = "older_flows")]
pub static OLDER_FLOWS: Hash<FlowKey, Tuple, { maps::OLDER_FLOWS.capacity }> = Hash::new();
#[btf_map(name = "older_kinds")]
static OLDER_KINDS: Array<u32, 1> = Array::new();

// Written by the controller, with no pins.
// SAFETY: nothing else has the name or the section, of which the loader makes a map. A program reads that with no lookup.
#[unsafe(link_section = ".data.routing")]
#[unsafe(no_mangle)]
static mut ROUTING: u32 = 0;
#[btf_map(name = "encrypted")]
pub static ENCRYPTED: LpmTrie<Network, Covered, { maps::ENCRYPTED.capacity }> = LpmTrie::new();
#[btf_map(name = "source_addresses")]
pub static SOURCE_ADDRESSES: LpmTrie<NextHop, Address, { maps::SOURCE_ADDRESSES.capacity }> = LpmTrie::new();
#[btf_map(name = "bridge_ports")]
pub static BRIDGE_PORTS: Hash<InterfaceIndex, Bridge, { maps::BRIDGE_PORTS.capacity }> = Hash::new();
#[btf_map(name = "first_veths")]
pub static FIRST_VETHS: Hash<InterfaceIndex, Bridge, { maps::FIRST_VETHS.capacity }> = Hash::new();
#[btf_map(name = "bridged_pods")]
pub static BRIDGED_PODS: Hash<Address, Present, { maps::BRIDGED_PODS.capacity }> = Hash::new();
#[btf_map(name = "routed_pods")]
pub static ROUTED_PODS: Hash<Address, RoutedPod, { maps::ROUTED_PODS.capacity }> = Hash::new();

/// A map that evicts its oldest entries. While it is resized, hooks with old programs know only the outgoing map,
/// so new programs write to both and read from either. Otherwise the verifier removes that code.
macro_rules! recent {
    ($name:ident, $pin:tt, $outgoing_pin:tt, $key:ty, $value:ty) => {
        pub const $name: Recent<$key, $value, { maps::$name.capacity }> = {
            #[btf_map(name = $pin)]
            static CURRENT: LruHashMap<$key, $value, { maps::$name.capacity }> = LruHashMap::new();
            #[btf_map(name = $outgoing_pin)]
            static OUTGOING: LruHashMap<$key, $value, 1> = LruHashMap::new();
            let maps::Handover::Doubled(flag) = maps::$name.handover else {
                panic!("its row is not doubled")
            };
            Recent { current: &CURRENT, outgoing: &OUTGOING, flag }
        };
    };
}

// Written by the programs.
#[btf_map(name = "port_cursors")]
static PORT_CURSORS: Array<u64, { maps::PORT_CURSORS.capacity }> = Array::new();
#[btf_map(name = "flow_usage")]
pub static FLOW_USAGE: Hash<InterfaceIndex, FlowUsage, { maps::FLOW_USAGE.capacity }> = Hash::new();
recent!(FRAGMENTS, "fragments", "outgoing_fragments", FragmentKey, FragmentPorts);
recent!(AFFINITY, "affinity", "outgoing_affinity", AffinityKey, Affinity);
/// The second in which XDP last left a packet for each next hop to the kernel.
#[btf_map(name = "next_hops")]
pub static NEXT_HOPS: LruHashMap<NextHop, u32, { maps::NEXT_HOPS.capacity }> = LruHashMap::new();
#[btf_map(name = "drops")]
static DROPS: PerCpuArray<u64, COUNTER_SLOTS> = PerCpuArray::new();
#[btf_map(name = "events")]
static EVENTS: PerCpuArray<u64, COUNTER_SLOTS> = PerCpuArray::new();
#[btf_map(name = "rule_counters")]
pub static RULE_COUNTERS: PerCpuHashMap<
    RuleId,
    RuleTraffic,
    { maps::RULE_COUNTERS.capacity },
    { BPF_F_NO_PREALLOC as usize },
> = PerCpuHashMap::new();
#[btf_map(name = "verdicts")]
static VERDICTS: RingBuf<Record, { maps::VERDICTS.capacity }> = RingBuf::new();
/// For each outcome, a second and the records sent in it.
#[btf_map(name = "verdict_budgets")]
static VERDICT_BUDGETS: PerCpuArray<[u32; 2], { maps::VERDICT_BUDGETS.capacity }> = PerCpuArray::new();

/// An entry of `route_cache`. All CPUs share it with no lock, so a reader may see parts of two.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CachedRoute {
    /// The hash of the lookup, less the other words, so that a torn entry matches no lookup.
    pub check: u64,
    /// The timer tick of the lookup.
    pub since: u32,
    pub exit: InterfaceIndex,
    /// The next hop's MAC addresses and the longest packet that fits, or the SNAT address.
    pub answer: [u32; 4],
}

/// The flag starts it on a page, so that each pair has one cache line.
#[btf_map(name = "route_cache")]
static ROUTE_CACHE: Array<[CachedRoute; 2], { maps::ROUTE_CACHE.capacity }, { BPF_F_MMAPABLE as usize }> =
    Array::new();

// Layout 1's flow table. The loader gives them room if they are needed.
#[btf_map(name = "flows")]
pub static FLOWS: Hash<FlowKey, Flow, 1> = Hash::new();
#[btf_map(name = "flows_pending")]
pub static FLOWS_PENDING: LruHashMap<FlowKey, Flow, 1> = LruHashMap::new();

#[inline(always)]
pub fn cached_route(hash: u64) -> Option<Entry<[CachedRoute; 2]>> {
    let slot = hash >> (u64::BITS - maps::ROUTE_CACHE.capacity.ilog2());
    ROUTE_CACHE.get_ptr_mut(slot as u32).and_then(NonNull::new).map(Entry)
}

#[inline(always)]
pub fn port_cursor(hash: u32) -> Option<Entry<u64>> {
    PORT_CURSORS.get_ptr_mut(hash % maps::PORT_CURSORS.capacity as u32).and_then(NonNull::new).map(Entry)
}

#[inline(always)]
pub fn passes_filter(bit: filter::Bit) -> bool {
    FRONTEND_FILTER.get(bit.word()).is_some_and(|word| word & bit.mask() != 0)
}

#[inline(always)]
pub fn has_older(kind: u32) -> bool {
    OLDER_KINDS.get(0).is_some_and(|kinds| kinds & kind != 0)
}

/// The bits of [`routing::hazard`].
#[inline(always)]
pub fn hazards() -> u32 {
    // SAFETY: it is a static. The read is volatile because the controller writes it.
    unsafe { (&raw const ROUTING).read_volatile() }
}

/// What a program knows of the packet at hand. On the stack, the verifier of Linux 6.1 would follow every
/// value that each field can take, and run out of steps.
#[repr(C)]
struct Workspace {
    packet: Packet,
    flow: Flow,
}

/// The second is for dry runs, which a real packet can interrupt on older kernels. The last two are for quotes.
#[btf_map(name = "workspace")]
static WORKSPACE: PerCpuArray<[u64; size_of::<Workspace>() / 8], { maps::WORKSPACE.capacity }> =
    PerCpuArray::new();

/// A blank packet, for the one that an ICMP error quotes. Its user must be done with it before it is asked for again.
#[inline(always)]
pub fn quoted_packet(is_dry_run: bool) -> Option<&'static mut Packet> {
    let packet = WORKSPACE.get_ptr_mut(2 + u32::from(is_dry_run))?.cast::<Packet>();
    // SAFETY: as in `with_workspace`.
    unsafe {
        packet.write(Packet::BLANK);
        packet.as_mut()
    }
}

/// Runs a program's body on a blank packet, and a flow that it must fill in. It must not be nested.
#[inline(always)]
pub fn with_workspace<T>(slot: u32, body: impl FnOnce(&mut Packet, &mut Flow) -> T) -> Option<T> {
    let workspace = WORKSPACE.get_ptr_mut(slot)?.cast::<Workspace>();
    // SAFETY: the value has the size and alignment of a `Workspace`. It is this CPU's own, network hooks do
    // not interrupt each other, and the packet is written before it is read.
    let Workspace { packet, flow } = unsafe {
        (&raw mut (*workspace).packet).write(Packet::BLANK);
        &mut *workspace
    };
    Some(body(packet, flow))
}

/// A value in a map, which other CPUs may change at any time.
#[derive(Clone, Copy, PartialEq)]
pub struct Entry<V>(NonNull<V>);

impl<V: Pod> Entry<V> {
    #[inline(always)]
    pub fn read<T>(self, take: impl FnOnce(&V) -> T) -> T {
        // SAFETY: the memory stays mapped while the program runs, and any bytes are a valid `V`.
        take(unsafe { self.0.as_ref() })
    }

    #[inline(always)]
    pub fn change(mut self, change: impl FnOnce(&mut V)) {
        // SAFETY: as in `read`. Callers store single fields, which the CPU does not tear.
        change(unsafe { self.0.as_mut() })
    }
}

impl Entry<[CachedRoute; 2]> {
    /// Reads each word once, so that what is checked is what is used.
    #[inline(always)]
    pub fn copy(self, which: usize) -> CachedRoute {
        let words = self.0.cast::<[u64; 4]>().as_ptr().wrapping_add(which).cast::<u64>();
        // SAFETY: as in `read`, and the verifier checks the offsets.
        bytemuck::cast([0, 1, 2, 3].map(|word| unsafe { words.add(word).read_volatile() }))
    }
}

pub trait Table<K, V: Pod> {
    fn entry(&self, key: &K) -> Option<Entry<V>>;
    fn update(&self, key: &K, value: &V, flags: u32) -> bool;
    fn delete(&self, key: &K);

    #[inline(always)]
    fn contains(&self, key: &K) -> bool {
        self.entry(key).is_some()
    }

    #[inline(always)]
    fn put_new(&self, key: &K, value: &V) -> bool {
        self.update(key, value, BPF_NOEXIST)
    }

    /// For an LRU map, which can evict an entry that has not been read before older ones that have.
    #[inline(always)]
    fn put_recent(&self, key: &K, value: &V) -> bool {
        self.update(key, value, BPF_ANY) && self.contains(key)
    }

    /// Reads a value that the controller may be replacing. The kernel hands a freed element to another
    /// key at once, so what was read counts only if the controller has written nothing meanwhile, or the key still
    /// leads to the same element.
    #[inline(always)]
    fn read_settled(&self, key: &K, mut take: impl FnMut(&V)) -> bool {
        let turn = write_turn();
        let Some(first) = self.entry(key) else { return false };
        first.read(&mut take);
        if turn & !1 == write_turn() {
            return true;
        }
        let Some(second) = self.entry(key) else { return false };
        if second.0 != first.0 {
            second.read(take);
        }
        true
    }
}

macro_rules! table {
    ($map:ident) => {
        impl<K, V: Pod, const CAPACITY: usize, const FLAGS: usize> Table<K, V>
            for $map<K, V, CAPACITY, FLAGS>
        {
            #[inline(always)]
            fn entry(&self, key: &K) -> Option<Entry<V>> {
                self.get_ptr_mut(key).and_then(NonNull::new).map(Entry)
            }

            #[inline(always)]
            fn update(&self, key: &K, value: &V, flags: u32) -> bool {
                self.insert(key, value, flags.into()).is_ok()
            }

            #[inline(always)]
            fn delete(&self, key: &K) {
                // It fails only if the key is already gone.
                let _ = self.remove(key);
            }
        }
    };
}
table!(HashMap);
table!(LruHashMap);
table!(PerCpuHashMap);

pub struct Recent<K: 'static, V: 'static, const CAPACITY: usize> {
    current: &'static LruHashMap<K, V, CAPACITY>,
    outgoing: &'static LruHashMap<K, V, 1>,
    flag: u32,
}

impl<K, V: Pod, const CAPACITY: usize> Table<K, V> for Recent<K, V, CAPACITY> {
    #[inline(always)]
    fn entry(&self, key: &K) -> Option<Entry<V>> {
        self.current.entry(key).or_else(|| is_set(self.flag).then(|| self.outgoing.entry(key))?)
    }

    #[inline(always)]
    fn update(&self, key: &K, value: &V, flags: u32) -> bool {
        // Every program writes the outgoing map, so that decides whether a key is new.
        (!is_set(self.flag) || self.outgoing.update(key, value, flags))
            && self.current.update(key, value, flags)
    }

    #[inline(always)]
    fn delete(&self, key: &K) {
        if is_set(self.flag) {
            self.outgoing.delete(key);
        }
        self.current.delete(key);
    }
}

/// The value under the longest prefix of `data`. A trie frees a node only after programs are done with it.
#[inline(always)]
pub fn longest_match<K, V, const CAPACITY: usize>(trie: &LpmTrie<K, V, CAPACITY>, data: K) -> Option<&V> {
    trie.get(&Key::new(8 * size_of::<K>() as u32, data))
}

#[inline(always)]
pub fn policy_epoch() -> Epoch {
    // SAFETY: the pointer is the array's only value. The read is volatile because the controller writes it.
    POLICY_EPOCH.get_ptr(0).map_or(0, |epoch| unsafe { epoch.read_volatile() })
}

/// It goes up before and after each of the controller's writes, and is odd in between.
#[inline(always)]
pub fn write_turn() -> u64 {
    // SAFETY: as in `policy_epoch`.
    WRITE_TURN.get_ptr(0).map_or(1, |turn| super::in_order(|| unsafe { turn.read_volatile() }))
}

#[inline(always)]
pub fn verdict_budget(outcome: u8) -> Option<Entry<[u32; 2]>> {
    VERDICT_BUDGETS.get_ptr_mut(outcome.into()).and_then(NonNull::new).map(Entry)
}

/// Returns whether the ring buffer had room. Its reader polls, so nobody is woken.
#[inline(always)]
pub fn send_record(key: &FlowKey, flow: &Flow, ending: Ending) -> bool {
    let Some(mut slot) = VERDICTS.reserve(0) else { return false };
    let record = slot.as_mut_ptr();
    // SAFETY: the slot has a `Record`'s size and alignment. Field by field, no copy is made on the stack.
    unsafe {
        (&raw mut (*record).key).write(*key);
        (&raw mut (*record).flow).write(*flow);
        (&raw mut (*record).ending).write(ending);
    }
    slot.submit(BPF_RB_NO_WAKEUP.into());
    true
}

#[inline(always)]
fn add_one(counters: &PerCpuArray<u64, COUNTER_SLOTS>, slot: u8) {
    if let Some(counter) = counters.get_ptr_mut(slot.into()) {
        // SAFETY: the value is this CPU's own, and network hooks do not interrupt each other.
        unsafe { *counter += 1 };
    }
}

#[inline(always)]
pub fn count(event: Event) {
    add_one(&EVENTS, event as u8);
}

#[inline(always)]
pub fn count_slot(event: u8) {
    add_one(&EVENTS, event);
}

#[inline(always)]
pub fn count_drop(reason: DropReason) {
    add_one(&DROPS, reason as u8);
}
