//! The limits that a broker can be given. It tells a client of one only by refusing.

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    /// On one channel. Going past it costs the connection.
    Consumers,
    /// Of the user or the node. Going past it costs the connection.
    Channels,
    Connections,
    /// Queues or exchanges.
    Topology,
}

/// How the broker's text starts and what follows any names in it, and what to do about that.
struct Wording {
    start: &'static str,
    phrase: &'static str,
    limit: Limit,
    advice: &'static str,
}

/// An earlier one wins.
const WORDINGS: [Wording; 9] = [
    Wording {
        start: "NOT_ALLOWED - reached maximum (",
        phrase: ") of consumers per channel",
        limit: Limit::Consumers,
        advice: "the broker's limit of consumers on a channel is reached; raise \
                 consumer_max_per_channel to 2 or more",
    },
    Wording {
        start: "NOT_ALLOWED - number of channels opened for user '",
        phrase: "' has reached",
        limit: Limit::Channels,
        advice: "the user's limit of channels is reached; raise the user's max-channels, or use \
                 fewer `consumers` with more `in_flight`",
    },
    Wording {
        start: "NOT_ALLOWED - number of channels opened on node '",
        phrase: "' has reached",
        limit: Limit::Channels,
        advice: "the node's limit of channels is reached; raise channel_max_per_node, or use fewer \
                 `consumers` with more `in_flight`",
    },
    Wording {
        start: "NOT_ALLOWED - access to vhost '",
        phrase: "': connection limit (",
        limit: Limit::Connections,
        advice: "the virtual host's limit of connections is reached; raise its max-connections, or \
                 share one `Broker` and put several queues in one container",
    },
    Wording {
        start: "NOT_ALLOWED - connection refused for user '",
        phrase: "': user connection limit (",
        limit: Limit::Connections,
        advice: "the user's limit of connections is reached; raise the user's max-connections, or \
                 share one `Broker` and put several queues in one container",
    },
    Wording {
        start: "NOT_ALLOWED - connection refused: ",
        phrase: "node connection limit (",
        limit: Limit::Connections,
        advice: "the node's limit of connections is reached; raise connection_max, or list the \
                 cluster's other nodes",
    },
    Wording {
        start: "PRECONDITION_FAILED - cannot declare queue '",
        phrase: "': queue limit in vhost '",
        limit: Limit::Topology,
        advice: "the virtual host's limit of queues is reached; raise its max-queues, or delete \
                 queues that are not used",
    },
    Wording {
        start: "PRECONDITION_FAILED - cannot declare queue '",
        phrase: "': queue limit in cluster (",
        limit: Limit::Topology,
        advice: "the cluster's limit of queues is reached; raise cluster_queue_limit, or delete \
                 queues that are not used",
    },
    Wording {
        start: "PRECONDITION_FAILED - cannot declare exchange '",
        phrase: "': exchange limit of ",
        limit: Limit::Topology,
        advice: "the cluster's limit of exchanges is reached; raise cluster_exchange_limit, or \
                 delete exchanges that are not used",
    },
];

impl Limit {
    /// The limit that caused an error, if one did.
    pub(crate) fn of(error: &Error) -> Option<Self> {
        let text = error.to_string();
        WORDINGS.iter().find(|wording| text.contains(wording.advice)).map(|wording| wording.limit)
    }

    /// What to say about the broker's text, if that is about a limit.
    pub(super) fn advice(text: &str) -> Option<&'static str> {
        let fits = |Wording { start, phrase, .. }: &&Wording| {
            // RabbitMQ's versions differ in their capitals.
            text.split_at_checked(start.len()).is_some_and(|(head, rest)| {
                head.eq_ignore_ascii_case(start) && rest.contains(phrase)
            })
        };
        WORDINGS.iter().find(fits).map(|wording| wording.advice)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::{ErrorKind, amqp::wire::fault::closed_by_broker};

    /// As the broker writes them, with a name in place of `{}`, and the setting that is meant.
    const TEXTS: &[(u16, &str, &str)] = &[
        (530, "reached maximum (1) of consumers per channel", "consumer_max_per_channel"),
        (530, "number of channels opened for user '{}' has reached the maximum", "max-channels"),
        (530, "number of channels opened on node '{}' has reached the maximum", "max_per_node"),
        (
            530,
            "access to vhost '{}' refused for user '{}': connection limit (1) is",
            "its max-conn",
        ),
        (530, "connection refused for user '{}': user connection limit (1) is", "user's max-conn"),
        (530, "connection refused: node connection limit (1) is reached", "connection_max"),
        (406, "cannot declare queue '{}': queue limit in vhost '{}' (1) is reached", "max-queues"),
        (406, "cannot declare queue '{}': queue limit in cluster (1) is", "cluster_queue_limit"),
        (406, "cannot declare exchange '{}' in vhost '{}': exchange limit of 1", "exchange_limit"),
    ];

    /// Names that hold the phrases by which other faults are known.
    fn name() -> impl Strategy<Value = String> {
        "([a-zé' ]{1,6}|not found|message size|inequivalent arg|limit){1,4}"
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_limit_is_named_whatever_the_names((code, text, setting) in select(TEXTS), name in name()) {
            let reply = if code == 530 { "NOT_ALLOWED" } else { "PRECONDITION_FAILED" };
            let text = format!("{reply} - {}", text.replace("{}", &name));
            let error = closed_by_broker(code, text.as_bytes()).context("while trying");
            prop_assert_eq!(error.kind(), ErrorKind::Refused);
            prop_assert!(error.to_string().contains(setting) && Limit::of(&error).is_some(), "{}", error);
        }

        #[test]
        fn a_queue_that_is_named_after_a_limit_is_not_one((_, name, _) in select(TEXTS)) {
            let text = format!("NOT_FOUND - no queue '{name}' in vhost '/'");
            prop_assert_eq!(Limit::of(&closed_by_broker(404, text.as_bytes())), None);
        }
    }
}
