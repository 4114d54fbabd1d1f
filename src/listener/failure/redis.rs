//! Which of Redis's errors come from its condition, and not from a command.

use std::{error::Error as StdError, io, sync::Arc};

use redis::{ErrorKind, RedisError, ServerError};

use crate::causes::{AnyError, chain};

/// Busy with a script, failing over, starting, unable to save, or out of memory.
const PASSING: &[&str] = &[
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "TRYAGAIN",
];

pub(super) fn is_passing(error: &AnyError) -> bool {
    chain(error).any(|error| match error.downcast_ref::<RedisError>() {
        Some(error) => {
            let replies = error.clone().into_server_errors().unwrap_or_default();
            is_unreachable(error) || replies.iter().any(|(_, reply)| has_passing_code(reply))
        }
        None => error.downcast_ref().map_or_else(|| hides_io_error(error), has_passing_code),
    })
}

fn is_unreachable(error: &RedisError) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Io
            | ErrorKind::ClusterConnectionNotFound
            | ErrorKind::MasterNameNotFoundBySentinel
            | ErrorKind::NoValidReplicasFoundBySentinel
    )
}

fn has_passing_code(reply: &ServerError) -> bool {
    PASSING.contains(&reply.code())
}

/// Behind a transparent wrapper, a `RedisError` for a lost connection is known only by its shape:
/// its source is a shared `io::Error`, to whose words it adds nothing.
fn hides_io_error(error: &AnyError) -> bool {
    let shared = error.source().and_then(|it| it.downcast_ref::<Arc<dyn StdError + Send + Sync>>());
    let Some(cause) = shared.and_then(|cause| cause.downcast_ref::<io::Error>()) else {
        return false;
    };
    let as_redis = RedisError::from(io::Error::from(cause.kind()));
    let is_network = as_redis.is_connection_dropped() || as_redis.is_timeout();
    is_network && cause.kind() != io::ErrorKind::NotFound && error.to_string() == cause.to_string()
}
