//! Tells the errors that come from a database's condition from those that a statement brings on
//! itself.

use std::io;

use sqlx::error::DatabaseError;

use crate::causes::{AnyError, chain};

/// Whether the error, or one of its causes, will pass with no change to the statement.
pub(crate) fn is_passing(error: &AnyError) -> bool {
    chain(error).any(|error| match error.downcast_ref::<sqlx::Error>() {
        Some(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed) => true,
        Some(_) => false,
        None => refusal(error).map_or_else(|| hides_lost_connection(error), has_passing_code),
    })
}

/// Whether PostgreSQL ended the session because its transaction was idle, or open, for too long.
/// The connection is lost, but the same work would lose the next one too.
pub(crate) fn is_session_timeout(error: &AnyError) -> bool {
    let mut codes = chain(error).filter_map(|error| refusal(error)?.code());
    codes.any(|code| code == "25P03" || code == "25P04")
}

/// This is the source of a `sqlx::Error`, so it shows even where a wrapper hides that.
fn refusal(error: &AnyError) -> Option<&dyn DatabaseError> {
    error.downcast_ref::<Box<dyn DatabaseError>>().map(Box::as_ref)
}

/// Behind a transparent wrapper, all that is left of these errors is sqlx's words for them.
fn hides_lost_connection(error: &AnyError) -> bool {
    let text = error.to_string();
    if let Some(cause) = error.source() {
        let as_sqlx = || sqlx::Error::Io(io::Error::other(cause.to_string())).to_string();
        return cause.is::<io::Error>() && text == as_sqlx();
    }
    // The same words in a string, which `Debug` quotes, may have come in a message.
    [sqlx::Error::PoolTimedOut, sqlx::Error::PoolClosed].iter().any(|it| it.to_string() == text)
        && !format!("{error:?}").contains(&format!("{text:?}"))
}

fn has_passing_code(refusal: &dyn DatabaseError) -> bool {
    let Some(code) = refusal.code() else { return false };
    #[cfg(feature = "postgres")]
    if let Some(refusal) = refusal.try_downcast_ref::<sqlx::postgres::PgDatabaseError>() {
        return passes_on_postgres(&code) || is_pooler_outage(refusal);
    }
    #[cfg(feature = "sqlite")]
    if refusal.try_downcast_ref::<sqlx::sqlite::SqliteError>().is_some() {
        return passes_on_sqlite(&code);
    }
    false
}

/// A statement can cause it, as by binding a parameter of another type than it was prepared with.
#[cfg(feature = "postgres")]
const PROTOCOL_VIOLATION: &str = "08P01";

/// PgBouncer gives that code to its own errors. Unlike PostgreSQL, it names no routine.
#[cfg(feature = "postgres")]
fn is_pooler_outage(refusal: &sqlx::postgres::PgDatabaseError) -> bool {
    const STATEMENTS_OWN: &[&str] = &["query_timeout", "idle transaction timeout"];
    refusal.code() == PROTOCOL_VIOLATION
        && refusal.routine().is_none()
        && !STATEMENTS_OWN.contains(&refusal.message())
}

/// Limits that one statement can pass by itself are left out, such as `statement_timeout` (57014)
/// and `temp_file_limit` (53400). It would hold up its queue for ever.
#[cfg(feature = "postgres")]
fn passes_on_postgres(code: &str) -> bool {
    const PASSING: &[&str] = &[
        "08",    // the connection failed
        "25006", // a primary has become a standby
        "28",    // the login was refused
        "40001", // a serialization failure
        "40003", // the statement's outcome is unknown
        "40P01", // a deadlock
        "53000", // out of some resource,
        "53100", // of disk,
        "53200", // of memory,
        "53300", // or of connections
        "55P03", // `lock_timeout`, or `NOWAIT`
        "57P",   // shutting down, or starting
        "58000", // a system error
        "58030", // an I/O error
    ];
    code != PROTOCOL_VIOLATION && PASSING.iter().any(|start| code.starts_with(start))
}

#[cfg(feature = "sqlite")]
fn passes_on_sqlite(code: &str) -> bool {
    // BUSY, LOCKED, NOMEM, READONLY, IOERR, FULL, CANTOPEN and PROTOCOL.
    const PASSING: &[u32] = &[5, 6, 7, 8, 10, 13, 14, 15];
    // An extended code has its primary one in the low byte.
    code.parse::<u32>().is_ok_and(|code| PASSING.contains(&(code & 0xff)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[cfg(feature = "postgres")]
        #[test]
        fn bad_data_a_broken_constraint_or_bad_sql_never_passes(
            code in "(0A|21|22|23|42|54|P0)[0-9A-Z]{3}|08P01|57014|53400|40002|25P0[234]",
        ) {
            prop_assert!(!passes_on_postgres(&code));
        }

        #[cfg(feature = "sqlite")]
        #[test]
        fn an_extended_code_means_what_its_primary_one_does(primary in 0..29_u32, more in 0..40_u32) {
            let passes = passes_on_sqlite(&(more << 8 | primary).to_string());
            prop_assert_eq!(passes, passes_on_sqlite(&primary.to_string()));
            // ERROR, TOOBIG, CONSTRAINT and MISMATCH.
            prop_assert!(!(passes && [1, 18, 19, 20].contains(&primary)));
        }

        #[test]
        fn no_text_passes_for_a_database_error(text in prop_oneof![
            ".*",
            Just(sqlx::Error::PoolTimedOut.to_string()),
            Just(sqlx::Error::Io(io::Error::other("reset")).to_string()),
        ]) {
            prop_assert!(!is_passing(&*crate::error::BoxError::from(text.clone())));
            prop_assert!(!is_passing(&*anyhow::anyhow!(text.clone())));
            prop_assert!(!is_passing(&io::Error::other(text)));
        }
    }
}
