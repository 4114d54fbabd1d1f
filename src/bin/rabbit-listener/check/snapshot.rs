//! What the management API says about a virtual host.

use std::fmt;

use serde::Deserialize;
use serde_json::{Map, Value};

/// Arguments, or the definition of a policy.
pub(super) type Table = Map<String, Value>;

#[derive(Clone, Debug)]
pub(super) struct Snapshot {
    pub(super) vhost: String,
    pub(super) version: Version,
    pub(super) queues: Vec<Queue>,
    pub(super) exchanges: Vec<Exchange>,
    pub(super) bindings: Vec<Binding>,
    pub(super) policies: Vec<Policy>,
    pub(super) operator_policies: Vec<Policy>,
    pub(super) limits: Table,
    /// The service's permissions, or why they are not known.
    pub(super) access: Result<Access, String>,
}

/// The major and the minor number.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub(super) struct Version(pub(super) u32, pub(super) u32);

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut numbers = text.split('.').map_while(|number| number.parse().ok());
        let version = numbers.next().zip(numbers.next()).map(|(major, minor)| Self(major, minor));
        version.ok_or_else(|| format!("{text:?} is no version"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub(super) enum QueueType {
    Classic,
    Quorum,
    /// A stream, or a plugin's own type. No container consumes those.
    #[serde(other)]
    Other,
}

impl QueueType {
    /// The `apply-to` of a policy for only this type.
    pub(super) fn apply_to(self) -> &'static str {
        match self {
            Self::Classic => "classic_queues",
            Self::Quorum => "quorum_queues",
            Self::Other => "streams",
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Queue {
    pub(super) name: String,
    #[serde(rename = "type")]
    pub(super) kind: QueueType,
    pub(super) durable: bool,
    pub(super) auto_delete: bool,
    #[serde(default)]
    pub(super) exclusive: bool,
    pub(super) arguments: Table,
    /// Without statistics, 3.13 names only a quorum queue's, and no operator policy.
    pub(super) policy: Option<String>,
    pub(super) operator_policy: Option<String>,
}

impl Queue {
    /// A quorum queue as the library would declare it.
    pub(super) fn planned(queue: &rabbit_listener::Queue) -> Self {
        let arguments = crate::output::object(rabbit_listener::cli_support::arguments(queue));
        Self {
            name: queue.name().to_owned(),
            kind: QueueType::Quorum,
            durable: true,
            auto_delete: false,
            exclusive: false,
            arguments: arguments.as_object().cloned().unwrap_or_default(),
            policy: None,
            operator_policy: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Exchange {
    pub(super) name: String,
    #[serde(rename = "type")]
    pub(super) kind: String,
    pub(super) arguments: Table,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Binding {
    pub(super) source: String,
    pub(super) destination: String,
    pub(super) destination_type: String,
    pub(super) routing_key: String,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Policy {
    pub(super) name: String,
    pub(super) pattern: String,
    #[serde(rename = "apply-to")]
    pub(super) apply_to: String,
    pub(super) priority: i64,
    pub(super) definition: Table,
}

/// A user's patterns. An empty one allows nothing.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Access {
    pub(super) user: String,
    pub(super) configure: String,
    pub(super) write: String,
    pub(super) read: String,
}
