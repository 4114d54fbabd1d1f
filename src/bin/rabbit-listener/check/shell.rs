//! Commands for a POSIX shell. Anyone who can declare chooses the names in them.

use std::fmt::Write;

use serde_json::Value;

use crate::output::{inert_json, is_plain};

/// `None` if a word cannot be written.
pub(super) fn rabbitmqctl(
    action: &str,
    options: &[(&str, &str)],
    arguments: &[&str],
) -> Option<String> {
    let mut words = vec!["rabbitmqctl".to_owned(), action.to_owned()];
    // With `=` and `--`, no value is taken for an option.
    for (name, value) in options {
        words.push(format!("--{name}={}", word(value)?));
    }
    words.extend(arguments.iter().any(|it| it.starts_with('-')).then(|| "--".to_owned()));
    for argument in arguments {
        words.push(word(argument)?);
    }
    Some(words.join(" "))
}

/// `rabbitmqctl` has no other way to declare. An import leaves all that it does not name.
pub(super) fn import(definitions: &Value) -> Option<String> {
    Some(format!("printf %s {} | rabbitmqctl import_definitions", word(&inert_json(definitions))?))
}

/// Quotes do not keep a control character from the terminal, so `printf` makes those.
fn word(text: &str) -> Option<String> {
    if text.chars().all(is_plain) {
        return shlex::try_quote(text).ok().map(Into::into);
    }
    // No argument can hold a NUL, and a substitution drops a last newline.
    if text.contains('\0') || text.ends_with('\n') {
        return None;
    }
    let mut octal = String::new();
    for byte in text.bytes() {
        let _ = match byte {
            _ if byte.is_ascii_alphanumeric() => write!(octal, "{}", char::from(byte)),
            _ => write!(octal, r"\{byte:03o}"),
        };
    }
    Some(format!(r#""$(printf '{octal}')""#))
}
