//! Tells on which devices another program has changed a qdisc or a filter.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{io, mem};

use nix::libc::RTNLGRP_TC;
use rtnetlink::packet_core::NetlinkBuffer;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};
use tidegate_common::InterfaceIndex;
use tokio::time::{Instant, sleep_until};

use super::Header;
use crate::host::call::OURS;

/// A script that deletes a qdisc may be about to add its own, which would fail if ours were back already.
const GRACE: Duration = Duration::from_secs(2);

pub struct Changes {
    socket: TokioSocket,
    devices: BTreeSet<InterfaceIndex>,
    due: Option<Instant>,
}

impl Changes {
    pub fn follow() -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind_auto()?;
        socket.socket_ref().add_membership(RTNLGRP_TC)?;
        // The periodic check finds what an overrun hides.
        socket.socket_ref().set_no_enobufs(true)?;
        Ok(Self { socket, devices: BTreeSet::new(), due: None })
    }

    /// It can be cancelled and called again.
    pub async fn next(&mut self) -> BTreeSet<InterfaceIndex> {
        loop {
            tokio::select! {
                () = sleep_until(self.due.unwrap_or_else(Instant::now)), if self.due.is_some() => {
                    self.due = None;
                    return mem::take(&mut self.devices);
                }
                received = self.socket.recv_from_full() => if let Ok((datagram, _)) = received {
                    self.note(&datagram);
                },
            }
        }
    }

    /// The messages of one datagram are about one device.
    fn note(&mut self, datagram: &[u8]) {
        let foreign = NetlinkBuffer::new_checked(datagram).ok().filter(|it| it.sequence_number() != OURS);
        if let Some((header, _)) = foreign.and_then(|message| Header::of(message.payload())) {
            self.devices.insert(InterfaceIndex { id: header.interface });
            self.due.get_or_insert(Instant::now() + GRACE);
        }
    }
}
