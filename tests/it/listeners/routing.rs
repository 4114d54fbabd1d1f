use rabbit_listener::{Destination, Router, blocking, testing};

use super::*;

fn container(router: Router) -> TestContainer {
    TestContainer::new(testing::builder().handler(router)).unwrap()
}

fn shop(router: Router) -> Router {
    router.route("created", async || "created").route("cancelled", async || "cancelled")
}

fn empty() -> Message {
    asking(Message::default())
}

#[tokio::test]
async fn the_type_property_picks_the_route_and_springs_type_header_stands_in_for_it() {
    let container = container(shop(Router::by_type()));
    let cases = [
        (empty().with_message_type("cancelled"), "cancelled"),
        (empty().with_header("__TypeId__", "created"), "created"),
        (empty().with_message_type("cancelled").with_header("__TypeId__", "created"), "cancelled"),
    ];
    for (message, route) in cases {
        assert_eq!(reply_text(container.deliver(message).await), route);
    }
}

#[tokio::test]
async fn a_named_header_picks_the_route() {
    let message = empty().with_header("event", "created").with_message_type("cancelled");
    let report = container(shop(Router::by_header("event"))).deliver(message).await;
    assert_eq!(reply_text(report), "created");
}

#[tokio::test]
async fn an_exact_routing_key_wins_and_then_the_first_pattern_and_then_the_fallback() {
    let container = container(
        Router::by_routing_key()
            .route("orders.*", async || "one word")
            .route("orders.#", async || "any words")
            .route("orders.eu", async || "exact")
            .fallback(async || "fallback"),
    );
    let cases = [
        ("orders.eu", "exact"),
        ("orders.us", "one word"),
        ("orders.us.west", "any words"),
        ("orders", "any words"),
        ("invoices", "fallback"),
    ];
    for (key, route) in cases {
        let message = empty().with_destination(Destination::topic(key));
        assert_eq!(reply_text(container.deliver(message).await), route, "{key}");
    }
}

#[tokio::test]
async fn an_unmatched_message_is_parked_at_once_and_the_error_says_what_did_not_match() {
    let container = container(shop(Router::by_type()));
    assert_parked(&container.deliver(empty().with_message_type("paid")).await, 1, "\"paid\"");
    assert_parked(&container.deliver(empty()).await, 1, "without a type");
}

#[tokio::test]
async fn routes_share_the_state_and_can_be_routers_or_blocking_functions() {
    let versions = Router::by_header("version")
        .route("2", blocking(|State(base): State<u32>, Json(n): Json<u32>| Json(base + n)));
    let builder = testing::builder().state(40).handler(Router::by_type().route("add", versions));
    let message = asking(Message::text("2")).with_message_type("add").with_header("version", "2");
    assert_eq!(reply_text(deliver(builder, message).await), "42");
}

#[test]
#[should_panic(expected = "two routes for \"created\"")]
fn a_second_route_for_one_name_is_refused() {
    let _ = shop(Router::by_type()).route("created", async || ());
}

#[tokio::test]
async fn a_delayed_retry_takes_the_route_of_the_original_key() {
    async fn second_time(State(seen): State<Seen<u32>>, delivery: rabbit_listener::Delivery) {
        seen.push(delivery.attempt());
        assert!(delivery.attempt() > 1, "the first attempt fails");
    }
    let (rabbit, broker) = with_queue(0..0).await;
    rabbit.bind(QUEUE, "amq.topic", "#").await;
    let seen = Seen::new();
    let _container = on_queue(&broker)
        .retry(rabbit_listener::RetryPolicy::no_retries().delayed([crate::support::ms(50)]))
        .state(seen.clone())
        .handler(Router::by_routing_key().route("orders.*", second_time))
        .start()
        .await
        .unwrap();
    broker.publisher().send(Destination::topic("orders.eu"), Message::default()).await.unwrap();
    assert_eq!(seen.at_least(2).await, [1, 2]);
}
