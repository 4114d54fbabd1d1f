//! Deserializers for settings, which arrive typed from a file and as text from the environment.

use std::{fmt, marker::PhantomData, ops::RangeInclusive, path::PathBuf, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};

/// A value that people write as one word or number.
pub(crate) trait Setting: Sized {
    const EXPECTED: &'static str;

    fn parse(text: &str) -> Option<Self>;
}

macro_rules! numbers {
    ($($number:ty: $expected:literal),*) => {$(
        impl Setting for $number {
            const EXPECTED: &'static str = $expected;

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}
numbers!(u16: "a whole number up to 65535", u32: "a whole number", usize: "a whole number", i32: "an integer");

impl Setting for bool {
    const EXPECTED: &'static str = "true or false";

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }
}

impl Setting for String {
    const EXPECTED: &'static str = "text";

    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl Setting for PathBuf {
    const EXPECTED: &'static str = "a path";

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl Setting for Duration {
    const EXPECTED: &'static str = r#"a duration with its unit, such as "30s" or "250ms""#;

    fn parse(text: &str) -> Option<Self> {
        humantime::parse_duration(text).ok()
    }
}

impl Setting for bytesize::ByteSize {
    const EXPECTED: &'static str = r#"a size, such as "64 MiB""#;

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Setting for RangeInclusive<usize> {
    const EXPECTED: &'static str = r#"a number, or a range such as "2-8""#;

    fn parse(text: &str) -> Option<Self> {
        let ends = text.split_once("..=").or_else(|| text.split_once(['-', '–']));
        let (low, high) = ends.unwrap_or((text, text));
        Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
    }
}

/// Any scalar, as the text that was typed for it.
pub(crate) struct Scalar(pub(crate) String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.deserialize_any(Scalars)? {
            Written::One(text) => Ok(Self(text)),
            Written::List(_) => Err(Error::custom("expected one value, not a list")),
        }
    }
}

enum Written {
    One(String),
    List(Vec<String>),
}

struct Scalars;

macro_rules! visit_as_text {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E: Error>(self, value: $type) -> Result<Written, E> {
            Ok(Written::One(value.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for Scalars {
    type Value = Written;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number or a boolean")
    }

    visit_as_text!(visit_str: &str, visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_unit<E: Error>(self) -> Result<Written, E> {
        self.visit_str("")
    }

    fn visit_none<E: Error>(self) -> Result<Written, E> {
        self.visit_str("")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Written, A::Error> {
        let mut list = Vec::new();
        while let Some(Scalar(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(Written::List(list))
    }
}

fn parse<T: Setting, E: Error>(text: &str) -> Result<T, E> {
    T::parse(text.trim())
        .ok_or_else(|| E::custom(format_args!("expected {}, found {text:?}", T::EXPECTED)))
}

pub(crate) fn one<'de, D: Deserializer<'de>, T: Setting>(deserializer: D) -> Result<T, D::Error> {
    parse(&Scalar::deserialize(deserializer)?.0)
}

/// An empty value, as an unset environment variable often gives, is no value.
pub(crate) fn optional<'de, D: Deserializer<'de>, T: Setting>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let Scalar(text) = Scalar::deserialize(deserializer)?;
    (!text.trim().is_empty()).then(|| parse(&text)).transpose()
}

/// A list, or its items in one text with commas between them.
pub(crate) fn list<'de, D: Deserializer<'de>, T: Setting>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let items = split_list(deserializer, |text| text.split(',').map(str::to_owned).collect())?;
    items.iter().filter(|item| !item.trim().is_empty()).map(|item| parse(item)).collect()
}

pub(crate) fn split_list<'de, D: Deserializer<'de>>(
    deserializer: D,
    split: fn(&str) -> Vec<String>,
) -> Result<Vec<String>, D::Error> {
    Ok(match deserializer.deserialize_any(Scalars)? {
        Written::One(text) => split(&text),
        Written::List(items) => items,
    })
}

pub(crate) fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let size: bytesize::ByteSize = one(deserializer)?;
    Ok(usize::try_from(size.as_u64()).unwrap_or(usize::MAX))
}

/// A table of settings, or a boolean that takes their defaults or turns them off.
pub(crate) fn switch_or_table<'de, D: Deserializer<'de>, T: Deserialize<'de> + From<bool>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    deserializer.deserialize_any(SwitchOrTable(PhantomData))
}

struct SwitchOrTable<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + From<bool>> Visitor<'de> for SwitchOrTable<T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("true, false or a table")
    }

    fn visit_bool<E: Error>(self, on: bool) -> Result<Option<T>, E> {
        Ok(Some(on.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Option<T>, E> {
        if text.trim().is_empty() { Ok(None) } else { self.visit_bool(parse(text)?) }
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Option<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Option<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_unit<E: Error>(self) -> Result<Option<T>, E> {
        Ok(None)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Option<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(Some)
    }
}
