//! Loads the embedded programs over the pinned maps.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use aya::programs::{ProgramInfo, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use aya_log::{EbpfLogger, Level};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate_common::Settings;

use super::{map_names, preflight};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dataplane.o"));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    UplinkXdp,
    UplinkIngress,
    UplinkEgress,
    FromPod,
    ToPod,
}

impl Program {
    pub const ALL: [Self; 5] =
        [Self::UplinkXdp, Self::UplinkIngress, Self::UplinkEgress, Self::FromPod, Self::ToPod];

    pub fn name(self) -> &'static str {
        match self {
            Self::UplinkXdp => "uplink_xdp",
            Self::UplinkIngress => "uplink_ingress",
            Self::UplinkEgress => "uplink_egress",
            Self::FromPod => "from_pod",
            Self::ToPod => "to_pod",
        }
    }
}

pub struct Programs(Ebpf);

impl Programs {
    /// Uses the maps that are pinned in `pin_dir`, and pins those that are missing.
    pub fn load(pin_dir: &Path, settings: &Settings, debug_events: bool) -> Result<Self> {
        preflight::check_privileges()?;
        preflight::check_kernel()?;
        preflight::prepare_pin_dir(pin_dir)?;

        let log_level = if debug_events { Level::Debug as u8 } else { 0 };
        let verifier_log = match std::env::var_os("TIDEGATE_VERIFIER_LOG") {
            Some(_) => VerifierLogLevel::DEBUG,
            None => VerifierLogLevel::STATS,
        };
        let mut loader = EbpfLoader::new();
        loader
            // The programs read no kernel structure, so they need none of the kernel's own BTF.
            .btf(None)
            .verifier_log_level(verifier_log)
            .override_global("SETTINGS", bytemuck::bytes_of(settings), true)
            .override_global(aya_log::LEVEL, &log_level, true);
        for name in map_names() {
            loader.map_pin_path(name, pin_dir.join(name));
        }
        let loaded = loader
            .load(OBJECT)
            .context("cannot create the maps: check that memory and its limit leave room")?;

        let mut programs = Self(loaded);
        for program in Program::ALL {
            let outcome = match program {
                Program::UplinkXdp => programs.xdp()?.load(),
                _ => programs.tc(program)?.load(),
            };
            outcome.with_context(|| {
                format!(
                    "the kernel refused the program {}: if another version of Tidegate pinned {}, run \
                     `tidegate cleanup`; otherwise report this with the kernel's version",
                    program.name(),
                    pin_dir.display()
                )
            })?;
        }
        Ok(programs)
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self.find(Program::UplinkXdp)?.try_into()?)
    }

    pub fn tc(&mut self, program: Program) -> Result<&mut SchedClassifier> {
        Ok(self.find(program)?.try_into()?)
    }

    pub fn info(&mut self, program: Program) -> Result<ProgramInfo> {
        Ok(self.find(program)?.info()?)
    }

    fn find(&mut self, program: Program) -> Result<&mut aya::programs::Program> {
        self.0
            .program_mut(program.name())
            .with_context(|| format!("the binary has no program {}", program.name()))
    }

    /// Work for a thread of its own: it copies the programs' debug events to the log.
    pub fn relay_debug_events(&mut self) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let mut events = EbpfLogger::init(&mut self.0)?;
        Ok(move || {
            loop {
                match poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE) {
                    Ok(_) | Err(Errno::EINTR) => events.flush(),
                    Err(error) => return Err(error).context("cannot wait for debug events"),
                }
            }
        })
    }
}
