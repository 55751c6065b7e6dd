//! Deserializers for values where serde's defaults would be too strict or too lax.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A value with the number of its line, for error messages.
#[derive(Debug, Clone)]
#[cfg_attr(
    test,
    derive(schemars::JsonSchema),
    schemars(with = "T", bound = "T: schemars::JsonSchema")
)]
pub struct Spanned<T> {
    pub value: T,
    pub line: u64,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Spanned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let serde_saphyr::Spanned { value, referenced, .. } =
            Deserialize::deserialize(deserializer)?;
        Ok(Self { value, line: referenced.line() })
    }
}

/// Distinguishes a key with no value from a missing key, which `Option` alone does not.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Treats a key with no value as the default, for a section or list whose lines may all be
/// commented out.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Treats a key with no value as present, for a section whose presence turns a feature on.
pub fn present_or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    or_empty(deserializer).map(Some)
}

/// One string or a list of strings. An unquoted `[::1]`, which YAML parses as a list, therefore
/// works as an address.
#[cfg_attr(
    test,
    derive(schemars::JsonSchema),
    schemars(with = "crate::tests::reference::OneOrMany")
)]
pub struct Texts(pub Vec<String>);

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextsVisitor).map(Self)
    }
}

struct TextsVisitor;

impl<'de> Visitor<'de> for TextsVisitor {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a text or a list of texts; put a value like this one in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(vec![text.to_owned()])
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(vec![number.to_string()])
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        Ok(vec![value.to_string()])
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect()
    }
}

/// A section that may also be written as just a path.
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(untagged))]
pub enum PathOr<T> {
    Path(PathBuf),
    Section(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for PathOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PathOrVisitor(PhantomData))
    }
}

struct PathOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for PathOrVisitor<T> {
    type Value = PathOr<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a path, or keys with their values")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(PathOr::Path(text.into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Self::Value, A::Error> {
        T::deserialize(de::value::MapAccessDeserializer::new(keys)).map(PathOr::Section)
    }
}

/// The values that a group's `match` requires of one fact. Only the cloud's module knows which form
/// is valid for that fact.
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(untagged))]
pub enum Wanted {
    Texts(#[cfg_attr(test, schemars(with = "Texts"))] Vec<String>),
    Pairs(BTreeMap<String, Option<String>>),
}

impl<'de> Deserialize<'de> for Wanted {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(WantedVisitor)
    }
}

struct WantedVisitor;

impl<'de> Visitor<'de> for WantedVisitor {
    type Value = Wanted;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        TextsVisitor.expecting(f)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Wanted, E> {
        TextsVisitor.visit_str(text).map(Wanted::Texts)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Wanted, E> {
        TextsVisitor.visit_u64(number).map(Wanted::Texts)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Wanted, E> {
        TextsVisitor.visit_unit().map(Wanted::Texts)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Wanted, A::Error> {
        TextsVisitor.visit_seq(list).map(Wanted::Texts)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Wanted, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Wanted::Pairs)
    }
}

/// A mapping whose keys the user chooses. It keeps their order and line numbers.
#[cfg_attr(
    test,
    derive(schemars::JsonSchema),
    schemars(with = "BTreeMap<String, V>", bound = "V: schemars::JsonSchema")
)]
pub struct Entries<V>(pub Vec<(Spanned<String>, V)>);

impl<V> Default for Entries<V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Entries<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for EntriesVisitor<V> {
    type Value = Entries<V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries)
    }
}
