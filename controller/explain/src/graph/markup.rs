//! Keeps text from the cluster as text.

use tidegate_core::text::printable;

/// For the text and attribute values of XML and HTML.
pub(super) fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

/// For the inside of a quoted DOT label, where Graphviz expands entities as well as backslashes.
pub(super) fn escape_dot(text: &str) -> String {
    printable(text).replace('\\', r"\\").replace('"', r#"\""#).replace('&', "&amp;")
}

/// Cuts the middle out, since names tend to differ at their ends.
pub(super) fn shorten(text: &str, limit: usize) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    if characters.len() <= limit {
        return characters.into_iter().collect();
    }
    let (head, tail) = (&characters[..limit / 2], &characters[characters.len() - (limit - 1) / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}
