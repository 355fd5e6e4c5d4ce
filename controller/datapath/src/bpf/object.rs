//! The embedded object file, and the programs in it.

use anyhow::{Context, Result};
use aya::programs::SchedClassifier;

pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dataplane-lean.o"));
/// With the source lines that the verifier's log quotes.
pub(super) static OBJECT_WITH_LINES: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dataplane-with-lines.o"));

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

/// The programs that can be on an XDP hook. A node needs one of them or none, so each loads on demand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpProgram {
    SingleBuffer,
    /// A driver that supports it keeps its whole range of MTUs.
    MultiBuffer,
    /// It passes every frame.
    Idle,
}

impl XdpProgram {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::SingleBuffer => "uplink_xdp",
            Self::MultiBuffer => "uplink_xdp_mb",
            Self::Idle => "uplink_xdp_idle",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::SingleBuffer, Self::MultiBuffer, Self::Idle].into_iter().find(|program| program.name() == name)
    }
}

pub(super) fn load(name: &str, program: &mut aya::programs::Program) -> Result<()> {
    let outcome = match program {
        aya::programs::Program::Xdp(xdp) => xdp.load(),
        other => <&mut SchedClassifier>::try_from(other)?.load(),
    };
    outcome.with_context(|| {
        format!("the kernel refused the program {name}: report this with the kernel's version")
    })
}

pub(super) fn no_such(kind: &str, name: &str) -> anyhow::Error {
    anyhow::anyhow!("the binary has no {kind} {name}")
}
