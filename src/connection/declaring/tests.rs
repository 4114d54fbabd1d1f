//! Against a real broker.

use std::time::Duration;

use futures::{StreamExt, future::try_join_all};
use harness::{
    PATIENCE, Permissions, Proxy, Rabbit, json, lapin::options::QueueDeclareOptions, table, within,
};
use serde_json::Value;

use crate::{
    Broker, Error, ErrorKind,
    topology::{Queue, QueueFacts, UNREACHABLE_LIMIT},
};

/// A client whose refusals are counted.
struct Client {
    proxy: Proxy,
    broker: Broker,
}

impl Client {
    async fn connect(url: &str) -> Self {
        let proxy = Proxy::start(url);
        Self { broker: Broker::connect(proxy.url()).await.unwrap(), proxy }
    }

    async fn establish(
        &self,
        queue: impl Into<Queue>,
        known: Option<QueueFacts>,
    ) -> Result<QueueFacts, Error> {
        self.proxy.clear_frames();
        self.broker.0.admin.establish(&queue.into(), known).await
    }

    /// The facts that a worker decides by.
    async fn facts(&self, queue: impl Into<Queue>) -> QueueFacts {
        QueueFacts { additions: Default::default(), ..self.establish(queue, None).await.unwrap() }
    }

    /// How many the latest call took.
    fn refusals(&self) -> usize {
        self.proxy.received("channel.close").len()
    }
}

async fn setup() -> (Rabbit, Client) {
    let rabbit = Rabbit::shared().await;
    let client = Client::connect(&rabbit.url()).await;
    (rabbit, client)
}

/// Consumes, since a quorum queue with a single active consumer refuses `basic.get`.
async fn assert_untouched(rabbit: &Rabbit, queue: &str) {
    let (channel, (options, arguments)) = (rabbit.channel().await, Default::default());
    let consumer = channel.basic_consume(queue.into(), "audit".into(), options, arguments).await;
    let delivery = within(PATIENCE, consumer.unwrap().next()).await.unwrap().unwrap();
    assert!(!delivery.redelivered, "{queue}");
}

fn classic() -> QueueFacts {
    QueueFacts { single_active: Some(false), ..Default::default() }
}

fn quorum(delivery_limit: Option<u32>) -> QueueFacts {
    QueueFacts { quorum: true, delivery_limit, ..classic() }
}

fn of_type(kind: &str, mut arguments: Value) -> Value {
    arguments["x-queue-type"] = kind.into();
    arguments
}

fn our_arguments() -> Value {
    of_type(
        "quorum",
        json!({ "x-delivery-limit": 2_147_483_647, "x-consumer-disconnected-timeout": 1000 }),
    )
}

#[tokio::test]
async fn replicas_that_start_together_create_one_queue_with_the_additions() {
    let (rabbit, client) = setup().await;
    let queue = Queue::quorum("q").subscribe("a");
    let all = try_join_all((0..8).map(|_| client.establish(queue.clone(), None))).await.unwrap();
    assert!(all.iter().all(|facts| facts.delivery_limit == Some(UNREACHABLE_LIMIT)));
    assert_eq!(rabbit.queue("q").await.unwrap().arguments, our_arguments());
    assert_eq!(client.refusals(), 0);
}

#[tokio::test]
async fn a_queue_with_other_additions_is_used_as_it_is_and_refused_only_at_first() {
    let (rabbit, client) = setup().await;
    let cases = [
        (json!({}), None, 1),
        (json!({ "x-delivery-limit": 5 }), Some(5), 1),
        (json!({ "x-delivery-limit": -1 }), Some(u32::MAX), 1),
        (json!({ "x-delivery-limit": 2_147_483_647 }), Some(UNREACHABLE_LIMIT), 1),
        (json!({ "x-delivery-limit": 5, "x-consumer-disconnected-timeout": 7 }), Some(5), 2),
    ];
    for (index, (arguments, limit, most_refusals)) in cases.into_iter().enumerate() {
        let (queue, arguments) = (Queue::quorum(format!("q{index}")), of_type("quorum", arguments));
        rabbit.declare(queue.name(), arguments.clone()).await;

        let known = client.establish(queue.clone(), None).await.unwrap();
        assert_eq!(known.delivery_limit, limit, "{arguments}");
        assert!(client.refusals() <= most_refusals, "{arguments}");
        assert_eq!(client.establish(queue.clone(), Some(known)).await.unwrap(), known);
        assert_eq!(client.refusals(), 0, "{arguments}");
        assert_eq!(rabbit.queue(queue.name()).await.unwrap().arguments, arguments);
    }
}

