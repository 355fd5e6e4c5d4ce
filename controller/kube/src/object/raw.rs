//! An object as a server sent it. Going from its text straight to structs is much faster than by way of a tree.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::decode::{Fault, Parts};

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct RawObject<'a> {
    #[serde(skip)]
    whole: &'a str,
    #[serde(borrow)]
    metadata: Option<&'a RawValue>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

impl<'a> RawObject<'a> {
    pub fn new(whole: &'a str) -> serde_json::Result<Self> {
        Ok(Self { whole, ..serde_json::from_str(whole)? })
    }

    pub fn metadata(&self) -> &'a str {
        self.metadata.map_or("{}", RawValue::get)
    }

    pub(super) fn tree(&self) -> Result<Value, Fault> {
        serde_json::from_str(self.whole).map_err(|error| Fault::new("the object", error))
    }
}

impl Parts for RawObject<'_> {
    /// The tree forgives more, such as a null for a list, and names the field that it cannot forgive.
    fn part<T: DeserializeOwned>(&self, field: &str) -> Result<T, Fault> {
        let text = match field {
            "" => Some(self.whole),
            "metadata" => self.metadata.map(RawValue::get),
            "spec" => self.spec.map(RawValue::get),
            "status" => self.status.map(RawValue::get),
            _ => None,
        };
        text.and_then(|text| serde_json::from_str(text).ok()).map_or_else(|| self.tree()?.part(field), Ok)
    }
}
