//! What holds among many replicas, through outages, deploys, crashes and changes of pace.
//!
//! The queue is always `q`. One that the library declares is its own, with no limit to reach. One
//! that the harness declares is someone else's, with the broker's delivery limit of 20.

mod audit;
mod replica;

mod dead_letters;
mod killers;
mod long_calls;
mod loss;
#[cfg(target_os = "linux")]
mod memory;
mod order;
mod sharing;
mod single_active;
mod stopping;

use harness::{Rabbit, json};

use crate::container::script::numbered;

/// Enough quick calls for a listener to count as fast, then slow ones, and a backlog behind them.
fn slow_stretch() -> Vec<String> {
    [numbered("n", 0..20), numbered("take 2000", 20..23), numbered("n", 23..503)].concat()
}

/// Has the broker hold back whatever returns to `q`, if it can. That came with RabbitMQ 4.3.
async fn delay_returns(rabbit: &Rabbit) {
    if rabbit.version().await >= (4, 3, 0) {
        let policy = json!({ "delayed-retry-type": "all", "delayed-retry-min": 500, "delayed-retry-max": 500 });
        rabbit.set_policy("delay", "^q$", policy).await;
    }
}
