//! What holds for PostgreSQL and SQLite, whoever runs the statement: the inbox, the outbox or
//! a listener.

mod blame;
mod driver;
mod sessions;

pub use self::driver::Database;
pub(crate) use self::{
    blame::{is_passing, is_session_timeout},
    driver::Kind,
    sessions::{Sessions, begin, limited},
};
