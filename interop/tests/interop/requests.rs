use rabbit_listener::{Destination, ListenerContainer, Message};
use serde_json::{Value, json};

use crate::peer::{Peers, with};

/// Our counterpart of the Java service `Shouting`.
async fn shouting(peers: &Peers) -> ListenerContainer {
    let shout = async |text: String| text.to_uppercase();
    peers.builder().in_flight(4).handler(shout).start().await.unwrap()
}

/// The queue `replies`, which `amq.direct` feeds too.
async fn with_reply_queue() -> Peers {
    let peers = Peers::new().await;
    peers.rabbit.declare_classic("replies").await;
    peers.rabbit.bind("replies", "amq.direct", "answers/eu").await;
    peers
}

async fn spring_gets_its_replies(options: Value) {
    let peers = with_reply_queue().await;
    let _container = shouting(&peers).await;
    let numbered = |word| (0..10).map(|n| format!("{word} {n}")).collect::<Vec<_>>();
    let request = with(options, json!({"to": "rust", "payloads": numbered("hello")}));
    assert_eq!(peers.spring("request", request).await, json!(numbered("HELLO")));
}

fn through(address: &str) -> Value {
    json!({"replyQueue": "replies", "replyAddress": address})
}

#[tokio::test]
async fn rabbit_template_is_answered_over_direct_reply_to() {
    spring_gets_its_replies(json!({})).await;
}

#[tokio::test]
async fn rabbit_template_is_answered_on_temporary_queues() {
    spring_gets_its_replies(json!({"temporaryQueues": true})).await;
}

#[tokio::test]
async fn rabbit_template_is_answered_on_a_fixed_queue() {
    spring_gets_its_replies(through("replies")).await;
}

#[tokio::test]
async fn rabbit_template_is_answered_through_an_exchange_and_key() {
    spring_gets_its_replies(through("amq.direct/answers/eu")).await;
}

#[tokio::test]
async fn async_rabbit_template_is_answered_over_direct_reply_to() {
    spring_gets_its_replies(json!({"async": true})).await;
}

#[tokio::test]
async fn async_rabbit_template_is_answered_on_a_fixed_queue() {
    spring_gets_its_replies(with(through("replies"), json!({"async": true}))).await;
}

#[tokio::test]
async fn async_rabbit_template_is_answered_through_an_exchange_and_key() {
    spring_gets_its_replies(with(through("amq.direct/answers/eu"), json!({"async": true}))).await;
}

#[tokio::test]
async fn our_reply_falls_back_to_the_message_id_of_springs_request() {
    let peers = with_reply_queue().await;
    let _container = shouting(&peers).await;
    peers.spring_sends("hello", json!({"id": "request-1", "replyTo": "replies"})).await;
    let reply = peers.spring("receive", json!({"from": "replies"})).await;
    assert_eq!(reply["payload"], "HELLO");
    assert_eq!(reply["properties"]["correlationId"], "request-1");
}

#[tokio::test]
async fn a_rabbit_listener_answers_our_requests_over_direct_reply_to() {
    let peers = Peers::new().await;
    peers.spring("listen", json!("Shouting")).await;
    let ask =
        async |text| peers.ask_spring(Message::text(text)).await.to_text().unwrap().into_owned();
    let replies = tokio::join!(ask("one"), ask("two"), ask("three"));
    assert_eq!(<[String; 3]>::from(replies), ["ONE", "TWO", "THREE"]);
}

/// Sends a request of id `request-1` to Spring, and returns the reply's correlation id.
async fn correlation_of_springs_reply(request: Message) -> String {
    let peers = with_reply_queue().await;
    peers.spring("listen", json!("Shouting")).await;
    let request = request.with_id("request-1");
    peers.broker.publisher().send(Destination::queue("spring"), request).await.unwrap();
    let reply = peers.inbox("replies").await.next().await;
    assert_eq!(reply.to_text().unwrap(), "HELLO");
    reply.correlation_id().unwrap().to_owned()
}

#[tokio::test]
async fn a_rabbit_listener_answers_on_our_fixed_queue() {
    let request = Message::text("hello").with_reply_to(Destination::queue("replies"));
    assert_eq!(correlation_of_springs_reply(request.with_correlation_id("c-1")).await, "c-1");
}

#[tokio::test]
async fn a_rabbit_listener_answers_through_our_exchange_and_key() {
    let request =
        Message::text("hello").with_reply_to(Destination::exchange("amq.direct", "answers/eu"));
    assert_eq!(correlation_of_springs_reply(request.with_correlation_id("c-1")).await, "c-1");
}

#[tokio::test]
async fn a_rabbit_listener_falls_back_to_the_message_id_of_our_request() {
    let request = Message::text("hello").with_reply_to(Destination::queue("replies"));
    assert_eq!(correlation_of_springs_reply(request).await, "request-1");
}

#[tokio::test]
async fn a_rabbit_listener_answers_on_a_queue_with_a_slash_in_its_name() {
    let peers = Peers::new().await;
    peers.spring("listen", json!("Shouting")).await;
    peers.rabbit.declare_classic("replies/eu").await;
    let request = Message::text("hello").with_reply_to(Destination::queue("replies/eu"));
    peers.broker.publisher().send(Destination::queue("spring"), request).await.unwrap();
    assert_eq!(peers.rabbit.receive("replies/eu").await.data, b"HELLO");
}
