//! Reads a list's objects as they arrive, so that a page of any size takes the memory of one object.

mod json;
mod protobuf;

use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt};
use serde::Deserialize;
use serde::de::Error as _;
use serde_json::Error;

use super::answer::{Answer, Encoding};
use super::failure::{Failure, with_timeout};
use super::item::Encoded;

const PIECE: usize = 1 << 16;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMetadata {
    pub resource_version: String,
    pub r#continue: String,
}

pub(super) struct Page<R>(Parser<R>);

enum Parser<R> {
    Json(json::Page<R>),
    Protobuf(protobuf::Page<R>),
}

impl<R: AsyncRead + Unpin> Page<R> {
    pub(super) async fn new(Answer { body, encoding, timeout }: Answer<R>) -> Result<Self, Failure> {
        let input = Input { body, timeout, buffer: Vec::new(), taken: 0 };
        Ok(Self(match encoding {
            Encoding::Json => Parser::Json(json::Page::new(input).await?),
            Encoding::Protobuf => Parser::Protobuf(protobuf::Page::new(input).await?),
        }))
    }

    pub(super) async fn next(&mut self) -> Result<Option<Encoded<'_>>, Failure> {
        Ok(match &mut self.0 {
            Parser::Json(page) => page.next().await?.map(Encoded::Json),
            Parser::Protobuf(page) => page.next().await?.map(Encoded::Protobuf),
        })
    }

    /// Call it after [`Self::next`] has returned `None`.
    pub(super) fn finish(self) -> Result<ListMetadata, Failure> {
        let metadata = match self.0 {
            Parser::Json(page) => page.finish()?,
            Parser::Protobuf(page) => page.finish(),
        };
        metadata.ok_or_else(|| Failure::Garbled(Error::missing_field("metadata")))
    }
}

struct Input<R> {
    body: R,
    timeout: Duration,
    buffer: Vec<u8>,
    /// How much of the buffer has been consumed.
    taken: usize,
}

impl<R: AsyncRead + Unpin> Input<R> {
    fn rest(&self) -> &[u8] {
        &self.buffer[self.taken..]
    }

    fn take(&mut self, length: usize) -> &[u8] {
        self.taken += length;
        &self.buffer[self.taken - length..self.taken]
    }

    async fn read_more(&mut self) -> Result<(), Failure> {
        match self.read_piece().await? {
            0 => Err(Failure::Garbled(Error::custom("the list ends too soon"))),
            _ => Ok(()),
        }
    }

    /// The timeout is for each piece, so that a slow link is not taken for a dead one.
    async fn read_piece(&mut self) -> Result<usize, Failure> {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        // An unfinished JSON value is scanned again after each piece, so pieces grow with it.
        let mut piece = (&mut self.body).take(self.buffer.len().max(PIECE) as u64);
        with_timeout(self.timeout, piece.read_to_end(&mut self.buffer)).await
    }
}
