//! A database's passing errors make a message wait, in any listener, and health says so soon.

use anyhow::Context;
use rabbit_listener::{
    Delivery, Failure, Message, Next, RetryPolicy,
    testing::{self, TestContainer},
};
#[cfg(any(feature = "postgres", feature = "redis"))]
use {
    rabbit_listener::{ContainerBuilder, HasListener, ListenerContainer, QueueState},
    std::time::{Duration, Instant},
};

use crate::support::Seen;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Transparent<E>(E);

/// The failures that an error becomes on the ways that users take.
fn on_every_way<E: std::error::Error + Send + Sync + 'static>(errors: [E; 6]) -> [Failure; 6] {
    let [bare, anyhow, context, transparent, both, boxed] = errors;
    [
        bare.into(),
        anyhow::Error::new(anyhow).into(),
        Err::<(), _>(context).context("saving").unwrap_err().into(),
        Transparent(transparent).into(),
        anyhow::Error::new(Transparent(both)).context("saving").into(),
        Box::<dyn std::error::Error + Send + Sync>::from(anyhow::Error::new(boxed)).into(),
    ]
}

/// Whether a message waits when its listener meets the error of `request`. All ways must agree.
async fn waits<E: std::error::Error + Send + Sync + 'static>(
    mut request: impl AsyncFnMut() -> Result<(), E>,
) -> bool {
    let mut errors = Vec::new();
    for _ in 0..6 {
        errors.push(request().await.unwrap_err());
    }
    let mut verdicts = Vec::new();
    for failure in on_every_way(errors.try_into().unwrap()) {
        let (text, calls) = (failure.to_string(), Seen::new());
        let fails_once = move |_: Delivery, _: Next| {
            calls.push(());
            std::future::ready(if calls.len() == 1 { Err(failure) } else { Ok(()) })
        };
        let builder = testing::builder().retry(RetryPolicy::no_retries()).middleware(fails_once);
        let container = TestContainer::new(builder.handler(async || ())).unwrap();
        let fate = container.deliver(Message::text("")).await.fate;
        verdicts.push((fate == testing::Fate::Acked, text));
    }
    assert!(verdicts.iter().all(|(waits, _)| *waits == verdicts[0].0), "{verdicts:?}");
    verdicts[0].0
}

/// Starts a listener, sends it a message once `fault` has happened, and sees health say `cause`.
#[cfg(any(feature = "postgres", feature = "redis"))]
async fn health_says_within_five_seconds(
    listener: impl FnOnce(ContainerBuilder) -> ContainerBuilder<HasListener>,
    fault: impl Future<Output = ()>,
    cause: &str,
) {
    let (rabbit, broker) = crate::support::setup().await;
    rabbit.declare_classic("q").await;
    let container = listener(ListenerContainer::builder(&broker).queue("q")).start().await.unwrap();
    fault.await;
    let destination = rabbit_listener::Destination::queue("q");
    broker.publisher().send(destination, Message::text("")).await.unwrap();
    let stalled = || async { container.health().queues[0].state == QueueState::Stalled };
    let sent = Instant::now();
    harness::eventually_within(Duration::from_secs(5), "the queue is stalled", stalled).await;
    let error = container.health().queues.remove(0).last_error.unwrap().error;
    println!("stalled after {:.1?}: {error}", sent.elapsed());
    assert!(error.contains(cause), "{error}");
}

