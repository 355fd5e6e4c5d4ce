//! One object, in either encoding.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use super::decode::{Fault, Unknown, decode, decode_from};
use crate::protobuf;

#[derive(Clone, Copy)]
pub(crate) enum Tree<'a> {
    Json(&'a Value),
    Protobuf(protobuf::Reader<'a>),
}

impl<'a> From<&'a Value> for Tree<'a> {
    fn from(value: &'a Value) -> Self {
        Self::Json(value)
    }
}

impl<'a> Tree<'a> {
    /// Decodes one field, and ignores what the struct lacks.
    pub(super) fn part<T: Deserialize<'a>>(self, field: &str) -> Result<T, Fault> {
        match self {
            Self::Json(object) => decode(field, &object[field], Unknown::Ignore),
            Self::Protobuf(object) => match object.field(field).map_err(|error| Fault::new(field, error))? {
                Some(part) => decode_from(field, part),
                None => decode(field, &Value::Null, Unknown::Ignore),
            },
        }
    }

    /// As [`Self::part`], for the object itself.
    pub(super) fn whole<T: Deserialize<'a>>(self) -> Result<T, Fault> {
        match self {
            Self::Json(object) => decode("", object, Unknown::Ignore),
            Self::Protobuf(object) => decode_from("", object),
        }
    }

    /// Of protobuf, it has only the fields of the schema.
    pub(super) fn json(self) -> Result<Cow<'a, Value>, Fault> {
        if let Self::Json(object) = self { Ok(Cow::Borrowed(object)) } else { self.whole().map(Cow::Owned) }
    }
}
