//! A table of named values.

use std::{collections::HashSet, fmt};

use super::{HeaderValue, Text};

/// The user headers of a message, in the order in which they were added.
///
/// ```
/// # use rabbit_listener::Headers;
/// let headers = Headers::from_iter([("shard", 7_u8)]);
/// assert_eq!(headers.get_int::<usize>("shard"), Some(7));
/// ```
#[derive(Clone, Default, PartialEq)]
pub struct Headers(pub(super) Vec<(Text, HeaderValue)>);

impl Headers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a header, and returns the value that it replaces.
    pub fn insert(
        &mut self,
        name: impl Into<String>,
        value: impl Into<HeaderValue>,
    ) -> Option<HeaderValue> {
        let (name, value) = (Text::from(name), value.into());
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, old)) => Some(std::mem::replace(old, value)),
            None => {
                self.0.push((name, value));
                None
            }
        }
    }

    /// Removes a header, and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<HeaderValue> {
        // Another client can send a name twice, and none of them may stay.
        let mut removed = self.0.extract_if(.., |(known, _)| known.as_bytes() == name.as_bytes());
        let first = removed.next();
        removed.for_each(drop);
        first.map(|(_, value)| value)
    }

    /// The value of a header.
    pub fn get(&self, name: &str) -> Option<&HeaderValue> {
        self.0.iter().find(|(known, _)| known.as_bytes() == name.as_bytes()).map(|(_, value)| value)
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
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub(crate) fn sort(&mut self) {
        self.0.sort_by(|(left, _), (right, _)| left.as_bytes().cmp(right.as_bytes()));
    }

    /// Adds `newer`, whose values win.
    pub(crate) fn merge(&mut self, newer: Self) {
        let names: HashSet<_> = newer.0.iter().map(|(name, _)| name).collect();
        self.0.retain(|(name, _)| !names.contains(name));
        self.0.extend(newer.0);
    }

    /// The number of headers.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no headers.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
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