#[cfg(feature = "postgres")]
mod postgres {
    use harness::{Postgres, Proxy};
    use rabbit_listener::idempotency::Inbox;
    use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, postgres::PgPoolOptions};

    use super::*;

    async fn run(pool: &PgPool, sql: &str) -> sqlx::Result<()> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.map(drop)
    }

    #[tokio::test]
    async fn the_servers_condition_makes_a_message_wait_and_a_statements_own_error_does_not() {
        let server = Postgres::shared().await;
        let pool = PgPool::connect(&server.url()).await.unwrap();
        let passing = ["40001", "40P01", "53100", "53200", "55P03", "57P01", "58030"];
        let own = ["22012", "23505", "25P03", "42P01", "53400", "57014"];
        for code in passing.into_iter().chain(own) {
            let sql = format!("DO $$ BEGIN RAISE SQLSTATE '{code}'; END $$");
            assert_eq!(
                waits(async || run(&pool, &sql).await).await,
                passing.contains(&code),
                "{code}"
            );
        }
    }

    #[tokio::test]
    async fn a_protocol_violation_that_a_statement_causes_makes_no_message_wait() {
        let server = Postgres::shared().await;
        let mut connection = PgConnection::connect(&server.url()).await.unwrap();
        let select = || sqlx::query("SELECT $1::bigint");
        select().bind(1_i64).execute(&mut connection).await.unwrap();
        let too_short = async || {
            let error = select().bind(1_i32).execute(&mut connection).await.unwrap_err();
            assert_eq!(error.as_database_error().unwrap().code().unwrap(), "08P01");
            Err(error)
        };
        assert!(!waits(too_short).await);
    }

    #[tokio::test]
    async fn a_poolers_outage_makes_a_message_wait_and_its_limit_on_a_query_does_not() {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};

        let pooler = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("postgres://u@{}/db?sslmode=disable", pooler.local_addr().unwrap());
        for (text, outage) in [("query_wait_timeout", true), ("query_timeout", false)] {
            let refuse = async || {
                let (mut client, _) = pooler.accept().await.unwrap();
                let mut startup = vec![0; client.read_u32().await.unwrap() as usize - 4];
                client.read_exact(&mut startup).await.unwrap();
                let fields = format!("SFATAL\0C08P01\0M{text}\0\0");
                let length = (fields.len() as u32 + 4).to_be_bytes();
                client.write_all(&[b"E", &length[..], fields.as_bytes()].concat()).await.unwrap();
            };
            let connect = async || tokio::join!(PgConnection::connect(&url), refuse()).0.map(drop);
            assert_eq!(waits(connect).await, outage, "{text}");
        }
    }

    #[tokio::test]
    async fn a_lock_timeout_makes_a_message_wait() {
        let server = Postgres::shared().await;
        let pool = PgPool::connect(&server.url()).await.unwrap();
        run(&pool, "CREATE TABLE t ()").await.unwrap();
        let _holder = pool.begin_with("BEGIN; LOCK TABLE t").await.unwrap();
        assert!(waits(async || run(&pool, "SET lock_timeout = 1; SELECT FROM t").await).await);
    }

    #[tokio::test]
    async fn a_stopped_server_makes_a_message_wait() {
        let server = Postgres::private().await;
        server.stop().await;
        let options = PgPoolOptions::new().acquire_timeout(Duration::from_millis(20));
        let pool = options.connect_lazy(&server.url()).unwrap();
        assert!(waits(async || run(&pool, "SELECT 1").await).await);
        assert!(waits(async || PgConnection::connect(&server.url()).await.map(drop)).await);
    }

    async fn inbox(
        url: &str,
    ) -> impl FnOnce(ContainerBuilder) -> ContainerBuilder<HasListener> + use<> {
        async fn nothing(_: &mut PgConnection) {}
        let inbox = Inbox::new("c", PgPool::connect(url).await.unwrap());
        inbox.clone().with_timeout(harness::PATIENCE).set_up().await.unwrap();
        move |builder| builder.handler(inbox.handler(nothing))
    }

    #[tokio::test]
    async fn health_shows_a_stopped_server_within_five_seconds() {
        let server = Postgres::private().await;
        let inbox = inbox(&server.url()).await;
        health_says_within_five_seconds(inbox, server.stop(), "the database is down").await;
    }

    #[tokio::test]
    async fn health_shows_a_silent_server_within_five_seconds() {
        let server = Postgres::shared().await;
        let proxy = Proxy::start(&server.url());
        let (inbox, silence) = (inbox(&proxy.url()).await, async { proxy.stall() });
        health_says_within_five_seconds(inbox, silence, "the inbox's database failed").await;
    }
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_locked_sqlite_table_or_file_makes_a_message_wait_and_a_constraint_does_not() {
    use sqlx::{ConnectOptions, Executor, sqlite::SqliteConnectOptions};

    let directory = tempfile::tempdir().unwrap();
    let options = SqliteConnectOptions::new().filename(directory.path().join("db"));
    let options = options.create_if_missing(true).busy_timeout(crate::support::ms(0));
    let (mut one, mut other) = (options.connect().await.unwrap(), options.connect().await.unwrap());
    one.execute("CREATE TABLE t (n UNIQUE); INSERT INTO t VALUES (1)").await.unwrap();
    assert!(!waits(async || one.execute("INSERT INTO t VALUES (1)").await.map(drop)).await);

    // A checkpoint inside a transaction is refused with LOCKED.
    one.execute("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE").await.unwrap();
    let mut checkpoint = async || one.execute("PRAGMA wal_checkpoint").await.map(drop);
    assert!(checkpoint().await.unwrap_err().to_string().contains("(code: 6)"));
    assert!(waits(checkpoint).await);
    assert!(waits(async || other.execute("INSERT INTO t VALUES (2)").await.map(drop)).await);
}

#[cfg(feature = "redis")]
mod redis {
    use harness::{Proxy, Redis};
    use rabbit_listener::idempotency::{Idempotent, RedisStore, redis};

    use super::*;

    #[tokio::test]
    async fn a_full_or_stopped_server_makes_a_message_wait_and_a_wrong_command_does_not() {
        let server = Redis::private().await;
        let client = redis::Client::open(server.url()).unwrap();
        let run = async |command: &str| {
            let config = redis::AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let mut to = client.get_multiplexed_async_connection_with_config(&config).await?;
            redis::cmd(command).arg("k").arg("v").exec_async(&mut to).await
        };
        assert!(!waits(async || run("INCRBY").await).await);
        server.cli(&["CONFIG", "SET", "maxmemory", "1"]).await;
        assert!(waits(async || run("SET").await).await);
        server.stop().await;
        assert!(waits(async || run("SET").await).await);
    }

    #[tokio::test]
    async fn health_shows_a_silent_server_within_five_seconds() {
        let server = Redis::shared().await;
        let proxy = Proxy::start(&server.url());
        let store: RedisStore = crate::idempotency::redis::store(proxy.url()).await;
        let listener = |builder: ContainerBuilder| {
            builder.middleware(Idempotent::new("c", store)).handler(async || ())
        };
        let silence = async { proxy.stall() };
        health_says_within_five_seconds(listener, silence, "the idempotency store failed").await;
    }
}
