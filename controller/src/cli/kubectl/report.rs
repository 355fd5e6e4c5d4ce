//! Prints a merged answer, and says which nodes it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Error, Result, anyhow};
use serde::Serialize;
use serde_json::{Value, json};
use tidegate_core::text::printable;

use crate::cli::output::print;

/// It beats every other status, since what the silent nodes would have said is not known.
const PARTIAL: u8 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    Table,
    Json,
    Yaml,
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Output {
    /// How to print the result
    #[arg(short = 'o', long = "output", value_enum, default_value_t)]
    pub format: Format,
}

/// Which nodes answered, and why the others did not.
#[derive(Default)]
pub(super) struct Coverage {
    answered: BTreeSet<String>,
    unanswered: BTreeMap<String, String>,
}

impl Coverage {
    pub(super) fn record<T>(&mut self, node: &str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => drop(self.answered.insert(node.into())),
            Err(error) => self.miss(node, format!("{error:#}")),
        }
        outcome.ok()
    }

    pub(super) fn miss(&mut self, node: &str, reason: String) {
        self.unanswered.insert(node.into(), reason);
    }

    pub(super) fn answered(&self) -> &BTreeSet<String> {
        &self.answered
    }

    pub(super) fn unanswered(&self) -> &BTreeMap<String, String> {
        &self.unanswered
    }

    pub(super) fn is_complete(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub(super) fn ensure_any_answer(self) -> Result<Self> {
        if self.answered.is_empty() { Err(self.into_error()) } else { Ok(self) }
    }

    /// Names the nodes, for a command that has no answer to print.
    pub(super) fn into_error(self) -> Error {
        name_nodes(&self.unanswered);
        anyhow!("no node answered")
    }

    /// Prints `text`, or else the fields of `data` beside those that say how whole it is.
    pub(super) fn print<T: Display>(
        &self,
        output: Output,
        data: &impl Serialize,
        text: impl FnOnce() -> T,
    ) -> Result<()> {
        if output.format == Format::Table { print(text()) } else { self.print_data(output, data) }
    }

    pub(super) fn print_data(&self, output: Output, data: &impl Serialize) -> Result<()> {
        let mut data = serde_json::to_value(data)?;
        data["complete"] = self.is_complete().into();
        data["answered"] = json!(self.answered);
        data["unanswered"] = json!(self.unanswered);
        print_data(output, data)
    }

    /// The command's end: names the silent nodes, however the printing went.
    pub(super) fn conclude(&self, printed: Result<()>) -> Result<ExitCode> {
        self.conclude_with(printed.map(|()| ExitCode::SUCCESS))
    }

    pub(super) fn conclude_with(&self, outcome: Result<ExitCode>) -> Result<ExitCode> {
        if self.is_complete() {
            return outcome;
        }
        if let Err(error) = outcome {
            warn(format_args!("{error:#}"));
        }
        warn("the answer is partial, since it lacks these nodes:");
        name_nodes(&self.unanswered);
        Ok(PARTIAL.into())
    }
}

/// One line for each reason, with every node that has it.
pub(super) fn name_nodes(reasons: &BTreeMap<String, String>) {
    let mut by_reason = BTreeMap::<_, Vec<&str>>::new();
    reasons.iter().for_each(|(node, reason)| by_reason.entry(reason).or_default().push(node));
    for (reason, nodes) in by_reason {
        warn(format_args!("{}: {reason}", nodes.join(", ")));
    }
}

pub(super) fn warn(text: impl Display) {
    // With standard error closed, the exit status still tells.
    let _ = writeln!(std::io::stderr(), "tidegate: {}", printable(&text.to_string()));
}

pub(super) fn print_data(output: Output, data: Value) -> Result<()> {
    print(if output.format == Format::Yaml { yaml(data)? } else { escape_json(&format!("{data:#}")) + "\n" })
}

/// JSON escapes only some of what a terminal obeys. The rest can only be in strings, so this keeps the value.
pub(super) fn escape_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if character < '\x7f' || printable(character.encode_utf8(&mut [0; 4])).starts_with(character) {
            safe.push(character);
        } else {
            safe += &format!("\\u{:04x}", character as u32);
        }
    }
    safe
}

pub(super) fn yaml(data: Value) -> Result<String> {
    fn escape(value: Value) -> Value {
        match value {
            Value::String(text) => printable(&text).into(),
            Value::Array(items) => items.into_iter().map(escape).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, it)| (printable(&key), escape(it))).collect()
            }
            other => other,
        }
    }
    Ok(serde_saphyr::to_string(&escape(data))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_json_nor_yaml_carries_what_a_terminal_obeys() {
        let data = json!({"n\u{9b}ame": ["é\u{1b}[2J\u{7f}\u{202e}"]});
        let (json, yaml) = (escape_json(&data.to_string()), yaml(data.clone()).unwrap());
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), data);
        for line in json.lines().chain(yaml.lines()) {
            assert_eq!(printable(line), line);
        }
        assert!(json.contains('é') && yaml.contains('é'));
    }
}
