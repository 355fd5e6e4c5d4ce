//! What the parsers return.

use std::borrow::Cow;

use serde_json::Value;

pub(crate) struct Document<'a> {
    pub line: usize,
    /// Without `items`, if that is a list.
    pub root: Value,
    /// As JSON text, which takes far less memory than a tree.
    pub items: Vec<Cow<'a, str>>,
}

pub(crate) struct SyntaxError {
    pub line: usize,
    pub reason: String,
}
