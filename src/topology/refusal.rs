//! What the text of a 406 says about a queue. AMQP has no other way to read a queue's arguments.

use crate::message::HeaderValue;

/// A consumer's argument that only a stream takes.
pub(crate) const STREAM_OFFSET: &str = "x-stream-offset";

/// The broker cuts its text at 255 bytes. The argument's name comes first, and so is always there.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Refusal {
    /// The queue exists, with another value for an argument, or for `durable` or `auto_delete`.
    Inequivalent { argument: String, current: Current },
    /// The argument cannot be used, as on a queue of the type that is named.
    Invalid { argument: String, quorum: Option<bool> },
    /// The broker failed while it put its refusal into words, and closed the connection. RabbitMQ
    /// 3.13 does so for a character beyond Latin-1, and 4 for a long text that is not ASCII.
    Unworded,
}

/// The value that a queue has.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Current {
    Absent,
    Value(HeaderValue),
    /// It was cut off, or is of a type that no argument has.
    Unreadable,
}

impl Refusal {
    /// Reads the text of an error about `queue`. `None` if it is any other error.
    pub(crate) fn parse(text: &str, queue: &str) -> Option<Self> {
        if text == "the broker says 541 INTERNAL_ERROR" {
            return Some(Self::Unworded);
        }
        let (_, text) = text.split_once("406 PRECONDITION_FAILED - ")?;
        let (fault, text) = text.split_once(" arg '")?;
        let (argument, text) = text.split_once("' for queue '")?;
        // A name may hold any of the phrases below.
        let (argument, text) = (argument.to_owned(), text.strip_prefix(queue).unwrap_or(text));
        match fault {
            "inequivalent" => {
                let current = text.split_once(" but current is ").and_then(|(_, it)| current(it));
                Some(Self::Inequivalent {
                    argument,
                    current: current.unwrap_or(Current::Unreadable),
                })
            }
            "invalid" => {
                let quorum = match text.rsplit_once("' of queue type ") {
                    Some((_, "rabbit_quorum_queue")) => Some(true),
                    Some((_, "rabbit_classic_queue")) => Some(false),
                    _ => None,
                };
                Some(Self::Invalid { argument, quorum })
            }
            _ => None,
        }
    }
}

/// The broker names the type only if one side lacks the argument.
fn current(text: &str) -> Option<Current> {
    if text == "none" {
        return Some(Current::Absent);
    }
    let text = text.strip_suffix('\'')?;
    let scalar = |value: &str| {
        let number = value.parse::<i64>().ok().map(HeaderValue::from);
        number.or_else(|| value.parse::<bool>().ok().map(HeaderValue::from))
    };
    let value = match text.strip_prefix('\'') {
        Some(value) => scalar(value).unwrap_or_else(|| value.into()),
        None => match text.strip_prefix("the value '")?.rsplit_once("' of type '")? {
            (value, "longstr") => value.into(),
            (value, _) => scalar(value)?,
        },
    };
    Some(Current::Value(value))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Text full of the broker's own phrases.
    fn awkward() -> impl Strategy<Value = String> {
        "([a-z'\" é€]{1,9}| but current is |none|' of type '|' of queue type | arg '){1,12}"
    }

    /// A value, and how the broker writes it.
    fn value() -> impl Strategy<Value = (Current, String)> {
        let typed = |value: HeaderValue, text: &dyn std::fmt::Display, kind| {
            (Current::Value(value), format!("the value '{text}' of type '{kind}'"))
        };
        prop_oneof![
            Just((Current::Absent, "none".to_owned())),
            any::<i64>().prop_map(move |n| typed(n.into(), &n, "signedint")),
            any::<bool>().prop_map(move |flag| typed(flag.into(), &flag, "bool")),
            any::<i64>().prop_map(move |n| typed(n.to_string().into(), &n, "longstr")),
            awkward().prop_map(move |text| typed((&text).into(), &text, "longstr")),
            any::<i64>().prop_map(|n| (Current::Value(n.into()), format!("'{n}'"))),
            any::<bool>().prop_map(|flag| (Current::Value(flag.into()), format!("'{flag}'"))),
            awkward().prop_map(|text| (Current::Value((&text).into()), format!("'{text}'"))),
        ]
    }

    /// The error's text, and whether it is whole.
    fn reply(explanation: &str) -> (String, bool) {
        let text = format!("PRECONDITION_FAILED - {explanation}");
        if text.len() <= 255 {
            return (format!("the broker says 406 {text}"), true);
        }
        let start = String::from_utf8_lossy(&text.as_bytes()[..252]);
        (format!("the broker says 406 {start}..."), false)
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_whole_text_gives_the_value_and_a_cut_one_only_the_argument(
            queue in awkward(),
            argument in "x-[a-z-]{1,30}",
            (value, written) in value(),
        ) {
            let (text, whole) = reply(&format!(
                "inequivalent arg '{argument}' for queue '{queue}' in vhost '/': \
                 received none but current is {written}"
            ));
            let current = if whole { value } else { Current::Unreadable };
            let expected = Refusal::Inequivalent { argument, current };
            prop_assert_eq!(Refusal::parse(&text, &queue), Some(expected));
        }

        #[test]
        fn a_whole_text_gives_the_type(queue in awkward(), padding in 0..150_usize, quorum: bool) {
            let queue = queue + &"q".repeat(padding);
            let kind = if quorum { "quorum" } else { "classic" };
            let (text, whole) = reply(&format!(
                "invalid arg 'x-a' for queue '{queue}' in vhost '/' of queue type rabbit_{kind}_queue"
            ));
            let expected = Refusal::Invalid { argument: "x-a".into(), quorum: whole.then_some(quorum) };
            prop_assert_eq!(Refusal::parse(&text, &queue), Some(expected));
        }

        #[test]
        fn another_error_is_no_refusal(queue in awkward()) {
            let text = format!("the broker says 404 NOT_FOUND - no queue '{queue}' in vhost '/'");
            prop_assert_eq!(Refusal::parse(&text, &queue), None);
        }
    }
}
