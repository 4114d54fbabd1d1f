use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use rabbit_listener::{AckHandle, AckMode, Delivery, Failure, RetryPolicy, testing};

use super::*;
use crate::support::ms;

/// The handles that a listener has handed over, by message.
#[derive(Clone, Default)]
struct Handles(Arc<Mutex<BTreeMap<u32, AckHandle>>>);

impl Handles {
    async fn start(&self, builder: ContainerBuilder) -> ListenerContainer {
        async fn keep(State(kept): State<Handles>, Json(number): Json<u32>, handle: AckHandle) {
            kept.0.lock().unwrap().insert(number, handle);
        }
        builder.ack_mode(AckMode::Manual).state(self.clone()).handler(keep).start().await.unwrap()
    }

    async fn until_out(&self, numbers: &[u32]) {
        let out = || async { self.0.lock().unwrap().keys().eq(numbers) };
        eventually(&format!("the handles of {numbers:?} are out"), out).await;
    }

    fn take(&self, number: u32) -> AckHandle {
        self.0.lock().unwrap().remove(&number).unwrap()
    }
}

fn manual() -> ContainerBuilder {
    testing::builder().ack_mode(AckMode::Manual)
}

#[tokio::test]
async fn by_default_the_ack_follows_the_call() {
    let (rabbit, broker) = with_queue(0..1).await;
    let probe = Probe::holding(0..1);
    let _container = probe.start(on_queue(&broker)).await;
    probe.begun.at_least(1).await;
    harness::throughout(ms(200), "it is unacked", || async { rabbit.unacked().await == 1 }).await;
    probe.gate.open();
    until_counts(&rabbit, 0, 0).await;
}

#[tokio::test]
async fn on_receipt_only_the_running_message_is_acked_and_prefetch_bounds_the_rest() {
    let (rabbit, broker) = with_queue(0..20).await;
    let probe = Probe::holding(0..1);
    let container = probe.start(on_queue(&broker).ack_mode(AckMode::OnReceipt).prefetch(5)).await;
    until_counts(&rabbit, 14, 5).await;

    assert_eq!(container.stop_within(ms(100)).await.abandoned, 1);
    until_counts(&rabbit, 19, 0).await;
    assert_eq!(rabbit.receive(QUEUE).await.data, b"1");
}

#[tokio::test]
async fn on_receipt_a_failure_is_parked_without_a_second_call() {
    async fn fail(State(seen): State<Seen<()>>) -> Result<(), Failure> {
        seen.push(());
        Err(Failure::retry("down"))
    }
    let (rabbit, broker) = with_queue(0..1).await;
    let seen = Seen::new();
    let builder = on_queue(&broker).ack_mode(AckMode::OnReceipt).state(seen.clone());
    let _container = builder.handler(fail).start().await.unwrap();
    assert_eq!(rabbit.receive(PARKED).await.data, b"0");
    assert_eq!(seen.len(), 1);
}

#[tokio::test]
async fn handles_settle_from_another_thread_in_any_order_and_prefetch_bounds_them() {
    let (rabbit, broker) = with_queue(0..5).await;
    let handles = Handles::default();
    let container = handles.start(on_queue(&broker).prefetch(3)).await;
    // The first delivery came before the prefetch opened.
    eventually("three handles are out", || async { handles.0.lock().unwrap().len() >= 3 }).await;
    handles.take(0).ack();
    handles.until_out(&[1, 2, 3]).await;
    until_counts(&rabbit, 1, 3).await;

    let third = handles.take(3);
    std::thread::spawn(|| third.ack()).join().unwrap();
    handles.until_out(&[1, 2, 4]).await;

    assert_eq!(container.stop_within(ms(200)).await.abandoned, 3);
    until_counts(&rabbit, 3, 0).await;
    assert_eq!(rabbit.drain_text(QUEUE).await, ["1", "2", "4"]);
}

#[tokio::test]
async fn a_dropped_handle_is_retried_and_then_parked() {
    let (rabbit, broker) = with_queue(0..1).await;
    let handles = Handles::default();
    let once = RetryPolicy::no_retries().in_process([ms(1)]);
    let _container = handles.start(on_queue(&broker).retry(once)).await;
    for _attempt in 0..2 {
        handles.until_out(&[0]).await;
        drop(handles.take(0));
    }
    let parked = rabbit.receive(PARKED).await;
    assert!(format!("{:?}", parked.properties).contains("x-exception-message"));
    until_counts(&rabbit, 0, 0).await;
}

#[tokio::test]
async fn a_stop_waits_for_the_handles_that_are_out() {
    let (rabbit, broker) = with_queue(0..1).await;
    let handles = Handles::default();
    let container = handles.start(on_queue(&broker)).await;
    handles.until_out(&[0]).await;
    let (report, ()) = tokio::join!(container.stop(), async {
        tokio::time::sleep(ms(200)).await;
        handles.take(0).ack();
    });
    assert_eq!((report.finished, report.is_clean()), (1, true));
    until_counts(&rabbit, 0, 0).await;
}

#[tokio::test]
async fn a_handle_from_a_lost_channel_settles_nothing_on_the_new_one() {
    let (rabbit, broker) = with_queue(0..1).await;
    let handles = Handles::default();
    let _container = handles.start(on_queue(&broker)).await;
    handles.until_out(&[0]).await;
    let stale = handles.take(0);
    rabbit.close_connections().await;
    handles.until_out(&[0]).await;

    stale.ack();
    // The other is the mark that a worker holds beside a redelivered message.
    harness::throughout(ms(200), "it is unacked", || async { rabbit.unacked().await == 2 }).await;
    handles.take(0).ack();
    until_counts(&rabbit, 0, 0).await;
}

#[tokio::test]
async fn a_key_is_held_until_its_handle_is_settled() {
    let (_rabbit, broker) = with_queue(0..4).await;
    let handles = Handles::default();
    let parity = |delivery: &Delivery| Some(delivery.to_json::<u32>().ok()? % 2);
    let _container = handles.start(on_queue(&broker).order_by(parity)).await;
    handles.until_out(&[0, 1]).await;
    handles.take(1).ack();
    handles.until_out(&[0, 3]).await;
}

#[tokio::test(start_paused = true)]
async fn the_error_of_a_dropped_handle_says_so() {
    let builder = manual().handler(async |_: AckHandle| ());
    assert_parked(&deliver(builder, Message::default()).await, 4, "dropped unsettled");
}

#[tokio::test]
async fn a_delivery_has_only_one_handle() {
    let builder = manual().handler(async |_: AckHandle, _: AckHandle| ());
    assert_parked(&deliver(builder, Message::default()).await, 1, "already been taken");
}

#[tokio::test]
async fn a_manual_listener_that_takes_no_handle_is_judged_by_its_result() {
    assert_eq!(deliver(manual().handler(async || ()), Message::default()).await.fate, Fate::Acked);
}

#[tokio::test]
async fn a_handle_without_the_manual_mode_gets_an_error_that_names_the_setting() {
    let builder = testing::builder()
        .handler(async |delivery: Delivery| delivery.ack_handle().map(AckHandle::ack));
    assert_parked(&deliver(builder, Message::default()).await, 1, "AckMode::Manual");
}
