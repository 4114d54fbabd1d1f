//! Several addresses. Each proxy stands for a node.

use harness::{PATIENCE, Proxy, Rabbit, eventually, refused_url, within};
use rabbit_listener::{Broker, BrokerSettings, Destination, ErrorKind, Message, Queue};

use super::assert_refused;
use crate::{
    support::{Seen, builder, connect, ms, record},
    topology::assert_fails,
};

fn in_order(urls: &[String]) -> BrokerSettings {
    let mut settings = BrokerSettings::from(urls.join(", "));
    settings.shuffle = false;
    settings
}

#[tokio::test]
async fn consumers_and_publishers_move_to_the_next_address_when_theirs_is_lost() {
    let (rabbit, seen) = (Rabbit::shared().await, Seen::new());
    let (first, second) = (rabbit.proxy(), rabbit.proxy());
    let broker = connect(in_order(&[refused_url(), first.url(), second.url()])).await;
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(record::<String>).start().await.unwrap();
    let publisher = broker.publisher().with_destination(Destination::queue("q"));
    publisher.send(None, Message::text("before")).await.unwrap();
    assert_eq!(second.total_connections(), 0);

    drop(first);
    publisher.send(None, Message::text("after")).await.unwrap();
    eventually("it arrives", || async { seen.all().contains(&"after".into()) }).await;
    // Either message may be redelivered, and then its mark needs a connection too, as do counts.
    eventually("the consumer and the publisher have one connection each", || async {
        let open = rabbit.list_connections().await;
        let has = |role| open.iter().filter(|open| open.name.ends_with(role)).count();
        second.open_connections() == 2 + has("/parking-and-replies") + has("/admin")
    })
    .await;
}

#[tokio::test]
async fn an_address_that_accepts_and_says_nothing_is_given_up_on() {
    let rabbit = Rabbit::shared().await;
    let silent = rabbit.proxy();
    silent.silence_new();
    let hasty = format!("{}?connection_timeout=200", silent.url());
    assert_refused(&hasty, ErrorKind::Timeout, "200ms").await;
    within(PATIENCE / 2, connect(in_order(&[hasty, rabbit.url()]))).await;
    assert_eq!(silent.total_connections(), 2);
}

#[tokio::test]
async fn by_default_connections_spread_over_the_addresses() {
    let rabbit = Rabbit::shared().await;
    let nodes = [rabbit.proxy(), rabbit.proxy()];
    let urls = nodes.each_ref().map(Proxy::url).join(",");
    eventually("both have been chosen", || async {
        connect(&urls).await.close().await;
        nodes.iter().all(|node| node.total_connections() > 0)
    })
    .await;
}

#[tokio::test]
async fn when_every_address_fails_the_error_names_each_and_a_refusal_decides_its_kind() {
    let rabbit = Rabbit::shared().await;
    let urls = [refused_url(), rabbit.url().replace(":guest@", ":wrong@")];
    for cause in ["cannot be reached", "ACCESS_REFUSED"] {
        assert_refused(in_order(&urls), ErrorKind::AccessRefused, cause).await;
    }
}

#[tokio::test]
async fn startup_wait_keeps_trying_until_the_broker_is_up_or_the_time_is() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    proxy.refuse_new();
    let mut settings = BrokerSettings::from(proxy.url());
    settings.startup_wait = ms(300);
    let brief = within(PATIENCE, Broker::connect(settings.clone())).await;
    assert_fails(brief, ErrorKind::Connection, "cannot connect");

    settings.startup_wait = PATIENCE;
    let enough = proxy.total_connections() + 2;
    let come_up = async {
        eventually("it tries again", || async { proxy.total_connections() >= enough }).await;
        proxy.accept_new();
    };
    tokio::join!(connect(settings), come_up);
}
