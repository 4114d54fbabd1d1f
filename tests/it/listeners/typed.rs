//! One declaration serves the sender, the queue and the router.

use rabbit_listener::{
    Delivery, Destination, Failure, FromRef, Partitioned, Publisher, Queue, Router, testing,
    typed_message,
};
use serde::{Deserialize, Serialize};

use super::*;

macro_rules! typed {
    ($type:ident, $name:literal, $destination:expr) => {
        #[derive(Debug, PartialEq, Serialize, Deserialize)]
        struct $type {
            order: u32,
        }
        typed_message!($type, $name, to = $destination, key = |it| it.order);
    };
}
typed!(Placed, "order.placed", Destination::topic(Self::TYPE));
typed!(Charge, "charge", "billing");
typed!(Paid, "order.paid", Partitioned::new("ledger", 4).destination());

#[tokio::test]
async fn typed_messages_go_from_the_publisher_through_the_router_to_the_next_step() {
    async fn placed(publisher: Publisher, Placed { order }: Placed) -> Result<(), Failure> {
        publisher.publish(&Charge { order }).await?;
        Ok(())
    }
    async fn charge(Json(Charge { order }): Json<Charge>) -> Result<Message, Failure> {
        Ok(Message::typed(&Paid { order })?)
    }
    let ((_rabbit, broker), seen) = (setup().await, Seen::new());
    let ledger = builder(&broker).partitions(Partitioned::new("ledger", 4).group("books"));
    let record = async |State(seen): State<Seen<_>>, delivery: Delivery, paid: Paid| {
        seen.push((delivery.key().map(str::to_owned), paid.order));
    };
    let _ledger = ledger.state(seen.clone()).handler(record).start().await.unwrap();
    let billing = Queue::quorum("billing").receiving::<Placed>().receiving::<Charge>();
    let billing = builder(&broker).queue(billing).handler(Router::by_type().on(placed).on(charge));
    let _billing = billing.start().await.unwrap();

    broker.publisher().publish(&Placed { order: 7 }).await.unwrap();

    assert_eq!(seen.at_least(1).await, [(Some("7".to_owned()), 7)]);
}

#[tokio::test]
async fn another_type_of_the_same_shape_is_parked_and_an_unnamed_one_is_read() {
    let container = TestContainer::new(testing::builder().handler(async |_: Charge| ())).unwrap();
    let placed = Message::typed(&Placed { order: 1 }).unwrap();

    let report = container.deliver(placed.clone()).await;
    assert_parked(&report, 1, r#"has the type "order.placed", not "charge""#);
    for fits in [Message::text(r#"{"order": 1}"#), placed.with_header("__TypeId__", "charge")] {
        assert_eq!(container.deliver(fits).await.fate, Fate::Acked);
    }
}

#[tokio::test]
async fn a_queue_that_a_type_cannot_reach_is_refused_with_both_names() {
    let (_rabbit, broker) = setup().await;
    let typo = broker.declare(Queue::quorum("biling").receiving::<Charge>()).await.unwrap_err();
    assert!(typo.to_string().contains(r#""charge", which is sent to queue "billing""#), "{typo}");

    let builder = builder(&broker).queue(Queue::quorum("q").receiving::<Paid>());
    let error = builder.handler(async || ()).start().await.unwrap_err();
    assert!(error.to_string().contains(r#"the partitions of "ledger""#), "{error}");
}

#[tokio::test]
async fn a_router_chooses_by_a_function_and_parks_what_that_cannot_read() {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Envelope {
        message_type: Vec<String>,
    }
    let router = Router::by(|delivery| Ok(delivery.to_json::<Envelope>()?.message_type))
        .route("urn:Event", async || "any")
        .route("urn:Placed", async || "placed");
    let container = TestContainer::new(testing::builder().reply_to("r").handler(router)).unwrap();
    let deliver = |body: &str| container.deliver(Message::text(body));

    for (names, reply) in
        [(r#""urn:Placed", "urn:Event""#, "placed"), (r#""x", "urn:Event""#, "any")]
    {
        let report = deliver(&format!(r#"{{"messageType": [{names}]}}"#)).await;
        assert_eq!(report.reply.unwrap().body(), reply.as_bytes());
    }
    assert_parked(&deliver(r#"{"messageType": ["x"]}"#).await, 1, r#"matches the name "x""#);
    assert_parked(&deliver("{}").await, 1, "missing field `messageType`");
}

#[tokio::test]
async fn handlers_take_parts_of_a_state_that_is_not_clone() {
    struct App(Seen<u32>);
    impl FromRef<App> for Seen<u32> {
        fn from_ref(app: &App) -> Self {
            app.0.clone()
        }
    }
    let seen = Seen::new();
    let with_state = || testing::builder().state(App(seen.clone()));
    let one = async |State(seen): State<Seen<u32>>, charge: Charge| seen.push(charge.order);
    let many = async |State(seen): State<Seen<u32>>, all: Vec<Charge>| seen.push(all.len() as u32);

    for builder in [with_state().handler(one), with_state().batch_handler(many)] {
        deliver(builder, Message::typed(&Charge { order: 7 }).unwrap()).await;
    }
    assert_eq!(seen.all(), [7, 1]);
}

#[tokio::test]
async fn a_test_reads_a_sent_value_and_passes_it_to_the_next_step() {
    let broker = testing::TestBroker::new();
    broker.publisher().publish(&Placed { order: 7 }).await.unwrap();

    let sent = broker.take_sent().remove(0);
    assert_eq!((sent.get(), sent.get::<Charge>()), (Some(Placed { order: 7 }), None));
    let router = Router::by_routing_key().route("order.*", async |_: Placed| ());
    let next = TestContainer::new(builder(&broker).handler(router)).unwrap();
    assert_eq!(next.deliver(sent).await.fate, Fate::Acked);
}
