//! The programs that can be on an XDP hook. Most nodes need only the first, so the others load when they are wanted.

use anyhow::{Context, Result};
use aya::programs::Xdp;

use super::{Programs, programs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpProgram {
    SingleBuffer,
    /// A driver that supports it keeps its whole range of MTUs.
    MultiBuffer,
    /// It passes every frame.
    Idle,
}

impl XdpProgram {
    fn name(self) -> &'static str {
        match self {
            Self::SingleBuffer => "uplink_xdp",
            Self::MultiBuffer => "uplink_xdp_mb",
            Self::Idle => "uplink_xdp_idle",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::SingleBuffer, Self::MultiBuffer, Self::Idle].into_iter().find(|program| program.name() == name)
    }

    pub(super) fn is_loaded_on_demand(name: &str) -> bool {
        Self::named(name).is_some_and(|program| program != Self::SingleBuffer)
    }

    pub(super) fn among(self, programs: &mut Programs) -> Result<&mut Xdp> {
        let name = self.name();
        let program =
            programs.ebpf.program_mut(name).with_context(|| format!("the binary has no program {name}"))?;
        if program.fd().is_err() {
            programs::load(name, program)?;
        }
        Ok(program.try_into()?)
    }
}
