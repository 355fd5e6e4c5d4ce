//! A socket that receives notifications.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::libc::{NETLINK_LISTEN_ALL_NSID, SOL_NETLINK};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use rtnetlink::sys::Socket;

use crate::host::request::messages;

/// Room for some thousands of notifications. The kernel takes memory only for those that wait.
const QUEUE_BYTES: usize = 4 << 20;
const LARGEST_DATAGRAM: usize = 1 << 16;
/// More than the queue holds, so that an endless flood does not keep what was heard from being acted on.
const MOST_AT_ONCE: usize = 1 << 15;

pub(super) struct Notification<'a> {
    pub kind: u16,
    pub flags: u16,
    pub body: &'a [u8],
    /// The id of the namespace that it comes from, if that has one here.
    pub namespace: Option<i32>,
}

pub(super) struct Listener(Socket);

impl Listener {
    pub(super) fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        groups.iter().try_for_each(|&group| socket.add_membership(group))?;
        setsockopt(&socket, sockopt::RcvBufForce, &QUEUE_BYTES)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &QUEUE_BYTES))?;
        Ok(Self(socket))
    }

    pub(super) fn in_all_namespaces(self) -> io::Result<Self> {
        self.0.set_listen_all_namespaces(true)?;
        Ok(self)
    }

    /// Shows `visitor` the queued notifications. Returns whether none was lost.
    pub(super) fn drain(&self, mut visitor: impl FnMut(Notification)) -> bool {
        let (mut bytes, mut is_whole) = (vec![0; LARGEST_DATAGRAM], true);
        for _ in 0..MOST_AT_ONCE {
            let (length, namespace) = match self.receive(&mut bytes) {
                Ok(received) => received,
                Err(Errno::EAGAIN) => break,
                Err(_) => {
                    is_whole = false;
                    continue;
                }
            };
            for message in messages(&bytes[..length]) {
                match message {
                    Ok(it) => {
                        let (kind, flags) = (it.message_type(), it.flags());
                        visitor(Notification { kind, flags, body: it.payload(), namespace });
                    }
                    Err(_) => is_whole = false,
                }
            }
        }
        is_whole
    }

    fn receive(&self, bytes: &mut [u8]) -> nix::Result<(usize, Option<i32>)> {
        let (mut parts, mut control) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(i32));
        let received =
            recvmsg::<()>(self.0.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::MSG_DONTWAIT)?;
        let namespace = received.cmsgs()?.find_map(|message| {
            let ControlMessageOwned::Unknown(it) = message else { return None };
            let kind = (it.cmsg_header.cmsg_level, it.cmsg_header.cmsg_type);
            let id = it.data_bytes.first_chunk().filter(|_| kind == (SOL_NETLINK, NETLINK_LISTEN_ALL_NSID));
            id.copied().map(i32::from_ne_bytes)
        });
        Ok((received.bytes, namespace))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
