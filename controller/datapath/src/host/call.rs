//! Single netlink requests, with attributes as plain bytes. rtnetlink's typed messages do not give back all that the
//! kernel put in them.

use std::io;
use std::net::IpAddr;

use bytemuck::Pod;
use rtnetlink::packet_core::NlasIterator;
use rtnetlink::sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};

use super::request::Connection;
pub(crate) use super::request::{OURS, Request, attribute};

/// Returns the bodies of the answers.
pub(crate) fn route(request: &Request) -> io::Result<Vec<Vec<u8>>> {
    call(NETLINK_ROUTE, request)
}

pub(crate) fn generic(request: &Request) -> io::Result<Vec<Vec<u8>>> {
    call(NETLINK_GENERIC, request)
}

fn call(protocol: isize, request: &Request) -> io::Result<Vec<Vec<u8>>> {
    let mut answers = Vec::new();
    Connection::open(protocol)?.ask(request, 0, |body| answers.push(body.into()))?;
    Ok(answers)
}

/// The kernel goes on after a request that it refuses. The first refusal is returned.
pub(crate) fn route_batch(requests: &[Request]) -> io::Result<()> {
    Connection::open(NETLINK_ROUTE)?.change(requests)?.into_iter().next().map_or(Ok(()), Err)
}

pub(crate) fn text_attribute(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, format!("{text}\0"))
}

/// A message's fixed header, and its attributes.
pub(crate) fn split<H: Pod>(body: &[u8]) -> Option<(H, &[u8])> {
    let (header, attributes) = body.split_at_checked(size_of::<H>())?;
    Some((bytemuck::pod_read_unaligned(header), attributes))
}

pub(crate) fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).map(|found| {
        let (kind, length) = (found.kind(), found.length().into());
        (kind, &found.into_inner()[4..length])
    })
}

pub(crate) fn find(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find(|found| found.0 == kind).map(|found| found.1)
}

pub(crate) fn find_u32(bytes: &[u8], kind: u16) -> Option<u32> {
    find(bytes, kind)?.try_into().ok().map(u32::from_ne_bytes)
}

pub(crate) fn find_address(bytes: &[u8], kind: u16) -> Option<IpAddr> {
    let value = find(bytes, kind)?;
    <[u8; 4]>::try_from(value).map(IpAddr::from).or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok()
}

pub(crate) fn find_text(bytes: &[u8], kind: u16) -> Option<&str> {
    Some(str::from_utf8(find(bytes, kind)?).ok()?.trim_end_matches('\0'))
}

pub(crate) fn link_request(kind: u16, flags: i32, id: u32, attributes: &[u8]) -> Request {
    let header = [0, id, 0, 0].map(u32::to_ne_bytes);
    Request { kind, flags: flags as u16, body: [header.as_flattened(), attributes].concat() }
}
