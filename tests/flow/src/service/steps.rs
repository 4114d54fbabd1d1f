//! What each service does inside its transaction.

use std::time::Duration;

use rabbit_listener::{Destination, Failure, Json, Message, Publisher, State, outbox::Outbox};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, PgConnection, Postgres};

use super::Service;
use crate::{
    plan::Request,
    tables::{COMPLETIONS, ORDERS, PAYMENTS, SHIPMENTS, Step},
};

/// Longer than any run, so a timeout that is not cancelled stays for the audit to find.
const TIMEOUT: Duration = Duration::from_secs(30 * 86_400);

#[derive(Deserialize, Serialize)]
pub struct Order {
    id: i64,
    customer: i64,
    timeout_id: String,
}

#[derive(Clone)]
pub struct Sender {
    pub outbox: Outbox<Postgres>,
    /// The control's way round the outbox.
    pub direct: Option<Publisher>,
}

impl Sender {
    async fn send(&self, tx: &mut PgConnection, to: Service, order: &Order) -> anyhow::Result<()> {
        let queue = Destination::queue(to.name());
        let message = Message::json(order)?.with_key(format!("customer-{}", order.customer));
        match &self.direct {
            Some(publisher) => _ = publisher.send(queue, message).await?,
            None => _ = self.outbox.send(tx, queue, message).await?,
        }
        Ok(())
    }
}

pub async fn place(tx: &mut PgConnection, sender: &Sender, request: Request) -> anyhow::Result<()> {
    let (timeouts, timeout) = (Destination::queue("timeouts"), Message::json(&request.id)?);
    let timeout_id = sender.outbox.send_after(tx, TIMEOUT, timeouts, timeout).await?;
    let order = Order { id: request.id, customer: request.customer, timeout_id };
    sender.send(tx, Service::Payments, &order).await?;
    // Only the send makes a customer's racing requests take turns at their commits, so the row comes
    // after it. A lock of our own would do the outbox's work for it.
    Ok(record(tx, ORDERS, &order).await?)
}

pub async fn pay(
    tx: &mut PgConnection,
    State(sender): State<Sender>,
    Json(order): Json<Order>,
) -> Result<(), Failure> {
    record(tx, PAYMENTS, &order).await?;
    Ok(sender.send(tx, Service::Shipping, &order).await?)
}

pub async fn ship(
    tx: &mut PgConnection,
    State(sender): State<Sender>,
    Json(order): Json<Order>,
) -> Result<(), Failure> {
    record(tx, SHIPMENTS, &order).await?;
    Ok(sender.send(tx, Service::Orders, &order).await?)
}

pub async fn complete(
    tx: &mut PgConnection,
    State(sender): State<Sender>,
    Json(order): Json<Order>,
) -> Result<(), Failure> {
    sender.outbox.cancel(tx, &order.timeout_id).await?;
    Ok(record(tx, COMPLETIONS, &order).await?)
}

async fn record(tx: &mut PgConnection, step: Step, order: &Order) -> sqlx::Result<()> {
    let sql = format!("INSERT INTO {} (order_id, customer) VALUES ($1, $2)", step.table);
    sqlx::query(AssertSqlSafe(sql)).bind(order.id).bind(order.customer).execute(tx).await.map(drop)
}
