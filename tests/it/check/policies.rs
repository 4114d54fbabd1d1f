//! Which policy applies, and that a cure leaves all else as it was.

use harness::{Rabbit, json};
use serde_json::Value;

use super::{bodies, command, cure, declare, output, risks, run_printed, stays_ready, until_ready};

async fn put(rabbit: &Rabbit, kind: &str, name: &str, policy: Value) {
    rabbit.node().api("PUT", &format!("{kind}/{}/{name}", rabbit.vhost()), policy).await;
}

/// What the broker itself applies to a queue.
async fn effective(rabbit: &Rabbit, queue: &str) -> Value {
    let query = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{}">>, queue, <<"{queue}">>)),
        maps:from_list(rabbit_policy:effective_definition(Q))"#,
        rabbit.vhost()
    );
    rabbit.node().eval(&query).await
}

#[tokio::test]
async fn several_cures_keep_the_rest_of_a_shared_policy_and_leave_other_queues_alone() {
    let rabbit = Rabbit::shared().await;
    for queue in ["orders", "orders2"] {
        declare(&rabbit, queue, json!({})).await;
    }
    let shared = json!({
        "delivery-limit": 1, "message-ttl": 600_000, "max-length": 50, "target-group-size": 1,
    });
    let policy = json!({ "pattern": "^orders2?$", "priority": 7, "definition": shared });
    put(&rabbit, "policies", "shared", policy).await;
    rabbit.set_policy("outranked", "^orders$", json!({ "expires": 600_000 })).await;
    rabbit.publish("orders", "lost").await;
    rabbit.return_messages("orders", 1, 2).await;
    stays_ready(&rabbit, "orders", 0).await;

    let expected =
        ["orders lose delivery-limit", "orders lose message-ttl", "orders lose max-length"];
    cure(&rabbit, &["orders"], &expected).await;

    let cured = json!({
        "delivery-limit": i32::MAX, "max-length": 50, "overflow": "reject-publish",
        "target-group-size": 1,
    });
    assert_eq!(effective(&rabbit, "orders").await, cured);
    assert_eq!(effective(&rabbit, "orders2").await, shared);
    rabbit.publish("orders", "kept").await;
    rabbit.return_messages("orders", 1, 3).await;
    assert_eq!(bodies(&rabbit, "orders", 1).await, ["kept"]);
}

#[tokio::test]
async fn an_operator_policy_is_cured_by_another() {
    let rabbit = Rabbit::shared().await;
    for queue in ["orders", "other"] {
        rabbit.declare_classic(queue).await;
    }
    let policy = json!({ "pattern": "^o[a-z]+$", "definition": { "message-ttl": 100 } });
    put(&rabbit, "operator-policies", "tidy", policy).await;
    rabbit.publish("orders", "lost").await;
    until_ready(&rabbit, "orders", 0).await;

    cure(&rabbit, &["orders"], &["orders lose message-ttl"]).await;

    rabbit.publish("orders", "kept").await;
    stays_ready(&rabbit, "orders", 1).await;
    assert_eq!(effective(&rabbit, "other").await, json!({ "message-ttl": 100 }));
}

#[tokio::test]
async fn a_policy_with_a_quorum_queues_key_passes_a_classic_queue_by() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("orders").await;
    rabbit
        .set_policy("mixed", "^orders$", json!({ "message-ttl": 100, "delivery-limit": 1 }))
        .await;

    rabbit.publish("orders", "kept").await;

    stays_ready(&rabbit, "orders", 1).await;
    assert_eq!(risks(&rabbit, &["orders"]).await, [""; 0]);
}

#[tokio::test]
async fn odd_names_are_inert_in_the_report_and_right_in_its_commands() {
    let rabbit = Rabbit::shared().await;
    let encode = |text: &str| {
        percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
    };
    let vhost = encode(&format!("-{} '$x'/\u{1b}[1m", rabbit.vhost()));
    let (odd, lookalike) = ("-a.b \"c'$(d)`e`\\[f]+\u{1b}[2J\u{202e}é", "-aXb");
    let api = async |method, kind: &str, name: &str, body| {
        rabbit.node().api(method, &format!("{kind}/{vhost}/{}", encode(name)), body).await
    };
    rabbit.node().api("PUT", &format!("vhosts/{vhost}"), json!({})).await;
    for queue in [odd, lookalike] {
        api("PUT", "queues", queue, json!({ "durable": true })).await;
    }
    let definition = json!({ "max-length": 1, "alternate-exchange": odd });
    let policy =
        json!({ "pattern": "^-a", "apply-to": "classic_queues", "definition": definition });
    api("PUT", "policies", odd, policy).await;
    let check = async |arguments: &[&str]| {
        let mut command = command(&rabbit, arguments);
        command.env("AMQP_URL", format!("amqp://guest:guest@{}/{vhost}", rabbit.address()));
        output(command).await
    };

    let ((code, report, error), (_, line, _)) =
        (check(&["--", odd]).await, check(&["--json"]).await);
    assert_eq!(code, 1, "{error}");
    assert!(!format!("{report}{line}").contains(['\u{1b}', '\u{202e}']), "{report}");
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["risks"][0]["queue"], odd);
    run_printed(&rabbit, &report).await;

    assert_eq!((check(&["--", odd]).await.0, check(&["--", lookalike]).await.0), (0, 1));
    let query = format!(
        r#"[maps:from_list(rabbit_policy:effective_definition(Q))
            || Q <- rabbit_amqqueue:list(uri_string:percent_decode(<<"{vhost}">>))]"#
    );
    let applied = rabbit.node().eval(&query).await;
    let cured = json!({ "max-length": 1, "alternate-exchange": odd, "overflow": "reject-publish" });
    assert!(
        [cured, definition].iter().all(|it| applied.as_array().unwrap().contains(it)),
        "{applied}"
    );
    rabbit.node().api("DELETE", &format!("vhosts/{vhost}"), Value::Null).await;
}
