//! What the service's user may not do, and what the checking user may not see.

use std::time::Duration;

use harness::{Permissions, Rabbit, json};
use rabbit_listener::{ErrorKind, Failure, Queue, RetryPolicy};

use super::{command, companions::failing, cure, declare, output, risks, until_ready};
use crate::support::{builder, connect, ms, setup};

const NOTHING: Permissions<'_> = Permissions { configure: "^$", write: "^$", read: "^$" };

async fn may_declare(url: &str, queue: &str) -> bool {
    connect(url).await.declare(Queue::classic(queue)).await.is_ok()
}

#[tokio::test]
async fn a_user_gains_what_its_container_needs_and_keeps_what_it_had() {
    let (rabbit, broker) = setup().await;
    let delay: Option<Duration> = Some(ms(1));
    failing(&broker, delay).await.stop().await;
    let user =
        rabbit.add_user("app", "secret", Permissions { configure: "^own$", ..NOTHING }).await;
    let start = async || {
        let fail = async || Err::<(), _>(Failure::retry("out of stock"));
        let container = builder(&connect(&user.url).await).queue("orders");
        container.retry(RetryPolicy::no_retries().delayed(delay)).handler(fail).start().await
    };
    assert_eq!(start().await.err().map(|error| error.kind()), Some(ErrorKind::AccessRefused));
    assert!(!may_declare(&user.url, "orders.crashes").await);
    // With no queue named, one that it may not read is another service's.
    assert_eq!(risks(&rabbit, &["--user", &user.name]).await, [""; 0]);

    cure(&rabbit, &["orders", "--user", &user.name], &["orders stall permissions"; 5]).await;

    let _container = start().await.unwrap();
    rabbit.publish("orders", "tea").await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    for (queue, allowed) in [("orders.crashes", true), ("own", true), ("other", false)] {
        assert_eq!(may_declare(&user.url, queue).await, allowed, "{queue}");
    }
}

#[tokio::test]
async fn what_a_user_may_not_see_is_not_called_clean() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({})).await;
    let user = rabbit.add_user("app", "s3cret", Permissions::ALL).await;
    let check = async |arguments: &[&str], management: &str| {
        let mut command = command(&rabbit, arguments);
        command.env("AMQP_URL", &user.url).env("MANAGEMENT_URL", management);
        let (code, report, error) = output(command).await;
        let text = report + &error;
        assert!(!text.contains("s3cret") && text.contains("no risk") == (code == 0), "{text}");
        (code, text)
    };
    let (plain, path) = (rabbit.node().management_url(), format!("users/{}", user.name));
    let as_admin = plain.replace("://", "://guest:guest@");

    let (code, text) = check(&[], plain).await;
    assert!(code == 3 && text.contains("the tag `management`"), "{text}");
    assert_eq!(check(&[], &as_admin).await.0, 0);
    let (code, text) = check(&["--user", "nobody"], &as_admin).await;
    assert!(code == 3 && text.contains("no user \"nobody\""), "{text}");

    rabbit.node().api("PUT", &path, json!({ "password": "s3cret", "tags": "management" })).await;
    let (code, text) = check(&[], plain).await;
    assert!(code == 3 && text.contains("Could not check permissions"), "{text}");
    assert_eq!(check(&["--allow", "permissions"], plain).await.0, 0);

    rabbit.set_policy("cap", "^orders$", json!({ "max-length": 1 })).await;
    let (code, text) = check(&[], plain).await;
    assert!(code == 1 && text.contains("Could not check permissions"), "{text}");
}
