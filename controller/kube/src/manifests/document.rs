//! From a file's bytes to its documents, one at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::yaml;

#[derive(Default)]
pub struct Document<'a> {
    pub line: usize,
    /// Without `items`, if that is a list.
    pub root: Value,
    /// As JSON text, which takes a small part of the memory of a tree.
    pub items: Vec<Cow<'a, str>>,
}

pub struct SyntaxError {
    pub line: usize,
    pub reason: String,
}

impl SyntaxError {
    /// Text that was copied from a web page looks right and is not.
    fn with_hint(mut self, text: &str, first_line: usize) -> Self {
        let mut lines = (first_line..=self.line).zip(text.lines());
        if let Some((line, _)) = lines.find(|(_, line)| line.contains('\u{a0}')) {
            self.reason += &format!("; line {line} has a no-break space, which is no space to YAML");
        }
        self
    }

    /// `first_line` is where the text that was parsed starts in its file.
    fn from_json(error: &serde_json::Error, first_line: usize) -> Self {
        let text = error.to_string();
        let reason = text.rsplit_once(" at line ").map_or(text.as_str(), |(reason, _)| reason);
        Self { line: first_line + error.line().saturating_sub(1), reason: format!("bad JSON: {reason}") }
    }
}

/// Reads UTF-8 or UTF-16, with or without a byte order mark. Stray bytes become U+FFFD, which no name or
/// address may hold, so they pass only in comments and fields that nobody reads.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().copied().map(unit);
        char::decode_utf16(units).map(|read| read.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] | rest @ [1..=0x7f, 0, ..] => Cow::Owned(utf16(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] | rest @ [0, 1..=0x7f, ..] => Cow::Owned(utf16(rest, u16::from_be_bytes)),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest),
    }
}

pub fn for_each<'a>(text: &'a str, mut visit: impl FnMut(Result<Document<'a>, SyntaxError>)) {
    let mut allowance = yaml::alias_allowance(text.len());
    for (line, section) in sections(text) {
        if section.trim_start().starts_with("//") {
            visit(Err(SyntaxError {
                line,
                reason: "neither JSON nor YAML has comments that start with //".into(),
            }));
            continue;
        }
        let is_json =
            section.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        if !is_json {
            visit(yaml::parse(section, line, &mut allowance).map_err(|error| error.with_hint(section, line)));
            continue;
        }
        let (values, error) = json_values(section, line);
        // What starts like JSON may go on as YAML, with a comment or a trailing comma.
        if error.is_some()
            && let Ok(document) = yaml::parse(section, line, &mut allowance)
        {
            visit(Ok(document));
            continue;
        }
        for (line, value) in values {
            visit(json_document(value, line).map_err(|error| SyntaxError::from_json(&error, line)));
        }
        if let Some(error) = error {
            visit(Err(error));
        }
    }
}

/// Cuts at `---` and `...` before parsing, so that a syntax error spoils one document only.
/// Gives each piece with the number of its first line.
fn sections(text: &str) -> Vec<(usize, &str)> {
    let mut sections = Vec::new();
    let (mut start, mut first_line, mut offset, mut number) = (0, 1, 0, 1);
    let mut has_content = false;
    for line in text.split_inclusive(['\n', '\r']) {
        // Files joined with `cat` keep their byte order marks.
        let bare = line.trim_start_matches('\u{feff}');
        let after_marker = (bare.strip_prefix("---").or_else(|| bare.strip_prefix("...")))
            .filter(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        if let Some(rest) = after_marker {
            if has_content {
                sections.push((first_line, &text[start..offset]));
            }
            (start, first_line, has_content) = (offset + line.len() - rest.len(), number, false);
        }
        let rest = after_marker.unwrap_or(bare);
        offset += line.len();
        number += usize::from(!(line.ends_with('\r') && text[offset..].starts_with('\n')));
        if !has_content {
            has_content =
                !(rest.trim().is_empty() || rest.trim_start().starts_with('#') || rest.starts_with("%YAML"));
            if !has_content {
                (start, first_line) = (offset, number);
            }
        }
    }
    if has_content {
        sections.push((first_line, &text[start..]));
    }
    sections.into_iter().map(|(line, section)| (line, section.trim_start_matches('\u{feff}'))).collect()
}

/// The values up to the first error, each with its line.
fn json_values(text: &str, first_line: usize) -> (Vec<(usize, &str)>, Option<SyntaxError>) {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let (mut values, mut line, mut counted) = (Vec::new(), first_line, 0);
    loop {
        match stream.next() {
            None => return (values, None),
            Some(Err(error)) => return (values, Some(SyntaxError::from_json(&error, first_line))),
            Some(Ok(value)) => {
                let start = stream.byte_offset() - value.get().len();
                line += text[counted..start].matches('\n').count();
                counted = start;
                values.push((line, value.get()));
            }
        }
    }
}

fn json_document(text: &str, line: usize) -> serde_json::Result<Document<'_>> {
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
