//! Declaring, inspecting and deleting.

mod additions;
mod exchanges;
mod queues;

use rabbit_listener::{Error, ErrorKind};

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(
    result: Result<T, Error>,
    kind: ErrorKind,
    cause: &str,
) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "not {cause}: {error:?}");
}
