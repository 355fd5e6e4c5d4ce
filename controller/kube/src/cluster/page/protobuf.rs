//! A list in protobuf: an envelope around one message, which holds the list's metadata and each object.

use futures::AsyncRead;
use serde::Deserialize;
use serde::de::Error as _;
use serde_json::Error;

use super::{Input, ListMetadata};
use crate::cluster::failure::Failure;
use crate::protobuf::{self, ENVELOPE_CONTENT, ENVELOPE_TYPE, MAGIC, Reader, schema, wire};

const METADATA: u32 = 1;
const ITEM: u32 = 2;
/// A key and a length.
const LONGEST_HEADER: usize = 15;

#[derive(Deserialize)]
struct Type {
    kind: String,
}

pub(super) struct Page<R> {
    input: Input<R>,
    /// How many bytes of the list are still to come.
    left: usize,
    metadata: Option<ListMetadata>,
}

impl<R: AsyncRead + Unpin> Page<R> {
    pub(super) async fn new(input: Input<R>) -> Result<Self, Failure> {
        let (mut page, mut is_list) = (Self { input, left: usize::MAX, metadata: None }, false);
        if page.take(MAGIC.len()).await? != MAGIC {
            return Err(Failure::Garbled(protobuf::no_envelope()));
        }
        loop {
            match page.header().await? {
                (ENVELOPE_TYPE, length) => {
                    let r#type = Type::deserialize(Reader::new(page.take(length).await?, schema::TYPE));
                    is_list = r#type.map_err(Failure::Garbled)?.kind.ends_with("List");
                }
                (ENVELOPE_CONTENT, left) if is_list => return Ok(Self { left, ..page }),
                // Another message could pass for an empty list, which deletes every object.
                _ => return Err(garbled("it is not a list")),
            }
        }
    }

    pub(super) async fn next(&mut self) -> Result<Option<&[u8]>, Failure> {
        while self.left > 0 {
            match self.header().await? {
                (ITEM, length) => return self.take(length).await.map(Some),
                (METADATA, length) => {
                    let metadata = Reader::new(self.take(length).await?, schema::LIST_METADATA);
                    self.metadata = Some(ListMetadata::deserialize(metadata).map_err(Failure::Garbled)?);
                }
                (_, length) => _ = self.take(length).await?,
            }
        }
        // Reading the rest of the envelope frees the connection for the next request.
        self.input.read_piece().await.map(|_| None)
    }

    pub(super) fn finish(self) -> Option<ListMetadata> {
        self.metadata
    }

    /// The next entry's number and length.
    async fn header(&mut self) -> Result<(u32, usize), Failure> {
        loop {
            let mut rest = self.input.rest();
            match wire::take_header(&mut rest) {
                Some(header) => return self.take(self.input.rest().len() - rest.len()).await.map(|_| header),
                None if self.input.rest().len() < LONGEST_HEADER => self.input.read_more().await?,
                None => return Err(garbled("the protobuf list is broken")),
            }
        }
    }

    async fn take(&mut self, length: usize) -> Result<&[u8], Failure> {
        self.left =
            self.left.checked_sub(length).ok_or_else(|| garbled("an object is longer than its list"))?;
        while self.input.rest().len() < length {
            self.input.read_more().await?;
        }
        Ok(self.input.take(length))
    }
}

fn garbled(reason: &str) -> Failure {
    Failure::Garbled(Error::custom(reason))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::PIECE;
    use super::*;
    use crate::protobuf::sample::{bytes, envelope, list};

    async fn read(body: &[u8]) -> Result<(Vec<Vec<u8>>, Option<String>), Failure> {
        let input = Input { body, timeout: Duration::from_secs(60), buffer: Vec::new(), taken: 0 };
        let (mut page, mut items) = (Page::new(input).await?, Vec::new());
        while let Some(item) = page.next().await? {
            items.push(item.into());
        }
        Ok((items, page.finish().map(|metadata| metadata.resource_version)))
    }

    #[tokio::test]
    async fn a_list_reads_the_same_wherever_a_piece_ends() {
        for first in (PIECE - 300..PIECE).chain([5 * PIECE]) {
            let items = vec![vec![1; first], vec![2; 200], Vec::new(), vec![3]];
            assert_eq!(read(&list("5", &items)).await.unwrap(), (items, Some("5".into())));
        }
        assert_eq!(read(&list("5", &[])).await.unwrap(), (Vec::new(), Some("5".into())));
    }

    #[tokio::test]
    async fn what_is_not_a_whole_list_does_not_pass_for_a_short_one() {
        let whole = list("5", &[vec![1; 200], vec![2]]);
        // The envelope ends with two empty fields.
        let cut = (0..whole.len() - 4).map(|length| whole[..length].to_vec());
        let status = envelope("Status", &bytes(1, ""));
        let overlong = envelope("ServiceList", &bytes(2, "abcd")[..3]);
        for body in cut.chain([status, overlong, b"<html>".into(), [MAGIC, &[0xff; 40]].concat()]) {
            assert!(matches!(read(&body).await, Err(Failure::Garbled(_))), "{body:?}");
        }
    }
}
