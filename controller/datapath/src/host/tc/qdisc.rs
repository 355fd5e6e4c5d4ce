//! A device has room for one of two qdiscs: `clsact`, or `ingress`, which has no egress side.

use std::io;

use anyhow::{Context, Result, ensure};
use nix::libc::{
    ENOENT, IFLA_IFNAME, IFLA_INFO_KIND, IFLA_LINKINFO, NLM_F_CREATE, NLM_F_ECHO, NLM_F_EXCL, RTM_DELLINK,
    RTM_DELQDISC, RTM_GETQDISC, RTM_NEWLINK, RTM_NEWQDISC, TCA_KIND,
};
use nix::net::if_::if_nametoindex;
use tidegate_common::InterfaceIndex;

use super::Header;
use super::filter::{self, Filter, Side};
use super::place::{self, USUAL_PRIORITY};
use super::replay::Replay;
use crate::host::call::{self, Request, attribute, find, find_text, link_request, text_attribute};

// From linux/pkt_sched.h and linux/rtnetlink.h.
const TC_H_INGRESS: u32 = 0xffff_fff1;
const HANDLE: u32 = 0xffff_0000;
const TCA_INGRESS_BLOCK: u16 = 13;

/// A veth that is never up, on which filters are tried.
const TRIAL_DEVICE: &str = "tidegate-trial";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Qdisc {
    Clsact,
    Ingress,
}

impl Qdisc {
    pub fn of(index: InterfaceIndex) -> io::Result<Option<Self>> {
        let kind = |attributes: Vec<u8>| match find_text(&attributes, TCA_KIND) {
            Some("clsact") => Some(Self::Clsact),
            Some("ingress") => Some(Self::Ingress),
            _ => None,
        };
        Ok(describe(index)?.and_then(kind))
    }

    fn ingress_side(self) -> Side {
        if self == Self::Clsact { Side::Ingress } else { Side::Only }
    }

    fn request(self, index: InterfaceIndex) -> Request {
        let kind = text_attribute(TCA_KIND, if self == Self::Clsact { "clsact" } else { "ingress" });
        let header = Header { handle: HANDLE, ..Header::new(index, TC_H_INGRESS) };
        header.request(RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &kind)
    }
}

/// The qdisc's netlink attributes.
fn describe(index: InterfaceIndex) -> io::Result<Option<Vec<u8>>> {
    match call::route(&Header::new(index, TC_H_INGRESS).request(RTM_GETQDISC, NLM_F_ECHO, &[])) {
        Err(error) if error.raw_os_error() == Some(ENOENT) => Ok(None),
        answers => Ok(answers?.first().and_then(|body| Some(Header::of(body)?.1.into()))),
    }
}

/// Fails if there is either qdisc.
pub(crate) fn add_clsact(index: InterfaceIndex) -> io::Result<()> {
    call::route(&Qdisc::Clsact.request(index)).map(drop)
}

pub(crate) fn delete(index: InterfaceIndex) -> io::Result<()> {
    call::route(&deletion(index)).map(drop)
}

fn deletion(index: InterfaceIndex) -> Request {
    Header::new(index, TC_H_INGRESS).request(RTM_DELQDISC, 0, &[])
}

/// Replaces an ingress qdisc by clsact, with the same filters. Returns whether their priorities were raised to let
/// ours go first.
pub(crate) fn widen(index: InterfaceIndex) -> Result<bool> {
    let shift = if place::rival(&filter::list(index, Side::Ingress)?).is_some() { USUAL_PRIORITY } else { 0 };
    Ok(swap(index, (Qdisc::Ingress, Qdisc::Clsact), shift as i16)? && shift != 0)
}

/// Undoes [`widen`], unless something else has come to use the egress side.
pub(crate) fn narrow(index: InterfaceIndex, was_shifted: bool) -> Result<()> {
    if Qdisc::of(index)? == Some(Qdisc::Clsact)
        && !filter::list(index, Side::Egress)?.iter().any(Filter::is_foreign)
    {
        swap(index, (Qdisc::Clsact, Qdisc::Ingress), if was_shifted { -(USUAL_PRIORITY as i16) } else { 0 })?;
    }
    Ok(())
}

/// Fails if [`widen`] would, as far as that shows without a trial. It changes nothing.
pub fn check_widening(index: InterfaceIndex) -> Result<()> {
    read(index).map(drop)
}

fn read(index: InterfaceIndex) -> Result<Replay> {
    let is_shared = describe(index)?.is_some_and(|attributes| find(&attributes, TCA_INGRESS_BLOCK).is_some());
    ensure!(!is_shared, "its filters are a block that other devices may share");
    Replay::of(&filter::list(index, Side::Ingress)?)
}

/// Returns whether the shift was made.
fn swap(index: InterfaceIndex, (old, new): (Qdisc, Qdisc), shift: i16) -> Result<bool> {
    let mut replay = read(index)?;
    let is_shifted = replay.shift(shift);
    // Its copies also keep the actions alive while the device has no qdisc.
    let _trial = (!replay.filters.is_empty()).then(|| Trial::of(&replay, new)).transpose()?;
    let replace = |qdisc: Qdisc, replay: &Replay| {
        let qdiscs = [deletion(index), qdisc.request(index)];
        call::route_batch(&Vec::from_iter(
            qdiscs.into_iter().chain(replay.requests(index, qdisc.ingress_side())),
        ))
    };
    if let Err(error) = replace(new, &replay) {
        replay.shift(if is_shifted { -shift } else { 0 });
        replace(old, &replay).with_context(|| format!("some of its filters were lost ({error})"))?;
        return Err(error).context("the device refuses a copy of its filters");
    }
    Ok(is_shifted)
}

/// Dropping it deletes the device.
struct Trial;

impl Trial {
    fn of(replay: &Replay, qdisc: Qdisc) -> Result<Self> {
        // An agent that was killed may have left one.
        Self::delete();
        let kind = attribute(IFLA_LINKINFO, text_attribute(IFLA_INFO_KIND, "veth"));
        let attributes = [text_attribute(IFLA_IFNAME, TRIAL_DEVICE), kind].concat();
        call::route(&link_request(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, 0, &attributes))
            .context("cannot make a veth to try its filters on")?;
        let trial = Self;
        let index = InterfaceIndex { id: if_nametoindex(TRIAL_DEVICE)? };
        let requests = Vec::from_iter(
            [qdisc.request(index)].into_iter().chain(replay.requests(index, qdisc.ingress_side())),
        );
        call::route_batch(&requests).context("the kernel refuses a copy of its filters")?;
        Ok(trial)
    }

    fn delete() {
        let _ = call::route(&link_request(RTM_DELLINK, 0, 0, &text_attribute(IFLA_IFNAME, TRIAL_DEVICE)));
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        Self::delete();
    }
}
