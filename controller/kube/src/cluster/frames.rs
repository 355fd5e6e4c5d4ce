//! Splits a watch into its events: lines of JSON, or protobuf messages that each follow their length.

use std::borrow::Cow;

use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::answer::{Answer, Encoding};
use super::failure::{Failure, with_timeout};
use super::item::Encoded;
use crate::protobuf::open_envelope;
use crate::protobuf::wire::Entries;

pub(super) struct WatchEvent<'a> {
    pub r#type: Cow<'a, str>,
    pub object: Encoded<'a>,
}

pub(super) enum Frame {
    Json(String),
    Protobuf(Vec<u8>),
}

impl<R: AsyncBufRead + Unpin> Answer<R> {
    /// An event that the end of the stream cuts short is dropped: the next watch sends it again.
    pub(super) async fn next_frame(&mut self) -> Result<Option<Frame>, Failure> {
        match self.encoding {
            Encoding::Json => loop {
                let mut line = Vec::new();
                with_timeout(self.timeout, self.body.read_until(b'\n', &mut line)).await?;
                if !line.ends_with(b"\n") {
                    return Ok(None);
                } else if !line.trim_ascii().is_empty() {
                    return Ok(Some(Frame::Json(String::from_utf8_lossy(&line).into())));
                }
            },
            Encoding::Protobuf => {
                Ok(with_timeout(self.timeout, read_message(&mut self.body)).await?.map(Frame::Protobuf))
            }
        }
    }
}

async fn read_message(body: &mut (impl AsyncBufRead + Unpin)) -> std::io::Result<Option<Vec<u8>>> {
    let Some(length) = read_bytes(body, size_of::<u32>()).await? else { return Ok(None) };
    read_bytes(body, length.iter().fold(0, |length, &byte| length << 8 | usize::from(byte))).await
}

/// It takes memory as the bytes arrive, since `length` may be nonsense.
async fn read_bytes(
    body: &mut (impl AsyncBufRead + Unpin),
    length: usize,
) -> std::io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::with_capacity(length.min(1 << 16));
    body.take(length as u64).read_to_end(&mut bytes).await?;
    Ok((bytes.len() == length).then_some(bytes))
}

impl Frame {
    pub(super) fn event(&self) -> serde_json::Result<WatchEvent<'_>> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: String,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        match self {
            Self::Json(line) => {
                let Line { r#type, object } = serde_json::from_str(line)?;
                Ok(WatchEvent { r#type: r#type.into(), object: Encoded::Json(object.get().into()) })
            }
            // The type is field 1. Field 2 wraps the object's envelope, as its own field 1.
            Self::Protobuf(message) => {
                let event = Entries::new(message)?;
                let object = Encoded::Protobuf(open_envelope(Entries::new(event.bytes(2))?.bytes(1))?);
                Ok(WatchEvent { r#type: String::from_utf8_lossy(event.bytes(1)), object })
            }
        }
    }
}
