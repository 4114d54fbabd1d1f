use std::time::{Duration, Instant};

use rabbit_listener::{
    AckMode, BatchListener, BatchOutcome, Delivery, Failure, Headers, RetryPolicy, async_trait,
    testing,
};

use super::*;
use crate::support::ms;

const NEVER: Duration = Duration::from_secs(3600);
const GUILTY: u32 = 1003;

type Calls = Seen<Vec<u32>>;

/// Fails as a whole if [`GUILTY`] is in the batch.
async fn store(State(calls): State<Calls>, batch: Vec<Json<u32>>) -> Result<(), Failure> {
    let numbers: Vec<_> = batch.into_iter().map(|Json(number)| number).collect();
    calls.push(numbers.clone());
    if numbers.contains(&GUILTY) { Err(Failure::permanent("constraint violated")) } else { Ok(()) }
}

async fn start(builder: ContainerBuilder) -> (ListenerContainer, Calls) {
    let calls = Calls::new();
    (builder.state(calls.clone()).batch_handler(store).start().await.unwrap(), calls)
}

async fn fates(builder: ContainerBuilder<HasListener>, numbers: Range<u32>) -> Vec<(Fate, u32)> {
    let reports = TestContainer::new(builder).unwrap().deliver_all(numbered(numbers)).await;
    reports.iter().map(|report| (report.fate, report.attempts)).collect()
}

#[tokio::test]
async fn full_batches_are_called_at_once_and_in_order_even_above_the_usual_prefetch() {
    let (rabbit, broker) = with_queue(0..900).await;
    let (_container, calls) = start(on_queue(&broker).batch(300, NEVER)).await;
    assert_eq!(calls.at_least(3).await, [all(0..300), all(300..600), all(600..900)]);
    until_counts(&rabbit, 0, 0).await;
}

#[tokio::test]
async fn a_partial_batch_is_called_at_its_deadline_and_not_before() {
    let (rabbit, broker) = with_queue(0..0).await;
    let (_container, calls) = start(on_queue(&broker).batch(10, ms(400))).await;
    for number in 0..2 {
        let sent = Instant::now();
        publish(&rabbit, number..number + 1).await;
        calls.at_least(number as usize + 1).await;
        assert!(sent.elapsed() >= ms(400), "called after {:?}", sent.elapsed());
    }
}

#[tokio::test]
async fn a_trickle_does_not_restart_the_deadline() {
    let (rabbit, broker) = with_queue(0..0).await;
    let (_container, calls) = start(on_queue(&broker).batch(1000, ms(1000))).await;
    for number in 0..100 {
        publish(&rabbit, number..number + 1).await;
        tokio::time::sleep(ms(100)).await;
        if calls.len() >= 2 {
            return assert!(calls.all().iter().any(|batch| batch.len() > 1));
        }
    }
    panic!("the trickle held the batch back: {:?}", calls.all());
}

#[tokio::test]
async fn a_stop_flushes_the_partial_batch() {
    let (rabbit, broker) = with_queue(0..3).await;
    let (container, calls) = start(on_queue(&broker).batch(10, NEVER)).await;
    until_counts(&rabbit, 0, 3).await;
    // The broker counts a delivery as soon as it has sent it.
    harness::throughout(ms(300), "the batch waits", || async { calls.len() == 0 }).await;
    let report = container.stop().await;
    assert_eq!((calls.all(), report.finished, report.is_clean()), (vec![all(0..3)], 3, true));
    until_counts(&rabbit, 0, 0).await;
}

#[tokio::test]
async fn of_ten_items_only_the_undecodable_one_and_the_guilty_one_are_parked() {
    let (rabbit, broker) = with_queue(1000..1005).await;
    rabbit.publish(QUEUE, "").await;
    publish(&rabbit, 1005..1009).await;
    let (_container, calls) = start(on_queue(&broker).batch(10, NEVER)).await;

    let singly = (1000..1009).map(|number| vec![number]);
    let expected: Vec<_> = [all(1000..1009)].into_iter().chain(singly).collect();
    assert_eq!(calls.at_least(10).await, expected);
    until_counts(&rabbit, 0, 0).await;
    let mut parked = rabbit.drain_text(PARKED).await;
    parked.sort();
    assert_eq!(parked, ["", "1003"]);
}

