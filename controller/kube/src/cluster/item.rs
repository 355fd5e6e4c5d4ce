//! One object of a list or a watch.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// What is read of every object, however bad the rest is.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata<'a> {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Item<'a> {
    #[serde(skip)]
    text: &'a str,
    #[serde(default, borrow)]
    pub metadata: Metadata<'a>,
}

impl<'a> Item<'a> {
    /// `None` if the metadata cannot be read.
    pub(super) fn new(text: &'a str) -> Option<Self> {
        Some(Self { text, ..serde_json::from_str(text).ok()? })
    }

    /// Leaves out `managedFields`: it is often half of the object, and its owner can nest it too deep to parse.
    pub(super) fn tree(&self) -> serde_json::Result<Value> {
        let Some(skipped) = self.metadata.managed_fields.map(RawValue::get) else {
            return serde_json::from_str(self.text);
        };
        let start = skipped.as_ptr().addr() - self.text.as_ptr().addr();
        serde_json::from_str(&[&self.text[..start], "null", &self.text[start + skipped.len()..]].concat())
    }
}

#[test]
fn managed_fields_cannot_make_an_object_unreadable() {
    let object = |fields: &str| format!(r#"{{"metadata":{{"managedFields":{fields},"name":"a"}},"spec":1}}"#);
    let deep = object(&("[".repeat(1000) + &"]".repeat(1000)));
    assert_eq!(Item::new(&deep).unwrap().tree().unwrap().to_string(), object("null"));
}
