//! The order service's endpoint.

use std::io;

use axum::{Json, Router, http::StatusCode, routing::post};
use sqlx::PgPool;
use tokio::net::TcpListener;

use super::steps::{self, Sender};
use crate::plan::Request;

/// Serves until the process ends, and returns its URL.
pub async fn listen(pool: PgPool, sender: Sender) -> io::Result<String> {
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/orders", socket.local_addr()?);
    let orders = move |Json(request)| async move {
        answer(&pool, &sender, request).await.unwrap_or_else(|error| {
            tracing::warn!("cannot place an order: {error}");
            StatusCode::SERVICE_UNAVAILABLE
        })
    };
    tokio::spawn(axum::serve(socket, Router::new().route("/orders", post(orders))).into_future());
    Ok(url)
}

async fn answer(pool: &PgPool, sender: &Sender, request: Request) -> anyhow::Result<StatusCode> {
    let mut tx = pool.begin().await?;
    let claim = sqlx::query("INSERT INTO requests VALUES ($1) ON CONFLICT DO NOTHING");
    if claim.bind(request.id).execute(&mut *tx).await?.rows_affected() == 1 {
        steps::place(&mut tx, sender, request).await?;
    }
    if request.roll_back {
        tx.rollback().await?;
        return Ok(StatusCode::CONFLICT);
    }
    tx.commit().await?;
    Ok(StatusCode::CREATED)
}
