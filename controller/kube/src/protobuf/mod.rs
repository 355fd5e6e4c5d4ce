//! The API server's protobuf encoding. A message is read into the same structs as its JSON, so both get the same checks.

mod reader;
#[cfg(test)]
pub(crate) mod sample;
pub(crate) mod schema;
pub(crate) mod wire;

pub(crate) use reader::Reader;
use serde::de::Error as _;
use serde_json::Error;
use wire::Entries;

pub(crate) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";

/// An envelope starts with these bytes. Its fields then give the kind of the object, and the object.
pub(crate) const MAGIC: &[u8] = b"k8s\0";
pub(crate) const ENVELOPE_TYPE: u32 = 1;
pub(crate) const ENVELOPE_CONTENT: u32 = 2;

pub(crate) fn open_envelope(bytes: &[u8]) -> Result<&[u8], Error> {
    Ok(Entries::new(bytes.strip_prefix(MAGIC).ok_or_else(no_envelope)?)?.bytes(ENVELOPE_CONTENT))
}

pub(crate) fn no_envelope() -> Error {
    Error::custom("protobuf does not start with `k8s`")
}
