//! Thin Multus copies the first configuration that is not its own into its own, as its delegate. It would take a
//! stand-in for that file too, and nest it. So the gate goes into the delegate, and no file is added.

use anyhow::Result;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::conflist::{self, COPY_MARK, span};

/// What Multus writes below CNI 1.0. From then on it writes a list, which can take the gate itself.
pub const FILE: &str = "00-multus.conf";

/// A single plugin's configuration, or a list.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Network<'a> {
    r#type: String,
    #[serde(borrow)]
    plugins: Vec<&'a RawValue>,
    #[serde(borrow)]
    delegates: Vec<&'a RawValue>,
}

fn parse(text: &str) -> Network<'_> {
    serde_json::from_str(conflist::without_bom(text)).unwrap_or_default()
}

/// The one that connects the pod, if this is a configuration of Multus.
fn delegate(text: &str) -> Option<&RawValue> {
    let network = parse(text);
    let network = network.plugins.first().map(|first| parse(first.get())).unwrap_or(network);
    network.delegates.first().copied().filter(|_| network.r#type == "multus")
}

/// A delegate with no version was written by hand, and then Multus copies nothing.
pub fn has_copy(text: &str) -> bool {
    let as_value = |raw: &RawValue| serde_json::from_str::<Value>(raw.get()).ok();
    delegate(text).and_then(as_value).is_some_and(|it| it["cniVersion"].is_string())
}

pub fn with_gate(text: &str, gate: &Value) -> Result<String> {
    edit_delegate(text, |own| {
        if !parse(&own).plugins.is_empty() {
            return conflist::with_gate(&own, gate);
        }
        let single: Value = serde_json::from_str(&own)?;
        let (version, name) = (&single["cniVersion"], &single["name"]);
        let list = format!(
            r#"{{"cniVersion":{version},"name":{name},{}:true,"plugins":[{own}]}}"#,
            json!(COPY_MARK)
        );
        conflist::with_gate(&list, gate)
    })
}

/// Any other text stays as it is.
pub fn without_gate(text: &str) -> Result<String> {
    edit_delegate(text, Ok)
}

/// `change` gets the delegate as its owner wrote it.
fn edit_delegate(text: &str, change: impl FnOnce(String) -> Result<String>) -> Result<String> {
    let Some(found) = delegate(text) else { return Ok(text.into()) };
    let mut edited = text.to_owned();
    edited.replace_range(span(text, found), &change(original(found.get())?)?);
    Ok(edited)
}

/// Without the gate, the list that we put around it, and the copies of Multus that it has taken from our stand-ins.
fn original(text: &str) -> Result<String> {
    if parse(text).plugins.is_empty() {
        return Ok(text.into());
    }
    let list = conflist::without_gate(text)?;
    let is_ours = serde_json::from_str::<Value>(&list)?[COPY_MARK] == true;
    match (delegate(&list), &parse(&list).plugins[..]) {
        (Some(nested), _) if is_ours => original(nested.get()),
        (_, [single]) if is_ours => Ok(single.get().into()),
        _ => Ok(list.clone()),
    }
}
