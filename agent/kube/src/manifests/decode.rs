//! From a tree to Kubernetes' own types, refusing the fields that those do not have.
//!
//! The type decides how a value is read, so `volumeHandle: 0123` keeps its zero.

use serde::{
    de::{self, DeserializeOwned, DeserializeSeed, Visitor, value::StrDeserializer},
    forward_to_deserialize_any,
};

use super::{
    fault::Fault,
    tree::{Field, Node, Value},
};

/// A container or volume takes kilobytes in memory, however short it is in the file.
const MAX_ITEMS: usize = 4096;
/// The objects whose `status` the cluster writes, and adds to with every release.
const OPEN_STATUS: [&str; 3] = ["Pod", "PersistentVolumeClaim", "PersistentVolume"];

pub(super) fn decode<T: DeserializeOwned>(node: &Node) -> Result<T, Fault> {
    T::deserialize(At { node, strict: true }).map_err(|fault| fault.or_at(node.line))
}

/// The known name that `name` is probably a slip for.
pub(super) fn likeliest<'a>(name: &str, known: &[&'a str], slips: usize) -> Option<&'a str> {
    let name = name.chars().take(64).collect::<String>().to_lowercase();
    let distances =
        known.iter().map(|one| (strsim::osa_distance(&name, &one.to_lowercase()), *one));
    distances.min().filter(|(distance, _)| *distance <= slips).map(|(_, one)| one)
}

#[derive(Clone, Copy)]
struct At<'a> {
    node: &'a Node,
    strict: bool,
}

impl At<'_> {
    fn plain(&self) -> Option<&str> {
        if let Value::Plain(text) = &self.node.value { Some(text) } else { None }
    }
}

fn expected<T>(what: &str) -> Result<T, Fault> {
    Err(Fault::of_file(format!("expected {what}")))
}

/// By YAML 1.1, which kubectl follows.
fn integer(text: &str) -> Option<i64> {
    let text = text.replace('_', "");
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x', ..] => (&text[2..], 16),
        [b'0', b'o', ..] => (&text[2..], 8),
        [b'0', _, ..] => (&text[1..], 8),
        _ => (&text[..], 10),
    };
    i64::from_str_radix(digits, radix).ok()
}

impl<'de> de::Deserializer<'de> for At<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::Plain(text) | Value::Quoted(text) => visitor.visit_str(text),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.plain().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "y" | "on") => visitor.visit_bool(true),
            Some("false" | "no" | "n" | "off") => visitor.visit_bool(false),
            _ => expected("true or false, without quotes"),
        }
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_i64(visitor)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.plain().and_then(integer) {
            Some(number) => visitor.visit_i64(number),
            None => expected("a whole number, without quotes"),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.node.value {
            Value::List(_) | Value::Map(_) => expected("text"),
            _ => visitor.visit_str(self.node.text().unwrap_or_default()),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.node.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.node.value {
            Value::List(items) if items.len() <= MAX_ITEMS => {
                visitor.visit_seq(Items { list: self, next: 0 })
            }
            Value::List(_) => expected(&format!("at most {MAX_ITEMS} items")),
            _ => expected("a list"),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let Value::Map(fields) = &self.node.value else { return expected("keys with values") };
        let unknown = |field: &&Field| !known.contains(&&*field.key);
        if let Some(field) = fields.iter().find(unknown).filter(|_| self.strict && !name.is_empty())
        {
            let message = match likeliest(&field.key, known, 2) {
                Some(meant) => format!("unknown field; did you mean {meant}?"),
                None => format!("unknown field in {name}; check its spelling and indentation"),
            };
            return Err(Fault::new(field.line, message).in_key(&field.key));
        }
        let open_status = OPEN_STATUS.contains(&name);
        visitor.visit_map(Fields { rest: fields, strict: self.strict, open_status })
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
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
    type Error = Fault;

    fn next_element_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Fault>
    where
        S: DeserializeSeed<'de>,
    {
        let index = self.next;
        let Some(node) = self.list.node.items().get(index) else { return Ok(None) };
        self.next += 1;
        let item = seed.deserialize(At { node, ..self.list });
        item.map(Some).map_err(|fault| fault.or_at(node.line).in_item(index))
    }
}

struct Fields<'a> {
    rest: &'a [Field],
    strict: bool,
    open_status: bool,
}

impl<'de> de::MapAccess<'de> for Fields<'_> {
    type Error = Fault;

    fn next_key_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Fault>
    where
        S: DeserializeSeed<'de>,
    {
        let key = self.rest.first().map(|field| StrDeserializer::new(&field.key));
        key.map(|key| seed.deserialize(key)).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        let Some(field) = self.rest.split_off_first() else { return expected("a key") };
        let strict = self.strict && !(self.open_status && *field.key == *"status");
        let value = seed.deserialize(At { node: &field.node, strict });
        value.map_err(|fault| fault.or_at(field.line).in_key(&field.key))
    }
}
