//! Exactly once, with real processes that are killed.

use std::{env, time::Instant};

use harness::{Child, PATIENCE, Postgres, Rabbit, eventually, lapin::BasicProperties};
use sqlx::PgPool;

use crate::support::{example, ms};

const ACCOUNTS: usize = 50;
const WORKERS: usize = 3;
const KILLS: usize = 9;

fn spawn(name: &str, rabbit: &Rabbit, postgres: &Postgres) -> Child {
    Child::spawn(example(name).env("AMQP_URL", rabbit.url()).env("DATABASE_URL", postgres.url()))
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// Returns each account's final balance.
async fn send_transfers(rabbit: &Rabbit, count: usize, random: &mut fastrand::Rng) -> Vec<i64> {
    let (mut balances, mut messages) = (vec![0; ACCOUNTS], Vec::new());
    for number in 0..count {
        let (from, cents) = (random.usize(..ACCOUNTS), random.i64(1..1_000_000));
        let to = (from + random.usize(1..ACCOUNTS)) % ACCOUNTS;
        balances[from] -= cents;
        balances[to] += cents;
        let properties = BasicProperties::default()
            .with_delivery_mode(2)
            .with_message_id(format!("transfer-{number}").into());
        let message = (format!("[{from},{to},{cents}]"), properties);
        // Half of the copies race with their originals, and the rest come at any distance.
        match number % 10 {
            0 => messages.push(message.clone()),
            5 => messages.insert(random.usize(..=messages.len()), message.clone()),
            _ => {}
        }
        messages.push(message);
    }
    rabbit.publish_many_with("", "transfers", messages).await;
    balances
}

/// `TRANSFERS`, `KILLS` and `SEED` in the environment change its size and its luck.
#[tokio::test]
async fn balances_are_exact_though_transfers_come_twice_and_workers_are_killed() {
    let (count, kills) = (setting("TRANSFERS", 1000), setting("KILLS", KILLS));
    let mut random = fastrand::Rng::with_seed(setting("SEED", 5672) as u64);
    let (rabbit, postgres) = tokio::join!(Rabbit::shared(), Postgres::shared());
    let accounts = format!(
        "CREATE TABLE accounts AS SELECT id, 0::BIGINT cents FROM generate_series(0, {ACCOUNTS} - 1) id;
        ALTER TABLE accounts ADD PRIMARY KEY (id)"
    );
    postgres.sql(&accounts).await;
    rabbit.declare_quorum("transfers").await;
    let expected = send_transfers(&rabbit, count, &mut random).await;
    let sent = rabbit.ready("transfers").await;

    let (began, mut calls) = (Instant::now(), 0);
    let start = || spawn("transfer_worker", &rabbit, &postgres);
    let mut workers: Vec<_> = (0..WORKERS).map(|_| start()).collect();
    // Kills are placed by progress, so that they fall within the run on a machine of any speed.
    let mut marks: Vec<_> = (0..kills).map(|_| random.usize(1..count * 8 / 10)).collect();
    marks.sort_unstable();
    for mark in marks {
        calls += calls_of(&mut workers, mark.saturating_sub(calls)).await;
        let mut victim = std::mem::replace(&mut workers[random.usize(..WORKERS)], start());
        assert_eq!(victim.status(), None, "a worker ended by itself");
        victim.kill();
        calls += victim.remaining_lines().await.len();
    }
    calls += calls_of(&mut workers, count.saturating_sub(calls)).await;
    eventually("every message is settled", || async {
        rabbit.ready("transfers").await == 0
            && rabbit.unacked().await == 0
            && rabbit.ready("transfers").await == 0
    })
    .await;
    calls += calls_of(&mut workers, 0).await;
    println!(
        "{count} transfers in {sent} messages, {kills} kills, {calls} calls, {:.1?}",
        began.elapsed()
    );

    let pool = PgPool::connect(&postgres.url()).await.unwrap();
    let balances = sqlx::query_scalar::<_, i64>("SELECT cents FROM accounts ORDER BY id");
    assert_eq!(balances.fetch_all(&pool).await.unwrap(), expected);
    let recorded = postgres.sql("SELECT count(*) FROM rabbit_listener_inbox").await;
    assert_eq!(recorded, count.to_string());
    assert!(!rabbit.exists("transfers.dlq").await || rabbit.ready("transfers.dlq").await == 0);
}

/// Reads the workers' lines until there have been `at_least`, and returns how many there were.
async fn calls_of(workers: &mut [Child], at_least: usize) -> usize {
    let (mut calls, mut progressed) = (0, Instant::now());
    loop {
        let more: usize = workers.iter_mut().map(|worker| worker.lines_so_far().len()).sum();
        calls += more;
        if calls >= at_least {
            return calls;
        }
        progressed = if more > 0 { Instant::now() } else { progressed };
        assert!(progressed.elapsed() < PATIENCE, "the workers make no progress");
        tokio::time::sleep(ms(2)).await;
    }
}

#[tokio::test]
async fn the_example_prints_the_same_exact_balances_on_every_run() {
    let (rabbit, postgres) = tokio::join!(Rabbit::shared(), Postgres::shared());
    for _ in 0..2 {
        let mut run = spawn("transfers", &rabbit, &postgres);
        let expected = ["sent 100 transfers in 120 messages", "alice has 4950", "bob has 5050"];
        assert_eq!(run.remaining_lines().await, expected);
        assert!(run.wait().await.success());
    }
}
