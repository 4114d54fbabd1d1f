//! The empty database that a job needs, if any.

use anyhow::Result;
use contest::Job;
use harness::{Postgres, Redis};
use tempfile::TempDir;
use tokio::sync::OnceCell;

#[derive(Debug)]
pub enum Store {
    None,
    Redis(Redis),
    Postgres(&'static Postgres),
    Sqlite(TempDir),
}

impl Store {
    /// A variant's name begins with its store. An outbox that names none has PostgreSQL.
    pub async fn for_job(job: &Job) -> Result<Self> {
        Ok(if job.variant == "redis" {
            Self::Redis(Redis::shared().await)
        } else if job.variant.starts_with("sqlite") {
            Self::Sqlite(tempfile::tempdir()?)
        } else if job.variant.starts_with("postgres") || job.work.is_outbox() {
            static SERVER: OnceCell<Postgres> = OnceCell::const_new();
            let server = SERVER.get_or_init(Postgres::durable).await;
            server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
            Self::Postgres(server)
        } else {
            Self::None
        })
    }

    pub fn url(&self) -> String {
        match self {
            Self::None => String::new(),
            Self::Redis(redis) => redis.url(),
            Self::Postgres(postgres) => postgres.url(),
            Self::Sqlite(folder) => folder.path().join("bench.db").display().to_string(),
        }
    }

    /// Does now what the server would do about a backlog at some time during the run.
    pub async fn settle(&self) {
        if let Self::Postgres(postgres) = self {
            postgres.sql("ANALYZE; CHECKPOINT").await;
        }
    }
}
