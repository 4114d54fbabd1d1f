//! A table of named values.

use std::{collections::HashSet, fmt, sync::OnceLock};

use bytes::Bytes;

use super::{Carried, HeaderValue, Text};

/// Holds the bytes of a table that has a type we do not know.
const UNREADABLE: &str = "x-unreadable-headers";

type Entries = Vec<(Text, HeaderValue)>;

/// The user headers of a message, in the order in which they were added.
///
/// ```
/// # use rabbit_listener::Headers;
/// let headers = Headers::from_iter([("shard", 7_u8)]);
/// assert_eq!(headers.get_int::<usize>("shard"), Some(7));
/// ```
#[derive(Clone, Default)]
pub struct Headers {
    table: Table,
    pub(super) carried: Carried,
}

#[derive(Clone)]
enum Table {
    Own(Entries),
    /// As it came. Most listeners read no header, so it is decoded when one first does.
    Received(Bytes, OnceLock<Box<Headers>>),
}

impl Default for Table {
    fn default() -> Self {
        Self::Own(Entries::new())
    }
}

impl Headers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn from_entries(entries: Entries) -> Self {
        Self { table: Table::Own(entries), carried: Carried::default() }
    }

    /// `encoded` has the entries of a table, without the length in front of them.
    pub(super) fn received(encoded: Bytes) -> Self {
        Self { table: Table::Received(encoded, OnceLock::new()), carried: Carried::default() }
    }

    pub(super) fn entries(&self) -> &Entries {
        match &self.table {
            Table::Own(entries) => entries,
            Table::Received(encoded, decoded) => {
                let unreadable = || Self::from_iter([(UNREADABLE, encoded.to_vec())]);
                decoded
                    .get_or_init(|| Self::decode(encoded).unwrap_or_else(unreadable).into())
                    .entries()
            }
        }
    }

    pub(super) fn entries_mut(&mut self) -> &mut Entries {
        if let Table::Received(..) = self.table {
            self.table = Table::Own(self.entries().clone());
        }
        let Table::Own(entries) = &mut self.table else { unreachable!("it has just been decoded") };
        entries
    }

    /// Whether that shows without decoding.
    fn lacks(&self, name: &str) -> bool {
        let Table::Received(encoded, decoded) = &self.table else { return false };
        let Ok(length) = u8::try_from(name.len()) else { return true };
        let is_at = |place: usize| encoded[place + 1..].starts_with(name.as_bytes());
        // A name stands behind its length.
        decoded.get().is_none()
            && name != UNREADABLE
            && !memchr::memchr_iter(length, encoded).any(is_at)
    }

    /// Sets a header, and returns the value that it replaces.
    pub fn insert(
        &mut self,
        name: impl Into<String>,
        value: impl Into<HeaderValue>,
    ) -> Option<HeaderValue> {
        let (name, value) = (Text::from(name), value.into());
        self.carried.claim_header(name.as_bytes());
        let Some(index) = self.entries().iter().position(|(known, _)| *known == name) else {
            self.entries_mut().push((name, value));
            return None;
        };
        // Another client can send a name twice, and the broker may act on either.
        self.entries_mut().extract_if(index + 1.., |(known, _)| *known == name).for_each(drop);
        Some(std::mem::replace(&mut self.entries_mut()[index].1, value))
    }

    /// Removes a header, and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<HeaderValue> {
        if self.lacks(name) {
            return None;
        }
        // Another client can send a name twice, and none of them may stay.
        let mut removed =
            self.entries_mut().extract_if(.., |(known, _)| known.as_bytes() == name.as_bytes());
        let first = removed.next();
        removed.for_each(drop);
        first.map(|(_, value)| value)
    }

    /// The value of a header.
    pub fn get(&self, name: &str) -> Option<&HeaderValue> {
        if self.lacks(name) {
            return None;
        }
        self.entries()
            .iter()
            .find(|(known, _)| known.as_bytes() == name.as_bytes())
            .map(|(_, value)| value)
    }

    /// The value of a header that is text.
    pub fn get_str(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    /// The value of a header that is an integer of any width, if it fits in `T`.
    pub fn get_int<T: TryFrom<i64>>(&self, name: &str) -> Option<T> {
        self.get(name)?.as_i64()?.try_into().ok()
    }

    /// The names and values. In a name that is not UTF-8, U+FFFD stands for the other bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &HeaderValue)> {
        self.entries().iter().map(|(name, value)| (name.as_str(), value))
    }

    pub(crate) fn sort(&mut self) {
        self.entries_mut().sort_by(|(left, _), (right, _)| left.as_bytes().cmp(right.as_bytes()));
    }

    /// Adds `newer`, whose values win.
    pub(crate) fn merge(&mut self, mut newer: Self) {
        let names: HashSet<_> = newer.entries().iter().map(|(name, _)| name).collect();
        self.entries_mut().retain(|(name, _)| !names.contains(name));
        self.entries_mut().append(newer.entries_mut());
        self.carried = newer.carried;
    }

    /// The number of headers.
    pub fn len(&self) -> usize {
        self.entries().len()
    }

    /// Whether there are no headers.
    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }
}

impl<N: Into<String>, V: Into<HeaderValue>> Extend<(N, V)> for Headers {
    fn extend<I: IntoIterator<Item = (N, V)>>(&mut self, entries: I) {
        for (name, value) in entries {
            self.insert(name, value);
        }
    }
}

impl<N: Into<String>, V: Into<HeaderValue>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(entries: I) -> Self {
        let mut headers = Self::new();
        headers.extend(entries);
        headers
    }
}

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.entries() == other.entries()
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
