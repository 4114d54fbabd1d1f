use std::time::Duration;

use harness::{Permissions, Rabbit, json, refused_url};
use rabbit_listener::{BrokerSettings, Destination, ErrorKind, Message, Queue};

use super::assert_refused;
use crate::support::{builder, connect};

#[tokio::test]
async fn no_path_a_slash_and_an_encoded_slash_all_mean_the_default_virtual_host() {
    let rabbit = Rabbit::shared().await;
    let queue = format!("{}-in-default", rabbit.vhost());
    rabbit.node().api("PUT", &format!("queues/%2F/{queue}"), json!({ "durable": true })).await;
    for path in ["", "/", "/%2f"] {
        let broker = connect(format!("amqp://{}{path}", rabbit.address())).await;
        broker.queue_info(&queue).await.unwrap();
    }
}

#[tokio::test]
async fn a_missing_virtual_host_is_named_as_it_was_decoded() {
    let rabbit = Rabbit::shared().await;
    let url = format!("amqp://{}/%2Fapp", rabbit.address());
    assert_refused(url, ErrorKind::NotFound, r#"vhost "/app""#).await;
}

#[tokio::test]
async fn a_host_can_be_a_name_or_an_ipv6_address() {
    let rabbit = Rabbit::shared().await;
    for host in ["localhost", "[::ffff:127.0.0.1]"] {
        connect(rabbit.url().replace("127.0.0.1", host)).await;
    }
}

#[tokio::test]
async fn an_awkward_password_works_encoded_or_set_apart_and_is_explained_otherwise() {
    let rabbit = Rabbit::shared().await;
    let user = rabbit.add_user("awkward", "p@/#%,ss", Permissions::ALL).await;
    let _encoded = connect(&user.url).await;

    let mut settings = BrokerSettings::from(format!("amqp://no:no@{}/no", rabbit.address()));
    settings.username = Some(user.name.clone());
    settings.password = Some((&user.password).into());
    settings.vhost = Some(rabbit.vhost().into());
    let _apart = connect(settings).await;
    let users: Vec<_> = rabbit.list_connections().await.into_iter().map(|one| one.user).collect();
    assert_eq!(users, [&*user.name; 2]);

    let raw = rabbit.url().replace(":guest@", &format!(":p@{}/#%@", rabbit.address()));
    assert_refused(raw, ErrorKind::InvalidUrl, "percent-encoded").await;
}

#[tokio::test]
async fn a_list_of_brokers_works_however_it_is_typed() {
    let (rabbit, down) = (Rabbit::shared().await, refused_url());
    rabbit.declare_classic("q").await;
    let (up, host, vhost) = (rabbit.url(), rabbit.address(), rabbit.vhost());
    let down_host = down.rsplit('@').next().unwrap().split('/').next().unwrap();
    for list in [
        format!("{down};{up}"),
        format!("{down} {up}"),
        format!("{down},\n{},", up.replace("amqp", "AMQP")),
        format!("\"{down}; {up}\""),
        format!("[\"{down}\", \"{up}\"]"),
        format!("amqp://guest:guest@{down_host},{host}/{vhost}"),
        format!("{down_host}, {host}"),
    ] {
        let from_file = serde_json::from_value(json!({ "urls": [list] })).unwrap();
        for mut settings in [BrokerSettings::from(&list), from_file] {
            settings.shuffle = false;
            settings.vhost = (!list.contains(vhost)).then(|| vhost.to_owned());
            connect(settings).await.queue_info("q").await.expect(&list);
        }
    }
}

#[tokio::test]
async fn a_bad_url_gets_an_error_that_names_the_cause() {
    let url = refused_url();
    for (bad, cause) in [
        (url.replace("amqp", "http"), "amqp://"),
        (url.replace("amqp://", ""), "amqp://"),
        (format!("{url}00000"), "port"),
        (format!("{url}/%FF"), "UTF-8"),
        (format!("{url}?cacertfile=ca.pem"), "cacertfile"),
        (format!("{url}?heartbeat=soon"), "heartbeat"),
    ] {
        assert_refused(bad, ErrorKind::InvalidUrl, cause).await;
    }
}

#[tokio::test]
async fn a_refused_login_and_a_closed_port_fail_at_once_and_name_the_address() {
    let rabbit = Rabbit::shared().await;
    let (wrong, address) = (rabbit.url().replace(":guest@", ":wrong@"), rabbit.address());
    assert_refused(wrong, ErrorKind::AccessRefused, &address.to_string()).await;
    assert_refused(refused_url(), ErrorKind::Connection, "127.0.0.1:").await;
}

#[tokio::test]
async fn the_heartbeat_is_15_seconds_unless_the_settings_or_else_the_url_say_otherwise() {
    let rabbit = Rabbit::shared().await;
    let mut brokers = vec![connect(rabbit.url()).await];
    for query in ["", "?heartbeat=40"] {
        let mut settings = BrokerSettings::from(rabbit.url() + query);
        settings.heartbeat = Duration::from_secs(20);
        brokers.push(connect(settings).await);
    }
    let mut agreed: Vec<_> = rabbit.list_connections().await.iter().map(|c| c.heartbeat).collect();
    agreed.sort_unstable();
    assert_eq!(agreed, [15, 20, 40]);
}

#[tokio::test]
async fn connections_are_named_after_the_service_and_their_role() {
    let rabbit = Rabbit::shared().await;
    let mut settings = BrokerSettings::from(rabbit.url());
    settings.connection_name = Some("billing".into());
    let (broker, _unnamed) = (connect(settings).await, connect(rabbit.url()).await);
    let container = builder(&broker).queue(Queue::classic("invoices")).handler(|| async {});
    let _container = container.start().await.unwrap();
    broker.publisher().send(Destination::topic("t"), Message::text("")).await.unwrap();

    let names: Vec<_> = rabbit.list_connections().await.into_iter().map(|one| one.name).collect();
    let by_default = format!("[{}]/admin", std::process::id());
    for ending in ["billing/admin", "billing/publisher", "invoices", &by_default] {
        assert!(names.iter().any(|name| name.ends_with(ending)), "no {ending} in {names:?}");
    }
    assert_eq!(names.iter().filter(|name| name.starts_with("billing/")).count(), 3);
}
