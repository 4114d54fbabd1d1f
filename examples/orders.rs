//! An order is placed over HTTP, paid and shipped, or it expires. Each step commits its row
//! together with the messages that it sends (the outbox) and the id of the one that it got (the
//! inbox), so a crash can neither lose a step nor repeat it.
//!
//! ```text
//! POST /orders ─┬─▶ pay ─▶ ship
//!               └─▶ expire, after 3 s, unless the payment cancels it
//! ```
//!
//! Run it with `scripts/servers -- cargo run --example orders --features sqlite`, or set `AMQP_URL`.

use std::{env, time::Duration};

use anyhow::Context;
use axum::{extract, http::StatusCode, routing::post};
use rabbit_listener::{
    Broker, ContainerGroup, Failure, ListenerContainer, Queue, Router, State,
    idempotency::Inbox,
    outbox::{Outbox, sqlx},
    typed_message,
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

// The steps are the same on `sqlx::Postgres`, with the `postgres` feature and its URL in `main`.
type Db = sqlx::Sqlite;
type Connection = <Db as sqlx::Database>::Connection;

const TIME_TO_PAY: Duration = Duration::from_secs(3);
const CARD_LIMIT: i64 = 10_000;
const SCHEMA: &str = "CREATE TABLE orders (id BIGINT PRIMARY KEY, state TEXT, timeout_id TEXT)";

#[derive(Clone, Deserialize, Serialize)]
struct Order {
    id: i64,
    customer: String,
    cents: i64,
}

impl Order {
    async fn mark(&self, tx: &mut Connection, state: &str) -> sqlx::Result<()> {
        let update = sqlx::query("UPDATE orders SET state = $1 WHERE id = $2");
        update.bind(state).bind(self.id).execute(tx).await?;
        println!("order {}: {state}", self.id);
        Ok(())
    }
}

// The key keeps a customer's messages in the order of their commits.
#[derive(Deserialize, Serialize)]
struct Pay(Order);
typed_message!(Pay, "order.pay", to = "orders", key = |Pay(order)| order.customer);

#[derive(Deserialize, Serialize)]
struct Ship(Order);
typed_message!(Ship, "order.ship", to = "orders", key = |Ship(order)| order.customer);

#[derive(Deserialize, Serialize)]
struct Expire(Order);
typed_message!(Expire, "order.expire", to = "orders", key = |Expire(order)| order.customer);

#[derive(Clone)]
struct Shop {
    pool: sqlx::Pool<Db>,
    outbox: Outbox<Db>,
}

async fn place(Shop { pool, outbox }: Shop, order: Order) -> anyhow::Result<()> {
    let mut tx = pool.begin().await?;
    outbox.publish(&mut tx, &Pay(order.clone())).await?;
    let timeout_id = outbox.publish_after(&mut tx, TIME_TO_PAY, &Expire(order.clone())).await?;

    let insert = sqlx::query("INSERT INTO orders VALUES ($1, 'placed', $2) ON CONFLICT DO NOTHING");
    if insert.bind(order.id).bind(timeout_id).execute(&mut *tx).await?.rows_affected() == 0 {
        // The client has asked twice. Rolling back takes both messages back.
        return Ok(tx.rollback().await?);
    }
    println!("order {}: placed", order.id);
    Ok(tx.commit().await?)
}

async fn pay(
    tx: &mut Connection,
    State(outbox): State<Outbox<Db>>,
    Pay(order): Pay,
) -> Result<(), Failure> {
    if order.cents > CARD_LIMIT {
        return Ok(order.mark(tx, "declined").await?);
    }
    let select = sqlx::query_scalar("SELECT timeout_id FROM orders WHERE id = $1");
    let timeout_id: String = select.bind(order.id).fetch_one(&mut *tx).await?;
    // Either this cancels the timeout or the timeout is sent, so no order is both paid and expired.
    if outbox.cancel(tx, &timeout_id).await? {
        order.mark(tx, "paid").await?;
        outbox.publish(tx, &Ship(order)).await?;
    }
    Ok(())
}

async fn ship(tx: &mut Connection, Ship(order): Ship) -> Result<(), Failure> {
    Ok(order.mark(tx, "shipped").await?)
}

async fn expire(tx: &mut Connection, Expire(order): Expire) -> Result<(), Failure> {
    Ok(order.mark(tx, "expired").await?)
}

async fn post_order(
    extract::State(shop): extract::State<Shop>,
    extract::Json(order): extract::Json<Order>,
) -> Result<StatusCode, StatusCode> {
    place(shop, order).await.map(|()| StatusCode::ACCEPTED).map_err(|error| {
        eprintln!("cannot place an order: {error}");
        StatusCode::SERVICE_UNAVAILABLE
    })
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let broker = Broker::connect(env::var("AMQP_URL").context("set AMQP_URL")?).await?;
    let folder = tempfile::tempdir()?;
    let database = format!("sqlite://{}/shop.db?mode=rwc", folder.path().display());
    let pool = sqlx::Pool::<Db>::connect(&database).await?;
    sqlx::raw_sql(SCHEMA).execute(&pool).await?;
    let (inbox, outbox) = (Inbox::new("shop", pool.clone()), Outbox::new(pool.clone()));
    inbox.set_up().await?;
    outbox.set_up().await?;

    // One replica at a time takes the queue, and runs one call at a time for each customer.
    let router =
        Router::by_type().on(inbox.handler(pay)).on(inbox.handler(ship)).on(inbox.handler(expire));
    let steps = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("orders").single_active_consumer())
        .order_by(|delivery| delivery.key().map(str::to_owned))
        .in_flight(4)
        .state(outbox.clone())
        .handler(router);
    let steps =
        ContainerGroup::start([steps]).await?.with_relay(outbox.relay(&broker).start().await?);

    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/orders", socket.local_addr()?);
    let shop = Shop { pool: pool.clone(), outbox };
    let routes = axum::Router::new().route("/orders", post(post_order)).with_state(shop);
    tokio::spawn(axum::serve(socket, routes).into_future());

    // A service would call `steps.run_until(shutdown_signal())` here.
    play_customers(url, &pool).await?;
    steps.stop().await;
    broker.close().await;
    Ok(())
}

/// Alice orders, and asks again as if she had missed the answer. Bob's card is declined.
async fn play_customers(url: String, pool: &sqlx::Pool<Db>) -> anyhow::Result<()> {
    let alice = r#"{"id": 1, "customer": "alice", "cents": 2500}"#;
    let bob = r#"{"id": 2, "customer": "bob", "cents": 99000}"#;
    let http = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let post = move |body| http.post(&url).content_type("application/json").send(body).map(drop);
    tokio::task::spawn_blocking(move || [alice, alice, bob].into_iter().try_for_each(post))
        .await??;

    let count = "SELECT count(*) FILTER (WHERE state = 'shipped'),
        count(*) FILTER (WHERE state = 'expired') FROM orders";
    loop {
        let (shipped, expired): (i64, i64) = sqlx::query_as(count).fetch_one(pool).await?;
        if shipped + expired == 2 {
            println!("{shipped} shipped, {expired} expired");
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
