//! The outbox and its relay, on each database.

/// Makes a test of each generic function, for each database.
macro_rules! on_each_database {
    ($($test:ident),* $(,)?) => {
        #[cfg(feature = "postgres")]
        mod postgres {
            $(#[tokio::test] async fn $test() { super::$test::<super::sqlx::Postgres>().await })*
        }
        #[cfg(feature = "sqlite")]
        mod sqlite {
            $(#[tokio::test] async fn $test() { super::$test::<super::sqlx::Sqlite>().await })*
        }
    };
}

#[cfg(all(unix, feature = "postgres"))]
mod pgbouncer;
#[cfg(feature = "postgres")]
mod postgres;
mod refusals;
mod relays;
pub(crate) mod rig;
mod scheduling;
mod sending;
mod testing;
