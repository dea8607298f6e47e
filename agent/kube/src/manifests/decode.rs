//! From a document to Kubernetes' own types, refusing the fields that those do not have.
//!
//! The type decides how a value is read, so `volumeHandle: 0123` keeps its zero.

use serde::{
    de::{self, DeserializeOwned, DeserializeSeed, Visitor, value::StrDeserializer},
    forward_to_deserialize_any,
};

use super::{
    error::ParseError,
    yaml::{Field, Node, Value},
};

/// A container or volume takes kilobytes in memory, however short it is in the file.
const MAX_ITEMS: usize = 4096;

pub(super) fn decode<T: DeserializeOwned>(node: &Node) -> Result<T, ParseError> {
    T::deserialize(At { node, mode: Mode::Strict }).map_err(|error| error.or_at(node.line))
}

/// The known name that `name` is probably a misspelling of.
pub(super) fn closest_name<'a>(name: &str, known: &[&'a str], max_edits: usize) -> Option<&'a str> {
    let name = name.chars().take(64).collect::<String>().to_lowercase();
    let distances =
        known.iter().map(|one| (strsim::osa_distance(&name, &one.to_lowercase()), *one));
    distances.min().filter(|(distance, _)| *distance <= max_edits).map(|(_, one)| one)
}

#[derive(Clone, Copy)]
struct At<'a> {
    node: &'a Node,
    mode: Mode,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// An unknown field is an error.
    Strict,
    /// An unknown field is skipped.
    Lenient,
    /// A Secret's `data`. `base64` wraps its output, and the API server skips those line breaks.
    Base64,
}

fn expected<T>(what: &str) -> Result<T, ParseError> {
    Err(ParseError::of_file(format!("expected {what}")))
}

impl<'de> de::Deserializer<'de> for At<'_> {
    type Error = ParseError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        match &self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
            _ => self.deserialize_str(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        match self.node.value {
            Value::Bool(value) => visitor.visit_bool(value),
            _ => expected("true or false, without quotes"),
        }
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        self.deserialize_i64(visitor)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        match self.node.value {
            Value::Integer(number) => visitor.visit_i64(number),
            _ => expected("a whole number, without quotes"),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        let text = self.node.text().unwrap_or_default();
        match &self.node.value {
            Value::List(_) | Value::Map(_) => expected("text"),
            _ if self.mode == Mode::Base64 => (visitor.visit_str(&text.replace(['\r', '\n'], "")))
                .or_else(|_: ParseError| expected("base64; plain text goes in stringData")),
            _ => visitor.visit_str(text),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        match self.node.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, ParseError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        match &self.node.value {
            Value::List(items) if items.len() <= MAX_ITEMS => {
                visitor.visit_seq(Items { list: self, next: 0 })
            }
            Value::List(_) => expected(&format!("at most {MAX_ITEMS} items")),
            _ => expected("a list"),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ParseError> {
        let Value::Map(fields) = &self.node.value else { return expected("keys with values") };
        let unknown = |field: &&Field| !known.contains(&&*field.key);
        let strict = self.mode == Mode::Strict && !name.is_empty();
        if strict && let Some(field) = fields.iter().find(unknown) {
            let message = match closest_name(&field.key, known, 2) {
                Some(meant) => format!("unknown field; did you mean {meant}?"),
                None => format!("unknown field in {name}; check its spelling and indentation"),
            };
            return Err(ParseError::new(field.line, message).in_key(&field.key));
        }
        visitor.visit_map(Fields { rest: fields, mode: self.mode, owner: name })
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ParseError> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct enum
        identifier
    }
}

struct Items<'a> {
    list: At<'a>,
    next: usize,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = ParseError;

    fn next_element_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, ParseError>
    where
        S: DeserializeSeed<'de>,
    {
        let index = self.next;
        let Some(node) = self.list.node.items().get(index) else { return Ok(None) };
        self.next += 1;
        let item = seed.deserialize(At { node, ..self.list });
        item.map(Some).map_err(|error| error.or_at(node.line).in_item(index))
    }
}

struct Fields<'a> {
    rest: &'a [Field],
    mode: Mode,
    /// The name of the struct, or nothing for a map.
    owner: &'static str,
}

impl<'de> de::MapAccess<'de> for Fields<'_> {
    type Error = ParseError;

    fn next_key_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, ParseError>
    where
        S: DeserializeSeed<'de>,
    {
        let key = self.rest.first().map(|field| StrDeserializer::new(&field.key));
        key.map(|key| seed.deserialize(key)).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, ParseError> {
        let Some(field) = self.rest.split_off_first() else { return expected("a key") };
        let mode = match (self.owner, field.key.as_str()) {
            // The cluster writes these, and adds to them with every release.
            ("Pod" | "PersistentVolumeClaim" | "PersistentVolume", "status") => Mode::Lenient,
            ("Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet" | "Job", "status") => {
                Mode::Lenient
            }
            ("Secret", "data") => Mode::Base64,
            _ => self.mode,
        };
        let value = seed.deserialize(At { node: &field.node, mode });
        value.map_err(|error| error.or_at(field.line).in_key(&field.key))
    }
}
