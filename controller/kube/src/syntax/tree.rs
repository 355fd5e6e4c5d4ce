//! Builds a JSON tree from YAML. `Value`'s own visitor would hold a whole `List` as a tree, and take two
//! objects with no `---` between them for one.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Where a value is in its document. The elements of the root's `items` go to the `Vec`, as JSON text.
pub(super) enum Tree<'a> {
    Root(&'a mut Vec<Cow<'static, str>>),
    Items(&'a mut Vec<Cow<'static, str>>),
    Inner,
}

impl<'de> DeserializeSeed<'de> for Tree<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Value, D::Error> {
        // A commit hash such as 12e3456 overflows as a number, and kubectl reads it as text. serde-saphyr
        // gives its spelling only in this error.
        yaml.deserialize_any(self).or_else(|error| {
            let message = error.to_string();
            let text = message.strip_prefix("non-finite float `").and_then(|rest| rest.split('`').next());
            text.map(Value::from).ok_or(error)
        })
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Tree<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(element) = elements.next_element_seed(Tree::Inner)? {
            match &mut self {
                Self::Items(items) => items.push(element.to_string().into()),
                _ => list.push(element),
            }
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key_seed(Key(matches!(self, Self::Root(_)).then_some(&map)))? {
            let place = match &mut self {
                Self::Root(items) if key == "items" => Tree::Items(items),
                _ => Tree::Inner,
            };
            let is_items = matches!(place, Tree::Items(_));
            let value = entries.next_value_seed(place)?;
            if !(is_items && value.is_array()) {
                map.insert(key, value);
            }
        }
        Ok(map.into())
    }
}

/// A mapping's key. It must not be in the given entries. Below the root the last of two keys wins, as in kubectl.
struct Key<'a>(Option<&'a Map<String, Value>>);

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<String, D::Error> {
        let key = match Tree::Inner.deserialize(yaml)? {
            Value::String(text) => text,
            Value::Array(_) | Value::Object(_) => {
                return Err(Error::custom(
                    "a key must be plain text; is this a template that was not rendered?",
                ));
            }
            scalar => scalar.to_string(),
        };
        if self.0.is_some_and(|entries| entries.contains_key(&key)) {
            return Err(Error::custom(format!(
                "{key:?} is there twice; is a --- missing between two objects?"
            )));
        }
        Ok(key)
    }
}
