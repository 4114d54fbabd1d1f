//! The cause that health gives.

use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

/// Why a queue, a publisher or a relay is unhealthy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trouble {
    /// The latest error.
    pub error: String,
    /// When the run of errors began. It is serialized as RFC 3339.
    #[serde(serialize_with = "rfc3339")]
    pub since: SystemTime,
    /// When the outage or the stall ended, if it has.
    #[serde(serialize_with = "rfc3339_if_some")]
    pub until: Option<SystemTime>,
}

impl Trouble {
    /// `continuing` says that the run of errors goes on. Returns whether `error` is news.
    pub(crate) fn record(latest: &mut Option<Self>, error: &str, continuing: bool) -> bool {
        let earlier = latest.take().filter(|_| continuing);
        let news = earlier.as_ref().is_none_or(|earlier| earlier.error != error);
        let since = earlier.map_or_else(SystemTime::now, |earlier| earlier.since);
        *latest = Some(Self { error: error.to_owned(), since, until: None });
        news
    }

    pub(crate) fn end(latest: &mut Option<Self>) {
        if let Some(trouble) = latest {
            trouble.until.get_or_insert_with(SystemTime::now);
        }
    }
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}

fn rfc3339_if_some<S: Serializer>(
    time: &Option<SystemTime>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => rfc3339(time, serializer),
        None => serializer.serialize_none(),
    }
}

pub(crate) fn seconds<S: Serializer>(
    duration: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    duration.map(|duration| duration.as_secs_f64()).serialize(serializer)
}
