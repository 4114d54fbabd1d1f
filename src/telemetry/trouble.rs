//! The cause that a queue's health gives.

use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

/// Why a queue is unhealthy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trouble {
    /// The latest error.
    pub error: String,
    /// When the run of errors began. It is serialized as RFC 3339.
    #[serde(serialize_with = "rfc3339")]
    pub since: SystemTime,
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}

pub(crate) fn seconds<S: Serializer>(
    duration: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    duration.map(|duration| duration.as_secs_f64()).serialize(serializer)
}
