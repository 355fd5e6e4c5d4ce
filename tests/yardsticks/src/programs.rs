//! `tidegate_packets::Yardsticks` says what each is for.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::btf_maps::{Array, HashMap, PerCpuArray, ProgramArray};
use aya_ebpf::macros::{btf_map, classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use tidegate_common::{Address, Flow, FlowKey, Tuple, protocol, side};

use crate::kernel::{hand_over, redirect, step, with_frame};

type Frame = [u64; 8];

#[btf_map(name = "frames")]
static FRAMES: Array<Frame, { 1 << 14 }> = Array::new();
#[btf_map(name = "frame_count")]
static FRAME_COUNT: Array<u64, 1> = Array::new();
#[btf_map(name = "fed")]
static FED: PerCpuArray<u64, 1> = PerCpuArray::new();
#[btf_map(name = "fed_xdp")]
static FED_XDP: ProgramArray<1> = ProgramArray::new();
#[btf_map(name = "fed_tc")]
static FED_TC: ProgramArray<1> = ProgramArray::new();
/// The two MAC addresses, and the device.
#[btf_map(name = "next_hop")]
static NEXT_HOP: Array<[u32; 4], 1> = Array::new();
#[btf_map(name = "sink_port")]
static SINK_PORT: Array<u64, 1> = Array::new();
#[btf_map(name = "sunk")]
static SUNK: PerCpuArray<u64, 1> = PerCpuArray::new();
/// The loader can put a node's own table in its place.
#[btf_map(name = "flows")]
static FLOWS: HashMap<FlowKey, Flow, 1, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[inline(always)]
fn write_next_frame(start: usize, end: usize) -> Option<()> {
    let next = FRAMES.get(step(&FED).checked_rem(*FRAME_COUNT.get(0)?)? as u32)?;
    with_frame(start, end, |frame| *frame = *next)
}

#[xdp]
pub fn feed_xdp(context: XdpContext) -> u32 {
    if write_next_frame(context.data(), context.data_end()).is_some() {
        hand_over(&context, &FED_XDP);
    }
    XDP_ABORTED
}

#[classifier]
pub fn feed_tc(context: TcContext) -> i32 {
    if write_next_frame(context.data(), context.data_end()).is_some() {
        hand_over(&context, &FED_TC);
    }
    TC_ACT_SHOT
}

#[xdp]
pub fn idle_xdp(_: XdpContext) -> u32 {
    XDP_PASS
}

#[classifier]
pub fn idle_tc(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

#[xdp]
pub fn look_up(context: XdpContext) -> u32 {
    let is_known = |frame: &mut [u16; 19]| parse(frame).is_some_and(|key| FLOWS.get_ptr(key).is_some());
    if with_frame(context.data(), context.data_end(), is_known) == Some(true) { XDP_TX } else { XDP_PASS }
}

/// Ethernet, IPv4 with no options and no fragment, and the ports of TCP or UDP.
#[inline(always)]
fn parse(frame: &[u16; 19]) -> Option<FlowKey> {
    let ([version, _], [_, protocol]) = (frame[7].to_ne_bytes(), frame[11].to_ne_bytes());
    let address = |at: usize| Address::from_v4_word(bytemuck::cast([frame[at], frame[at + 1]]));
    let port = |at: usize| u16::from_be(frame[at]).into();
    let is_plain =
        u16::from_be(frame[6]) == 0x0800 && version == 0x45 && u16::from_be(frame[10]) & 0x3fff == 0;
    (is_plain && matches!(protocol, protocol::TCP | protocol::UDP)).then(|| FlowKey {
        tuple: Tuple {
            source: address(13),
            destination: address(15),
            source_port: port(17),
            destination_port: port(18),
        },
        protocol,
        side: side::IN,
        _pad: [0; 2],
    })
}

#[xdp]
pub fn forward(context: XdpContext) -> u32 {
    let Some(&[macs @ .., device]) = NEXT_HOP.get(0) else { return XDP_ABORTED };
    if with_frame(context.data(), context.data_end(), |frame| *frame = macs).is_none() {
        return XDP_ABORTED;
    }
    if device == context.ingress_ifindex() as u32 { XDP_TX } else { redirect(device) }
}

#[inline(always)]
fn sinks(start: usize, end: usize) -> bool {
    let port = with_frame(start, end, |frame: &mut [u16; 19]| u64::from(u16::from_be(frame[18])));
    let is_awaited = port.is_some() && port == SINK_PORT.get(0).copied();
    if is_awaited {
        step(&SUNK);
    }
    is_awaited
}

#[xdp]
pub fn sink_xdp(context: XdpContext) -> u32 {
    if sinks(context.data(), context.data_end()) { XDP_DROP } else { XDP_PASS }
}

#[classifier]
pub fn sink_tc(context: TcContext) -> i32 {
    if sinks(context.data(), context.data_end()) { TC_ACT_SHOT } else { TC_ACT_UNSPEC }
}
