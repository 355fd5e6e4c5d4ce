//! Keeps a [`Network`] up to date, on a thread of its own.

mod link;
mod listener;
mod mirror;
mod route;
mod routes;
mod upper;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use listener::{Listener, Notification};
use mirror::Mirror;
use nix::libc::{
    RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE,
    RTNLGRP_IPV6_RULE, RTNLGRP_LINK, RTNLGRP_NEIGH, RTNLGRP_NEXTHOP, RTNLGRP_TC,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rtnetlink::sys::protocols::{NETLINK_ROUTE, NETLINK_XFRM};
use tidegate_common::InterfaceIndex;
use tokio::sync::watch;

use super::ipsec;
use super::network::{Identity, Network};
use super::request::Connection;

const DEVICE_GROUPS: [u32; 3] = [RTNLGRP_LINK, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR];
const ROUTING_GROUPS: [u32; 5] =
    [RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_RULE, RTNLGRP_NEXTHOP];

const RETRY_MILLISECONDS: u16 = 1000;
/// The thread rests as long as it has worked, within these bounds, so that a flood of events is read in batches.
const SHORTEST_REST: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_millis(50);

/// The network as it is now, and from now on.
pub fn follow() -> Result<watch::Receiver<Network>> {
    follow_with_pods(false)
}

/// With `reads_pods`, it also has what host routing needs to know of each veth.
pub fn follow_with_pods(reads_pods: bool) -> Result<watch::Receiver<Network>> {
    let mut listeners = Listeners::open(reads_pods).context("cannot listen to netlink")?;
    let mut mirror = Mirror::read(reads_pods)?;
    let (sender, receiver) = watch::channel(mirror.network().clone());
    let keep_up = move || {
        while !sender.is_closed() {
            if !listeners.start_on_fdbs(&mut mirror) && !mirror.is_unsettled() {
                listeners.wait(mirror.network().problem.is_some());
            }
            let started = Instant::now();
            listeners.tell(&mut mirror);
            mirror.refresh();
            if *sender.borrow() != *mirror.network() {
                sender.send_replace(mirror.network().clone());
            }
            thread::sleep(started.elapsed().clamp(SHORTEST_REST, LONGEST_REST));
        }
    };
    thread::Builder::new()
        .name("netlink".into())
        .spawn(keep_up)
        .context("cannot start a thread for netlink")?;
    Ok(receiver)
}

/// The network as it is now. Without privileges it lacks the addresses at the veths' far ends.
pub(super) fn look() -> Result<Network> {
    Ok(Network { problem: None, ..Mirror::read(false)?.network().clone() })
}

/// Of the device that has the index at this moment, with no serial number.
pub fn identity_of(index: InterfaceIndex) -> io::Result<Option<Identity>> {
    Ok(link::query(&Connection::open(NETLINK_ROUTE)?, index)?.map(|link| link.identity()))
}

struct Listeners {
    node: Listener,
    /// Apart from the node's, so that no pod can make that one overrun.
    pods: Option<Listener>,
    ipsec: Option<Listener>,
    /// It hears of every neighbour too, so only a node with VXLAN has it.
    fdbs: Option<Listener>,
}

impl Listeners {
    fn open(reads_pods: bool) -> io::Result<Self> {
        let warn = |error: &io::Error| {
            tracing::warn!(
                "pods on a bridge may be recognised late ({error}): add the capability CAP_NET_BROADCAST"
            );
        };
        let shaping = Vec::from_iter(reads_pods.then_some(RTNLGRP_TC));
        Ok(Self {
            fdbs: None,
            node: Listener::open(NETLINK_ROUTE, &[&DEVICE_GROUPS[..], &ROUTING_GROUPS, &shaping].concat())?,
            pods: Listener::open(NETLINK_ROUTE, &DEVICE_GROUPS)?.in_all_namespaces().inspect_err(warn).ok(),
            ipsec: ipsec::if_supported(Listener::open(NETLINK_XFRM, &ipsec::GROUPS))?,
        })
    }

    /// Returns whether it has started now, so that the FDBs must be read again.
    fn start_on_fdbs(&mut self, mirror: &mut Mirror) -> bool {
        if self.fdbs.is_some() || mirror.vxlans().next().is_none() {
            return false;
        }
        self.fdbs = Listener::open(NETLINK_ROUTE, &[RTNLGRP_NEIGH]).ok();
        mirror.invalidate_fdb(None);
        self.fdbs.is_some()
    }

    fn wait(&self, has_retry: bool) {
        let all = [Some(&self.node), self.pods.as_ref(), self.ipsec.as_ref(), self.fdbs.as_ref()]
            .into_iter()
            .flatten();
        let mut sockets = Vec::from_iter(all.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
        let must_look = has_retry || self.pods.is_none();
        // After an error the caller finds nothing to read, and comes back.
        let _ = poll(&mut sockets, PollTimeout::from(must_look.then_some(RETRY_MILLISECONDS)));
    }

    fn tell(&self, mirror: &mut Mirror) {
        if !self.node.drain(|notification| mirror.hear(&notification)) {
            mirror.invalidate_everything();
        }
        let mut hear =
            |it: Notification| it.namespace.into_iter().for_each(|id| mirror.invalidate_namespace(id));
        if !self.pods.as_ref().is_some_and(|pods| pods.drain(&mut hear)) {
            mirror.invalidate_far_ends();
        }
        if self.ipsec.as_ref().is_some_and(|ipsec| !ipsec.drain(|_| mirror.invalidate_rules())) {
            mirror.invalidate_rules();
        }
        let hear = |it: Notification| {
            upper::fdb_owner(it.body).into_iter().for_each(|it| mirror.invalidate_fdb(Some(it)))
        };
        if self.fdbs.as_ref().is_some_and(|fdbs| !fdbs.drain(hear)) {
            mirror.invalidate_fdb(None);
        }
    }
}
