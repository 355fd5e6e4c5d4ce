//! Small kernel programs that feed frames to others at full speed, and that mark the least a job can cost.
//!
//! A repeated test run would see the frame that it has just rewritten. So a feeder writes the next frame of
//! a list, and hands it to the program by a tail call.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, PerCpuArray, ProgramArray};
use aya::programs::{ProgramFd, SchedClassifier, TcAttachType, TestRun, TestRunOptions, Xdp, XdpMode};
use aya::{Ebpf, EbpfLoader, Pod};
use nix::time::{ClockId, clock_gettime};
use tidegate_common::InterfaceIndex;

use crate::rig::{Arrival, action_of};
use crate::{Action, Hook};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/yardsticks.o"));

/// Shorter frames are padded.
const FRAME_BYTES: usize = 64;
/// How much of a frame a sink can keep.
const HEADER_BYTES: usize = 48;

/// Its hooks go when it is dropped.
pub struct Yardsticks {
    ebpf: Ebpf,
    first_frame: [u8; FRAME_BYTES],
}

impl Yardsticks {
    pub fn load() -> Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT)?;
        for (name, program) in ebpf.programs_mut() {
            match program {
                aya::programs::Program::Xdp(program) => program.load(),
                other => <&mut SchedClassifier>::try_from(other)?.load(),
            }
            .with_context(|| format!("the kernel refused {name}"))?;
        }
        Ok(Self { ebpf, first_frame: [0; FRAME_BYTES] })
    }

    /// The feeder goes through these, over and over.
    pub fn set_frames(&mut self, frames: &[Vec<u8>]) -> Result<()> {
        for (index, frame) in frames.iter().enumerate().rev() {
            ensure!(frame.len() <= FRAME_BYTES, "a frame of {} bytes is too long", frame.len());
            self.first_frame = [0; FRAME_BYTES];
            self.first_frame[..frame.len()].copy_from_slice(frame);
            self.set("frames", index as u32, self.first_frame)?;
        }
        self.set("frame_count", 0, frames.len() as u64)
    }

    /// A program for this hook that does nothing.
    pub fn idle(&self, hook: Hook) -> Result<ProgramFd> {
        self.descriptor(if hook == Hook::Xdp { "idle_xdp" } else { "idle_tc" })
    }

    /// What a single test run reports for that program.
    pub fn time_idle(&mut self, hook: Hook) -> Result<Duration> {
        let options = TestRunOptions { data_in: Some(&[0; FRAME_BYTES]), ..TestRunOptions::new() };
        let result = if hook == Hook::Xdp {
            self.xdp("idle_xdp")?.test_run(options)?
        } else {
            self.tc("idle_tc")?.test_run(options)?
        };
        Ok(result.duration)
    }

    /// An XDP program that only parses, and looks the flow up in a hash map. It sends what it has seen before.
    pub fn look_up(&self) -> Result<ProgramFd> {
        self.descriptor("look_up")
    }

    /// Attaches the XDP feeder to a device that is down. The kernel then keeps it in its dispatcher, which each
    /// run would otherwise rebuild, while a run on another CPU waits.
    pub fn park_feeder(&mut self, device: &str) -> Result<()> {
        self.xdp("feed_xdp")?.attach(device, XdpMode::Driver)?;
        Ok(())
    }

    /// Runs `program` on `count` frames. Returns the CPU time for all of them, and what became of the last.
    pub fn feed(&mut self, program: &ProgramFd, hook: Hook, count: u32) -> Result<(Duration, Action)> {
        let (arrival, frame) = (Arrival::at(hook), self.first_frame);
        let array = if arrival.is_xdp() { "fed_xdp" } else { "fed_tc" };
        ProgramArray::try_from(self.map(array)?)?.set(0, program, 0)?;
        let context = arrival.context(&frame, 0);
        let options = TestRunOptions {
            data_in: Some(&frame),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            repeat: count,
            ..TestRunOptions::new()
        };
        // The kernel's own figure is a mean in whole nanoseconds, and counts the time of other threads.
        let start = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?;
        let result = if arrival.is_xdp() {
            self.xdp("feed_xdp")?.test_run(options)?
        } else {
            self.tc("feed_tc")?.test_run(options)?
        };
        let time = Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)? - start);
        Ok((time, action_of(arrival.program, result.return_value)?))
    }

    /// Attaches a bare XDP forwarder, which only sets the MAC addresses: the destination, then the source.
    pub fn forward(&mut self, from: &str, to: InterfaceIndex, macs: [[u8; 6]; 2]) -> Result<()> {
        let [a, b, c]: [u32; 3] = bytemuck::cast(macs);
        self.set("next_hop", 0, [a, b, c, to.id])?;
        self.xdp("forward")?.attach(from, XdpMode::Driver)?;
        Ok(())
    }

    /// The sink counts and drops what arrives for the port `to`, or from the port `from`.
    pub fn sink_ports(&mut self, to: u16, from: u16) -> Result<()> {
        self.set("sink", 0, [to, from, 0, 0])
    }

    /// Attaches the sink in XDP.
    pub fn sink_frames(&mut self, device: &str) -> Result<()> {
        self.xdp("sink_xdp")?.attach(device, XdpMode::Driver)?;
        Ok(())
    }

    /// The same in tc, for what a network stack sent: a veth would copy each packet to show it to XDP.
    pub fn sink_packets(&mut self, device: &str) -> Result<()> {
        self.tc("sink_tc")?.attach(device, TcAttachType::Ingress)?;
        Ok(())
    }

    /// Whether the sink keeps headers for [`Self::kept`].
    pub fn keep_headers(&mut self, keeps: bool) -> Result<()> {
        let [to, from, ..]: [u16; 4] = Array::try_from(self.map("sink")?)?.get(&0, 0)?;
        self.set("sink", 0, [to, from, keeps.into(), 0])
    }

    /// The start of the last frame with this IPv4 identification, which must be under 16,384.
    pub fn kept(&mut self, identification: u16) -> Result<[u8; HEADER_BYTES]> {
        Ok(Array::try_from(self.map("kept")?)?.get(&identification.into(), 0)?)
    }

    pub fn sunk(&mut self) -> Result<u64> {
        Ok(PerCpuArray::<_, u64>::try_from(self.map("sunk")?)?.get(&0, 0)?.iter().sum())
    }

    fn set<V: Pod>(&mut self, map: &str, index: u32, value: V) -> Result<()> {
        Ok(Array::try_from(self.map(map)?)?.set(index, value, 0)?)
    }

    fn map(&mut self, name: &str) -> Result<&mut aya::maps::Map> {
        self.ebpf.map_mut(name).with_context(|| format!("no map {name}"))
    }

    fn descriptor(&self, name: &str) -> Result<ProgramFd> {
        Ok(self.ebpf.program(name).with_context(|| format!("no program {name}"))?.fd()?.try_clone()?)
    }

    fn xdp(&mut self, name: &str) -> Result<&mut Xdp> {
        Ok(self.ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
    }

    fn tc(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
    }
}
