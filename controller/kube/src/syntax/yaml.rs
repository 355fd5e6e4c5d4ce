//! Builds JSON values from granit-parser's YAML events, by kubectl's rules: YAML 1.1 numbers, anchors and merge keys.
//!
//! serde-saphyr sits on the same parser, but refuses tags that kubectl and release 0.1.0 read, such as `!!timestamp`.
//! It also takes 1.8 times as long for a large `List`, and setting it up takes as much code as this.

use std::borrow::Cow;
use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle, StrInput};
use serde_json::{Map, Value};

use super::document::{Document, SyntaxError};

const DEEPEST_NESTING: usize = 100;

/// How many values the anchors and aliases of a file may copy. It keeps time and memory linear.
pub(super) fn alias_allowance(file_size: usize) -> usize {
    200_000 + file_size / 4
}

pub(super) fn parse(
    text: &str,
    first_line: usize,
    allowance: &mut usize,
) -> Result<Document<'static>, SyntaxError> {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        first_line,
        line: first_line,
        anchors: HashMap::new(),
        allowance,
        items: Vec::new(),
    };
    let root = root(&mut builder).map_err(|mut error| {
        // Text that was copied from a web page can hold one, and it is invisible.
        if let Some((line, _)) =
            (first_line..=error.line).zip(text.lines()).find(|(_, it)| it.contains('\u{a0}'))
        {
            error.reason += &format!("; line {line} has a no-break space, which is no space to YAML");
        }
        error
    })?;
    Ok(Document { line: first_line, root, items: builder.items })
}

fn root(builder: &mut Builder) -> Result<Value, SyntaxError> {
    let mut root = None;
    loop {
        match builder.next()? {
            Event::StreamEnd => return Ok(root.unwrap_or_default()),
            event if !event.is_node() => {}
            _ if root.is_some() => {
                return Err(builder.error("a second document starts here; put --- before it"));
            }
            event => root = Some(builder.value(event, 0)?),
        }
    }
}

struct Builder<'a, 'b> {
    parser: Parser<'a, StrInput<'a>>,
    first_line: usize,
    line: usize,
    anchors: HashMap<usize, Value>,
    allowance: &'b mut usize,
    items: Vec<Cow<'static, str>>,
}

