//! The objects and problems of one file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tidegate_core::model::Event;

use super::listing::{self, LARGEST_FILE, State};
use crate::Problem;
use crate::object::{self, Details, Key, Kind, Origin, Rejected, Scope};
use crate::syntax::{self, Document, SyntaxError};

/// More problems than this in one file are only counted.
const MOST_PROBLEMS: usize = 100;

/// What a file says of an object.
#[derive(Clone)]
pub(super) enum Version {
    Good(Arc<Event>, Option<Box<Details>>),
    /// Holds what is safe to enforce if there has been no good version.
    Bad(Option<Arc<Event>>),
    /// It was there before, and may still be in a part that cannot be read.
    Unseen,
}

#[derive(Default)]
pub(super) struct Contents {
    pub objects: BTreeMap<Key, Version>,
    pub problems: Vec<Problem>,
    /// Some part was too broken to say which object it holds.
    pub incomplete: bool,
}

impl Contents {
    pub(super) fn read(path: &Path, state: &State, scope: Scope) -> Self {
        let label = path.to_string_lossy();
        match state {
            State::Ready(_) => match listing::read_bytes(path) {
                Ok(bytes) => Self::parse(&label, &bytes, scope, ""),
                Err(error) => Self::unreadable(&label, error),
            },
            State::BeingWritten => {
                Self::unreadable(&label, "is open for writing; it will be read once it is closed")
            }
            State::Unreadable(reason) => Self::unreadable(&label, reason),
        }
    }

    fn unreadable(label: &str, reason: impl Display) -> Self {
        let problem = Problem::new(label, &format!("{label}: {reason}"));
        Self { objects: BTreeMap::new(), problems: vec![problem], incomplete: true }
    }

    /// `namespace` is for the objects that name none. If it is empty, they are in `default`.
    pub(super) fn parse(label: &str, bytes: &[u8], scope: Scope, namespace: &str) -> Self {
        if bytes.len() as u64 > LARGEST_FILE {
            return Self::unreadable(label, listing::too_large());
        }
        let mut reader =
            Reader { label, scope, namespace, contents: Self::default(), problem_count: 0, is_muted: false };
        syntax::for_each(&syntax::decode_text(bytes), |document| match document {
            Ok(document) => reader.document(&document),
            Err(SyntaxError { line, reason }) => reader.nameless(&format!("line {line}"), reason),
        });
        if reader.problem_count > MOST_PROBLEMS {
            let message = format!("{label}: {} more problems", reader.problem_count - MOST_PROBLEMS);
            reader.contents.problems.push(Problem::new(label, &message));
        }
        reader.contents
    }
}

struct Reader<'a> {
    label: &'a str,
    scope: Scope<'a>,
    namespace: &'a str,
    contents: Contents,
    problem_count: usize,
    is_muted: bool,
}

/// `apiVersion` and `kind`. Either may be empty.
type Type<'a> = (&'a str, &'a str);

