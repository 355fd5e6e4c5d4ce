//! tc filters and their qdisc, which we share with other programs below Linux 6.6.

pub mod filter;
pub mod place;
pub mod qdisc;
mod replay;
mod watch;

use bytemuck::{Pod, Zeroable};
use tidegate_common::InterfaceIndex;
pub use watch::Changes;

use crate::host::call::{self, Request};

/// `struct tcmsg`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Header {
    family: u32,
    interface: u32,
    handle: u32,
    parent: u32,
    /// Of a filter: its priority, then its protocol.
    info: u32,
}

impl Header {
    fn new(index: InterfaceIndex, parent: u32) -> Self {
        Self { interface: index.id, parent, ..Self::default() }
    }

    /// With the attributes that follow it.
    fn of(body: &[u8]) -> Option<(Self, &[u8])> {
        call::split(body)
    }

    fn request(self, kind: u16, flags: i32, attributes: &[u8]) -> Request {
        Request { kind, flags: flags as u16, body: [bytemuck::bytes_of(&self), attributes].concat() }
    }
}