#[tokio::test]
async fn a_known_queue_that_was_deleted_is_created_with_the_additions() {
    let (rabbit, client) = setup().await;
    rabbit.declare_quorum("q").await;
    let known = client.establish(Queue::quorum("q"), None).await.unwrap();
    rabbit.delete_queue("q").await;
    let facts = client.establish(Queue::quorum("q"), Some(known)).await.unwrap();
    assert_eq!(facts.delivery_limit, Some(UNREACHABLE_LIMIT));
    assert_eq!(rabbit.queue("q").await.unwrap().arguments, our_arguments());
}

#[tokio::test]
async fn any_other_difference_is_an_error_however_long_the_name() {
    let (rabbit, client) = setup().await;
    for name in ["q".to_owned(), "q".repeat(255)] {
        // The broker compares the time to live after the delivery limit.
        rabbit.declare(&name, of_type("quorum", json!({ "x-message-ttl": 60_000 }))).await;
        let same = Queue::quorum(&name).message_ttl(Duration::from_secs(60));
        assert_eq!(client.facts(same.clone()).await, quorum(None));
        for (queue, argument) in [
            (Queue::quorum(&name), "x-message-ttl"),
            (same.clone().delivery_limit(5), "x-delivery-limit"),
            (same.single_active_consumer(), "x-single-active-consumer"),
        ] {
            let error = client.establish(queue, None).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert!(error.to_string().contains(argument), "{error}");
        }
    }
}

#[tokio::test]
async fn a_limit_that_is_cut_from_the_text_is_tolerated() {
    let (rabbit, client) = setup().await;
    let name = "q".repeat(255);
    rabbit.declare(&name, of_type("quorum", json!({ "x-delivery-limit": 5 }))).await;
    assert_eq!(client.facts(Queue::quorum(name)).await, quorum(None));
}

#[tokio::test]
async fn the_facts_of_a_bare_name_are_found_without_touching_the_queue() {
    let (rabbit, client) = setup().await;
    let dead_letters = json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "5" });
    let everything = json!({
        "x-dead-letter-exchange": "it's \"dead\"", "x-dead-letter-routing-key": "a' of type 'b",
        "x-message-ttl": 600_000, "x-expires": 600_000, "x-max-length": 9,
        "x-overflow": "reject-publish", "x-single-active-consumer": true,
    });
    let busy = |facts| QueueFacts {
        single_active: Some(true),
        dead_letters: true,
        needs_consumer: true,
        ..facts
    };
    let cases = [
        (of_type("quorum", json!({})), quorum(None), 0),
        (json!({}), classic(), 1),
        (our_arguments(), quorum(Some(UNREACHABLE_LIMIT)), 2),
        (of_type("quorum", json!({ "x-delivery-limit": 0 })), quorum(Some(0)), 1),
        (of_type("quorum", json!({ "x-delivery-limit": -1 })), quorum(Some(u32::MAX)), 1),
        (of_type("quorum", dead_letters), QueueFacts { dead_letters: true, ..quorum(None) }, 2),
        (json!({ "x-single-active-consumer": false, "x-max-priority": 9 }), classic(), 3),
        (of_type("quorum", everything.clone()), busy(quorum(None)), 7),
        (of_type("classic", everything), busy(classic()), 8),
    ];
    for (index, (arguments, facts, most_refusals)) in cases.into_iter().enumerate() {
        let name = format!("'q\" but current is {index}");
        rabbit.declare(&name, arguments.clone()).await;
        rabbit.publish(&name, "untouched").await;
        let before = rabbit.queue(&name).await.unwrap().arguments;

        assert_eq!(client.facts(&name).await, facts, "{arguments}");
        assert!(client.refusals() <= most_refusals, "{} for {arguments}", client.refusals());
        assert_eq!(client.establish(&name, Some(facts)).await.unwrap(), facts);
        assert_eq!(client.refusals(), 0);
        assert_eq!(rabbit.queue(&name).await.unwrap().arguments, before);
        assert_untouched(&rabbit, &name).await;
    }
}

#[tokio::test]
async fn an_auto_delete_queue_needs_a_consumer_and_survives_the_questions() {
    let (rabbit, client) = setup().await;
    let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    rabbit.channel().await.queue_declare("q".into(), options, table(json!({}))).await.unwrap();
    assert_eq!(client.facts("q").await, QueueFacts { needs_consumer: true, ..classic() });
    assert_eq!(reader(&rabbit).await.facts("q").await, QueueFacts::assumed(false));
    assert!(rabbit.exists("q").await);
}

