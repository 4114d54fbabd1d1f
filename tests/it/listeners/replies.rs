use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use harness::{PATIENCE, lapin::BasicProperties, throughout, within};
use rabbit_listener::{Bytes, Destination, Error, Failure, Publisher, testing};
use tokio::task::JoinHandle;

use super::*;
use crate::support::{connect, ms};

async fn double(Json(number): Json<u32>) -> Json<u32> {
    Json(2 * number)
}

async fn serve(builder: ContainerBuilder) -> ListenerContainer {
    builder.handler(double).start().await.unwrap()
}

/// A caller whose timeout ends no test, so any error that it gets is a prompt one.
fn caller(broker: &Broker) -> Publisher {
    let publisher = broker.publisher().with_destination(Destination::queue(QUEUE));
    publisher.with_timeout(Duration::from_secs(3600))
}

async fn ask(caller: &Publisher, number: u32) -> Result<u32, Error> {
    within(PATIENCE, caller.request(None, Message::json(&number)?)).await?.to_json()
}

fn spawn_request(caller: &Publisher, message: Message) -> JoinHandle<Result<Message, Error>> {
    let caller = caller.clone();
    tokio::spawn(async move { caller.request(None, message).await })
}

fn replying_to(address: &str) -> BasicProperties {
    BasicProperties::default().with_reply_to(address.into())
}

#[tokio::test]
async fn each_return_type_makes_its_kind_of_reply() {
    let cases = [
        (testing::builder().handler(async || Json([1])), Some(("application/json", "[1]"))),
        (testing::builder().handler(async || "a"), Some(("text/plain", "a"))),
        (
            testing::builder().handler(async || Ok::<_, Failure>(Some(Bytes::from("a")))),
            Some(("application/octet-stream", "a")),
        ),
        (
            testing::builder().handler(async || Message::text("a").with_content_type("text/csv")),
            Some(("text/csv", "a")),
        ),
        (testing::builder().handler(async || None::<String>), None),
        (testing::builder().handler(async || ()), None),
    ];
    for (builder, expected) in cases {
        let report = deliver(builder, asking(Message::default())).await;
        let reply =
            report.reply.as_ref().map(|reply| (reply.content_type().unwrap(), reply.body()));
        assert_eq!(reply, expected.map(|(kind, body)| (kind, body.as_bytes())));
        assert_eq!(report.fate, Fate::Acked);
    }
}

#[tokio::test]
async fn a_reply_carries_the_correlation_id_or_else_the_requests_id() {
    let request = asking(Message::text("1")).with_id("m-1");
    for (request, id) in [(request.clone().with_correlation_id("c-1"), "c-1"), (request, "m-1")] {
        let reply = deliver(testing::builder().handler(double), request).await.reply.unwrap();
        assert_eq!(reply.correlation_id(), Some(id));
    }
}

#[tokio::test]
async fn a_reply_with_nowhere_to_go_parks_the_request() {
    let report = deliver(testing::builder().handler(double), Message::text("1")).await;
    assert_parked(&report, 1, "`reply_to`");
}

#[tokio::test]
async fn a_reply_goes_where_the_request_says_or_else_where_the_container_does() {
    let (rabbit, broker) = with_queue(0..0).await;
    for queue in ["asked", "bound", "configured"] {
        rabbit.declare_classic(queue).await;
    }
    rabbit.bind("bound", "amq.direct", "key").await;
    let _container = serve(on_queue(&broker).reply_to(Destination::queue("configured"))).await;
    rabbit.publish_with("", QUEUE, "1", replying_to("asked")).await;
    rabbit.publish_with("", QUEUE, "2", replying_to("amq.direct/key")).await;
    rabbit.publish(QUEUE, "3").await;
    for (queue, body) in [("asked", b"2"), ("bound", b"4"), ("configured", b"6")] {
        assert_eq!(rabbit.receive(queue).await.data, body);
    }
}

#[tokio::test]
async fn a_request_is_acked_only_once_its_reply_is_confirmed() {
    let (rabbit, _broker) = with_queue(1..2).await;
    rabbit.declare_classic("answers").await;
    let proxy = rabbit.proxy();
    let held_reply = proxy.stall_before("basic.publish");
    let broker = connect(proxy.url()).await;
    let _container = serve(on_queue(&broker).reply_to(Destination::queue("answers"))).await;
    held_reply.fired().await;
    throughout(ms(300), "it is unacked", || async { rabbit.unacked().await == 1 }).await;
    proxy.resume();
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(rabbit.drain_text("answers").await, ["2"]);
}

