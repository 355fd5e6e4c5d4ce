//! Shows a message to serde as if it were the JSON of the same object.

use std::borrow::Cow;
use std::iter;

use k8s_openapi::jiff::Timestamp;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_json::Error;

use super::schema::{Schema, Shape};
use super::wire::{Entries, Payload};

/// A message, or one of its fields.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    shape: Shape,
    payload: Payload<'a>,
    /// A list or a map goes on in the later entries with this number.
    number: u32,
    later: Entries<'a>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(message: &'a [u8], schema: Schema) -> Self {
        Self::single(Shape::Message(schema), Payload::Bytes(message))
    }

    fn single(shape: Shape, payload: Payload<'a>) -> Self {
        Self { shape, payload, number: 0, later: Entries::default() }
    }

    pub(crate) fn field(self, wanted: &str) -> Result<Option<Self>, Error> {
        Ok(self.fields()?.find(|(name, _)| *name == wanted).map(|(_, field)| field))
    }

    /// Those of the schema that the message has, each once.
    fn fields(self) -> Result<impl Iterator<Item = (&'static str, Self)>, Error> {
        let Shape::Message(schema) = self.shape else { return Err(wrong_type()) };
        let (mut later, mut seen) = (entries(self.payload)?, 0_u64);
        Ok(iter::from_fn(move || {
            loop {
                let (number, payload) = later.next()?;
                let Some(row) = schema.iter().position(|field| field.0 == number) else { continue };
                let (_, name, shape) = schema[row];
                match (shape, payload) {
                    (Shape::List(_) | Shape::Map, _) if seen & 1 << row != 0 => {}
                    // It is `null` in JSON.
                    (Shape::Time, Payload::Bytes([])) => {}
                    _ => {
                        seen |= 1 << row;
                        return Some((name, Self { shape, payload, number, later }));
                    }
                }
            }
        }))
    }

    fn items(self) -> impl Iterator<Item = Payload<'a>> {
        let later = self.later.filter(move |(number, _)| *number == self.number);
        iter::once(self.payload).chain(later.map(|(_, payload)| payload))
    }

    fn pairs(self) -> Result<Vec<(Self, Self)>, Error> {
        let text = |pair: Entries<'a>, field| Self::single(Shape::Text, Payload::Bytes(pair.bytes(field)));
        self.items().map(|item| entries(item).map(|pair| (text(pair, 1), text(pair, 2)))).collect()
    }

    fn time(self) -> Result<Timestamp, Error> {
        let seconds = match entries(self.payload)?.find(|(number, _)| *number == 1) {
            Some((_, Payload::Number(seconds))) => seconds.cast_signed(),
            Some(_) => return Err(wrong_type()),
            None => 0,
        };
        Timestamp::from_second(seconds).map_err(Error::custom)
    }
}

fn entries(payload: Payload<'_>) -> Result<Entries<'_>, Error> {
    if let Payload::Bytes(message) = payload { Entries::new(message) } else { Err(wrong_type()) }
}

fn wrong_type() -> Error {
    Error::custom("it has another protobuf type than Kubernetes gives it")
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
        match (self.shape, self.payload) {
            // The server's JSON also replaces what is not UTF-8.
            (Shape::Text, Payload::Bytes(bytes)) => match String::from_utf8_lossy(bytes) {
                Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
                Cow::Owned(text) => visitor.visit_string(text),
            },
            (Shape::Integer, Payload::Number(number)) => visitor.visit_i64(number.cast_signed()),
            (Shape::Boolean, Payload::Number(number)) => visitor.visit_bool(number != 0),
            (Shape::Time, _) => visitor.visit_string(self.time()?.to_string()),
            (Shape::Message(_), _) => visitor.visit_map(MapDeserializer::new(self.fields()?)),
            (Shape::List(&shape), _) => {
                visitor.visit_seq(SeqDeserializer::new(self.items().map(|item| Self::single(shape, item))))
            }
            (Shape::Map, _) => visitor.visit_map(MapDeserializer::new(self.pairs()?.into_iter())),
            _ => Err(wrong_type()),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // A field that the schema lacks would always read as absent.
        if let Shape::Message(schema) = self.shape {
            let is_known = |field: &&str| schema.iter().any(|(_, known, _)| known == field);
            debug_assert!(fields.iter().all(is_known), "the schema lacks a field of {name}: {fields:?}");
        }
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier
    }
}
