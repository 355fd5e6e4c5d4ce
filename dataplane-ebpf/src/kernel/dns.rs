//! The maps of [`tidegate_common::dns`], and each pod's lock on its part of them.

use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xchg};
use core::ops::ControlFlow;

use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{HashMap, LpmTrie, PerCpuArray};
use aya_ebpf::helpers;
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use tidegate_common::dns::{Bucket, Buffer, Client, InUse, LearntName, Loop, Place, Reader, Server, index};
use tidegate_common::{Address, InterfaceIndex, Present, RuleMatch, Verdict, maps};

use super::frame::{Frame, Skb};
use super::repeat;

type Hash<K, V, const CAPACITY: usize> = HashMap<K, V, CAPACITY, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map(name = "dns_servers")]
pub static DNS_SERVERS: Hash<Address, Server, { maps::DNS_SERVERS.capacity }> = Hash::new();
#[btf_map(name = "dns_in_use")]
pub static DNS_IN_USE: LpmTrie<InUse, Present, { maps::DNS_IN_USE.capacity }> = LpmTrie::new();
#[btf_map(name = "dns_clients")]
static DNS_CLIENTS: Hash<InterfaceIndex, Client, { maps::DNS_CLIENTS.capacity }> = Hash::new();
// A trie takes no memory while it is empty, and replaces a value in one step.
#[btf_map(name = "dns_buffers")]
static DNS_BUFFERS: LpmTrie<Place, Buffer, { maps::DNS_BUFFERS.capacity }> = LpmTrie::new();
#[btf_map(name = "dns_addresses")]
static DNS_ADDRESSES: LpmTrie<Place, Bucket, { maps::DNS_ADDRESSES.capacity }> = LpmTrie::new();
#[btf_map(name = "dns_names")]
static DNS_NAMES: LpmTrie<Place, LearntName, { maps::DNS_NAMES.capacity }> = LpmTrie::new();

/// The packet that is being read.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Reading {
    pub reader: Reader,
    /// The name that is being learnt, and the address.
    pub name: LearntName,
    pub address: Address,
    /// A hash of the server and the protocol.
    pub server: u64,
    /// What the cheapest place so far is worth.
    pub worth: u64,
    pub place: u32,
    /// How many slots have the address.
    pub namesakes: u32,
    pub is_listed: u32,
    pub is_lost: u32,
    pub pod: InterfaceIndex,
    pub now: u32,
    pub grace: u32,
    pub deadline: u32,
    pub is_answer: u32,
    pub is_tcp: u32,
    /// The packet's bytes that are still to be copied, and where they go in the buffer.
    pub from: u32,
    pub end: u32,
    pub to: u32,
    /// Places in the [`Client`].
    pub stream: u32,
    pub assembly: u32,
    _pad: u32,
}

/// The verdict that is being sought among the names of an address.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Matching {
    pub epoch: u64,
    pub question: RuleMatch,
    pub for_address: Verdict,
    pub best: Verdict,
    pub address: Address,
    pub pod: InterfaceIndex,
    pub now: u32,
    pub is_new: u16,
    pub is_dry_run: u16,
    pub has_expired: u32,
}

#[btf_map(name = "dns_reading")]
static DNS_READING: PerCpuArray<Reading, 1> = PerCpuArray::new();
/// The second is for dry runs, as in the workspace.
#[btf_map(name = "dns_matching")]
static DNS_MATCHING: PerCpuArray<Matching, 2> = PerCpuArray::new();

#[inline(always)]
pub fn reading() -> Option<&'static mut Reading> {
    super::table::own(&DNS_READING, 0)
}

#[inline(always)]
pub fn matching(is_dry_run: bool) -> Option<&'static mut Matching> {
    super::table::own(&DNS_MATCHING, is_dry_run.into())
}

pub struct InKernel;

impl Loop for InKernel {
    #[inline(always)]
    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        repeat(times, body);
    }
}

#[inline(always)]
fn zeroes<V: Pod>() -> &'static V {
    static ZEROES: Buffer = bytemuck::zeroed();
    const { assert!(size_of::<V>() <= size_of::<Buffer>()) };
    // SAFETY: there are enough of them, they are aligned, and any bytes are a valid `V`.
    unsafe { &*(&raw const ZEROES).cast() }
}

