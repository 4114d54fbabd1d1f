//! What holds for PostgreSQL and SQLite, whoever runs the statement.

mod blame;

pub(crate) use self::blame::{is_passing, is_session_timeout};