#[tokio::test]
async fn a_bad_reply_address_harms_no_other_request() {
    let (rabbit, broker) = with_queue(0..0).await;
    rabbit.publish_with("", QUEUE, "1", replying_to("a-caller-that-left")).await;
    rabbit.publish_with("", QUEUE, "2", replying_to("no-such-exchange/key")).await;
    rabbit
        .declare("full", harness::json!({"x-max-length": 0, "x-overflow": "reject-publish"}))
        .await;
    rabbit.publish_with("", QUEUE, "4", replying_to("full")).await;
    let _container = serve(on_queue(&broker)).await;
    assert_eq!(ask(&caller(&broker), 3).await.unwrap(), 6);
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(rabbit.drain_text(PARKED).await, ["4"]);
}

#[tokio::test]
async fn many_requests_share_one_channel_and_each_gets_its_own_reply() {
    let (rabbit, broker) = with_queue(0..0).await;
    let _container = serve(on_queue(&broker).consumers(2).in_flight(16)).await;
    let proxy = rabbit.proxy();
    let caller = caller(&connect(proxy.url()).await);
    let replies = join_all((0..3000).map(|number| ask(&caller, number))).await;
    assert!(replies.into_iter().map(Result::unwrap).eq((0..3000).map(|number| 2 * number)));
    assert_eq!(proxy.sent("basic.consume").len(), 1);
    assert_eq!(rabbit.list_queues().await.len(), 1);
}

#[tokio::test]
async fn callers_that_use_one_correlation_id_get_their_own_replies_with_that_id() {
    let (_rabbit, broker) = with_queue(0..0).await;
    let _container = serve(on_queue(&broker)).await;
    let caller = caller(&broker);
    let requests =
        numbered(1..3).map(|message| caller.request(None, message.with_correlation_id("same")));
    for (reply, body) in within(PATIENCE, join_all(requests)).await.into_iter().zip([b"2", b"4"]) {
        let reply = reply.unwrap();
        assert_eq!((reply.body(), reply.correlation_id()), (&body[..], Some("same")));
    }
}

#[tokio::test]
async fn a_request_times_out_and_its_late_reply_reaches_nobody_else() {
    let (_rabbit, broker) = with_queue(0..0).await;
    let caller = caller(&broker);
    let first = serve(on_queue(&broker)).await;
    ask(&caller, 0).await.unwrap();
    first.stop().await;

    let error = ask(&caller.clone().with_timeout(ms(1500)), 1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    let (reply, _container) = tokio::join!(ask(&caller, 2), serve(on_queue(&broker)));
    assert_eq!(reply.unwrap(), 4);
}

#[tokio::test]
async fn a_request_that_cannot_be_routed_fails_promptly_and_alone() {
    let (rabbit, broker) = with_queue(0..0).await;
    let caller = caller(&broker);
    let waiting = spawn_request(&caller, Message::text("21"));
    until_counts(&rabbit, 1, 0).await;
    let cases = [
        (Destination::queue("typo"), ErrorKind::Unroutable),
        (Destination::exchange("typo", "key"), ErrorKind::Refused),
        (Destination::topic("nobody.listens"), ErrorKind::Unroutable),
    ];
    for (destination, kind) in cases {
        let error = ask(&caller.clone().with_destination(destination), 1).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
    }
    let _container = serve(on_queue(&broker)).await;
    assert_eq!(within(PATIENCE, waiting).await.unwrap().unwrap().body(), b"42");
}

#[tokio::test]
async fn a_lost_connection_fails_a_request_promptly_without_sending_it_twice() {
    let (rabbit, broker) = with_queue(0..0).await;
    let caller = caller(&broker);
    let waiting = spawn_request(&caller, Message::text("1"));
    until_counts(&rabbit, 1, 0).await;
    rabbit.close_connections().await;
    let error = within(PATIENCE, waiting).await.unwrap().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Connection | ErrorKind::Unknown), "{error:?}");

    let next = spawn_request(&caller, Message::text("2"));
    until_counts(&rabbit, 2, 0).await;
    let _container = serve(on_queue(&broker)).await;
    assert_eq!(within(PATIENCE, next).await.unwrap().unwrap().body(), b"4");
}

#[tokio::test]
async fn a_caller_that_gives_up_leaves_nothing_in_memory() {
    let (rabbit, broker) = with_queue(0..0).await;
    let (caller, body) = (caller(&broker), Arc::<[u8]>::from(&b"1"[..]));
    let request = |_| spawn_request(&caller, Message::bytes(Bytes::from_owner(Arc::clone(&body))));
    let waiting: Vec<_> = (0..100).map(request).collect();
    until_counts(&rabbit, 100, 0).await;
    assert!(Arc::strong_count(&body) > 1, "the body no longer shows which requests are kept");
    waiting.iter().for_each(JoinHandle::abort);
    eventually("every request is dropped", || async { Arc::strong_count(&body) == 1 }).await;
}
