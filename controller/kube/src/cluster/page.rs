//! Reads a list's objects as they arrive, so that a page of any size takes the memory of one object.

use std::borrow::Cow;
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt};
use serde::Deserialize;
use serde::de::{Error as _, IgnoredAny};
use serde_json::{Deserializer, Error};

use super::failure::{Failure, with_timeout};

const PIECE: usize = 1 << 16;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMetadata {
    pub resource_version: String,
    pub r#continue: String,
}

pub(super) struct Page<R> {
    body: R,
    timeout: Duration,
    buffer: Vec<u8>,
    /// How much of the buffer has been consumed.
    taken: usize,
    is_among_items: bool,
    has_items: bool,
    metadata: Option<ListMetadata>,
}

impl<R: AsyncRead + Unpin> Page<R> {
    pub(super) async fn new(body: R, timeout: Duration) -> Result<Self, Failure> {
        let mut page = Self {
            body,
            timeout,
            buffer: Vec::new(),
            taken: 0,
            is_among_items: false,
            has_items: false,
            metadata: None,
        };
        page.expect(b'{').await?;
        Ok(page)
    }

    /// The text of the next object.
    pub(super) async fn next(&mut self) -> Result<Option<Cow<'_, str>>, Failure> {
        loop {
            self.skip(b',').await?;
            if self.is_among_items {
                if !self.skip(b']').await? {
                    return Ok(Some(String::from_utf8_lossy(self.value().await?)));
                }
                self.is_among_items = false;
            } else if self.skip(b'}').await? {
                return Ok(None);
            } else {
                self.field().await?;
            }
        }
    }

    /// Call it after [`Self::next`] has returned `None`.
    pub(super) fn finish(self) -> Result<ListMetadata, Failure> {
        if !self.has_items {
            return Err(Failure::Garbled(Error::missing_field("items")));
        }
        self.metadata.ok_or_else(|| Failure::Garbled(Error::missing_field("metadata")))
    }

    async fn field(&mut self) -> Result<(), Failure> {
        let name: String = serde_json::from_slice(self.value().await?).map_err(Failure::Garbled)?;
        self.expect(b':').await?;
        self.has_items |= name == "items";
        match name.as_str() {
            "items" if self.skip(b'[').await? => self.is_among_items = true,
            // Anything else would pass for an empty list, which deletes every object.
            "items" => serde_json::from_slice(self.value().await?).map_err(Failure::Garbled)?,
            "metadata" => {
                self.metadata = serde_json::from_slice(self.value().await?).map_err(Failure::Garbled)?
            }
            _ => _ = self.value().await?,
        }
        Ok(())
    }

    async fn expect(&mut self, symbol: u8) -> Result<(), Failure> {
        let missing = || Failure::Garbled(Error::custom(format!("expected `{}`", char::from(symbol))));
        self.skip(symbol).await?.then_some(()).ok_or_else(missing)
    }

    /// Takes any white space, and then the symbol if it is next.
    async fn skip(&mut self, symbol: u8) -> Result<bool, Failure> {
        loop {
            match self.buffer.get(self.taken) {
                None => self.read_more().await?,
                Some(byte) if byte.is_ascii_whitespace() => self.taken += 1,
                Some(&byte) => {
                    self.taken += usize::from(byte == symbol);
                    return Ok(byte == symbol);
                }
            }
        }
    }

    async fn value(&mut self) -> Result<&[u8], Failure> {
        loop {
            let rest = &self.buffer[self.taken..];
            let mut values = Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
            match values.next() {
                // Something must follow, or it could be the first half of a number.
                Some(Ok(_)) if values.byte_offset() < rest.len() => {
                    let start = self.taken;
                    self.taken += values.byte_offset();
                    return Ok(&self.buffer[start..self.taken]);
                }
                Some(Err(error)) if !error.is_eof() && !may_end_in_a_number(rest) => {
                    return Err(Failure::Garbled(error));
                }
                _ => self.read_more().await?,
            }
        }
    }

    /// The timeout is for each piece, so that a slow link is not taken for a dead one.
    async fn read_more(&mut self) -> Result<(), Failure> {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        // The unfinished value is scanned again after each piece, so pieces grow with it.
        let mut piece = (&mut self.body).take(self.buffer.len().max(PIECE) as u64);
        match with_timeout(self.timeout, piece.read_to_end(&mut self.buffer)).await? {
            0 => Err(Failure::Garbled(Error::custom("the list ends too soon"))),
            _ => Ok(()),
        }
    }
}

/// serde_json takes a number that is cut after one of these for a bad one.
fn may_end_in_a_number(bytes: &[u8]) -> bool {
    matches!(bytes, [.., b'-'] | [.., b'0'..=b'9', b'.' | b'e' | b'E'] | [.., b'e' | b'E', b'+'])
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(body: &str) -> Result<(Vec<String>, String), Failure> {
        let (mut page, mut items) = (Page::new(body.as_bytes(), Duration::from_secs(60)).await?, Vec::new());
        while let Some(item) = page.next().await? {
            items.push(item.trim().to_owned());
        }
        Ok((items, page.finish()?.resource_version))
    }

    const LIST: &str = r#"{"kind": "a]}", "items" : [{"x": [-1.5e+3, "\"]é", null]} ,
        1234, {}], "metadata": {"resourceVersion": "5"}}"#;

    #[tokio::test]
    async fn a_list_reads_the_same_wherever_a_piece_ends() {
        for first_piece in 0..=LIST.len() {
            let (items, version) = read(&(" ".repeat(PIECE - first_piece) + LIST)).await.unwrap();
            assert_eq!(items, [r#"{"x": [-1.5e+3, "\"]é", null]}"#, "1234", "{}"]);
            assert_eq!(version, "5");
        }
        let large = format!(r#""{}""#, "x".repeat(5 * PIECE));
        assert_eq!(read(&format!(r#"{{"metadata":{{}},"items":[{large}]}}"#)).await.unwrap().0, [large]);
        assert!(read(r#"{"metadata": {}, "items": null}"#).await.unwrap().0.is_empty());
    }

    #[tokio::test]
    async fn what_is_not_a_whole_list_does_not_pass_for_a_short_one() {
        let cut = LIST.char_indices().map(|(length, _)| &LIST[..length]);
        let status = r#"{"kind": "Status", "metadata": {}, "status": "Failure"}"#;
        for body in
            cut.chain([status, "<html>", "[]", r#"{"items": []}"#, r#"{"metadata": {}, "items": {}}"#])
        {
            assert!(matches!(read(body).await, Err(Failure::Garbled(_))), "{body}");
        }
    }
}
