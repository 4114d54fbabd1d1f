//! A table of named values.

use std::{collections::HashSet, fmt};

use super::{Carried, HeaderValue, Text};

/// The user headers of a message, in the order in which they were added.
///
/// ```
/// # use rabbit_listener::Headers;
/// let headers = Headers::from_iter([("shard", 7_u8)]);
/// assert_eq!(headers.get_int::<usize>("shard"), Some(7));
/// ```
#[derive(Clone, Default, PartialEq)]
pub struct Headers {
    pub(super) entries: Vec<(Text, HeaderValue)>,
    pub(super) carried: Carried,
}

impl Headers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn from_entries(entries: Vec<(Text, HeaderValue)>) -> Self {
        Self { entries, carried: Carried::default() }
    }

    /// Sets a header, and returns the value that it replaces.
    pub fn insert(
        &mut self,
        name: impl Into<String>,
        value: impl Into<HeaderValue>,
    ) -> Option<HeaderValue> {
        let (name, value) = (Text::from(name), value.into());
        self.carried.claim_header(name.as_bytes());
        let Some(index) = self.entries.iter().position(|(known, _)| *known == name) else {
            self.entries.push((name, value));
            return None;
        };
        // Another client can send a name twice, and the broker may act on either.
        self.entries.extract_if(index + 1.., |(known, _)| *known == name).for_each(drop);
        Some(std::mem::replace(&mut self.entries[index].1, value))
    }

    /// Removes a header, and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<HeaderValue> {
        // Another client can send a name twice, and none of them may stay.
        let mut removed =
            self.entries.extract_if(.., |(known, _)| known.as_bytes() == name.as_bytes());
        let first = removed.next();
        removed.for_each(drop);
        first.map(|(_, value)| value)
    }

    /// The value of a header.
    pub fn get(&self, name: &str) -> Option<&HeaderValue> {
        self.entries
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
        self.entries.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub(crate) fn sort(&mut self) {
        self.entries.sort_by(|(left, _), (right, _)| left.as_bytes().cmp(right.as_bytes()));
    }

    /// Adds `newer`, whose values win.
    pub(crate) fn merge(&mut self, newer: Self) {
        let names: HashSet<_> = newer.entries.iter().map(|(name, _)| name).collect();
        self.entries.retain(|(name, _)| !names.contains(name));
        self.entries.extend(newer.entries);
        self.carried = newer.carried;
    }

    /// The number of headers.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no headers.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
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

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