async fn reader(rabbit: &Rabbit) -> Client {
    let rights = Permissions { configure: "^$", write: "^$", read: ".*" };
    Client::connect(&rabbit.add_user("reader", "password", rights).await.url).await
}

#[tokio::test]
async fn a_user_who_may_only_read_learns_the_type() {
    let rabbit = Rabbit::shared().await;
    let client = reader(&rabbit).await;
    for (kind, quorum) in [("classic", false), ("quorum", true)] {
        rabbit.declare(kind, of_type(kind, json!({ "x-single-active-consumer": true }))).await;
        rabbit.publish(kind, "untouched").await;
        assert_eq!(client.facts(kind).await, QueueFacts::assumed(quorum));
        assert_untouched(&rabbit, kind).await;
    }
}

#[tokio::test]
async fn where_the_text_is_cut_the_type_is_asked_for_or_else_assumed() {
    let (rabbit, client) = setup().await;
    rabbit.declare("q", json!({ "x-dead-letter-exchange": "x".repeat(255) })).await;
    assert_eq!(client.facts("q").await, QueueFacts::assumed(false));
    let name = "q".repeat(255);
    rabbit.declare_classic(&name).await;
    assert_eq!(client.facts(name).await, QueueFacts::assumed(true));
}

#[tokio::test]
async fn a_stream_is_refused_and_a_missing_queue_stays_missing() {
    let (rabbit, client) = setup().await;
    rabbit.declare_stream("stream").await;
    for client in [client, reader(&rabbit).await] {
        let error = client.establish("stream", None).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("it is a stream"), "{error}");
        assert!(client.proxy.received("basic.consume-ok").is_empty());

        let error = client.establish("missing", None).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        let probed = client.broker.0.admin.discover(&Queue::quorum("missing")).await;
        assert_eq!(probed.unwrap_err().kind(), ErrorKind::NotFound);
        assert!(!rabbit.exists("missing").await);
    }
}

#[tokio::test]
async fn a_name_that_the_broker_cannot_put_in_a_refusal_does_not_cost_the_connection() {
    let (rabbit, client) = setup().await;
    let connection = client.broker.0.admin.connection().await.unwrap();
    for name in ["café".to_owned(), "очередь".to_owned(), "я".repeat(127)] {
        rabbit.declare_quorum(&name).await;
        let known = client.establish(Queue::quorum(&name), None).await.unwrap();
        assert_eq!(known, quorum(None));
        assert_eq!(client.establish(Queue::quorum(&name), Some(known)).await.unwrap(), known);
        assert_eq!(client.facts(&name).await, known);

        rabbit.delete_queue(&name).await;
        rabbit.declare_classic(&name).await;
        let facts = client.facts(&name).await;
        let worded = name == "café" || (name == "очередь" && rabbit.version().await >= (4, 2, 0));
        assert_eq!(facts, if worded { classic() } else { QueueFacts::assumed(true) }, "{name}");
        assert!(client.establish(Queue::quorum(&name), None).await.is_err());
        assert!(connection.is_open(), "{name}");

        rabbit.delete_queue(&name).await;
    }
}

#[tokio::test]
async fn a_deleted_queue_is_created_again_though_the_broker_cannot_say_that_it_is_missing() {
    let (rabbit, client) = setup().await;
    let queue = Queue::quorum("я".repeat(127));
    client.establish(queue.clone(), Some(quorum(None))).await.unwrap();
    assert_eq!(rabbit.list_queues().await[0].arguments, our_arguments());
}

#[tokio::test]
async fn a_value_beyond_ascii_is_echoed_if_the_broker_can_put_it_in_a_refusal() {
    let (rabbit, client) = setup().await;
    rabbit.declare("short", json!({ "x-dead-letter-exchange": "мёртвые" })).await;
    rabbit.declare("long", json!({ "x-dead-letter-exchange": "я".repeat(127) })).await;
    let worded = rabbit.version().await >= (4, 2, 0);
    let (read, assumed) =
        (QueueFacts { dead_letters: true, ..classic() }, QueueFacts::assumed(false));
    assert_eq!(client.facts("short").await, if worded { read } else { assumed });
    assert_eq!(client.facts("long").await, assumed);
}
