//! Reads JSON into structs as the API server does, and names the field that does not fit.
//!
//! Serde's own rules differ in ways that matter: it refuses `null` for a list, and takes `[]` for a struct,
//! which would make `ingress: [[]]` a rule that allows everything.

use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserialize, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

/// What is wrong with which field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {reason}")]
pub(crate) struct Fault {
    field: String,
    reason: String,
}

impl Fault {
    pub(crate) fn new(field: impl Into<String>, reason: impl fmt::Display) -> Self {
        Self { field: field.into(), reason: reason.to_string() }
    }

    /// For a fault in a part of an object, which lies at `field`.
    pub(crate) fn within(self, field: &str) -> Self {
        Self { field: format!("{field}.{}", self.field), ..self }
    }

    pub(crate) fn with_effect(self, effect: &str) -> Self {
        Self { reason: format!("{}; {effect}", self.reason), ..self }
    }
}

/// What to do about a field that the struct does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unknown {
    Ignore,
    Refuse,
}

/// `field` is where `value` lies in its object, or empty for the whole object.
pub(super) fn decode<'a, T: Deserialize<'a>>(
    field: &str,
    value: &'a Value,
    unknown: Unknown,
) -> Result<T, Fault> {
    decode_from(field, Reader { value, unknown })
}

pub(super) fn decode_from<'a, T: Deserialize<'a>>(
    field: &str,
    reader: impl Deserializer<'a, Error = Error> + Copy,
) -> Result<T, Fault> {
    // Tracking the path allocates for every key, so only a failure pays for it.
    T::deserialize(reader).or_else(|_| serde_path_to_error::deserialize(reader)).map_err(|error| {
        let path = error.path().to_string();
        let field = match path.as_str() {
            "." => field.to_owned(),
            _ if field.is_empty() || path.starts_with('[') => format!("{field}{path}"),
            _ => format!("{field}.{path}"),
        };
        Fault::new(field, error.inner())
    })
}

/// For a mapping whose fields are read one by one.
pub(super) fn check_fields(
    field: &str,
    value: &Value,
    known: &[&str],
    unknown: Unknown,
) -> Result<(), Fault> {
    let mut names = value.as_object().into_iter().flat_map(|entries| entries.keys());
    match names.find(|name| unknown == Unknown::Refuse && !known.contains(&name.as_str())) {
        None => Ok(()),
        Some(name) => Err(Fault::new(
            if field.is_empty() { name } else { field },
            format!("unknown field `{name}`, expected one of `{}`", known.join("`, `")),
        )),
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    value: &'a Value,
    unknown: Unknown,
}

impl<'a> Reader<'a> {
    fn mismatch(self, expected: &str) -> Error {
        match self.value {
            Value::Array(_) => Error::custom(format!("expected {expected}, found a list")),
            Value::Object(_) => Error::custom(format!("expected {expected}, found a mapping")),
            scalar => Error::custom(format!("expected {expected}, found {scalar}")),
        }
    }

    /// A null in one of `fields` counts as absent.
    fn visit_entries<V: Visitor<'a>>(self, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        if !self.value.is_object() && !self.value.is_null() {
            return Err(self.mismatch("a mapping"));
        }
        let entries = (self.value.as_object().into_iter().flatten())
            .filter(|(key, value)| !(value.is_null() && fields.contains(&key.as_str())))
            .map(|(key, value)| (key.as_str(), Self { value, ..self }));
        visitor.visit_map(MapDeserializer::new(entries))
    }
}

impl<'a> IntoDeserializer<'a, Error> for Reader<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Deserializer<'a> for Reader<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.value.deserialize_any(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    /// YAML 1.1's other words for true and false are text until a field wants a boolean.
    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match (self.value.as_bool(), self.value.as_str().map(str::to_ascii_lowercase).as_deref()) {
            (Some(true), _) | (_, Some("y" | "yes" | "on")) => visitor.visit_bool(true),
            (Some(false), _) | (_, Some("n" | "no" | "off")) => visitor.visit_bool(false),
            _ => Err(self.mismatch("true or false")),
        }
    }

    fn deserialize_i64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value.as_f64() {
            Some(number) if number.fract() == 0.0 => visitor.visit_i64(number as i64),
            _ => Err(self.mismatch("a whole number")),
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Null => visitor.visit_borrowed_str(""),
            Value::Bool(_) | Value::Number(_) => Err(self.mismatch("a string (put it in quotes)")),
            _ => Err(self.mismatch("a string")),
        }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.value.is_array() && !self.value.is_null() {
            return Err(self.mismatch("a list"));
        }
        let items = self.value.as_array().into_iter().flatten();
        visitor.visit_seq(SeqDeserializer::new(items.map(|value| Self { value, ..self })))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_entries(&[], visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.unknown == Unknown::Refuse
            && let Some(entries) = self.value.as_object()
            && let Some(key) = entries.keys().find(|key| !fields.contains(&key.as_str()))
        {
            return Err(Error::unknown_field(key, fields));
        }
        self.visit_entries(fields, visitor)
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        i8 i16 i32 i128 u8 u16 u32 u64 u128 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct enum identifier
    }
}
