use std::{sync::Arc, time::Duration};

use harness::{Permissions, Rabbit, SecureRabbit, eventually, throughout};
use rabbit_listener::{
    Broker, BrokerSettings, Credentials, Destination, ErrorKind, Message, Queue,
};

use super::assert_refused;
use crate::{
    support::{Seen, builder, connect, ms, record},
    topology::assert_fails,
};

#[tokio::test]
async fn the_provider_is_asked_on_each_connect_so_a_rotated_password_is_picked_up() {
    let (rabbit, passwords, seen) = (Rabbit::shared().await, Seen::new(), Seen::new());
    let user = rabbit.add_user("rotating", "old", Permissions::ALL).await;
    passwords.push("old");
    let vault = passwords.clone();
    let settings = BrokerSettings::from(rabbit.url()).with_credentials(move || {
        std::future::ready(Ok(Credentials::new(&user.name, vault.all().pop().unwrap())))
    });
    let broker = connect(settings).await;
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(record::<String>).start().await.unwrap();

    rabbit.set_password("rotating", "new").await;
    passwords.push("new");
    assert_eq!(rabbit.close_connections().await, 2);
    broker.publisher().send(Destination::queue("q"), Message::text("after")).await.unwrap();
    seen.at_least(1).await;
    assert!(rabbit.list_connections().await.iter().all(|one| one.user.ends_with("rotating")));
}

#[tokio::test]
async fn a_provider_that_fails_panics_or_hangs_gives_an_error() {
    let rabbit = Rabbit::shared().await;
    let settings = || BrokerSettings::from(rabbit.url());
    let failing = settings().with_credentials(|| async { Err("the vault is sealed".into()) });
    assert_refused(failing, ErrorKind::AccessRefused, "sealed").await;
    let panicking = settings().with_credentials(|| async { panic!("no vault") });
    assert_refused(panicking, ErrorKind::AccessRefused, "no vault").await;

    let mut hanging = settings().with_credentials(std::future::pending);
    hanging.timeout = ms(100);
    assert_fails(Broker::connect(hanging).await, ErrorKind::Timeout, "provider");
}

#[tokio::test]
async fn live_connections_outlast_their_tokens_even_if_a_renewal_fails_once() {
    const LIFETIME: Duration = Duration::from_secs(6);
    let (rabbit, asked, seen) = (Arc::new(SecureRabbit::shared().await), Seen::new(), Seen::new());
    let (proxy, issuer, calls) = (rabbit.proxy(), Arc::clone(&rabbit), asked.clone());
    let broker = connect(BrokerSettings::from(proxy.url()).with_credentials(move || {
        calls.push(());
        let token = Credentials::new("", issuer.token(LIFETIME)).expires_in(LIFETIME);
        // Three connections come first, so the fourth call is a renewal.
        std::future::ready(if calls.len() == 4 {
            Err("the issuer is busy".into())
        } else {
            Ok(token)
        })
    }))
    .await;
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(record::<String>).start().await.unwrap();
    let publisher = broker.publisher().with_destination(Destination::queue("q"));
    let works = || async { publisher.send(None, Message::text("")).await.is_ok() };
    assert!(works().await);

    let mut unrenewed = BrokerSettings::from(rabbit.url());
    unrenewed.password = Some(rabbit.token(LIFETIME).into());
    let unrenewed = connect(unrenewed).await;
    eventually("a later token expires", || async {
        unrenewed.declare(Queue::classic("q")).await.is_err()
    })
    .await;

    throughout(ms(1000), "sends work", works).await;
    seen.at_least(2).await;
    broker.declare(Queue::classic("q")).await.unwrap();
    assert!(asked.len() > 4);
    assert_eq!((proxy.total_connections(), proxy.open_connections()), (3, 3));
}
