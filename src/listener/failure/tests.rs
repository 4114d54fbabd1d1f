use std::{io, time::Duration};

use proptest::{prelude::*, sample::select};

use super::*;
use crate::Message;

#[derive(Debug, thiserror::Error)]
#[error("the user's own")]
struct Own;

#[derive(Debug, thiserror::Error)]
enum Wrapper {
    #[error(transparent)]
    Transparent(BoxError),
    #[error(transparent)]
    Anyhow(anyhow::Error),
    #[error("it failed")]
    Source(#[source] BoxError),
    #[error("it failed: {0}")]
    Quoting(#[source] BoxError),
}

/// The ways in which users pass an error on.
const WRAPPERS: &[fn(BoxError) -> BoxError] = &[
    |error| Wrapper::Transparent(error).into(),
    |error| Wrapper::Anyhow(anyhow::Error::from_boxed(error)).into(),
    |error| Wrapper::Source(error).into(),
    |error| Wrapper::Quoting(error).into(),
    |error| anyhow::Error::from_boxed(error).into(),
    |error| anyhow::Error::from_boxed(error).context("while at work").into(),
    |error| io::Error::other(error).into(),
    |error| Box::new(Arc::<dyn StdError + Send + Sync>::from(error)),
    |error| Failure::from(error).into_error().into(),
    |error| anyhow::Error::from(Failure::from(error)).into(),
];

fn through(wrappers: &[fn(BoxError) -> BoxError], error: impl Into<BoxError>) -> Failure {
    wrappers.iter().fold(error.into(), |error, wrap| wrap(error)).into()
}

fn wrappers() -> impl Strategy<Value = Vec<fn(BoxError) -> BoxError>> {
    prop::collection::vec(select(WRAPPERS), 0..6)
}

fn kinds() -> impl Strategy<Value = FailureKind> {
    use FailureKind::*;
    let wait = Duration::from_secs(7);
    select(vec![Retry, RetryAfter(wait), Permanent, Reject, Requeue, Unavailable, Throttled(wait)])
}

fn undecodable() -> Error {
    Message::text("{").to_json::<u32>().unwrap_err()
}

proptest! {
    #![proptest_config(crate::util::seeded())]

    #[test]
    fn a_failure_keeps_its_kind_and_its_error_through_any_wrappers(
        kind in kinds(),
        wrappers in wrappers(),
    ) {
        let failure = through(&wrappers, Failure::new(kind.into(), Own).into_error());
        prop_assert_eq!((failure.kind(), failure.chosen), (kind, true));
        prop_assert!(failure.find::<Own>().is_some());
        prop_assert_eq!(failure.to_string().matches("the user's own").count(), 1);
    }

    #[test]
    fn the_outermost_mark_wins(
        (inner, outer) in (kinds(), kinds()),
        (below, above) in (wrappers(), wrappers()),
    ) {
        let first = through(&below, Err::<(), _>(undecodable()).mark(inner).unwrap_err());
        prop_assert_eq!(first.kind(), inner);
        prop_assert_eq!(through(&above, Err::<(), _>(first).mark(outer).unwrap_err()).kind(), outer);
    }

    #[test]
    fn a_decoding_error_is_permanent_and_others_are_retried(wrappers in wrappers()) {
        let failure = through(&wrappers, undecodable());
        prop_assert_eq!((failure.kind(), failure.chosen), (FailureKind::Permanent, false));
        prop_assert!(failure.find::<Error>().is_some());
        prop_assert_eq!(through(&wrappers, Own).kind(), FailureKind::Retry);
        let refused = io::Error::from(io::ErrorKind::PermissionDenied);
        prop_assert_eq!(through(&wrappers, refused).kind(), FailureKind::Retry);
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    #[test]
    fn a_lost_database_waits_through_any_wrappers(wrappers in wrappers()) {
        let reset = sqlx::Error::Io(io::ErrorKind::ConnectionReset.into());
        for error in [reset, sqlx::Error::PoolTimedOut, sqlx::Error::PoolClosed] {
            prop_assert_eq!(through(&wrappers, error).kind(), FailureKind::Unavailable);
        }
        prop_assert_eq!(through(&wrappers, sqlx::Error::RowNotFound).kind(), FailureKind::Retry);
    }

    #[cfg(feature = "redis")]
    #[test]
    fn a_lost_redis_waits_through_any_wrappers(wrappers in wrappers()) {
        let lost = ::redis::RedisError::from(io::Error::from(io::ErrorKind::BrokenPipe));
        prop_assert_eq!(through(&wrappers, lost).kind(), FailureKind::Unavailable);
    }
}

#[test]
fn the_users_type_is_found_wherever_anyhow_keeps_it() {
    let boxed: BoxError = Box::new(Own);
    for error in [
        anyhow::Error::new(Own),
        anyhow::Error::new(Own).context("one").context("two"),
        anyhow::anyhow!("a cause").context(Own),
        anyhow::anyhow!(boxed),
    ] {
        assert!(Failure::from(error).find::<Own>().is_some());
    }
    assert!(Failure::from(anyhow::Error::new(Own)).error().is::<Own>());
    assert!(Failure::from(anyhow::Error::from(Failure::permanent(Own))).error().is::<Own>());
}

#[test]
fn an_error_that_is_its_own_cause_or_panics_is_still_a_failure() {
    #[derive(Debug)]
    struct Odd(bool);
    impl fmt::Display for Odd {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("odd")
        }
    }
    impl StdError for Odd {
        fn source(&self) -> Option<&(dyn StdError + 'static)> {
            assert!(!self.0, "told to panic");
            Some(self)
        }
    }
    assert_eq!(Failure::from(Odd(false)).to_string(), "odd");
    assert_eq!(Failure::from(Odd(true)).kind(), FailureKind::Retry);
    assert_eq!(Failure::from(undecodable()).kind(), FailureKind::Permanent);
}
