//! The maps of [`tidegate_common::upper`], and XDP's own about the same devices.

use aya_ebpf::btf_maps::{Array, LpmTrie, PerCpuArray};
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use tidegate_common::upper::{End, Selector, Station, Upper};
use tidegate_common::{InterfaceIndex, maps};

use super::maps::Hash;

// A trie takes no memory while it is empty.
#[btf_map(name = "upper_devices")]
pub static UPPER_DEVICES: LpmTrie<InterfaceIndex, Upper, { maps::UPPER_DEVICES.capacity }> = LpmTrie::new();
#[btf_map(name = "arrivals")]
pub static ARRIVALS: Hash<Selector, End, { maps::ARRIVALS.capacity }> = Hash::new();
#[btf_map(name = "tunnel_ends")]
pub static TUNNEL_ENDS: LpmTrie<Station, End, { maps::TUNNEL_ENDS.capacity }> = LpmTrie::new();
/// The second until which `tunnel_ends` counts. Without an agent, nothing follows the FDBs.
#[btf_map(name = "fdb_lease")]
pub static FDB_LEASE: Array<u32, { maps::FDB_LEASE.capacity }> = Array::new();

/// All that a frame needs on its way from a route's device to the wire.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Descent {
    /// As in [`CachedRoute`](super::maps::CachedRoute).
    pub check: u64,
    pub since: u32,
    /// The longest packet that is known to fit.
    pub longest: u32,
    /// The NIC or bond that sends it.
    pub nic: InterfaceIndex,
    pub nic_flags: u32,
    /// As it lies in the frame, or 0.
    pub vlan_tag: u32,
    /// Of the tunnel's own frame.
    pub macs: [u32; 3],
    /// With both of its ends, if the device is a tunnel.
    pub tunnel: Upper,
}

const WORDS: usize = size_of::<Descent>() / 8;

#[btf_map(name = "exit_cache")]
static EXIT_CACHE: Array<[u64; WORDS], { maps::EXIT_CACHE.capacity }> = Array::new();

/// What this CPU has noted about the frame at hand.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Notes {
    pub descent: Descent,
    /// The bytes that were taken off the frame, and those that an Ethernet header has replaced since.
    pub skipped: u32,
    pub covered: [u16; 7],
    _pad: [u16; 3],
}

#[btf_map(name = "xdp_notes")]
static NOTES: PerCpuArray<Notes, { maps::XDP_NOTES.capacity }> = PerCpuArray::new();

#[inline(always)]
pub fn notes() -> Option<&'static mut Notes> {
    // SAFETY: the value is this CPU's own, and network hooks do not interrupt each other.
    NOTES.get_ptr_mut(0).map(|notes| unsafe { &mut *notes })
}

#[inline(always)]
fn cached(hash: u64) -> Option<*mut u64> {
    EXIT_CACHE
        .get_ptr_mut((hash >> (u64::BITS - maps::EXIT_CACHE.capacity.ilog2())) as u32)
        .map(<*mut _>::cast)
}

impl Descent {
    /// Returns whether this is now the whole entry for that hash. Its words then add up to the hash.
    #[inline(always)]
    pub fn recall(&mut self, hash: u64) -> bool {
        let Some(entry) = cached(hash) else { return false };
        let mut sum = 0_u64;
        for (place, word) in bytemuck::cast_mut::<_, [u64; WORDS]>(self).iter_mut().enumerate() {
            // SAFETY: the entry has that many words. Each is read once, so that what is checked is what is used.
            *word = unsafe { entry.add(place).read_volatile() };
            sum = sum.wrapping_add(*word);
        }
        sum == hash
    }

    #[inline(always)]
    pub fn store(&mut self, hash: u64) {
        self.check = 0;
        self.check = bytemuck::cast_ref::<_, [u64; WORDS]>(self)
            .iter()
            .fold(hash, |rest, word| rest.wrapping_sub(*word));
        if let Some(entry) = cached(hash) {
            // SAFETY: the entry has the size and alignment, and its readers allow for a torn one.
            unsafe { entry.cast::<Self>().write(*self) };
        }
    }
}
