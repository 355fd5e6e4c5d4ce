//! Puts the gate into a network configuration, or takes it out. Every other byte stays as it was.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::call::VERSIONS;

/// The plugin's `type`, and so its file name.
pub const PLUGIN: &str = "tidegate";
/// A key that marks the result of [`list_of`]. Runtimes pass over it.
pub const COPY_MARK: &str = "copiedByTidegate";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    #[serde(default)]
    cni_version: String,
    #[serde(default)]
    cni_versions: Vec<String>,
    #[serde(borrow)]
    plugins: Vec<&'a RawValue>,
}

impl<'a> List<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        serde_json::from_str(without_bom(text)).context("it is not a CNI configuration list")
    }
}

/// A gate that is there already keeps its place, since another chained plugin may insist on being last.
pub fn with_gate(text: &str, gate: &Value) -> Result<String> {
    let list = List::parse(text)?;
    let gates = list.plugins.iter().filter_map(|plugin| as_gate(plugin));
    if gates.eq([gate.clone()]) && as_gate(list.plugins[0]).is_none() {
        return Ok(text.into());
    }
    ensure!(
        list.cni_versions.iter().chain([&list.cni_version]).any(|it| VERSIONS.contains(&it.as_str())),
        "cniVersion: {:?} is not one of {}",
        list.cni_version,
        VERSIONS.join(", ")
    );
    let mut text = without_gate(text)?;
    let last = *List::parse(&text)?.plugins.last().context("plugins: no plugin connects the pod")?;
    let Range { start, end } = span(&text, last);
    let indent = &text[text[..start].trim_end().len()..start];
    let entry = format!(",{indent}{gate}");
    text.insert_str(end, &entry);
    Ok(text)
}

pub fn without_gate(text: &str) -> Result<String> {
    let plugins = List::parse(text)?.plugins;
    let Some(place) = plugins.iter().rposition(|plugin| as_gate(plugin).is_some()) else {
        return Ok(text.into());
    };
    let own = span(text, plugins[place]);
    let with_comma = match (place.checked_sub(1), plugins.get(place + 1)) {
        (Some(before), _) => span(text, plugins[before]).end..own.end,
        (None, Some(after)) => own.start..span(text, after).start,
        (None, None) => own,
    };
    without_gate(&[&text[..with_comma.start], &text[with_comma.end..]].concat())
}

/// The list that a runtime makes of a single plugin's file.
pub fn list_of(single: &str) -> Result<String> {
    let plugin: Value = serde_json::from_str(without_bom(single)).context("it is not JSON")?;
    ensure!(plugin["type"].is_string(), "type: it names no plugin. A list's file name must end in .conflist");
    let version = plugin["cniVersion"].as_str().unwrap_or_default();
    let list = json!({"cniVersion": version, "name": plugin["name"], "plugins": [plugin], COPY_MARK: true});
    Ok(format!("{list:#}\n"))
}

/// The stand-in for a single plugin's file, with what other installers have chained to the `old` one.
pub fn stand_in_for(single: &str, old: Option<&str>) -> Result<String> {
    let mut list: Value = serde_json::from_str(&list_of(single)?)?;
    let chained = old.and_then(|old| List::parse(old).ok()).map_or(Vec::new(), |old| old.plugins);
    let plugins = list["plugins"].as_array_mut().expect("it is a list");
    plugins.extend(chained.into_iter().skip(1).flat_map(|plugin| serde_json::from_str(plugin.get())));
    let is_same = |old: &&str| serde_json::from_str::<Value>(old).is_ok_and(|old| old == list);
    Ok(old.filter(is_same).map_or_else(|| format!("{list:#}\n"), String::from))
}

fn as_gate(plugin: &RawValue) -> Option<Value> {
    serde_json::from_str(plugin.get()).ok().filter(|plugin: &Value| plugin["type"] == PLUGIN)
}

/// Where in `text` a value lies that was borrowed from it.
pub fn span(text: &str, value: &RawValue) -> Range<usize> {
    let start = value.get().as_ptr().addr() - text.as_ptr().addr();
    start..start + value.get().len()
}

pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "{\n  \"name\": \"caf\u{e9}\",\n  \"cniVersion\": \"0.3.1\",\n  \"plugins\": [\n    \
                        {\"type\": \"ptp\", \"mtu\": 1.50e3},\n    {\"type\": \"portmap\"}\n  ]\n}\n";

    #[test]
    fn a_stand_in_keeps_what_others_chain_to_it() -> Result<()> {
        let single = |plugin| format!(r#"{{"cniVersion": "1.0.0", "name": "n", "type": "{plugin}"}}"#);
        let mut list: Value =
            serde_json::from_str(&with_gate(&stand_in_for(&single("ptp"), None)?, &gate())?)?;
        list["plugins"].as_array_mut().unwrap().push(json!({"type": "mesh"}));
        let theirs = list.to_string();
        assert_eq!(with_gate(&stand_in_for(&single("ptp"), Some(&theirs))?, &gate())?, theirs);
        list["plugins"][0]["type"] = "bridge".into();
        assert_eq!(serde_json::from_str::<Value>(&stand_in_for(&single("bridge"), Some(&theirs))?)?, list);
        Ok(())
    }

    fn gate() -> Value {
        json!({"type": PLUGIN})
    }

    fn types(text: &str) -> String {
        let list: Value = serde_json::from_str(without_bom(text)).unwrap();
        let plugins = list["plugins"].as_array().unwrap().iter();
        plugins.map(|plugin| plugin["type"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    fn chain(plugins: &str) -> String {
        let plugins: Vec<_> = plugins.split_whitespace().map(|name| json!({"type": name})).collect();
        json!({"cniVersion": "1.0.0", "plugins": plugins}).to_string()
    }

    #[test]
    fn the_gate_comes_and_goes_without_a_trace_however_the_file_was_saved() {
        for text in
            [LIST.into(), LIST.replace('\n', "\r\n"), format!("\u{feff}{LIST}"), LIST.replace('\n', "")]
        {
            let gated = with_gate(&text, &gate()).unwrap();
            assert_eq!(types(&gated), "ptp portmap tidegate");
            assert_eq!(with_gate(&gated, &gate()).unwrap(), gated);
            assert_eq!(without_gate(&gated).unwrap(), text);
        }
    }

    #[test]
    fn one_gate_is_left_after_the_first_plugin() {
        for (before, after) in [
            ("ptp tidegate mesh", "ptp tidegate mesh"),
            ("tidegate ptp", "ptp tidegate"),
            ("ptp tidegate mesh tidegate", "ptp mesh tidegate"),
        ] {
            assert_eq!(types(&with_gate(&chain(before), &gate()).unwrap()), after);
        }
        let patient = json!({"type": PLUGIN, "timeoutSeconds": 60});
        assert!(
            with_gate(&chain("ptp tidegate"), &patient).unwrap().ends_with(&format!("ptp\"}},{patient}]}}"))
        );
    }

    #[test]
    fn what_cannot_be_chained_is_named() {
        for (text, cause) in [
            (chain(""), "plugins: no plugin"),
            (LIST.replace("0.3.1", "0.2.0"), "cniVersion: \"0.2.0\""),
            (LIST.replace("plugins", "plugin"), "missing field `plugins`"),
            (format!("# comment\n{LIST}"), "line 1 column 1"),
        ] {
            let error = format!("{:#}", with_gate(&text, &gate()).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
