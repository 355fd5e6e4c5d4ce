//! A list in JSON.

use std::borrow::Cow;

use futures::AsyncRead;
use serde::de::{Error as _, IgnoredAny};
use serde_json::{Deserializer, Error};

use super::{Input, ListMetadata};
use crate::cluster::failure::Failure;

pub(super) struct Page<R> {
    input: Input<R>,
    is_among_items: bool,
    has_items: bool,
    metadata: Option<ListMetadata>,
}

impl<R: AsyncRead + Unpin> Page<R> {
    pub(super) async fn new(input: Input<R>) -> Result<Self, Failure> {
        let mut page = Self { input, is_among_items: false, has_items: false, metadata: None };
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

    pub(super) fn finish(self) -> Result<Option<ListMetadata>, Failure> {
        if !self.has_items {
            return Err(Failure::Garbled(Error::missing_field("items")));
        }
        Ok(self.metadata)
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
            match self.input.rest().first() {
                None => self.input.read_more().await?,
                Some(byte) if byte.is_ascii_whitespace() => self.input.taken += 1,
                Some(&byte) => {
                    self.input.taken += usize::from(byte == symbol);
                    return Ok(byte == symbol);
                }
            }
        }
    }

    async fn value(&mut self) -> Result<&[u8], Failure> {
        loop {
            let rest = self.input.rest();
            let mut values = Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
            match values.next() {
                // Something must follow, or it could be the first half of a number.
                Some(Ok(_)) if values.byte_offset() < rest.len() => {
                    let length = values.byte_offset();
                    return Ok(self.input.take(length));
                }
                Some(Err(error)) if !error.is_eof() && !may_end_in_a_number(rest) => {
                    return Err(Failure::Garbled(error));
                }
                _ => self.input.read_more().await?,
            }
        }
    }
}

/// serde_json takes a number that is cut after one of these for a bad one.
fn may_end_in_a_number(bytes: &[u8]) -> bool {
    matches!(bytes, [.., b'-'] | [.., b'0'..=b'9', b'.' | b'e' | b'E'] | [.., b'e' | b'E', b'+'])
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{PIECE, Page};
    use super::Failure;
    use crate::cluster::answer::{Answer, Encoding};
    use crate::cluster::item::Encoded;

    async fn read(body: &str) -> Result<(Vec<String>, String), Failure> {
        let answer =
            Answer { body: body.as_bytes(), encoding: Encoding::Json, timeout: Duration::from_secs(60) };
        let (mut page, mut items) = (Page::new(answer).await?, Vec::new());
        while let Some(Encoded::Json(item)) = page.next().await? {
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
