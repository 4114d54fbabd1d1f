//! Redis and PostgreSQL.

use std::{
    ffi::OsStr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use crate::{
    background::blocking,
    script::{Script, Shared},
};

/// An empty Redis database.
#[derive(Debug)]
pub struct Redis {
    server: Server,
    database: u32,
}

impl Redis {
    /// A database of its own on the server that all tests share.
    pub async fn shared() -> Self {
        static SERVER: Shared = Shared::new();
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let server = Server::shared(&SERVER, "redis").await;
        Self { server, database: COUNT.fetch_add(1, Ordering::Relaxed) }
    }

    /// A server of its own, which may be stopped and ends on drop.
    pub async fn private() -> Self {
        Self { server: Server::private("redis", &[]).await, database: 0 }
    }

    /// `redis://127.0.0.1:<port>/<database>`.
    pub fn url(&self) -> String {
        format!("{}/{}", self.server.url("REDIS_URL"), self.database)
    }

    /// The port on `127.0.0.1`.
    pub fn port(&self) -> u16 {
        let (_, port) = self.server.url("REDIS_URL").rsplit_once(':').expect("a port");
        port.parse().expect("a port")
    }

    /// Runs one command through `redis-cli` and returns its output, trimmed.
    pub async fn cli(&self, command: &[&str]) -> String {
        self.server.ctl(&[&["-n", &self.database.to_string()], command].concat()).await
    }

    /// Shuts a private server down cleanly.
    pub async fn stop(&self) {
        self.server.disturb("stop").await;
    }

    /// Starts a private server again, on the same data and port.
    pub async fn start(&self) {
        self.server.disturb("start").await;
    }
}

/// An empty PostgreSQL database.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    database: String,
}

impl Postgres {
    /// A database of its own on the server that all tests share.
    pub async fn shared() -> Self {
        static SERVER: Shared = Shared::new();
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let server = Server::shared(&SERVER, "postgres").await;
        let database = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        server.ctl(&["--command", &format!("CREATE DATABASE {database}")]).await;
        Self { server, database }
    }

    /// A server of its own, which may be stopped and ends on drop.
    pub async fn private() -> Self {
        Self::private_with(&[]).await
    }

    /// As [`private`](Self::private), but each commit is flushed to disk.
    pub async fn durable() -> Self {
        Self::private_with(&[("POSTGRES_DURABLE", "1")]).await
    }

    async fn private_with(settings: Settings) -> Self {
        Self {
            server: Server::private("postgres", settings).await,
            database: "postgres".to_owned(),
        }
    }

    /// `postgres://postgres:postgres@127.0.0.1:<port>/<database>`.
    pub fn url(&self) -> String {
        self.url_of(&self.database)
    }

    /// The URL of another database on this server.
    pub fn url_of(&self, database: &str) -> String {
        let (server, _) = self.server.url("DATABASE_URL").rsplit_once('/').expect("a database");
        format!("{server}/{database}")
    }

    /// Runs SQL through `psql` and returns a line for each row, with `|` between columns.
    pub async fn sql(&self, sql: &str) -> String {
        let plain = ["--quiet", "--no-align", "--tuples-only"];
        self.server
            .ctl(&[&plain[..], &["--dbname", &self.database, "--command", sql]].concat())
            .await
    }

    /// Shuts a private server down cleanly, ending its sessions.
    pub async fn stop(&self) {
        self.server.disturb("stop").await;
    }

    /// Crashes a private server: its processes exit at once, and the next start replays its log.
    pub async fn kill(&self) {
        self.server.disturb("kill").await;
    }

    /// Starts a private server again, on the same data and port.
    pub async fn start(&self) {
        self.server.disturb("start").await;
    }
}

/// Environment variables for `scripts/servers`.
type Settings = &'static [(&'static str, &'static str)];

#[derive(Debug)]
struct Server {
    script: Arc<Script>,
    shared: bool,
}

impl Server {
    async fn shared(slot: &'static Shared, service: &'static str) -> Self {
        Self { script: slot.get(|| Script::launch(service, &[])).await, shared: true }
    }

    async fn private(service: &'static str, settings: Settings) -> Self {
        let env: Vec<_> = settings.iter().map(|&(name, value)| (name, OsStr::new(value))).collect();
        Self { script: blocking(move || Script::launch(service, &env)).await, shared: false }
    }

    fn url(&self, name: &str) -> &str {
        self.script.announced(name).expect("an announced URL")
    }

    async fn ctl(&self, arguments: &[&str]) -> String {
        self.script.command(&[&["ctl", "0"], arguments].concat()).await.trim().to_owned()
    }

    async fn disturb(&self, command: &str) {
        assert!(!self.shared, "other tests use this server; disturb a `private()` one instead");
        self.script.command(&[command, "0"]).await;
    }
}
