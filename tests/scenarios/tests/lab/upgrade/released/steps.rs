//! Kills an agent at an exact step of a change of layout, by looking at the pins at each of its system calls.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use aya::programs::links::{FdLink, PinnedLink};
use nix::sys::ptrace;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use tidegate::bpf::RawMap;
use tidegate_lab::Agent;

use crate::upgrade::start;

const DEADLINE: Duration = Duration::from_secs(120);
/// The entries that `flows` must have gained or lost before a kill in the move. That is a small part of them.
const MOVED_ENTRIES: usize = 100;
/// Counting them takes too long to do it at every system call.
const STOPS_PER_COUNT: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    One,
    Two,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    MapsPinned,
    SomeHooksSwapped,
    AllHooksSwapped,
    FlowsMoving,
    Done,
}

impl Step {
    pub const ALL: [Self; 5] =
        [Self::MapsPinned, Self::SomeHooksSwapped, Self::AllHooksSwapped, Self::FlowsMoving, Self::Done];
}

impl Layout {
    pub fn flags(self) -> &'static [&'static str] {
        if self == Self::One { &["--map-layout", "1"] } else { &[] }
    }

    fn tables(self) -> &'static [&'static str] {
        if self == Self::One { &["flows", "flows_pending"] } else { &["flow_table"] }
    }

    fn is_pinned(self, pin_dir: &Path) -> bool {
        self.tables().iter().all(|name| pin_dir.join(name).exists())
    }

    fn is_recorded(self, pin_dir: &Path) -> bool {
        let number = if self == Self::One { "1" } else { "2" };
        fs::read_link(pin_dir.join("layout")).is_ok_and(|found| found == Path::new(number))
    }

    pub fn is_complete(self, pin_dir: &Path) -> bool {
        let has_leftovers = || Self::One.tables().iter().any(|name| pin_dir.join(name).exists());
        self.is_pinned(pin_dir) && self.is_recorded(pin_dir) && (self == Self::One || !has_leftovers())
    }
}

/// The program of each link.
fn programs(pin_dir: &Path) -> Result<BTreeMap<PathBuf, u32>> {
    let mut programs = BTreeMap::new();
    for entry in fs::read_dir(pin_dir.join("links"))? {
        let pin = entry?.path();
        let link = FdLink::from(PinnedLink::from_pin(&pin).context("tc links need Linux 6.6")?);
        programs.insert(pin, link.info()?.program_id());
    }
    Ok(programs)
}

/// Starts an agent that heads for `layout`, and kills it at `step`.
pub fn run_until(agent: &mut Agent, layout: Layout, step: Step) -> Result<()> {
    agent.kill();
    let pin_dir = &agent.pin_dir.clone();
    let before = programs(pin_dir)?;
    let swapped = || anyhow::Ok(programs(pin_dir)?.iter().filter(|&(pin, id)| before[pin] != *id).count());
    let (mut stops, mut unmoved) = (0, None);
    start(agent, layout.flags())?;
    let reached = trace(agent, || {
        if !layout.is_pinned(pin_dir) {
            return Ok(false);
        }
        if layout.is_complete(pin_dir) {
            ensure!(step == Step::Done, "the agent has gone past that step");
            return Ok(true);
        }
        Ok(match step {
            Step::MapsPinned => true,
            Step::SomeHooksSwapped => swapped()? >= before.len() / 2,
            Step::AllHooksSwapped => swapped()? == before.len(),
            Step::FlowsMoving if swapped()? < before.len() => false,
            Step::FlowsMoving => {
                stops += 1;
                stops % STOPS_PER_COUNT == 1 && {
                    let entries = RawMap::open(&pin_dir.join("flows"))?.count()?;
                    Layout::Two.is_recorded(pin_dir)
                        && entries.abs_diff(*unmoved.get_or_insert(entries)) >= MOVED_ENTRIES
                }
            }
            Step::Done => false,
        })
    });
    agent.kill();
    reached
}

/// Leaves the agent's main thread, which writes the pins, stopped at the first system call where `is_there`.
fn trace(agent: &Agent, mut is_there: impl FnMut() -> Result<bool>) -> Result<()> {
    let (thread, started) = (Pid::from_raw(agent.process_id()?.try_into()?), Instant::now());
    ptrace::seize(thread, ptrace::Options::PTRACE_O_TRACESYSGOOD)?;
    ptrace::interrupt(thread)?;
    while started.elapsed() < DEADLINE {
        let signal = match waitpid(thread, None)? {
            WaitStatus::PtraceSyscall(_) if is_there()? => return Ok(()),
            WaitStatus::PtraceSyscall(_) | WaitStatus::PtraceEvent(..) => None,
            WaitStatus::Stopped(_, signal) => Some(signal),
            ended => bail!("the agent has ended: {ended:?}"),
        };
        ptrace::syscall(thread, signal)?;
    }
    bail!("the agent does not get that far")
}
