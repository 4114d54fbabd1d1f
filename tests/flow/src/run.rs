//! A run, from the start of the servers to the audit.

use std::{collections::HashMap, path::Path, time::Duration};

use harness::{NodeConfig, Postgres, Rabbit};
use tokio::time::{Instant, sleep};

use crate::{
    Options,
    audit::{self, Report},
    clients::Clients,
    plan::{Kill, Plan, Replica, Victim},
    replicas::Replicas,
    tables::Tables,
};

/// The requests that are held back until just before a kill, so that it meets moving traffic
/// however long the last recovery took.
const RUN_UP: usize = 200;
/// Well above a dead relay's lease and the longest pause between reconnects.
const STALL: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);

pub async fn run(options: Options, logs: &Path) -> Report {
    let plan = Plan::new(options);
    let (rabbit, postgres) = tokio::join!(Rabbit::private(NodeConfig::new()), Postgres::durable());
    assert_eq!(postgres.sql("SHOW fsync; SHOW synchronous_commit").await, "on\non");
    let tables = Tables::create(&postgres).await;
    let clients = Clients::new();
    let mut replicas = Replicas {
        rabbit: &rabbit,
        postgres: &postgres,
        clients: &clients,
        logs,
        direct: options.direct,
        running: HashMap::new(),
    };
    for replica in Replica::all() {
        replicas.start(replica).await;
    }

    let began = Instant::now();
    let kills = async {
        for (index, kill) in plan.kills.iter().enumerate() {
            clients.allow(kill.at.saturating_sub(RUN_UP));
            if kill.caught_up {
                clients.until_begun(kill.at.saturating_sub(RUN_UP)).await;
                while_moving(&tables, async || tables.under_way().await <= 0).await;
            }
            let next = plan.kills.get(index + 1);
            clients.allow(next.map_or(usize::MAX, |next| next.at.saturating_sub(RUN_UP)));
            clients.allow(kill.at + RUN_UP / 4);
            clients.until_begun(kill.at).await;
            eprintln!(
                "{:>5} s: killing {} at request {}, with {} orders under way",
                began.elapsed().as_secs(),
                kill.victim,
                kill.at,
                tables.under_way().await
            );
            kill_and_start(kill, &mut replicas).await;
        }
        clients.allow(usize::MAX);
    };
    tokio::join!(clients.send(&plan.requests), kills);

    // Copies may still be on their way after the last order is complete.
    let at_rest = async || {
        tables.under_way().await <= 0
            && audit::left_in_outboxes(&tables).await.is_empty()
            && audit::left_in_queues(&rabbit).await.is_empty()
            && rabbit.unacked().await == 0
    };
    while_moving(&tables, at_rest).await;
    println!(
        "seed {}: {} kills and {} repeated requests in {} s",
        options.seed,
        plan.kills.len(),
        clients.repeats(),
        began.elapsed().as_secs()
    );
    // Whatever they hold goes back to its queue, where the audit sees it.
    replicas.stop().await;
    audit::audit(&plan.requests, &tables, &rabbit).await
}

async fn kill_and_start(kill: &Kill, replicas: &mut Replicas<'_>) {
    match kill.victim {
        Victim::Replica(replica) => replicas.kill(replica),
        Victim::Broker => replicas.rabbit.kill().await,
        Victim::Postgres => replicas.postgres.kill().await,
    }
    sleep(kill.downtime).await;
    match kill.victim {
        Victim::Replica(replica) => replicas.start(replica).await,
        Victim::Broker => replicas.rabbit.start().await,
        Victim::Postgres => replicas.postgres.start().await,
    }
}

/// Waits for `done`, or until the flow stalls. What is then missing is for the audit to say.
async fn while_moving(tables: &Tables, done: impl AsyncFn() -> bool) {
    let (mut most, mut moved) = (0, Instant::now());
    while !done().await {
        let rows = tables.recorded().await;
        if rows > most {
            (most, moved) = (rows, Instant::now());
        } else if moved.elapsed() > STALL {
            return eprintln!("nothing has moved for {STALL:?}");
        }
        sleep(POLL).await;
    }
}