#[inline(always)]
fn whole(place: Place) -> Key<Place> {
    Key::new(8 * size_of::<Place>() as u32, place)
}

#[inline(always)]
fn get<V: Pod, const CAPACITY: usize>(
    trie: &LpmTrie<Place, V, CAPACITY>,
    key: &Key<Place>,
) -> Option<&'static mut V> {
    let (trie, key) = (core::ptr::from_ref(trie).cast_mut(), core::ptr::from_ref(key));
    // SAFETY: the key has the map's type, and a trie frees a node only after programs are done with it.
    unsafe { helpers::bpf_map_lookup_elem(trie.cast(), key.cast()).cast::<V>().as_mut() }
}

/// For the holder of the pod's lock. A value starts as zeroes, and stays until the pod's veth has gone.
#[inline(always)]
fn get_or_add<V: Pod, const CAPACITY: usize>(
    trie: &LpmTrie<Place, V, CAPACITY>,
    place: Place,
) -> Option<&'static mut V> {
    let key = whole(place);
    get(trie, &key).or_else(|| {
        trie.insert(&key, zeroes::<V>(), BPF_ANY.into()).ok()?;
        get(trie, &key)
    })
}

/// Runs `body` while no other CPU reads the pod's DNS. The kernel's own spin lock would forbid every helper.
#[inline(always)]
pub fn with_client(pod: InterfaceIndex, body: impl FnOnce(&mut Client) -> Option<()>) -> Option<()> {
    const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
    /// Tens of milliseconds. A hook cannot be preempted, so only a hypervisor can stop the holder for so long.
    const SPINS: u32 = 1 << 23;
    let client = DNS_CLIENTS.get_ptr_mut(pod).or_else(|| {
        let _ = DNS_CLIENTS.insert(pod, zeroes::<Client>(), BPF_NOEXIST.into());
        DNS_CLIENTS.get_ptr_mut(pod)
    })?;
    let mut is_locked = false;
    // SAFETY: the value stays while the program runs. Its first word is the lock, whose holder has it to itself.
    unsafe {
        let lock = client.cast::<u64>();
        repeat(SPINS, |_| {
            is_locked = lock.read_volatile() == 0 && atomic_cxchg::<u64, ORDER, ORDER>(lock, 0, 1).1;
            if is_locked { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        is_locked.then_some(())?;
        let outcome = body(&mut *client);
        core::hint::black_box(atomic_xchg::<u64, ORDER>(lock, 0));
        outcome
    }
}

/// For the holder of the pod's lock.
#[inline(always)]
pub fn buffer(place: Place) -> Option<&'static mut Buffer> {
    get_or_add(&DNS_BUFFERS, place)
}

/// Copies 1 to [`Buffer::CHUNK`] bytes of the packet.
#[inline(always)]
pub fn copy(skb: Skb, from: u32, length: u32, buffer: &mut Buffer, to: u32) -> bool {
    // The verifier must see these bounds.
    let length = core::hint::black_box(length.wrapping_sub(1)) % Buffer::CHUNK + 1;
    let to = index(to);
    if to > Buffer::CAPACITY as usize {
        return false;
    }
    // SAFETY: the buffer has room for a chunk after its capacity.
    unsafe {
        helpers::bpf_skb_load_bytes(skb.context(), from, buffer.bytes.as_mut_ptr().add(to).cast(), length)
            == 0
    }
}

/// Verdicts read these with no lock. Each access is to a single field, and a slot's link tells whether it has changed.
#[inline(always)]
pub fn bucket(place: Place, may_add: bool) -> Option<&'static mut Bucket> {
    if may_add { get_or_add(&DNS_ADDRESSES, place) } else { get(&DNS_ADDRESSES, &whole(place)) }
}

/// Only its term changes in place.
#[inline(always)]
pub fn name_at(place: Place) -> Option<&'static mut LearntName> {
    get(&DNS_NAMES, &whole(place))
}

#[inline(always)]
pub fn put_name(place: Place, name: &LearntName) -> bool {
    DNS_NAMES.insert(&whole(place), name, BPF_ANY.into()).is_ok()
}