impl<'a> Builder<'a, '_> {
    fn error(&self, reason: impl std::fmt::Display) -> SyntaxError {
        SyntaxError { line: self.line, reason: format!("bad YAML: {reason}") }
    }

    fn next(&mut self) -> Result<Event<'a>, SyntaxError> {
        match self.parser.next() {
            Some(Ok((event, span))) => {
                self.line = self.first_line + span.start.line().saturating_sub(1);
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = self.first_line + error.marker().line().saturating_sub(1);
                Err(self.error(error.info()))
            }
            None => Err(self.error("the document ends too soon")),
        }
    }

    /// The start of the next value in a list or mapping, or `None` at its end.
    fn next_member(&mut self) -> Result<Option<Event<'a>>, SyntaxError> {
        loop {
            match self.next()? {
                Event::SequenceEnd | Event::MappingEnd => return Ok(None),
                event if event.is_node() => return Ok(Some(event)),
                _ => {}
            }
        }
    }

    fn value(&mut self, event: Event<'a>, depth: usize) -> Result<Value, SyntaxError> {
        if depth > DEEPEST_NESTING {
            return Err(self.error(format!("nested more than {DEEPEST_NESTING} deep")));
        }
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar(text, style, _, tag) => {
                let is_text = match tag.as_ref().and_then(|tag| tag.core_suffix()) {
                    Some(suffix) => suffix == "str",
                    None => style != ScalarStyle::Plain,
                };
                if is_text { Value::String(text.into_owned()) } else { plain_scalar(text) }
            }
            Event::SequenceStart(..) => {
                let mut list = Vec::new();
                while let Some(event) = self.next_member()? {
                    list.push(self.value(event, depth + 1)?);
                }
                Value::Array(list)
            }
            Event::MappingStart(..) => Value::Object(self.mapping(depth)?),
            other => {
                let target = other.alias_id().and_then(|id| self.anchors.get(&id));
                let target = target.ok_or_else(|| self.error("an alias lies inside its own anchor"))?;
                copy(target, depth, self.allowance).map_err(|reason| self.error(reason))?
            }
        };
        if let Some(anchor) = anchor {
            let kept = copy(&value, depth, self.allowance).map_err(|reason| self.error(reason))?;
            self.anchors.insert(anchor, kept);
        }
        Ok(value)
    }

    fn mapping(&mut self, depth: usize) -> Result<Map<String, Value>, SyntaxError> {
        let (mut entries, mut inherited) = (Map::new(), Vec::new());
        while let Some(event) = self.next_member()? {
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = match self.value(event, depth + 1)? {
                Value::String(text) => text,
                Value::Array(_) | Value::Object(_) => {
                    return Err(
                        self.error("a key must be plain text; is this a template that was not rendered?")
                    );
                }
                scalar => scalar.to_string(),
            };
            // Deeper down the last of two keys wins, as in kubectl. Here that would lose a whole object.
            if depth == 0 && entries.contains_key(&key) {
                return Err(
                    self.error(format!("{key:?} is there twice; is a --- missing between two objects?"))
                );
            }
            let event = self.next_member()?.ok_or_else(|| self.error("a key has no value"))?;
            if depth == 0 && key == "items" && matches!(event, Event::SequenceStart(..)) {
                while let Some(event) = self.next_member()? {
                    let item = self.value(event, depth + 2)?;
                    self.items.push(item.to_string().into());
                }
                continue;
            }
            match self.value(event, depth + 1)? {
                Value::Array(parents) if is_merge => inherited.extend(parents),
                parent if is_merge => inherited.push(parent),
                value => drop(entries.insert(key, value)),
            }
        }
        for parent in inherited {
            let Value::Object(parent) = parent else {
                return Err(self.error("<< takes a mapping or a list of them"));
            };
            for (key, value) in parent {
                entries.entry(key).or_insert(value);
            }
        }
        Ok(entries)
    }
}

fn copy(value: &Value, depth: usize, allowance: &mut usize) -> Result<Value, &'static str> {
    fn charge(value: &Value, depth: usize, allowance: &mut usize) -> Option<()> {
        // Text counts as the values that would fill the same memory.
        let weight = |text: &str| text.len() / size_of::<Value>();
        let cost = 1 + value.as_str().map_or(0, weight);
        *allowance = allowance.checked_sub(cost).filter(|_| depth <= DEEPEST_NESTING)?;
        match value {
            Value::Array(list) => list.iter().try_for_each(|item| charge(item, depth + 1, allowance)),
            Value::Object(entries) => entries.iter().try_for_each(|(key, item)| {
                *allowance = allowance.checked_sub(weight(key))?;
                charge(item, depth + 1, allowance)
            }),
            _ => Some(()),
        }
    }
    charge(value, depth, allowance).ok_or("aliases expand to too much; write the objects out")?;
    Ok(value.clone())
}

fn plain_scalar(text: Cow<'_, str>) -> Value {
    match &*text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => Value::Bool(true),
        "false" | "False" | "FALSE" => Value::Bool(false),
        other => number(other).unwrap_or_else(|| Value::String(text.into_owned())),
    }
}

fn number(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "");
    let (radix, whole) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
        [b'0', b'o' | b'O', ..] => (8, &digits[2..]),
        [b'0', b'b' | b'B', ..] => (2, &digits[2..]),
        [b'0', ..] => (8, &digits[..]),
        _ => (10, &digits[..]),
    };
    let sign = if text.starts_with('-') { -1 } else { 1 };
    match i64::from_str_radix(whole, radix) {
        Ok(whole) if !digits.contains(['-', '+']) => Some((whole * i64::from(sign)).into()),
        _ => serde_json::Number::from_f64(digits.parse::<f64>().ok()? * f64::from(sign)).map(Value::Number),
    }
}
