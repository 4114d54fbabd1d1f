//! The verdict. It reads the tables and the queues with nothing of the library under test.

mod rows;

use std::{collections::HashSet, fmt};

use harness::Rabbit;

use crate::{
    plan::Request,
    service::Service,
    tables::{ORDERS, STEPS, Tables},
};

const OUTBOX_TABLES: [&str; 3] =
    ["rabbit_listener_outbox", "rabbit_listener_outbox_scheduled", "rabbit_listener_outbox_held"];
const EXAMPLES: usize = 5;

#[derive(Default)]
pub struct Report {
    figures: Vec<String>,
    faults: Vec<String>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.faults.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.figures.join(", "))?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "  {fault}"))?;
        f.write_str(if self.passed() { "passed" } else { "FAILED" })
    }
}

pub async fn audit(requests: &[Request], tables: &Tables, rabbit: &Rabbit) -> Report {
    let committed: HashSet<_> =
        requests.iter().filter(|request| !request.roll_back).map(|request| request.id).collect();
    let mut report = Report::default();
    report.figures.push(format!("{} rolled back", requests.len() - committed.len()));

    let placed = tables.rows(ORDERS).await;
    for step in STEPS {
        let rows = tables.rows(step).await;
        report.figures.push(format!("{} {}", rows.len(), step.table));
        for (fault, orders) in rows::faults(&committed, &placed, &rows) {
            let (count, first) = (orders.len(), &orders[..orders.len().min(EXAMPLES)]);
            report.faults.push(format!("{}: {count} {fault}, such as {first:?}", step.table));
        }
    }
    report.faults.extend(left_in_outboxes(tables).await);
    report.faults.extend(left_in_queues(rabbit).await);
    report
}

pub async fn left_in_outboxes(tables: &Tables) -> Vec<String> {
    let mut left = Vec::new();
    for service in Service::ALL {
        for table in OUTBOX_TABLES {
            let rows = tables.count(service, table).await;
            left.extend((rows > 0).then(|| format!("{}: {rows} left in {table}", service.name())));
        }
    }
    left
}

/// Looks at every queue that can hold a message of the flow, so it finds a parked one anywhere.
pub async fn left_in_queues(rabbit: &Rabbit) -> Vec<String> {
    let mut left = Vec::new();
    for queue in rabbit.list_queues().await {
        // Nobody else may count an exclusive queue, and it ends with its replica. A replica that is
        // killed during a redelivery leaves an empty mark, which is meant to outlive it.
        if queue.exclusive || queue.name.contains(".crashes") {
            continue;
        }
        let messages = rabbit.ready(&queue.name).await;
        left.extend((messages > 0).then(|| format!("{messages} left in the queue {}", queue.name)));
    }
    left
}
