//! `tidegate_packets::Yardsticks` says what each is for.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::btf_maps::{Array, HashMap, PerCpuArray, ProgramArray};
use aya_ebpf::macros::{btf_map, classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

use crate::kernel::{hand_over, overwrite, redirect, step, with_frame};

type Frame = [u64; 8];
/// As far as the flags of TCP.
type Headers = [u16; 24];
/// The addresses, the ports and the protocol.
type Tuple = [u16; 8];

const TCP: u8 = 6;
const UDP: u8 = 17;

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
/// A destination port, a source port, and whether to keep headers.
#[btf_map(name = "sink")]
static SINK: Array<[u16; 4], 1> = Array::new();
/// By the packet's identification.
#[btf_map(name = "kept")]
static KEPT: Array<Headers, { 1 << 14 }> = Array::new();
#[btf_map(name = "sunk")]
static SUNK: PerCpuArray<u64, 1> = PerCpuArray::new();
#[btf_map(name = "seen")]
static SEEN: HashMap<Tuple, u64, { 1 << 15 }, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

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
    let Some(tuple) = with_frame(context.data(), context.data_end(), |frame| parse(frame)).flatten() else {
        return XDP_PASS;
    };
    if SEEN.get_ptr(tuple).is_some() {
        return XDP_TX;
    }
    SEEN.insert(tuple, 0, 0).map_or(XDP_ABORTED, |()| XDP_PASS)
}

/// Ethernet, IPv4 with no options and no fragment, and the ports of TCP or UDP.
#[inline(always)]
fn parse(frame: &[u16; 19]) -> Option<Tuple> {
    let ([version, _], [_, protocol]) = (frame[7].to_ne_bytes(), frame[11].to_ne_bytes());
    let is_plain =
        u16::from_be(frame[6]) == 0x0800 && version == 0x45 && u16::from_be(frame[10]) & 0x3fff == 0;
    let [.., a, b, c, d, e, f] = *frame;
    (is_plain && matches!(protocol, TCP | UDP)).then(|| [a, b, c, d, e, f, protocol.into(), 0])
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
    let Some(&[destination, source, keeps, _]) = SINK.get(0) else { return false };
    let take = |headers: &mut Headers| {
        if u16::from_be(headers[18]) != destination && u16::from_be(headers[17]) != source {
            return false;
        }
        if keeps != 0 {
            overwrite(&KEPT, u16::from_be(headers[9]).into(), *headers);
        }
        step(&SUNK);
        true
    };
    with_frame(start, end, take) == Some(true)
}

#[xdp]
pub fn sink_xdp(context: XdpContext) -> u32 {
    if sinks(context.data(), context.data_end()) { XDP_DROP } else { XDP_PASS }
}

#[classifier]
pub fn sink_tc(context: TcContext) -> i32 {
    if sinks(context.data(), context.data_end()) { TC_ACT_SHOT } else { TC_ACT_UNSPEC }
}
