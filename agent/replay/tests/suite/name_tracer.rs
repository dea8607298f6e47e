//! Finds the names of all fields and variants that a type can be read from.
//!
//! serde's derived code tells a deserializer which names it accepts, aliases included. This
//! deserializer notes them, and makes up a value. Each time it meets an enum it takes the next
//! variant, so repeated passes reach every type.

use std::collections::BTreeMap;

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess,
    VariantAccess, Visitor,
    value::{Error, StrDeserializer},
};

/// Far more than the product of the sizes of the enums that lie within each other.
const PASSES: usize = 4_000;

type Names = &'static [&'static str];

/// How often each struct, enum or struct variant was met, by its own name and its members' names.
#[derive(Default)]
pub(crate) struct Tracer(pub(crate) BTreeMap<(&'static str, Names), usize>);

impl Tracer {
    pub(crate) fn trace<T: DeserializeOwned>(&mut self) {
        for _ in 0..PASSES {
            T::deserialize(&mut *self).unwrap();
        }
    }

    fn meet(&mut self, name: &'static str, members: Names) -> usize {
        *self.0.entry((name, members)).and_modify(|count| *count += 1).or_default()
    }
}

macro_rules! made_up {
    ($($($method:ident)|+ => $visit:ident($($value:expr)?);)*) => {$(
        made_up!(@each $($method)+ => $visit ($($value)?));
    )*};
    (@each $($method:ident)+ => $visit:ident $value:tt) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit $value
        }
    )+};
}

impl<'de> Deserializer<'de> for &mut Tracer {
    type Error = Error;

    made_up! {
        deserialize_any => visit_str("a");
        deserialize_bool => visit_bool(false);
        deserialize_unit => visit_unit();
        deserialize_u8 | deserialize_u16 | deserialize_u32 | deserialize_u64 => visit_u8(1);
        deserialize_i32 | deserialize_i64 => visit_u8(1);
    }

    serde::forward_to_deserialize_any! {
        i8 i16 f32 f64 char str string bytes byte_buf unit_struct identifier ignored_any
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Items(self, 1))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(Items(self, 1))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Items(self, len))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.meet(name, fields);
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let variant = variants[self.meet(name, variants) % variants.len()];
        visitor.visit_enum(Variant(self, variant))
    }
}

/// A sequence or map with this many items left.
struct Items<'a>(&'a mut Tracer, usize);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

impl<'de> MapAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_key_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(&mut *self.0)
    }
}

struct Variant<'a>(&'a mut Tracer, &'static str);

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<(T::Value, Self), Error> {
        Ok((seed.deserialize(StrDeserializer::<Error>::new(self.1))?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_struct(self.1, fields, visitor)
    }
}
