//! The maps of [`tidegate_common::dsr`].

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie};
use aya_ebpf::macros::btf_map;
use tidegate_common::dsr::{Bucket, Page, State};
use tidegate_common::{Address, Present, maps};

use super::maps::longest_match;

#[btf_map(name = "dsr_state")]
static STATE: Array<State, 1> = Array::new();
// A trie takes no memory while it is empty.
#[btf_map(name = "dsr_nodes")]
static NODES: LpmTrie<Address, Present, { maps::DSR_NODES.capacity }> = LpmTrie::new();
#[btf_map(name = "dsr_flows")]
static FLOWS: HashMap<u32, Page, { maps::DSR_FLOWS.capacity }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

// SAFETY: nothing else has the name or the section, of which the loader makes a map.
#[unsafe(link_section = ".data.dsr")]
#[unsafe(no_mangle)]
static mut DSR_IS_ON: u32 = 0;

/// The loader's copy of [`State::is_on`], which takes no lookup.
#[inline(always)]
pub fn is_on() -> bool {
    // SAFETY: it is a static. The read is volatile because the agent writes it.
    unsafe { (&raw const DSR_IS_ON).read_volatile() != 0 }
}

/// [`Address::NONE`] if this node cannot send for that family.
#[inline(always)]
pub fn own_address(is_ipv6: bool) -> Option<&'static Address> {
    STATE.get(0).map(|state| if is_ipv6 { &state.ipv6 } else { &state.ipv4 })
}

#[inline(always)]
pub fn is_node(address: &Address) -> bool {
    STATE.get(0).is_some_and(|state| state.may_be_node(address)) && is_listed(address)
}

#[inline(never)]
fn is_listed(address: &Address) -> bool {
    longest_match(&NODES, *address).is_some()
}

/// Each access is to a single field, and a choice's hash tells whether another CPU has replaced it.
#[inline(always)]
pub fn bucket(hash: u64) -> Option<&'static mut Bucket> {
    let page = FLOWS.get_ptr_mut((hash >> (u64::BITS - Page::COUNT.ilog2())) as u32)?;
    // The verifier follows the bounds of a product, and not those of a remainder.
    let place = ((hash >> 32 & 0xffff) as usize * Page::BUCKETS) >> 16;
    // SAFETY: the agent never deletes a page, and any bytes are a valid one.
    unsafe { (*page).buckets.get_mut(place) }
}
