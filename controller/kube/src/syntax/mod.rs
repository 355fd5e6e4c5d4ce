//! From a file's bytes to its YAML or JSON documents, one at a time.

mod document;
mod json;
mod sections;
mod yaml;

use std::borrow::Cow;

pub(crate) use document::{Document, SyntaxError};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// Reads UTF-8 or UTF-16, with or without a byte order mark. Stray bytes become U+FFFD, which no name or
/// address may hold, so they pass only in comments and in fields that are not read.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    // YAML 1.2, section 5.2: without a byte order mark, the first character is ASCII and shows the encoding.
    let whole_units = &bytes[..bytes.len() & !1];
    match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => UTF_16LE.decode(whole_units).0,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => UTF_16BE.decode(whole_units).0,
        _ => UTF_8.decode(bytes).0,
    }
}

/// The documents of a YAML or JSON file of any kind. Fails at the first syntax error.
pub fn documents(bytes: &[u8]) -> anyhow::Result<Vec<serde_json::Value>> {
    let mut roots = Vec::new();
    for_each(&decode_text(bytes), |read| roots.push(read.map(|document| document.root)));
    let roots: Result<_, SyntaxError> = roots.into_iter().collect();
    roots.map_err(|error| anyhow::anyhow!("line {}: {}", error.line, error.reason))
}

pub(crate) fn for_each<'a>(text: &'a str, mut visit: impl FnMut(Result<Document<'a>, SyntaxError>)) {
    let mut allowance = yaml::alias_allowance(text.len());
    for (line, section) in sections::split(text) {
        let start = section.trim_start();
        if start.starts_with("//") {
            let reason = "neither JSON nor YAML has comments that start with //".into();
            visit(Err(SyntaxError { line, reason }));
        } else if !start.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')) {
            visit(yaml::parse(section, line, &mut allowance));
        } else {
            // Both parsers are needed: concatenated objects are not YAML, and a comment or a trailing comma
            // is not JSON.
            let (values, error) = json::split(section, line);
            if error.is_some()
                && let Ok(document) = yaml::parse(section, line, &mut allowance)
            {
                visit(Ok(document));
                continue;
            }
            let documents = values.into_iter().map(|(line, value)| json::parse(value, line));
            documents.chain(error.map(Err)).for_each(&mut visit);
        }
    }
}
