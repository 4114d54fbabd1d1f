//! PostgreSQL and SQLite behind one trait.

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, Executor, Pool, Row};

/// `sqlx::Postgres` or `sqlx::Sqlite`, each with the feature of its name.
pub trait Database: sqlx::Database + Driver {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    /// It has one writer at a time, and a connection cannot fall silent.
    Sqlite,
}

impl Kind {
    /// The one of two things that goes with this database.
    pub(crate) const fn pick<T: Copy>(self, postgres: T, sqlite: T) -> T {
        match self {
            Self::Postgres => postgres,
            Self::Sqlite => sqlite,
        }
    }
}

/// It cannot be named outside the crate, which seals [`Database`]. Generic code would need a dozen
/// of sqlx's bounds, and every user's signature would repeat them.
#[async_trait]
pub trait Driver: sqlx::Database {
    const KIND: Kind;

    /// The file that the pool's connections take turns to write, if there is one.
    fn file(pool: &Pool<Self>) -> Option<std::path::PathBuf>;

    /// Runs a prepared statement, and returns how many rows it changed.
    async fn execute(
        connection: &mut Self::Connection,
        sql: &'static str,
        bytes: &[&[u8]],
        numbers: &[i64],
    ) -> sqlx::Result<u64>;

    /// Runs a prepared statement, and returns its rows.
    async fn fetch(
        connection: &mut Self::Connection,
        sql: &'static str,
        bytes: &[&[u8]],
        numbers: &[i64],
    ) -> sqlx::Result<Vec<Self::Row>>;

    /// Runs any number of statements, planned afresh and in one round trip, and returns their rows.
    /// They must hold nothing from a user but numbers and hex digits.
    async fn script(connection: &mut Self::Connection, sql: &str) -> sqlx::Result<Vec<Self::Row>>;

    /// A null is 0.
    fn number(row: &Self::Row, column: usize) -> sqlx::Result<i64>;

    /// A null is empty.
    fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Vec<u8>>;

    fn text(row: &Self::Row, column: usize) -> sqlx::Result<Option<String>>;
}

macro_rules! query {
    ($sql:expr, $bytes:expr, $numbers:expr) => {{
        let query = $bytes.iter().fold(sqlx::query($sql), |query, value| query.bind(*value));
        $numbers.iter().fold(query, |query, value| query.bind(*value))
    }};
}

macro_rules! driver {
    ($database:ident, $file:expr, $bytes:expr) => {
        impl Database for sqlx::$database {}

        #[async_trait]
        impl Driver for sqlx::$database {
            const KIND: Kind = Kind::$database;

            fn file(pool: &Pool<Self>) -> Option<std::path::PathBuf> {
                let file: fn(&Pool<Self>) -> _ = $file;
                file(pool)
            }

            async fn execute(
                connection: &mut Self::Connection,
                sql: &'static str,
                bytes: &[&[u8]],
                numbers: &[i64],
            ) -> sqlx::Result<u64> {
                Ok(query!(sql, bytes, numbers).execute(connection).await?.rows_affected())
            }

            async fn fetch(
                connection: &mut Self::Connection,
                sql: &'static str,
                bytes: &[&[u8]],
                numbers: &[i64],
            ) -> sqlx::Result<Vec<Self::Row>> {
                query!(sql, bytes, numbers).fetch_all(connection).await
            }

            async fn script(
                connection: &mut Self::Connection,
                sql: &str,
            ) -> sqlx::Result<Vec<Self::Row>> {
                connection.fetch_all(AssertSqlSafe(sql)).await
            }

            fn number(row: &Self::Row, column: usize) -> sqlx::Result<i64> {
                row.try_get_unchecked::<Option<_>, _>(column).map(Option::unwrap_or_default)
            }

            fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Vec<u8>> {
                $bytes(row, column).map(Option::unwrap_or_default)
            }

            fn text(row: &Self::Row, column: usize) -> sqlx::Result<Option<String>> {
                row.try_get_unchecked(column)
            }
        }
    };
}
#[cfg(feature = "postgres")]
driver!(Postgres, |_| None, bytea);
#[cfg(feature = "sqlite")]
driver!(
    Sqlite,
    |pool| Some(pool.connect_options().get_filename().to_owned()),
    Row::try_get_unchecked
);

/// A script's rows come as text, and sqlx takes 10 ms to decode a megabyte of that.
#[cfg(feature = "postgres")]
fn bytea(row: &sqlx::postgres::PgRow, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
    let value = row.try_get_raw(column)?;
    let text =
        value.as_bytes().ok().filter(|_| value.format() == sqlx::postgres::PgValueFormat::Text);
    let Some(hex) = text.and_then(|text| text.strip_prefix(br"\x")) else {
        return row.try_get_unchecked(column);
    };
    let mut bytes = vec![0; hex.len() / 2];
    faster_hex::hex_decode(hex, &mut bytes)
        .map_err(|error| sqlx::Error::Decode(error.to_string().into()))?;
    Ok(Some(bytes))
}
