//! What the programs need of a kernel. Each feature is probed, since distributions backport: RHEL 9 calls itself
//! 5.14.

use anyhow::Result;
use aya::maps::MapType;
use aya::programs::ProgramType::{SchedClassifier, Xdp};
use aya::sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported};

const MAPS: [MapType; 7] = [
    MapType::Array,
    MapType::Hash,
    MapType::LpmTrie,
    MapType::LruHash,
    MapType::PerCpuArray,
    MapType::PerCpuHash,
    MapType::RingBuf,
];

/// The newest, of Linux 5.18, came with multi-buffer XDP, and after compare-and-swap and the batch calls.
const XDP_HELPERS: &[BpfHelper] = &[
    BpfHelper::BPF_FUNC_xdp_adjust_head,
    BpfHelper::BPF_FUNC_xdp_adjust_tail,
    BpfHelper::BPF_FUNC_xdp_get_buff_len,
];

const TC_HELPERS: &[BpfHelper] = &[
    BpfHelper::BPF_FUNC_check_mtu,
    BpfHelper::BPF_FUNC_clone_redirect,
    BpfHelper::BPF_FUNC_csum_update,
    BpfHelper::BPF_FUNC_fib_lookup,
    BpfHelper::BPF_FUNC_get_prandom_u32,
    BpfHelper::BPF_FUNC_jiffies64,
    BpfHelper::BPF_FUNC_ktime_get_coarse_ns,
    BpfHelper::BPF_FUNC_l4_csum_replace,
    BpfHelper::BPF_FUNC_loop,
    BpfHelper::BPF_FUNC_map_delete_elem,
    BpfHelper::BPF_FUNC_map_lookup_elem,
    BpfHelper::BPF_FUNC_map_update_elem,
    BpfHelper::BPF_FUNC_redirect,
    BpfHelper::BPF_FUNC_redirect_neigh,
    BpfHelper::BPF_FUNC_redirect_peer,
    BpfHelper::BPF_FUNC_ringbuf_discard,
    BpfHelper::BPF_FUNC_ringbuf_reserve,
    BpfHelper::BPF_FUNC_ringbuf_submit,
    BpfHelper::BPF_FUNC_sk_lookup_tcp,
    BpfHelper::BPF_FUNC_sk_lookup_udp,
    BpfHelper::BPF_FUNC_sk_release,
    BpfHelper::BPF_FUNC_skb_adjust_room,
    BpfHelper::BPF_FUNC_skb_change_head,
    BpfHelper::BPF_FUNC_skb_change_tail,
    BpfHelper::BPF_FUNC_skb_change_type,
    BpfHelper::BPF_FUNC_skb_load_bytes,
    BpfHelper::BPF_FUNC_skb_set_tunnel_key,
    BpfHelper::BPF_FUNC_skb_store_bytes,
];

/// The features that this kernel lacks.
pub(super) fn missing() -> Result<Vec<String>> {
    let mut missing = Vec::new();
    for (kind, name, helpers) in
        [(SchedClassifier, "tc programs", TC_HELPERS), (Xdp, "XDP programs", XDP_HELPERS)]
    {
        if !is_program_supported(kind)? {
            missing.push(name.into());
            continue;
        }
        for &helper in helpers {
            if !is_helper_supported(kind, helper)? {
                missing.push(format!("{helper:?}").replace("BPF_FUNC", "the helper bpf"));
            }
        }
    }
    for kind in MAPS {
        if !is_map_supported(kind)? {
            missing.push(format!("maps of type {kind:?}"));
        }
    }
    Ok(missing)
}

#[test]
fn every_helper_and_map_of_the_programs_is_asked_for() {
    const CALL: u8 = 0x85;
    let object = aya_obj::Object::parse(crate::bpf::object::OBJECT).unwrap();
    // The programs do without it on a kernel that has no IPsec.
    let optional = [BpfHelper::BPF_FUNC_skb_get_xfrm_state];
    let known = Vec::from_iter(TC_HELPERS.iter().chain(XDP_HELPERS).chain(&optional).map(|&it| it as i32));
    let instructions = object.functions.values().flat_map(|function| &function.instructions);
    let helpers = instructions.filter(|it| it.code == CALL && it.src_reg() == 0).map(|it| it.imm);
    let used = std::collections::BTreeSet::from_iter(helpers);
    assert!(used.contains(&(BpfHelper::BPF_FUNC_loop as i32)));
    assert_eq!(Vec::from_iter(used.iter().filter(|number| !known.contains(number))), [&0; 0]);
    for (name, map) in &object.maps {
        assert!(MAPS.iter().any(|&kind| kind as u32 == map.map_type()), "{name}");
    }
}