impl Reader<'_> {
    fn report(&mut self, place: &str, reason: impl Display) {
        if self.is_muted {
            return;
        }
        self.problem_count += 1;
        if self.problem_count <= MOST_PROBLEMS {
            let key = format!("{} #{}", self.label, self.problem_count);
            self.contents.problems.push(Problem::new(&key, &format!("{}, {place}: {reason}", self.label)));
        }
    }

    fn nameless(&mut self, place: &str, reason: impl Display) {
        self.contents.incomplete = true;
        self.report(place, reason);
    }

    fn document(&mut self, Document { line, root, items }: &Document) {
        let place = format!("line {line}");
        self.object(&place, root, ("", ""));
        if let Some(item_type) = item_type(root) {
            for (index, item) in items.iter().enumerate() {
                let place = format!("{place}, items[{index}]");
                match serde_json::from_str(item) {
                    Ok(item) => self.object(&place, &item, item_type),
                    Err(error) => self.nameless(&place, error),
                }
            }
        }
    }

    fn object(&mut self, place: &str, object: &Value, implied: Type) {
        if object.is_null() {
            return;
        }
        if !object.is_object() {
            return self.nameless(place, "expected a Kubernetes object, with apiVersion, kind and metadata");
        }
        if let Some(item_type) = item_type(object) {
            match &object["items"] {
                Value::Null => {}
                Value::Array(items) => {
                    for (index, item) in items.iter().enumerate() {
                        self.object(&format!("{place}, items[{index}]"), item, item_type);
                    }
                }
                _ => self.nameless(place, "items: expected a list"),
            }
            return;
        }
        let api_version = object["apiVersion"].as_str().unwrap_or(implied.0);
        let kind_name = object["kind"].as_str().unwrap_or(implied.1);
        if kind_name.is_empty() {
            return self.nameless(place, "kind: is required");
        }
        if !kind_name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return self.nameless(place, format_args!("kind: {kind_name:?} is not the name of a kind"));
        }
        // Ignoring a policy or a pod whose kind is misspelt would leave pods open.
        let is_policy =
            api_version == Kind::NetworkPolicy.api_version() && object["spec"]["podSelector"].is_object();
        let is_pod = api_version == Kind::Pod.api_version() && object["status"]["podIP"].is_string();
        let by_shape = is_policy.then_some(Kind::NetworkPolicy).or(is_pod.then_some(Kind::Pod));
        let kind = kind_of((api_version, kind_name)).or(by_shape);
        let kind = kind.filter(|kind| self.scope.drafts || !kind.is_workload());
        match kind.map(|kind| key_of(kind, &object["metadata"], self.namespace)) {
            None if api_version.starts_with(Kind::POLICY_GROUP) => {
                self.nameless(place, format_args!("kind: {api_version} has no {kind_name}"));
            }
            None => {}
            Some(Err(reason)) => self.nameless(place, format_args!("{kind_name}: {reason}")),
            Some(Ok(key)) if key.kind == Kind::Node => {
                let as_peer = Key { kind: Kind::PeerNode, ..key.clone() };
                let problems_before = self.problem_count;
                self.named(place, as_peer, object, (api_version, kind_name));
                // One problem for the object is enough.
                self.is_muted = self.problem_count > problems_before;
                if key.name.name == self.scope.node_name {
                    self.named(place, key, object, (api_version, kind_name));
                }
                self.is_muted = false;
            }
            Some(Ok(key)) => self.named(place, key, object, (api_version, kind_name)),
        }
    }

    fn named(&mut self, place: &str, key: Key, object: &Value, (api_version, kind_name): Type) {
        let mut converted = object::convert(&key, object, Origin::Manifest, self.scope);
        let expected =
            [("apiVersion", api_version, key.kind.api_version()), ("kind", kind_name, key.kind.name())];
        if let Some((field, found, wanted)) = expected.into_iter().find(|(_, found, wanted)| found != wanted)
        {
            let salvage =
                converted.map_or_else(|rejected| rejected.salvage, |accepted| Some(accepted.event.into()));
            converted = Err(Rejected {
                salvage: salvage.filter(|_| key.kind.is_policy()),
                ..Rejected::field(field, format_args!("must be {wanted}, not {found:?}"))
            });
        }
        let (version, fault) = match converted {
            Ok(accepted) => (Version::Good(accepted.event.into(), accepted.details), accepted.warning),
            Err(rejected) => (Version::Bad(rejected.salvage.map(Arc::from)), Some(rejected.fault)),
        };
        if let Some(fault) = fault {
            self.report(place, format_args!("{key}: {fault}"));
        }
        let earlier = self.contents.objects.get(&key);
        let keep_earlier = matches!((earlier, &version), (Some(Version::Good(..)), Version::Bad(_)));
        if earlier.is_some() {
            self.report(
                place,
                format_args!("{key}: is defined twice in this file; the last good one counts"),
            );
        }
        if !keep_earlier {
            self.contents.objects.insert(key, version);
        }
    }
}

/// For a list, the type of the items that state none.
fn item_type(object: &Value) -> Option<Type<'_>> {
    let name = object["kind"].as_str()?;
    let kind = ["List", "list", "LIST"].into_iter().find_map(|suffix| name.strip_suffix(suffix))?;
    let implied = (object["apiVersion"].as_str().unwrap_or_default(), kind);
    (kind.is_empty() || kind_of(implied).is_some()).then_some(implied)
}

/// Other projects have a `Service` or a `NetworkPolicy` too. A kind in a Kubernetes API group, or in
/// none, is ours, so that a wrong case or version is reported.
fn kind_of((api_version, name): Type) -> Option<Kind> {
    let kind = Kind::all().find(|kind| kind.name().eq_ignore_ascii_case(name))?;
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    (!group.contains('.') || group.ends_with(".k8s.io")).then_some(kind)
}

fn key_of(kind: Kind, metadata: &Value, default_namespace: &str) -> Result<Key, String> {
    let text = |field| match &metadata[field] {
        Value::Null => Ok(""),
        value => {
            value.as_str().ok_or_else(|| format!("metadata.{field}: expected a string (put it in quotes)"))
        }
    };
    match text("name")? {
        "" => Err("metadata.name: is required".into()),
        name => Ok(Key::new(
            kind,
            Some(text("namespace")?).filter(|it| !it.is_empty()).unwrap_or(default_namespace),
            name,
        )),
    }
}