#[tokio::test]
async fn a_batch_that_was_being_gathered_comes_again_whole_after_a_reconnect() {
    let (rabbit, broker) = with_queue(0..3).await;
    let (_container, calls) = start(on_queue(&broker).batch(5, NEVER)).await;
    until_counts(&rabbit, 0, 3).await;
    rabbit.close_connections().await;
    publish(&rabbit, 3..5).await;
    assert_eq!(calls.at_least(1).await, [all(0..5)]);
}

#[tokio::test]
async fn in_flight_runs_several_batches_at_once() {
    async fn hold(State(calls): State<Seen<usize>>, batch: Vec<Delivery>) {
        calls.push(batch.len());
        batch[0].cancelled().await;
    }
    let (_rabbit, broker) = with_queue(0..100).await;
    let calls = Seen::new();
    let builder = on_queue(&broker).batch(10, NEVER).in_flight(3).state(calls.clone());
    let _container = builder.batch_handler(hold).start().await.unwrap();
    assert_eq!(calls.at_least(3).await, [10; 3]);
}

#[tokio::test(start_paused = true)]
async fn with_an_outcome_for_each_item_only_the_failed_ones_are_called_again() {
    async fn judge(batch: Vec<(Json<u32>, Headers)>) -> Vec<Result<(), Failure>> {
        let outcome = |(Json(number), _)| match number {
            1 => Err(Failure::permanent("never")),
            2 => Err(Failure::retry("not now")),
            _ => Ok(()),
        };
        batch.into_iter().map(outcome).collect()
    }
    let fates = fates(testing::builder().batch_handler(judge), 0..4).await;
    assert_eq!(fates, [(Fate::Acked, 1), (Fate::Parked, 1), (Fate::Parked, 4), (Fate::Acked, 1)]);
}

#[tokio::test(start_paused = true)]
async fn the_innocent_survive_a_panic_or_a_timeout_even_without_retries() {
    struct Fragile;

    #[async_trait]
    impl BatchListener for Fragile {
        async fn on_batch(&self, deliveries: &[Delivery]) -> BatchOutcome {
            let holds = |body| deliveries.iter().any(|delivery| delivery.body() == body);
            assert!(!holds(b"1"));
            if holds(b"3") {
                tokio::time::sleep(NEVER).await;
            }
            ().into()
        }
    }
    let builder = testing::builder().retry(RetryPolicy::no_retries()).call_timeout(ms(100));
    let fates = fates(builder.batch(2, NEVER).batch_listener(Fragile), 0..4).await;
    assert_eq!(fates, [[(Fate::Acked, 2), (Fate::Parked, 2)]; 2].concat());
}

#[tokio::test(start_paused = true)]
async fn too_few_outcomes_ack_nothing() {
    let builder =
        testing::builder().batch_handler(async |_: Vec<String>| Vec::<Result<(), Failure>>::new());
    for report in TestContainer::new(builder).unwrap().deliver_all(numbered(0..2)).await {
        assert_eq!(report.fate, Fate::Parked);
        assert!(report.error.unwrap().contains("0 outcomes"));
    }
}

#[test]
fn the_builder_refuses_batches_that_cannot_work() {
    let cases = [
        (testing::builder().batch(100, NEVER).prefetch(50), &["`prefetch`", "`batch_size`"][..]),
        (testing::builder().batch(0, NEVER), &["`batch_size`"]),
        (testing::builder().batch(70_000, NEVER), &["`batch_size`"]),
        (testing::builder().ack_mode(AckMode::Manual), &["`ack_mode`", "batch"]),
    ];
    for (builder, names) in cases {
        assert_refused(builder.batch_handler(async |_: Vec<String>| ()), names);
    }
}
