//! Messages from other clients that RabbitMQ accepts and lapin cannot parse.

use harness::{Proxy, Rabbit, RawMessage, RawProperties, RawTable, eventually};
use rabbit_listener::{
    Broker, Delivery, Destination, Exchange, Failure, Handler, ListenerContainer, Message, Queue,
    RetryPolicy, State,
};

use super::headers::every_type;
use crate::support::{Seen, builder, connect, ms, record};

const BINARY: &[u8] = b"\xFF\0\xC3(";

/// Whether `fields` are in `table`, byte for byte.
pub(super) fn holds(table: &RawTable, fields: &RawTable) -> bool {
    table.as_bytes().windows(fields.as_bytes().len()).any(|part| part == fields.as_bytes())
}

/// Each is a separate header, since the broker may reorder them.
fn odd_headers() -> [RawTable; 3] {
    [
        RawTable::new().table("all", every_type().1),
        RawTable::new().table("deep", RawTable::nested(500)),
        RawTable::new().string(BINARY, BINARY),
    ]
}

fn odd_properties() -> RawProperties {
    let headers = RawTable::new()
        .table("all", every_type().1)
        .table("deep", RawTable::nested(500))
        .string(BINARY, BINARY);
    RawProperties::new()
        .with_headers(headers)
        .with_correlation_id(BINARY)
        .with_message_id(BINARY)
        .with_kind(BINARY)
        .with_app_id(BINARY)
        .with_content_type(BINARY)
}

fn assert_intact(copy: &RawMessage) {
    let copied = &copy.properties;
    let texts = [
        copied.correlation_id(),
        copied.message_id(),
        copied.kind(),
        copied.app_id(),
        copied.content_type(),
    ];
    assert_eq!(texts, [Some(BINARY); 5]);
    assert_eq!(copy.body, BINARY);
    for header in odd_headers() {
        assert!(holds(&copied.headers(), &header), "lost {}", header.as_bytes().escape_ascii());
    }
}

/// A container on a quorum queue that the exchange `all` feeds, whatever the routing key.
struct Scene {
    rabbit: Rabbit,
    proxy: Proxy,
    broker: Broker,
    seen: Seen<Delivery>,
    _container: ListenerContainer,
}

impl Scene {
    async fn start<A: 'static>(handler: impl Handler<A, Seen<Delivery>>) -> Self {
        let (rabbit, seen) = (Rabbit::shared().await, Seen::new());
        let proxy = rabbit.proxy();
        let broker = connect(proxy.url()).await;
        let container = builder(&broker)
            .declare(Exchange::fanout("all"))
            .queue(Queue::quorum("q").bind("all", ""))
            .retry(RetryPolicy::no_retries().in_process([ms(1)]).delayed([ms(50)]))
            .state(seen.clone())
            .handler(handler);
        let _container = container.start().await.unwrap();
        Self { rabbit, proxy, broker, seen, _container }
    }

    async fn send(&self, properties: &RawProperties) {
        self.rabbit.raw().await.publish("all", BINARY, properties, BINARY).await;
    }

    /// Also checks that no connection was lost on the way.
    async fn take(&self, queue: &str) -> RawMessage {
        eventually("a message arrives", || async { self.rabbit.ready(queue).await > 0 }).await;
        assert_eq!(self.proxy.open_connections(), self.proxy.total_connections());
        self.rabbit.raw().await.get(queue).await.unwrap()
    }
}

#[tokio::test]
async fn a_binary_and_deeply_nested_message_is_delivered_like_its_neighbours() {
    let scene = Scene::start(record::<Delivery>).await;
    for properties in [RawProperties::new(), odd_properties(), RawProperties::new()] {
        scene.send(&properties).await;
    }
    let seen = scene.seen.at_least(3).await;

    assert!(!seen.iter().any(Delivery::redelivered));
    let (odd, lossy) = (&seen[1], String::from_utf8_lossy(BINARY));
    assert_eq!((odd.correlation_id(), odd.routing_key()), (Some(&*lossy), &*lossy));
    assert_eq!(odd.headers().get("all").unwrap().as_table(), Some(&every_type().0));
    assert_eq!(scene.proxy.open_connections(), scene.proxy.total_connections());
}

#[tokio::test]
async fn it_passes_through_retries_and_parking_byte_for_byte() {
    let scene = Scene::start(|State(seen): State<Seen<Delivery>>, delivery: Delivery| async move {
        seen.push(delivery);
        Err::<(), _>(Failure::retry("no"))
    })
    .await;
    scene.send(&odd_properties()).await;

    let parked = scene.take("q.dlq").await;
    assert_intact(&parked);
    let key = RawTable::new().string("x-original-routingKey", BINARY);
    assert!(holds(&parked.properties.headers(), &key));
    assert!(scene.seen.len() >= 3, "it was retried in process and after a delay");
}

#[tokio::test]
async fn it_is_sent_on_byte_for_byte() {
    let scene = Scene::start(record::<Delivery>).await;
    scene.rabbit.declare_classic("next").await;
    scene.send(&odd_properties()).await;
    let message = scene.seen.at_least(1).await[0].message().clone();
    scene.broker.publisher().send(Destination::queue("next"), message).await.unwrap();
    assert_intact(&scene.take("next").await);
}

#[tokio::test]
async fn its_reply_has_the_exact_correlation_id_and_goes_to_the_exact_address() {
    let scene = Scene::start(|request: Message| async { request }).await;
    scene.rabbit.declare_classic("answers").await;
    scene.rabbit.bind("answers", "amq.fanout", "").await;
    scene.send(&odd_properties().with_reply_to([b"amq.fanout/", BINARY].concat())).await;

    let reply = scene.take("answers").await;
    assert_eq!(reply.routing_key, BINARY);
    assert_intact(&reply);
}

#[tokio::test]
async fn headers_larger_than_the_connections_frames_are_delivered() {
    let (rabbit, seen) = (Rabbit::shared().await, Seen::new());
    let broker = connect(rabbit.url() + "?frame_max=8192").await;
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(record::<Delivery>).start().await.unwrap();
    let properties = RawProperties::new().padded_to(harness::FRAME_MAX);
    rabbit.raw().await.publish("", "q", &properties, "").await;

    let delivery = seen.at_least(1).await.remove(0);
    assert!(!delivery.redelivered());
    assert!(delivery.headers().get_str("padding").unwrap().len() > 130_000);
}
