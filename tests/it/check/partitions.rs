//! Groups of partitions, which need RabbitMQ 4.0.

use harness::{Permissions, json};
use rabbit_listener::{ErrorKind, Partitioned};

use super::{cure, risks};
use crate::support::{builder, connect, setup};

#[tokio::test]
async fn a_running_group_is_clean_with_its_seats_and_its_count() {
    let (rabbit, broker) = setup().await;
    let group = builder(&broker).partitions(Partitioned::new("accounts", 2).group("billing"));
    let _group = group.handler(async || {}).start().await.unwrap();
    assert!(rabbit.exists("accounts.billing.seat.0").await);

    for arguments in [&[][..], &["accounts.billing"], &["accounts.billing.1"]] {
        assert_eq!(risks(&rabbit, arguments).await, [""; 0]);
    }
}

#[tokio::test]
async fn a_group_stands_for_its_partitions_and_their_parking_queue() {
    let (rabbit, broker) = setup().await;
    for group in ["billing", "billing.eu"] {
        broker.declare(Partitioned::new("accounts", 2).group(group)).await.unwrap();
    }
    rabbit.set_policy("tidy", "^accounts", json!({ "message-ttl": 600_000 })).await;

    let expected = ["0", "1", "dlq"].map(|it| format!("accounts.billing.{it} lose message-ttl"));
    cure(&rabbit, &["accounts.billing"], &expected.each_ref().map(String::as_str)).await;

    assert_eq!(risks(&rabbit, &["accounts.billing.eu"]).await.len(), 3);
}

#[tokio::test]
async fn a_replica_needs_a_seat() {
    let (rabbit, broker) = setup().await;
    let group = Partitioned::new("accounts", 2).group("billing");
    broker.declare(group.clone()).await.unwrap();
    let all_but_seats = Permissions { configure: r"^(?!.*\.seat\.)", ..Permissions::ALL };
    let user = rabbit.add_user("app", "secret", all_but_seats).await;
    let start = async || {
        let container = builder(&connect(&user.url).await).partitions(group.clone());
        container.handler(async || {}).start().await.err().map(|error| error.kind())
    };
    assert_eq!(start().await, Some(ErrorKind::AccessRefused));

    let expected = ["accounts.billing.0 stall permissions", "accounts.billing.1 stall permissions"];
    cure(&rabbit, &["accounts.billing", "--user", &user.name], &expected).await;

    assert_eq!(start().await, None);
}
