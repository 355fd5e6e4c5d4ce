//! Netlink requests that wait for their answers, in the families and of the kinds that rtnetlink lacks.

use std::{io, iter};

use nix::libc::{NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use rtnetlink::packet_core::{Emitable, NLA_F_NESTED, NetlinkBuffer, NetlinkHeader};
use rtnetlink::sys::Socket;

/// So few that the refusals of all of them fit the socket's buffer.
const BATCH: usize = 64;
/// The sequence number of every request. Notifications repeat it, so we can tell our own changes.
pub(crate) const OURS: u32 = u32::from_be_bytes(*b"tide");

#[derive(Clone)]
pub(crate) struct Request {
    pub kind: u16,
    pub flags: u16,
    pub body: Vec<u8>,
}

impl Request {
    pub(crate) fn new(kind: u16, flags: u16, header: &[u8], attributes: &[Vec<u8>]) -> Self {
        Self { kind, flags, body: [header, &attributes.concat()].concat() }
    }

    pub(crate) fn of(kind: u16, flags: u16, message: &impl Emitable) -> Self {
        Self { kind, flags, body: bytes_of(message) }
    }

    fn write(&self, flags: i32, to: &mut Vec<u8>) {
        let mut header = NetlinkHeader::default();
        header.length = (header.buffer_len() + self.body.len()) as u32;
        (header.message_type, header.flags) = (self.kind, self.flags | (flags | NLM_F_REQUEST) as u16);
        header.sequence_number = OURS;
        to.extend(bytes_of(&header));
        to.extend(&self.body);
    }
}

pub(crate) fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let header = [4 + value.as_ref().len() as u16, kind].map(u16::to_ne_bytes);
    let mut bytes = [header.as_flattened(), value.as_ref()].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(super) fn nested(kind: u16, inner: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, inner.concat())
}

fn bytes_of(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

pub(super) struct Connection(Socket);

impl Connection {
    pub(super) fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_netlink_get_strict_chk(true)?;
        socket.set_cap_ack(true)?;
        // The kernel has answered by the time that `send` returns.
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Makes each change, whatever becomes of the others, and returns the refusals.
    pub(super) fn change(&self, requests: &[Request]) -> io::Result<Vec<io::Error>> {
        let mut refusals = Vec::new();
        for batch in requests.chunks(BATCH) {
            let mut bytes = Vec::new();
            batch.iter().for_each(|request| request.write(0, &mut bytes));
            self.0.send(&bytes, 0)?;
            while self.receive(|message| refusals.extend(error_in(message)))? {}
        }
        Ok(refusals)
    }

    /// Shows `visitor` the body of each answer.
    pub(super) fn dump(&self, request: &Request, visitor: impl FnMut(&[u8])) -> io::Result<()> {
        self.ask(request, NLM_F_DUMP, visitor)
    }

    /// Also returns whether no change interrupted the dump, which may then have missed entries.
    pub(super) fn dump_consistently(
        &self,
        request: &Request,
        visitor: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        Ok(self.exchange(request, NLM_F_DUMP, visitor)? & NLM_F_DUMP_INTR == 0)
    }

    /// As [`Self::dump`] for any request, with these further flags.
    pub(super) fn ask(&self, request: &Request, flags: i32, visitor: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(request, flags, visitor).map(drop)
    }

    /// Returns the flags of all answers.
    fn exchange(&self, request: &Request, flags: i32, mut visitor: impl FnMut(&[u8])) -> io::Result<i32> {
        let (mut bytes, mut outcome, mut answered) = (Vec::new(), Ok(()), 0);
        request.write(flags | NLM_F_ACK, &mut bytes);
        self.0.send(&bytes, 0)?;
        // Each read makes the kernel prepare the next part.
        while self.receive(|message| {
            answered |= message.flags();
            match error_in(message) {
                Some(error) => outcome = Err(error),
                None if is_control(message.message_type()) => {}
                None => visitor(message.payload()),
            }
        })? {}
        outcome.map(|()| answered.into())
    }

    /// Returns whether anything was waiting.
    fn receive(&self, mut visitor: impl FnMut(&NetlinkBuffer<&[u8]>)) -> io::Result<bool> {
        let mut bytes = Vec::with_capacity(1 << 15);
        match self.0.recv(&mut bytes, 0) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            outcome => outcome?,
        };
        messages(&bytes).try_for_each(|message| message.map(|message| visitor(&message)))?;
        Ok(true)
    }
}

/// The messages of one datagram, up to the first that is cut short.
pub(super) fn messages(mut rest: &[u8]) -> impl Iterator<Item = io::Result<NetlinkBuffer<&[u8]>>> {
    iter::from_fn(move || {
        let message =
            (!rest.is_empty()).then(|| NetlinkBuffer::new_checked(rest).map_err(io::Error::other))?;
        let length = message.as_ref().map_or(rest.len(), |it| (it.length() as usize).next_multiple_of(4));
        rest = rest.get(length..).unwrap_or_default();
        Some(message)
    })
}

fn is_control(kind: u16) -> bool {
    [NLMSG_ERROR, NLMSG_DONE].contains(&kind.into())
}

fn error_in(message: &NetlinkBuffer<&[u8]>) -> Option<io::Error> {
    let code =
        i32::from_ne_bytes(*message.payload().first_chunk().filter(|_| is_control(message.message_type()))?);
    (code < 0).then(|| io::Error::from_raw_os_error(-code))
}
