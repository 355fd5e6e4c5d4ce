//! Reads and writes a KubeProxyConfiguration.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tidegate_kube::manifests;

use super::row::Effect;
use super::table::rows;
use super::{ProxySettings, value};

const KIND: &str = "KubeProxyConfiguration";
const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const LARGEST_FILE: u64 = 1 << 20;

pub fn read(path: &Path, settings: &mut ProxySettings) -> Result<()> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)))
        .context("cannot read it")?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "it is larger than 1 MiB, so it is no {KIND}");

    let root = configuration(manifests::documents(&bytes)?)?;
    let mut fields = BTreeMap::new();
    collect_fields("", &root, &mut fields)?;
    for row in rows() {
        let Some(value) = fields.get(row.field).filter(|value| is_given(row.field, value)) else { continue };
        let text = match row.effect {
            Effect::Sets(_) => as_flag_text(value).context(row.field)?,
            Effect::None(_) => String::new(),
        };
        settings.apply(&row, row.field, [text.as_str()])?;
    }
    Ok(())
}

/// kubeadm's own input holds other kinds beside it.
fn configuration(documents: Vec<Value>) -> Result<Map<String, Value>> {
    let (found, others): (Vec<_>, Vec<_>) = documents.into_iter().partition(|root| root["kind"] == KIND);
    let mut found = found.into_iter();
    let Some(Value::Object(mut root)) = found.next() else {
        match others.iter().find_map(|root| root["kind"].as_str()) {
            Some("ConfigMap") => bail!("it is a ConfigMap: give the {KIND} that its `data` holds"),
            Some(other) => bail!("kind: must be {KIND}, not {other:?}"),
            None => bail!("no document in it has `kind: {KIND}`"),
        }
    };
    ensure!(found.next().is_none(), "it holds more than one {KIND}");
    ensure!(
        root.remove("apiVersion").is_some_and(|version| version == API_VERSION),
        "apiVersion: must be {API_VERSION}"
    );
    // Kustomize wants every document to have metadata.
    root.retain(|key, _| key != "kind" && key != "metadata");
    Ok(root)
}

fn collect_fields<'a>(
    prefix: &str,
    section: &'a Map<String, Value>,
    fields: &mut BTreeMap<&'static str, &'a Value>,
) -> Result<()> {
    for (key, value) in section {
        let path = format!("{prefix}{key}");
        let inner = format!("{path}.");
        if let Some(field) = field_names().find(|field| *field == path) {
            fields.insert(field, value);
        } else if !field_names().any(|field| field.starts_with(&inner)) {
            bail!("{path}: a {KIND} has no such field{}", suggestion(prefix, key).unwrap_or_default());
        } else if !value.is_null() {
            let section = value.as_object().with_context(|| format!("{path}: expected a mapping"))?;
            collect_fields(&inner, section, fields)?;
        }
    }
    Ok(())
}

fn field_names() -> impl Iterator<Item = &'static str> {
    rows().map(|row| row.field).filter(|field| !field.is_empty())
}

/// The field that is spelt most like `key` in its section, or else spelt the same in another.
fn suggestion(prefix: &str, key: &str) -> Option<String> {
    let distance = |name: &&str| strsim::damerau_levenshtein(&name.to_lowercase(), &key.to_lowercase());
    let siblings = field_names().filter_map(|field| field.strip_prefix(prefix)?.split('.').next());
    let near = siblings.filter(|name| distance(name) <= 2).min_by_key(distance);
    let misplaced = || field_names().find(|field| field.rsplit('.').next() == Some(key));
    Some(format!("; did you mean {}?", near.or_else(misplaced)?))
}

fn is_given(field: &str, value: &Value) -> bool {
    // These are pointers in Go, so zero is a value of its own.
    const OPTIONAL: [&str; 5] = [
        "conntrack.maxPerCore",
        "conntrack.min",
        "conntrack.tcpCloseWaitTimeout",
        "conntrack.tcpEstablishedTimeout",
        "iptables.localhostNodePorts",
    ];
    !is_zero(value) || OPTIONAL.contains(&field) && !value.is_null() && value != ""
}

/// Go writes every field, and these values stand for the default.
fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => ["", "0", "0s"].contains(&text.trim()),
        Value::Array(list) => list.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

fn as_flag_text(value: &Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text.clone(),
        Value::Array(list) => list.iter().map(as_flag_text).collect::<Result<Vec<_>>>()?.join(","),
        Value::Object(_) => bail!("expected a value, found a mapping"),
        // Some tools write 2 as 2.0.
        scalar => scalar.as_f64().map_or_else(|| scalar.to_string(), |number| number.to_string()),
    })
}

impl ProxySettings {
    /// For `--write-config-to`. It leaves out the node's name, so that one file serves every node.
    pub fn as_file(&self) -> Value {
        let ranges: Vec<_> = self.cluster_cidrs.iter().map(ToString::to_string).collect();
        let mut file = json!({
            "apiVersion": API_VERSION,
            "kind": KIND,
            "bindAddress": self.primary_address,
            "clientConnection": {"kubeconfig": self.kubeconfig.as_deref().map(Path::to_string_lossy)},
            "clusterCIDR": ranges.join(","),
            "conntrack": self.conntrack_section(false),
            "detectLocalMode": self.detect_local.name(),
            "healthzBindAddress": self.health_address,
            "logging": self.logging_section(),
            "metricsBindAddress": self.metrics_address,
            "mode": self.mode.name(),
            "nodePortAddresses": self.node_port_list(),
        });
        let masquerade_section = if self.mode == super::Mode::Nftables { "nftables" } else { "iptables" };
        file[masquerade_section]["masqueradeAll"] = self.masquerade_all.into();
        file[self.mode.name()]["syncPeriod"] = value::show_duration(self.sync_period).into();
        file
    }
}
