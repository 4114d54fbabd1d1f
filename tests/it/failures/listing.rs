//! Listing and purging parked messages.

use futures::{StreamExt, TryStreamExt};
use harness::{Fields, PATIENCE, Permissions, Rabbit, json, lapin::BasicProperties, table, within};
use rabbit_listener::{BrokerSettings, Destination, ErrorKind, Message, RetryPolicy};

use super::{
    bodies, declare_our_parking_queue, distinct, failing, fill, listed, numbers, park, until_ready,
};
use crate::support::{Seen, connect, ms, setup};

#[tokio::test]
async fn a_listing_says_where_when_and_why_a_message_failed() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    rabbit.bind("orders", "amq.direct", "eu").await;
    let _running = failing(&broker, RetryPolicy::no_retries().in_process([ms(1)])).await;
    let origin = Destination::exchange("amq.direct", "eu");
    broker.publisher().send(origin.clone(), Message::text("tea").with_id("o-1")).await.unwrap();
    until_ready(&rabbit, "orders.dlq", 1).await;

    for _ in 0..3 {
        let [parked] = &listed(&broker.parked("orders")).await[..] else { panic!("not one") };
        assert_eq!((parked.message().id(), parked.message().body()), (Some("o-1"), &b"tea"[..]));
        assert_eq!((parked.error(), parked.attempts()), (Some("out of stock"), Some(2)));
        assert_eq!(parked.destination(), &origin);
        assert!(parked.failed_at().unwrap().elapsed().unwrap() < 4 * PATIENCE);
    }
}

#[tokio::test]
async fn listing_never_deletes_or_reorders_whatever_the_delivery_limit() {
    let quorum = json!({ "x-queue-type": "quorum" });
    let limited = json!({ "x-queue-type": "quorum", "x-delivery-limit": 1 });
    let classic = json!({ "x-queue-type": "classic" });
    for (arguments, policy) in [(limited, false), (quorum, true), (classic, false)] {
        let (rabbit, broker) = setup().await;
        if policy {
            rabbit.set_policy("low", "dlq$", json!({ "delivery-limit": 2 })).await;
        }
        rabbit.declare("orders.dlq", arguments.clone()).await;
        fill(&rabbit, 150).await;
        for round in 0..6 {
            let listing = bodies(&broker.parked("orders")).await;
            assert_eq!(listing, numbers(0..150), "round {round} with {arguments}");
        }
        assert_eq!(rabbit.ready("orders.dlq").await, 150);
    }
}

#[tokio::test]
async fn a_message_survives_more_listings_than_the_default_delivery_limit() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 1).await;
    for _ in 0..25 {
        assert_eq!(bodies(&broker.parked("orders")).await, ["0"]);
    }
}

#[tokio::test]
async fn listings_that_are_abandoned_delete_nothing() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare("orders.dlq", json!({ "x-queue-type": "quorum", "x-delivery-limit": 1 })).await;
    fill(&rabbit, 200).await;
    for _ in 0..5 {
        let broker = connect(rabbit.url()).await;
        broker.parked("orders").list().take(3).try_collect::<Vec<_>>().await.unwrap();
        broker.close().await;
    }
    assert_eq!(distinct(rabbit.drain_text("orders.dlq").await), numbers(0..200));
}

#[tokio::test]
async fn renewed_messages_with_a_high_priority_are_listed_once() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders.dlq").await;
    let priority =
        |number| BasicProperties::default().with_priority(if number < 5 { 9 } else { 0 });
    let messages = (0..60).map(|number| (number.to_string(), priority(number)));
    rabbit.publish_many_with("", "orders.dlq", messages).await;
    for _ in 0..4 {
        let listing = bodies(&broker.parked("orders")).await;
        assert_eq!((listing.len(), distinct(listing)), (60, numbers(0..60)));
    }
}

#[tokio::test]
async fn filters_select_by_id_by_error_and_by_number() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 6).await;
    let all = || broker.parked("orders");

    assert_eq!(bodies(&all().with_ids(["4", "1", "77"])).await, ["1", "4"]);
    assert_eq!(bodies(&all().with_error("dd")).await, ["1", "3", "5"]);
    assert_eq!(bodies(&all().with_ids(["4", "1"]).with_error("even")).await, ["4"]);
    assert_eq!(bodies(&all().with_error("odd").at_most(2)).await, ["1", "3"]);
    assert!(bodies(&all().with_ids([""; 0])).await.is_empty());
}

