//! Sets serde-saphyr to kubectl's rules and to our limits, and words its errors.

use std::cell::Cell;
use std::rc::Rc;

use serde::de::DeserializeSeed;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error, MessageFormatter, Options, UserMessageFormatter};

use super::document::{Document, SyntaxError};
use super::tree::Tree;

const DEEPEST_NESTING: usize = 100;
/// In a debug build, the deepest nesting takes more than the 2 MiB of a thread's stack.
pub(super) const STACK: usize = 4 << 20;
/// A value is at most a key, a start and an end.
const EVENTS_PER_VALUE: usize = 3;
/// Copied text counts as one event for this many bytes.
const BYTES_PER_EVENT: usize = 16;

pub(super) struct Parser {
    /// How many events anchors and aliases may still copy. A file's documents share it, so that time and
    /// memory stay linear in the file's size.
    allowance: Rc<Cell<usize>>,
}

impl Parser {
    pub(super) fn for_file_of(size: usize) -> Self {
        Self { allowance: Rc::new(Cell::new(EVENTS_PER_VALUE * (200_000 + size / 4))) }
    }

    pub(super) fn parse(&self, text: &str, line: usize) -> Result<Document<'static>, SyntaxError> {
        let mut items = Vec::new();
        let root =
            serde_saphyr::with_deserializer_from_str_with_options(text, self.options(text.len()), |yaml| {
                Tree::Root(&mut items).deserialize(yaml)
            });
        Ok(Document { line, root: root.map_err(|error| syntax_error(&error, text, line))?, items })
    }

    fn options(&self, size: usize) -> Options {
        let (allowance, left) = (self.allowance.clone(), self.allowance.get());
        let options = serde_saphyr::options! {
            duplicate_keys: DuplicateKeyPolicy::LastWins,
            legacy_octal_numbers: true,
            // `yes` and `on` stay text until a field wants a boolean.
            strict_booleans: true,
            ignore_binary_tag_for_string: true,
            emit_comments: false,
            with_snippet: false,
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: left },
            budget: serde_saphyr::budget! {
                max_depth: DEEPEST_NESTING + 1,
                // A recorded event takes several times the memory of a value.
                max_recorded_anchor_events: left / EVENTS_PER_VALUE,
                max_recorded_anchor_bytes: left * BYTES_PER_EVENT,
                // An escape can be longer decoded than written.
                max_total_scalar_bytes: 2 * size + left * BYTES_PER_EVENT,
                // The file's size and the limits above bound these.
                max_events: usize::MAX,
                max_nodes: usize::MAX,
                max_aliases: usize::MAX,
                max_anchors: usize::MAX,
                max_merge_keys: usize::MAX,
                enforce_alias_anchor_ratio: false,
            },
        };
        options.with_budget_report(move |used| {
            let bytes = used.total_scalar_bytes + used.recorded_anchor_bytes;
            let events = (used.events + used.recorded_anchor_events).max(bytes / BYTES_PER_EVENT);
            // The report includes the document's own text, which is free.
            allowance.set(left.saturating_sub(events.saturating_sub(size)));
        })
    }
}

fn syntax_error(error: &Error, text: &str, first_line: usize) -> SyntaxError {
    let line = first_line + error.location().map_or(0, |at| at.line().saturating_sub(1) as usize);
    let mut reason = format!("bad YAML: {}", cause(error));
    // Text that was copied from a web page can hold one, and it is invisible.
    if let Some((line, _)) = (first_line..=line).zip(text.lines()).find(|(_, text)| text.contains('\u{a0}')) {
        reason += &format!("; line {line} has a no-break space, which is no space to YAML");
    }
    SyntaxError { line, reason }
}

fn cause(error: &Error) -> String {
    match error {
        Error::AliasError { error, .. } => cause(error),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!("nested more than {DEEPEST_NESTING} deep")
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            "aliases expand to too much; write the objects out".into()
        }
        Error::MultipleDocuments { .. } => "a second document starts here; put --- before it".into(),
        other => UserMessageFormatter.format_message(other).into(),
    }
}
