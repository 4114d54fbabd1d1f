//! Each way to consume.

use std::{hint::black_box, time::Duration};

use anyhow::Result;
use contest::{
    Job, Meter, Work,
    payload::{KEY_HEADER, Order},
};
use rabbit_listener::{
    AckHandle, AckMode, ContainerBuilder, Delivery, Failure, HasListener, Json, MessageListener,
    Next, RetryPolicy, Router, async_trait, blocking,
    idempotency::{Idempotent, MemoryStore},
};

pub const IN_FLIGHT: usize = 32;

struct Empty(&'static Meter);

#[async_trait]
impl MessageListener for Empty {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        self.0.handle(delivery.body());
        Ok(())
    }
}

pub fn count(Json(order): Json<Order>) {
    black_box(order);
    contest::meter().tick();
}

pub async fn order(order: Json<Order>) {
    count(order);
}

async fn orders(orders: Vec<Json<Order>>) {
    orders.into_iter().for_each(count);
}

async fn pass(delivery: Delivery, next: Next) -> Result<(), Failure> {
    next.run(&delivery).await
}

fn key(delivery: &Delivery) -> Option<String> {
    delivery.headers().get_str(KEY_HEADER).map(str::to_owned)
}

pub async fn configure(
    builder: ContainerBuilder,
    job: &'static Job,
    meter: &'static Meter,
) -> Result<ContainerBuilder<HasListener>> {
    Ok(match (job.work, job.variant.as_str()) {
        (Work::Keyed, "default") => builder.in_flight(job.concurrency).order_by(key).handler(
            move |delivery: Delivery| async move { meter.handle_slowly(delivery.body()).await },
        ),
        (Work::Retry, "default") => {
            builder.retry(RetryPolicy::no_retries().delayed([job.wait()])).handler(
                move |delivery: Delivery| async move { meter.handle_or_fail(delivery.body()) },
            )
        }
        (_, "default") => builder.in_flight(job.concurrency).listener(Empty(meter)),
        (_, "json") => builder.handler(order),
        (_, "router") => builder.handler(
            Router::by_type().route("order.cancelled", order).route("order.placed", order),
        ),
        (_, "middleware") => builder.middleware(pass).middleware(pass).handler(order),
        (_, "batch") => builder.batch(50, Duration::from_millis(100)).batch_handler(orders),
        (_, "batch-middleware") => {
            builder.batch(50, Duration::from_millis(100)).middleware(pass).batch_handler(orders)
        }
        (_, "manual") => builder.ack_mode(AckMode::Manual).handler(
            async |order: Json<Order>, handle: AckHandle| {
                count(order);
                handle.ack();
            },
        ),
        (_, "on-receipt") => builder.ack_mode(AckMode::OnReceipt).handler(order),
        (_, "expedite") => builder.expedite(true).handler(order),
        (_, "in-flight") => builder.in_flight(IN_FLIGHT).handler(order),
        (_, "keyed") => builder.in_flight(IN_FLIGHT).order_by(key).handler(order),
        (_, "blocking") => builder.handler(blocking(count)),
        (_, "idempotent") => {
            builder.middleware(Idempotent::new("bench", MemoryStore::new())).handler(order)
        }
        _ => builder
            .in_flight(job.concurrency)
            .prefetch(job.variant_prefetch()?)
            .listener(Empty(meter)),
    })
}
