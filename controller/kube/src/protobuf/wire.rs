//! Splits a message into its numbered entries, without copying.

use prost::encoding::{WireType, decode_key, decode_varint};
use serde::de::Error as _;
use serde_json::Error;

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The entries of a message that is known to be whole, each with its field's number.
#[derive(Clone, Copy, Default)]
pub(crate) struct Entries<'a>(&'a [u8]);

impl<'a> Entries<'a> {
    pub(crate) fn new(message: &'a [u8]) -> Result<Self, Error> {
        let mut rest = message;
        while !rest.is_empty() {
            take_entry(&mut rest).ok_or_else(|| Error::custom("the protobuf message is broken"))?;
        }
        Ok(Self(message))
    }

    /// Empty if the field is absent.
    pub(crate) fn bytes(mut self, field: u32) -> &'a [u8] {
        match self.find(|(number, _)| *number == field) {
            Some((_, Payload::Bytes(bytes))) => bytes,
            _ => &[],
        }
    }
}

impl<'a> Iterator for Entries<'a> {
    type Item = (u32, Payload<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() { None } else { take_entry(&mut self.0) }
    }
}

fn take_entry<'a>(rest: &mut &'a [u8]) -> Option<(u32, Payload<'a>)> {
    let (number, wire_type) = decode_key(rest).ok()?;
    let length = match wire_type {
        WireType::Varint => return Some((number, Payload::Number(decode_varint(rest).ok()?))),
        WireType::LengthDelimited => decode_varint(rest).ok()?.try_into().ok()?,
        WireType::SixtyFourBit => 8,
        WireType::ThirtyTwoBit => 4,
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((number, Payload::Bytes(rest.split_off(..length)?)))
}

/// Takes the start of an entry that holds bytes, and returns its number and their length.
pub(crate) fn take_header(rest: &mut &[u8]) -> Option<(u32, usize)> {
    let (number, WireType::LengthDelimited) = decode_key(rest).ok()? else { return None };
    Some((number, decode_varint(rest).ok()?.try_into().ok()?))
}