#[tokio::test]
async fn a_purge_deletes_exactly_its_selection() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    declare_our_parking_queue(&rabbit).await;
    fill(&rabbit, 600).await;

    assert_eq!(broker.parked("orders").with_error("odd").purge().await.unwrap().matched, 300);
    let even: Vec<_> = numbers(0..600).into_iter().step_by(2).collect();
    assert_eq!(bodies(&broker.parked("orders")).await, even);

    assert_eq!(broker.parked("orders").purge().await.unwrap().matched, 300);
    assert_eq!((rabbit.ready("orders.dlq").await, rabbit.ready("orders").await), (0, 0));
}

#[tokio::test]
async fn queues_that_share_a_parking_queue_see_only_their_own_messages() {
    let (rabbit, broker) = setup().await;
    for queue in ["orders", "refunds", "failed"] {
        rabbit.declare_classic(queue).await;
    }
    let dead_letters = json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "failed", "x-message-ttl": 0 });
    rabbit.declare("quotes", dead_letters).await;
    rabbit.publish("quotes", "quotes").await;
    for queue in ["orders", "refunds"] {
        let headers = table(json!({ "x-failed-queue": queue }));
        rabbit
            .publish_with("", "failed", queue, BasicProperties::default().with_headers(headers))
            .await;
    }
    until_ready(&rabbit, "failed", 3).await;
    let parked = |queue: &str| broker.parked(queue).in_queue("failed");

    assert_eq!(parked("orders").replay().await.unwrap().matched, 1);
    assert_eq!(parked("refunds").purge().await.unwrap().matched, 1);

    assert_eq!(rabbit.drain_text("orders").await, ["orders"]);
    assert_eq!(bodies(&parked("quotes")).await, ["quotes"]);
}

#[tokio::test]
async fn a_listing_reads_no_further_ahead_than_a_few_pages() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("orders.dlq").await;
    fill(&rabbit, 3000).await;
    let proxy = rabbit.proxy();
    let (broker, reports) = (connect(proxy.url()).await, Seen::new());
    let log = reports.clone();
    let mut listing = broker.parked("orders").on_progress(move |now| log.push(now)).list();

    listing.try_next().await.unwrap();
    let few = || async { proxy.received("basic.deliver").len() < 1000 };
    harness::throughout(ms(500), "the scan waits for its reader", few).await;

    assert_eq!(listing.count().await, 2999);
    let too_wide =
        |frame: &harness::Frame| matches!(frame.fields, Fields::Qos { prefetch: 0 | 1001.., .. });
    assert!(!proxy.sent("basic.qos").iter().any(too_wide));
    let reports = reports.all();
    assert!(reports.len() > 3 && reports.iter().all(|report| report.total == 3000));
    assert_eq!((reports[0].scanned, reports.last().unwrap().matched), (0, 3000));
}

#[tokio::test]
async fn a_queue_that_never_parked_is_empty_but_a_typo_is_an_error() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    assert!(listed(&broker.parked("orders")).await.is_empty());

    for parked in [broker.parked("ordres"), broker.parked("orders").in_queue("ordres")] {
        let error = parked.list().try_next().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().contains("ordres"), "{error}");
    }
    let error = broker.parked("orders").in_queue("orders").purge().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_user_who_could_not_renew_a_message_reads_none() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 1).await;
    let user =
        rabbit.add_user("reader", "pw", Permissions { write: "^$", ..Permissions::ALL }).await;

    let error = connect(user.url).await.parked("orders").list().try_next().await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    assert!(!rabbit.receive("orders.dlq").await.redelivered);
}

#[tokio::test]
async fn a_scan_fails_in_time_when_the_broker_stops_confirming() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 3).await;
    let proxy = rabbit.proxy();
    let mut settings = BrokerSettings::from(proxy.url());
    settings.timeout = ms(3000);
    let broker = connect(settings).await;
    let parked = broker.parked("orders").on_progress(move |_| proxy.drop_confirms(true));

    let error = within(ms(20_000), parked.replay()).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    until_ready(&rabbit, "orders.dlq", 3).await;
}

#[tokio::test]
async fn a_message_that_names_no_queue_is_taken_from_a_shared_one_only_on_request() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("errors").await;
    for (body, exchange) in [("direct", ""), ("routed", "shop")] {
        let headers = json!({ "x-exception-message": "no", "x-original-exchange": exchange, "x-original-routingKey": "orders" });
        rabbit
            .publish_with(
                "",
                "errors",
                body,
                BasicProperties::default().with_headers(table(headers)),
            )
            .await;
    }
    let parked = broker.parked("orders").in_queue("errors");
    assert_eq!(bodies(&parked).await, ["direct"]);
    assert_eq!(bodies(&parked.including_unmarked()).await, ["direct", "routed"]);
}
