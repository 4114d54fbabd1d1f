//! A user's tests of an inbox and an outbox, with a database and no broker.

use std::time::{Duration, SystemTime};

use rabbit_listener::{
    Destination, Message, TypedMessage,
    outbox::{Outbox, sqlx},
    testing::{self, Sent},
};

use super::rig::Database;

const HOUR: Duration = Duration::from_secs(3600);

on_each_database!(a_test_sees_what_is_committed_and_takes_what_falls_due);

#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Step(u32);

impl TypedMessage for Step {
    const TYPE: &str = "step";

    fn destination() -> Destination {
        "steps".into()
    }
}

fn steps(sent: Vec<Sent>) -> Vec<(u32, Option<Duration>)> {
    assert!(sent.iter().all(|sent| sent.destination == Step::destination()));
    sent.iter().map(|sent| (sent.get::<Step>().unwrap().0, sent.wait)).collect()
}

async fn a_test_sees_what_is_committed_and_takes_what_falls_due<DB: Database>() {
    let (pool, _alive) = DB::empty().await;
    let outbox = Outbox::new(pool.clone());
    outbox.set_up().await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    let last = outbox.publish_after(&mut tx, 2 * HOUR, &Step(4)).await.unwrap();
    outbox.publish_after(&mut tx, HOUR, &Step(3)).await.unwrap();
    outbox.publish(&mut tx, &Step(1)).await.unwrap();
    outbox.send(&mut tx, "steps", Message::typed(&Step(2)).unwrap()).await.unwrap();
    tx.commit().await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    outbox.publish(&mut tx, &Step(0)).await.unwrap();
    tx.rollback().await.unwrap();

    let pending = testing::pending(&outbox).await.unwrap();
    assert!(pending[2].message.timestamp() > Some(SystemTime::now() + HOUR / 2));
    let hours = |wait: Duration| wait.as_secs().div_ceil(3600);
    let pending = steps(pending).into_iter().map(|(step, wait)| (step, wait.map(hours)));
    assert_eq!(Vec::from_iter(pending), [(1, None), (2, None), (3, Some(1)), (4, Some(2))]);

    let take = async |within| steps(testing::take_due(&outbox, within).await.unwrap());
    assert_eq!(take(Duration::ZERO).await, [(1, None), (2, None)]);
    assert!(matches!(take(HOUR).await[..], [(3, Some(_))]));
    assert!(outbox.cancel(&mut pool.acquire().await.unwrap(), &last).await.unwrap());
    assert_eq!(take(Duration::MAX).await, []);
}

#[cfg(feature = "sqlite")]
mod with_an_inbox {
    use rabbit_listener::{
        Delivery, Failure, RetryPolicy, Router, State,
        idempotency::Inbox,
        testing::{Fate, TestContainer},
    };

    use super::*;

    async fn second_time_lucky(
        tx: &mut sqlx::SqliteConnection,
        State(outbox): State<Outbox<sqlx::Sqlite>>,
        delivery: Delivery,
        Step(step): Step,
    ) -> Result<(), Failure> {
        outbox.publish(tx, &Step(step + 1)).await?;
        if delivery.attempt() == 1 { Err(Failure::retry("not yet")) } else { Ok(()) }
    }

    async fn container(pool: sqlx::SqlitePool) -> (TestContainer, Outbox<sqlx::Sqlite>) {
        let (inbox, outbox) = (Inbox::new("steps", pool.clone()), Outbox::new(pool));
        inbox.set_up().await.unwrap();
        outbox.set_up().await.unwrap();
        let builder = testing::builder().retry(RetryPolicy::no_retries().delayed([HOUR]));
        let router = Router::by_type().on(inbox.handler(second_time_lucky));
        (TestContainer::new(builder.state(outbox.clone()).handler(router)).unwrap(), outbox)
    }

    #[tokio::test]
    async fn a_retry_after_an_hour_and_a_duplicate_leave_one_follow_up() {
        let (pool, _alive) = sqlx::Sqlite::empty().await;
        let (container, outbox) = container(pool).await;
        let message = Message::typed(&Step(1)).unwrap().with_id("one");

        let report = container.deliver(message.clone()).await;
        assert_eq!((report.fate, report.attempts), (Fate::Acked, 2));
        assert_eq!(container.deliver(message).await.attempts, 1);

        assert_eq!(steps(testing::pending(&outbox).await.unwrap()), [(2, None)]);
    }

    #[tokio::test]
    #[should_panic = "tokio's clock is paused"]
    async fn on_a_paused_clock_it_says_why_it_cannot_work() {
        let (pool, _alive) = sqlx::Sqlite::empty().await;
        let (container, _) = container(pool).await;
        tokio::time::pause();
        container.deliver(Message::typed(&Step(1)).unwrap()).await;
    }
}
