//! One object of a list or a watch.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Kind;
use crate::object::Tree;
use crate::protobuf::Reader;

/// An object as the server sent it.
pub(super) enum Encoded<'a> {
    Json(Cow<'a, str>),
    Protobuf(&'a [u8]),
}

/// What is read of every object, however bad the rest is.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
}

pub(super) struct Item<'a> {
    pub metadata: Metadata,
    content: Content<'a>,
}

enum Content<'a> {
    Json(Value),
    Unreadable(serde_json::Error),
    Protobuf(Reader<'a>),
}

impl<'a> Item<'a> {
    /// `None` if the metadata cannot be read.
    pub(super) fn new(object: &'a Encoded, kind: Kind) -> Option<Self> {
        match object {
            Encoded::Json(text) => {
                let Head { metadata } = serde_json::from_str(text).ok()?;
                let content =
                    parse(text, metadata.managed_fields).map_or_else(Content::Unreadable, Content::Json);
                let JsonMetadata { name, namespace, resource_version, .. } = metadata;
                Some(Self { metadata: Metadata { name, namespace, resource_version }, content })
            }
            Encoded::Protobuf(message) => {
                let object = Reader::new(message, kind.schema()?);
                let metadata = Metadata::deserialize(object.field("metadata").ok()??).ok()?;
                Some(Self { metadata, content: Content::Protobuf(object) })
            }
        }
    }

    pub(super) fn tree(&self) -> Result<Tree<'_>, &serde_json::Error> {
        match &self.content {
            Content::Json(value) => Ok(Tree::Json(value)),
            Content::Unreadable(error) => Err(error),
            Content::Protobuf(reader) => Ok(Tree::Protobuf(*reader)),
        }
    }
}

#[derive(Deserialize)]
struct Head<'a> {
    #[serde(default, borrow)]
    metadata: JsonMetadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JsonMetadata<'a> {
    name: String,
    namespace: String,
    resource_version: String,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

/// Leaves out `managedFields`: it is often half of the object, and its owner can nest it too deep to parse.
fn parse(text: &str, managed_fields: Option<&RawValue>) -> serde_json::Result<Value> {
    let Some(skipped) = managed_fields.map(RawValue::get) else { return serde_json::from_str(text) };
    let start = skipped.as_ptr().addr() - text.as_ptr().addr();
    serde_json::from_str(&[&text[..start], "null", &text[start + skipped.len()..]].concat())
}

#[test]
fn managed_fields_cannot_make_an_object_unreadable() {
    let object = |fields: &str| format!(r#"{{"metadata":{{"managedFields":{fields},"name":"a"}},"spec":1}}"#);
    let deep = Encoded::Json(object(&("[".repeat(1000) + &"]".repeat(1000))).into());
    let item = Item::new(&deep, Kind::Pod).unwrap();
    assert!(matches!(item.tree(), Ok(Tree::Json(tree)) if *tree.to_string() == object("null")));
}
