use rabbit_listener::{
    AckHandle, AckMode, Delivery, Failure, Middleware, Next, async_trait, testing,
};

use super::*;
use crate::support::ms;

/// Notes the way in, and the outcome on the way out.
struct Trace(&'static str, Seen<String>);

#[async_trait]
impl Middleware for Trace {
    async fn handle(&self, delivery: &Delivery, next: &Next) -> Result<(), Failure> {
        let Self(name, seen) = self;
        seen.push(format!("{name} in"));
        let result = next.run(delivery).await;
        seen.push(format!(
            "{name} {}",
            result.as_ref().map_or_else(Failure::to_string, |()| "ok".into())
        ));
        result
    }
}

async fn reverse(delivery: Delivery, next: Next) -> Result<(), Failure> {
    let body: Vec<u8> = delivery.body().iter().rev().copied().collect();
    next.run(&delivery.with_message(delivery.message().clone().with_body(body))).await
}

async fn only_even(delivery: Delivery, next: Next) -> Result<(), Failure> {
    match delivery.to_json::<u32>()? % 2 {
        0 => next.run(&delivery).await,
        _ => Err(Failure::permanent("odd")),
    }
}

async fn note_batch(State(seen): State<Seen<Vec<u32>>>, batch: Vec<Json<u32>>) {
    seen.push(batch.iter().map(|number| number.0).collect());
}

/// The calls that a batch listener gets from behind `middleware`, and each message's fate.
async fn batches_behind(
    middleware: impl Middleware,
    numbers: Range<u32>,
) -> (Vec<Vec<u32>>, Vec<Fate>) {
    let seen = Seen::new();
    let builder = testing::builder().middleware(middleware).state(seen.clone());
    let container = TestContainer::new(builder.batch_handler(note_batch)).unwrap();
    let reports =
        harness::within(harness::PATIENCE, container.deliver_all(numbered(numbers))).await;
    (seen.all(), reports.iter().map(|report| report.fate).collect())
}

#[tokio::test(start_paused = true)]
async fn the_first_middleware_is_the_outermost_and_all_run_round_each_attempt() {
    let seen = Seen::new();
    let builder = testing::builder()
        .middleware(Trace("outer", seen.clone()))
        .handler(async |delivery: Delivery| assert!(delivery.attempt() > 1, "boom"))
        .middleware(Trace("inner", seen.clone()));
    deliver(builder, Message::default()).await;
    let first = ["outer in", "inner in", "inner panicked: boom", "outer panicked: boom"];
    assert_eq!(seen.all(), [first, ["outer in", "inner in", "inner ok", "outer ok"]].concat());
}

#[tokio::test]
async fn the_listener_sees_a_changed_message_but_the_original_is_parked() {
    let builder = testing::builder().middleware(reverse);
    let builder = builder.handler(async |text: String| Err::<(), _>(Failure::permanent(text)));
    let report = deliver(builder, Message::text("desserts")).await;
    assert_parked(&report, 1, "stressed");
    assert_eq!(report.parked.unwrap().body(), b"desserts");
}

#[tokio::test]
async fn middleware_can_change_the_reply_also_to_a_changed_message() {
    async fn sign(delivery: Delivery, next: Next) -> Result<(), Failure> {
        next.run(&delivery).await?;
        delivery.reply(delivery.take_reply().ok_or("no reply")?.with_header("signed", "yes"));
        Ok(())
    }
    let builder = testing::builder().middleware(sign).middleware(reverse);
    let report =
        deliver(builder.handler(async |text: String| text), asking(Message::text("ab"))).await;
    let reply = report.reply.unwrap();
    assert_eq!((reply.body(), reply.headers().get_str("signed")), (&b"ba"[..], Some("yes")));
}

#[tokio::test]
async fn middleware_can_turn_a_failure_into_a_success_by_its_error_type() {
    async fn forgive(delivery: Delivery, next: Next) -> Result<(), Failure> {
        match next.run(&delivery).await {
            Err(failure) if failure.error().is::<std::num::ParseIntError>() => Ok(()),
            result => result,
        }
    }
    let builder = testing::builder().middleware(forgive);
    let builder = builder.handler(async |text: String| text.parse::<u32>().map(drop));
    let report = deliver(builder, Message::text("seven")).await;
    assert_eq!((report.fate, report.attempts), (Fate::Acked, 1));
}

#[tokio::test]
async fn middleware_that_fails_a_success_also_drops_its_reply() {
    async fn veto(delivery: Delivery, next: Next) -> Result<(), Failure> {
        next.run(&delivery).await?;
        Err(Failure::permanent("vetoed"))
    }
    let builder = testing::builder().middleware(veto).handler(async || "done");
    let report = deliver(builder, asking(Message::default())).await;
    assert_parked(&report, 1, "vetoed");
    assert!(report.reply.is_none());
}

#[tokio::test(start_paused = true)]
async fn middleware_sees_the_outcome_of_an_ack_handle() {
    async fn fail_later(handle: AckHandle) {
        tokio::spawn(async move {
            tokio::time::sleep(ms(5000)).await;
            handle.fail(Failure::permanent("too late"));
        });
    }
    let seen = Seen::new();
    let builder = testing::builder().ack_mode(AckMode::Manual).middleware(Trace("m", seen.clone()));
    assert_parked(&deliver(builder.handler(fail_later), Message::default()).await, 1, "too late");
    assert_eq!(seen.all(), ["m in", "m too late"]);
}

#[tokio::test(start_paused = true)]
async fn items_that_middleware_skips_are_left_out_of_the_batch() {
    let (calls, fates) = batches_behind(only_even, 0..4).await;
    assert_eq!(calls, [[0, 2]]);
    assert_eq!(fates, [Fate::Acked, Fate::Parked, Fate::Acked, Fate::Parked]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_holds_the_messages_as_middleware_changed_them() {
    assert_eq!(batches_behind(reverse, 12..15).await.0, [[21, 31, 41]]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_keeps_its_order_when_middleware_lets_later_items_through_first() {
    async fn dawdle(delivery: Delivery, next: Next) -> Result<(), Failure> {
        tokio::time::sleep(ms(10 - delivery.to_json::<u64>()?)).await;
        next.run(&delivery).await
    }
    assert_eq!(batches_behind(dawdle, 0..4).await.0, [[0, 1, 2, 3]]);
}

#[tokio::test(start_paused = true)]
async fn middleware_that_admits_one_item_at_a_time_does_not_deadlock_a_batch() {
    async fn one_by_one(delivery: Delivery, next: Next) -> Result<(), Failure> {
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _turn = TURN.lock().await;
        next.run(&delivery).await
    }
    assert_eq!(batches_behind(one_by_one, 0..3).await.0, [[0], [1], [2]]);
}
