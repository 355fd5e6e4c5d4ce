//! JSON values, one after another.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::document::{Document, SyntaxError};

/// The values up to the first error, each with its line.
pub(super) fn split(text: &str, first_line: usize) -> (Vec<(usize, &str)>, Option<SyntaxError>) {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let (mut values, mut line, mut counted) = (Vec::new(), first_line, 0);
    loop {
        match stream.next() {
            None => return (values, None),
            Some(Err(error)) => return (values, Some(syntax_error(&error, first_line))),
            Some(Ok(value)) => {
                let start = stream.byte_offset() - value.get().len();
                line += text[counted..start].matches('\n').count();
                counted = start;
                values.push((line, value.get()));
            }
        }
    }
}

pub(super) fn parse(text: &str, line: usize) -> Result<Document<'_>, SyntaxError> {
    document(text, line).map_err(|error| syntax_error(&error, line))
}

fn document(text: &str, line: usize) -> serde_json::Result<Document<'_>> {
    let mut fields = serde_json::Map::new();
    let mut items = Vec::new();
    for (key, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text)? {
        if key == "items" && value.get().starts_with('[') {
            let list: Vec<&RawValue> = serde_json::from_str(value.get())?;
            items = list.into_iter().map(|item| Cow::Borrowed(item.get())).collect();
        } else {
            fields.insert(key, serde_json::from_str(value.get())?);
        }
    }
    Ok(Document { line, root: fields.into(), items })
}

/// `first_line` is where the parsed text starts in its file.
fn syntax_error(error: &serde_json::Error, first_line: usize) -> SyntaxError {
    let text = error.to_string();
    let reason = text.rsplit_once(" at line ").map_or(text.as_str(), |(reason, _)| reason);
    SyntaxError { line: first_line + error.line().saturating_sub(1), reason: format!("bad JSON: {reason}") }
}
