//! What the library makes by default has no risk, and which queues a check covers.

use harness::{Rabbit, json};
use rabbit_listener::Queue;

use super::{command, companions::failing, declare, output, risks, until_ready};
use crate::support::{builder, ms, setup};

#[tokio::test]
async fn every_queue_that_the_library_makes_is_clean() {
    let (rabbit, broker) = setup().await;
    let _orders = failing(&broker, Some(ms(1))).await;
    rabbit.publish("orders", "tea").await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    // A call for a redelivered message makes a queue of marks.
    broker.declare(Queue::classic("mail")).await.unwrap();
    rabbit.publish("mail", "letter").await;
    rabbit.return_messages("mail", 1, 1).await;
    let others = builder(&broker).queue("mail").queue(Queue::temporary());
    let _others = others.handler(std::future::pending::<()>).start().await.unwrap();

    harness::eventually("there are marks", || rabbit.exists("mail.crashes")).await;
    rabbit.declare_stream("log").await;

    for (arguments, queues) in [(&[][..], "4 queues"), (&["orders"], "3 queues")] {
        let (code, report, error) = output(command(&rabbit, arguments)).await;
        assert_eq!((code, &*error), (0, ""), "{report}");
        assert!(report.starts_with(&format!("Checked {queues} ")), "{report}");
        assert!(report.ends_with(": no risk.\n"), "{report}");
    }
    for (name, why) in [("order", "no queue or group"), ("log", "neither a classic nor")] {
        let (code, _, error) = output(command(&rabbit, &[name])).await;
        assert!(code == 3 && error.contains(why), "{error}");
    }
}

#[tokio::test]
async fn another_parking_queue_can_be_named() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({})).await;
    rabbit.set_policy("cap", "^failed$", json!({ "max-length": 5 })).await;

    assert_eq!(risks(&rabbit, &["orders"]).await, [""; 0]);
    let found = risks(&rabbit, &["orders", "--park-in", "failed"]).await;
    assert_eq!(found, ["failed stall max-length"]);
}
