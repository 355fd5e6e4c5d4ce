//! What an answer teaches: by an independent DNS library, and by the programs' own reader on the host.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytemuck::Zeroable;
use domain::base::iana::{Class, Opcode, Rcode};
use domain::base::{Message, ParsedName, Rtype};
use domain::rdata::{A, Aaaa, Cname};
use tidegate_common::dns::{Buffer, OnHost, Reader};

/// The question's name, and the longest TTL of each address.
pub type Lesson = (String, BTreeMap<IpAddr, u32>);

#[derive(Debug, PartialEq)]
pub enum Reading {
    Teaches(Lesson),
    Nothing,
    /// DNS does not say what it means: a name has two aliases, or they go round, or it breaks off and says so.
    Unclear,
}

fn lesson(name: String, addresses: impl IntoIterator<Item = (IpAddr, u32)>) -> Reading {
    let mut longest = BTreeMap::new();
    for (address, ttl) in addresses {
        let known = longest.entry(address.to_canonical()).or_insert(ttl);
        *known = ttl.max(*known);
    }
    if longest.is_empty() { Reading::Nothing } else { Reading::Teaches((name, longest)) }
}

pub fn by_reader(bytes: &[u8]) -> Reading {
    let (mut buffer, mut reader) = (Buffer::zeroed(), Reader::zeroed());
    // What an earlier message has left must not count.
    buffer.bytes.fill(1);
    buffer.bytes[2..][..bytes.len()].copy_from_slice(bytes);
    let is_fine = reader.read_question::<OnHost>(&buffer, 2, bytes.len() as u32)
        && reader.is_response()
        && reader.asks_for_addresses()
        && reader.read_records::<OnHost>(&buffer, false);
    let addresses = (0..reader.addresses).filter(|_| is_fine).map(|place| reader.address(&buffer, place));
    lesson(reader.question.as_str().into(), addresses.map(|(address, ttl)| (address.ip(), ttl)))
}

pub fn by_library(bytes: &[u8]) -> Reading {
    let Ok(message) = Message::from_octets(bytes) else { return Reading::Nothing };
    let broken = if message.header().tc() { Reading::Unclear } else { Reading::Nothing };
    read(&message).unwrap_or(broken)
}

/// `None` for a name that equals no other.
fn text(name: &ParsedName<impl AsRef<[u8]>>) -> Option<String> {
    let labels = Vec::from_iter(
        name.iter().filter(|label| !label.is_root()).map(|it| it.as_slice().to_ascii_lowercase()),
    );
    let is_plain = labels.iter().flatten().all(|byte| byte.is_ascii_graphic() && *byte != b'.');
    String::from_utf8(labels.join(&b'.')).ok().filter(|_| is_plain)
}

fn read(message: &Message<&[u8]>) -> Option<Reading> {
    let (header, question) = (message.header(), message.sole_question().ok()?);
    let (mut aliases, mut addresses) = (Vec::new(), Vec::new());
    let sections = [message.answer().ok()?, message.authority().ok()?, message.additional().ok()?];
    for (place, record) in
        sections.into_iter().enumerate().flat_map(|(place, it)| it.map(move |it| (place, it)))
    {
        let record = record.ok()?;
        let (owner, ttl) = (text(&record.owner()).filter(|_| place == 0), record.ttl().as_secs());
        let ttl = if ttl >> 31 == 1 { 0 } else { ttl.min(7 * 24 * 3600) };
        let address = match (record.class(), record.rtype()) {
            (Class::IN, Rtype::A) => IpAddr::from(record.to_record::<A>().ok()??.data().addr()),
            (Class::IN, Rtype::AAAA) => record.to_record::<Aaaa>().ok()??.data().addr().into(),
            (Class::IN, Rtype::CNAME) => {
                let target = text(record.to_record::<Cname<_>>().ok()??.data().cname());
                aliases.extend(owner.map(|owner| (owner, target, ttl)));
                continue;
            }
            _ => continue,
        };
        let is_asked = [record.rtype(), Rtype::ANY].contains(&question.qtype());
        addresses.extend(owner.filter(|_| is_asked).map(|owner| (owner, address, ttl)));
    }
    let is_answer = header.qr() && header.opcode() == Opcode::QUERY && header.rcode() == Rcode::NOERROR;
    let name = text(question.qname()).filter(|_| is_answer && question.qclass() == Class::IN)?;
    let (mut last, mut least) = (Some(name.clone()), u32::MAX);
    for _ in 0..16 {
        match Vec::from_iter(aliases.iter().filter(|(owner, ..)| Some(owner) == last.as_ref()))[..] {
            [] => {
                let its = addresses.iter().filter(|(owner, ..)| Some(owner) == last.as_ref());
                return Some(lesson(name, its.map(|&(_, address, ttl)| (address, ttl.min(least)))));
            }
            [(_, target, ttl)] => (last, least) = (target.clone(), least.min(*ttl)),
            _ => break,
        }
    }
    Some(Reading::Unclear)
}
