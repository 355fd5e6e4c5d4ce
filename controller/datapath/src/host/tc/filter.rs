//! Reads and writes tc filters.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::libc::{
    ETH_P_ALL, NLM_F_CREATE, NLM_F_DUMP, RTM_DELTFILTER, RTM_GETTFILTER, RTM_NEWTFILTER, TCA_KIND,
    TCA_OPTIONS,
};
use tidegate_common::InterfaceIndex;

use super::Header;
use crate::host::call::{self, Request, attribute, find, find_text, find_u32, text_attribute};

// From linux/rtnetlink.h and linux/pkt_cls.h.
const TCA_CHAIN: u16 = 11;
pub(super) const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
pub(super) const TCA_BPF_ID: u16 = 11;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

/// The second lets our filter move ahead within its priority.
pub(super) const OUR_HANDLES: [u32; 2] =
    [u16::from_be_bytes(*b"tg") as u32, u16::from_be_bytes(*b"tG") as u32];
const ANY_PROTOCOL: u16 = (ETH_P_ALL as u16).to_be();

/// A filter's parent. An ingress qdisc treats all three as its one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Side {
    Ingress = 0xffff_fff2,
    Egress = 0xffff_fff3,
    /// `parent ffff:`, which clsact refuses.
    Only = 0xffff_0000,
}

#[derive(Clone, Debug)]
pub struct Filter {
    pub(crate) kind: String,
    pub(super) chain: u32,
    pub(super) priority: u16,
    /// In network order.
    pub(super) protocol: u16,
    /// 0 for the heading that comes before the filters of a priority.
    pub(crate) handle: u32,
    pub(super) options: Vec<u8>,
}

/// In the order in which they run, with headings.
pub fn list(index: InterfaceIndex, side: Side) -> io::Result<Vec<Filter>> {
    let answers = call::route(&Header::new(index, side as u32).request(RTM_GETTFILTER, NLM_F_DUMP, &[]))?;
    Ok(answers.iter().filter_map(|body| Filter::parse(body)).collect())
}

impl Filter {
    fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = Header::of(body)?;
        Some(Self {
            kind: find_text(attributes, TCA_KIND)?.into(),
            chain: find_u32(attributes, TCA_CHAIN).unwrap_or(0),
            priority: (header.info >> 16) as u16,
            protocol: header.info as u16,
            handle: header.handle,
            options: find(attributes, TCA_OPTIONS).unwrap_or_default().into(),
        })
    }

    pub(super) fn ours(priority: u16, handle: u32) -> Self {
        Self { kind: "bpf".into(), chain: 0, priority, protocol: ANY_PROTOCOL, handle, options: Vec::new() }
    }

    pub(super) fn running(self, name: &str, program: BorrowedFd) -> Self {
        let options = [
            attribute(TCA_BPF_FD, program.as_raw_fd().to_ne_bytes()),
            text_attribute(TCA_BPF_NAME, name),
            attribute(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
        ];
        Self { options: options.concat(), ..self }
    }

    pub(super) fn is_ours(&self) -> bool {
        self.chain == 0 && self.can_share_priority() && OUR_HANDLES.contains(&self.handle)
    }

    pub(crate) fn program_id(&self) -> Option<u32> {
        find_u32(&self.options, TCA_BPF_ID).filter(|_| self.kind == "bpf")
    }

    pub fn is_foreign(&self) -> bool {
        self.handle != 0 && !self.is_ours()
    }

    /// The filters of one priority have one kind and one protocol.
    pub(super) fn can_share_priority(&self) -> bool {
        self.kind == "bpf" && self.protocol == ANY_PROTOCOL
    }

    /// It takes the place of one with the same priority and handle.
    pub(super) fn add(&self, index: InterfaceIndex, side: Side) -> Request {
        let attributes = [text_attribute(TCA_KIND, &self.kind), attribute(TCA_OPTIONS, &self.options)];
        self.header(index, side).request(RTM_NEWTFILTER, NLM_F_CREATE, &attributes.concat())
    }

    pub(super) fn delete(&self, index: InterfaceIndex, side: Side) -> Request {
        self.header(index, side).request(RTM_DELTFILTER, 0, &text_attribute(TCA_KIND, &self.kind))
    }

    fn header(&self, index: InterfaceIndex, side: Side) -> Header {
        let info = u32::from(self.priority) << 16 | u32::from(self.protocol);
        Header { handle: self.handle, info, ..Header::new(index, side as u32) }
    }
}
