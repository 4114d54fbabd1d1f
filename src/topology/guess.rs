//! A guess at how a queue was declared, which each refusal corrects. It does no I/O.

use super::{
    Queue, QueueFacts,
    additions::{Additions, DISCONNECTED_TIMEOUT},
    queue::{DEAD_LETTER_EXCHANGE, DELIVERY_LIMIT, EXPIRES, QUEUE_TYPE, SINGLE_ACTIVE, is_quorum},
    refusal::Current,
};
use crate::message::{HeaderValue, Headers};

/// No queue can be created with this: only a stream takes the argument, and not with this value.
/// The broker does not compare it with a classic or quorum queue that exists.
const NEVER_CREATE: (&str, &str) = ("x-max-age", "only if it exists");

/// What a `queue.declare` says besides the name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Properties {
    pub(crate) durable: bool,
    pub(crate) exclusive: bool,
    pub(crate) auto_delete: bool,
    pub(crate) arguments: Headers,
}

pub(crate) struct Guess<'a> {
    queue: &'a Queue,
    properties: Properties,
    /// The values that the broker has refused. `None` is the lack of the argument.
    refused: Vec<(String, Option<HeaderValue>)>,
    refused_blindly: Vec<Headers>,
}

impl<'a> Guess<'a> {
    /// That the queue is as it was when it was `known`, or else as we would create it.
    pub(crate) fn new(queue: &'a Queue, known: Option<QueueFacts>) -> Self {
        let exclusive = queue.is_temporary();
        let arguments = match known {
            Some(known) if is_quorum(&queue.arguments) => {
                known.additions.added_to(&queue.arguments)
            }
            _ => arguments_to_create(queue),
        };
        let properties =
            Properties { durable: !exclusive, exclusive, auto_delete: false, arguments };
        Self { queue, properties, refused: Vec::new(), refused_blindly: Vec::new() }
    }

    /// The declaration to try. It creates a missing queue only if that would be as we want it.
    pub(crate) fn declaration(&self) -> Properties {
        let creates = self.properties.arguments == arguments_to_create(self.queue);
        if creates { self.properties.clone() } else { self.probe() }
    }

    /// A declaration that creates nothing.
    pub(crate) fn probe(&self) -> Properties {
        let mut properties = self.properties.clone();
        properties.arguments.extend([NEVER_CREATE]);
        properties
    }

    /// Whether a probe that was refused for this invalid argument found no queue.
    pub(crate) fn shows_missing(&self, argument: &str) -> bool {
        argument == NEVER_CREATE.0 && self.queue.arguments.get(argument).is_none()
    }

    /// Whether the user has left this argument to us, so that any value will do.
    pub(crate) fn tolerates(&self, argument: &str) -> bool {
        let arguments = &self.queue.arguments;
        is_quorum(arguments)
            && Additions::NAMES.contains(&argument)
            && arguments.get(argument).is_none()
    }

    /// Takes in that the queue has another value. Returns whether there is one left to try.
    pub(crate) fn correct(&mut self, argument: &str, current: Current) -> bool {
        let Properties { durable, auto_delete, arguments, .. } = &mut self.properties;
        let told = match (argument, current) {
            ("durable", _) => return std::mem::replace(durable, false),
            ("auto_delete", _) => return !std::mem::replace(auto_delete, true),
            // For a type that is left out, the broker would put in its default.
            (QUEUE_TYPE, Current::Absent) => Some(Some("classic".into())),
            (_, Current::Absent) => Some(None),
            (_, Current::Value(value)) => Some(Some(value)),
            (_, Current::Unreadable) => None,
        };
        let ours = Additions::OURS.added_to(&Headers::new()).remove(argument);
        // An addition is nearly always absent or ours, which can be tried without being told.
        let usual = ours.iter().flat_map(|ours| [None, Some(ours.clone())]);
        self.refused.push((argument.to_owned(), arguments.remove(argument)));
        let untried =
            |value: &_| !self.refused.contains(&(argument.to_owned(), Clone::clone(value)));
        let Some(value) = told.into_iter().chain(usual).find(untried) else { return false };

        // A queue that we did not give its limit is unlikely to have our timeout.
        if argument == DELIVERY_LIMIT && self.queue.arguments.get(DISCONNECTED_TIMEOUT).is_none() {
            arguments.remove(DISCONNECTED_TIMEOUT);
        }
        arguments.extend(value.map(|value| (argument, value)));
        true
    }

    /// Takes in a refusal that gave no reason. Returns whether there is a guess left to try.
    pub(crate) fn correct_blindly(&mut self) -> bool {
        let usual = [arguments_to_create(self.queue), self.queue.arguments.clone()];
        self.refused_blindly.push(self.properties.arguments.clone());
        let untried = usual.into_iter().find(|usual| !self.refused_blindly.contains(usual));
        untried.map(|arguments| self.properties.arguments = arguments).is_some()
    }

    /// Whether the guess is of a type that can be consumed.
    pub(crate) fn is_classic_or_quorum(&self) -> bool {
        matches!(self.properties.arguments.get_str(QUEUE_TYPE), Some("classic" | "quorum"))
    }

    /// The facts, if the guess is right.
    pub(crate) fn facts(&self) -> QueueFacts {
        let Properties { auto_delete, arguments, .. } = &self.properties;
        let limit = arguments.get_int::<i64>(DELIVERY_LIMIT);
        QueueFacts {
            quorum: is_quorum(arguments),
            single_active: Some(arguments.get(SINGLE_ACTIVE) == Some(&true.into())),
            delivery_limit: limit.map(|limit| limit.try_into().unwrap_or(u32::MAX)),
            dead_letters: arguments.get(DEAD_LETTER_EXCHANGE).is_some(),
            needs_consumer: *auto_delete || arguments.get(EXPIRES).is_some(),
            additions: Additions::of(arguments),
        }
    }
}

fn arguments_to_create(queue: &Queue) -> Headers {
    if queue.has_additions() { Additions::OURS } else { Additions::default() }
        .added_to(&queue.arguments)
}
