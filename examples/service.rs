//! A service that ships orders, serves `/healthz`, `/livez` and Prometheus `/metrics`, and stops
//! cleanly on SIGTERM. Its settings come from `service.toml`, or the file in its first argument, and
//! from the environment.
//!
//! Run it with `scripts/servers -- cargo run --example service`, then
//! `curl 127.0.0.1:8080/healthz`.

use std::{env, io::IsTerminal, net::SocketAddr, time::Duration};

use anyhow::Context;
use axum::{Router, extract::State, http::StatusCode, routing::get};
use config::{Config, ConfigError, Environment, File};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rabbit_listener::{
    Broker, BrokerSettings, ContainerSettings, Failure, Health, Json, ListenerContainer, Queue,
    shutdown_signal,
};
use serde::Deserialize;
use tokio::net::TcpListener;
use tracing_subscriber::EnvFilter;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    http: SocketAddr,
    broker: BrokerSettings,
    orders: ContainerSettings,
}

impl Settings {
    fn load() -> Result<Self, ConfigError> {
        let beside_this_file = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/service.toml");
        Config::builder()
            .add_source(File::with_name(env::args().nth(1).as_deref().unwrap_or(beside_this_file)))
            .add_source(Environment::with_prefix("SERVICE").separator("__"))
            .set_override_option("broker.url", env::var("AMQP_URL").ok())?
            .build()?
            .try_deserialize()
    }
}

#[derive(Deserialize)]
struct Order {
    id: u64,
    quantity: u32,
}

async fn ship(Json(order): Json<Order>) -> Result<(), Failure> {
    if order.quantity == 0 {
        return Err(Failure::permanent(format!("order {} is empty", order.id)));
    }
    tracing::info!(order = order.id, "shipped");
    Ok(())
}

fn status(good: bool) -> StatusCode {
    if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// The readiness probe. Its body has the queue's state, its backlog, its parked and delayed counts
/// and the age of its messages.
async fn healthz(State(orders): State<ListenerContainer>) -> (StatusCode, axum::Json<Health>) {
    let health = orders.health();
    (status(health.is_ready()), axum::Json(health))
}

/// The liveness probe. It passes during an outage, which a restart would not cure.
async fn livez(State(orders): State<ListenerContainer>) -> StatusCode {
    status(orders.health().is_live())
}

/// Call it before a container starts, which is when its metrics are registered.
fn install_metrics() -> anyhow::Result<PrometheusHandle> {
    let buckets = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0];
    let metrics = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;
    // The recorder keeps each sample until a scrape or an upkeep folds it into its bucket.
    let upkept = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkept.run_upkeep();
        }
    });
    Ok(metrics)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into()))
        .with_ansi(std::io::stdout().is_terminal())
        .init();
    let settings = Settings::load().context("cannot load the settings")?;
    let metrics = install_metrics()?;
    let socket = TcpListener::bind(settings.http)
        .await
        .with_context(|| format!("cannot listen on {}", settings.http))?;

    let broker = Broker::connect(settings.broker).await?;
    let orders = ListenerContainer::builder(&broker)
        .settings(settings.orders)
        .queue(Queue::quorum("orders"))
        .handler(ship)
        .start()
        .await?;

    let routes = Router::new()
        .route("/healthz", get(healthz))
        .route("/livez", get(livez))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(orders.clone());
    tracing::info!("listening on http://{}", socket.local_addr()?);
    // It serves until the process ends, so probes are answered while the last calls finish.
    tokio::spawn(axum::serve(socket, routes).into_future());

    let report = orders.run_until(shutdown_signal()).await?;
    broker.close().await;
    tracing::info!(clean = report.is_clean(), "stopped");
    Ok(())
}
