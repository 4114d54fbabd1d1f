//! The broker's regular expressions. It matches them against bytes, not characters.

use std::fmt::Write;

use fancy_regex::Regex;

use crate::output::is_plain;

/// RabbitMQ 4.3 refuses a longer pattern.
pub(super) const LONGEST: usize = 1024;

/// `None` inside if it uses a part of PCRE that the regex library lacks.
pub(super) struct Pattern(Option<Regex>);

impl Pattern {
    pub(super) fn new(text: &str) -> Self {
        Self(Regex::new(&bytewise(text)).ok())
    }

    /// `None` if only the broker can tell.
    pub(super) fn matches(&self, name: &str) -> Option<bool> {
        self.0.as_ref()?.is_match(bytewise(name).as_str()).ok()
    }
}

fn bytewise(text: &str) -> String {
    text.bytes().map(char::from).collect()
}

/// Matches just this text, and holds nothing that a terminal acts on.
pub(super) fn literal(text: &str) -> String {
    let mut pattern = String::new();
    // With no backslash, the usual name needs only one pair of quotes in a shell.
    for character in fancy_regex::escape(text).replace(r"\.", "[.]").chars() {
        if is_plain(character) {
            pattern.push(character);
        } else {
            for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(pattern, r"\x{byte:02x}");
            }
        }
    }
    pattern
}

/// Matches the names that one of the alternatives matches whole.
pub(super) fn any_of(alternatives: &[&str]) -> String {
    match alternatives {
        [one] => format!("^{one}$"),
        _ => format!("^({})$", alternatives.join("|")),
    }
}
