//! Writes messages for tests.

use prost::encoding::{WireType, encode_key, encode_varint};

use super::MAGIC;

pub(crate) fn bytes(field: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut entry = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut entry);
    encode_varint(content.as_ref().len() as u64, &mut entry);
    [&entry, content.as_ref()].concat()
}

pub(crate) fn number(field: u32, value: i64) -> Vec<u8> {
    let mut entry = Vec::new();
    encode_key(field, WireType::Varint, &mut entry);
    encode_varint(value.cast_unsigned(), &mut entry);
    entry
}

pub(crate) fn envelope(kind: &str, content: &[u8]) -> Vec<u8> {
    [MAGIC.into(), bytes(1, bytes(2, kind)), bytes(2, content), bytes(3, ""), bytes(4, "")].concat()
}

pub(crate) fn list(version: &str, items: &[Vec<u8>]) -> Vec<u8> {
    let items = items.iter().flat_map(|item| bytes(2, item));
    envelope("ServiceList", &Vec::from_iter(bytes(1, bytes(2, version)).into_iter().chain(items)))
}

pub(crate) fn event(r#type: &str, object: &[u8]) -> Vec<u8> {
    let event = [bytes(1, r#type), bytes(2, bytes(1, envelope("Service", object)))].concat();
    [(event.len() as u32).to_be_bytes().into(), event].concat()
}
