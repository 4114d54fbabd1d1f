//! The `rabbit-listener` command.

use std::process::{Command, Stdio};

use harness::{Child, Rabbit, SecureRabbit, eventually, json, lapin::BasicProperties, table};
use rabbit_listener::{Destination, Message};
use serde_json::Value;

use super::{declare_our_parking_queue, distinct, fill, numbers, park, until_ready};

fn command(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rabbit-listener"));
    command.env("AMQP_URL", url).arg("parked").args(arguments);
    command
}

async fn run(url: &str, arguments: &[&str]) -> (i32, String, String) {
    output(command(url, arguments)).await
}

/// The exit code, stdout and stderr.
pub(crate) async fn output(mut command: Command) -> (i32, String, String) {
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[tokio::test]
async fn list_prints_a_table_or_json_lines() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 4).await;

    let (code, table, summary) = run(&rabbit.url(), &["list", "orders", "--error", "odd"]).await;
    assert_eq!((code, &*summary), (0, "Found 2 parked messages of \"orders\".\n"));
    assert_eq!(
        table.lines().collect::<Vec<_>>(),
        [
            "ID  FAILED AT  TRIES  ROUTE   ERROR  BODY",
            "1   -          4      orders  odd    1",
            "3   -          4      orders  odd    3",
        ]
    );

    let (_, line, _) = run(&rabbit.url(), &["list", "orders", "--json", "--id", "2"]).await;
    let parked: Value = serde_json::from_str(&line).unwrap();
    assert_eq!(
        json!([parked["id"], parked["error"], parked["attempts"], parked["body"]]),
        json!(["2", "even", 4, "2"])
    );
    assert_eq!(parked["headers"]["x-failed-queue"], "orders");
}

#[tokio::test]
async fn a_messages_text_is_inert_in_the_terminal() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 0).await;
    let odd = "a\u{1b}[2J\u{9b}1m\u{202e}\r\nतुम";
    let mut headers = table(
        json!({ "x-exception-message": odd, "x-original-exchange": "", "x-original-routingKey": odd }),
    );
    headers.insert("x-failed-at".into(), harness::lapin::types::AMQPValue::Timestamp(1 << 40));
    let properties = BasicProperties::default().with_message_id(odd.into()).with_headers(headers);
    rabbit
        .publish_many_with(
            "",
            "orders.dlq",
            [odd.as_bytes(), b"\xff\x00"].map(|body| (body, properties.clone())),
        )
        .await;

    let (_, table, _) = run(&rabbit.url(), &["list", "orders"]).await;
    let (_, json, _) = run(&rabbit.url(), &["list", "orders", "--json"]).await;

    assert!(!format!("{table}{json}").contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']));
    assert_eq!(table.matches(r"a\u{1b}[2J\u{9b}1m\u{202e}\r\nतुम").count(), 7, "{table}");
    let body = |line| serde_json::from_str::<Value>(line).unwrap()["body"].take();
    assert_eq!(json.lines().map(body).collect::<Vec<_>>(), [json!(odd), json!({ "hex": "ff00" })]);
}

#[tokio::test]
async fn a_dry_run_changes_nothing_and_the_real_one_reports_its_count() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 5).await;
    let url = rabbit.url();
    for action in ["replay", "purge"] {
        let (code, table, summary) = run(&url, &[action, "orders", "--dry-run"]).await;
        assert_eq!((code, table.lines().count()), (0, 6));
        assert!(summary.starts_with("Would "), "{summary}");
    }

    let (code, summary, _) = run(&url, &["replay", "orders", "--limit", "1"]).await;
    assert_eq!((code, &*summary), (0, "Replayed 1 parked message of \"orders\".\n"));
    let (_, summary, _) =
        run(&url, &["purge", "orders", "--error", "odd", "--yes", "--json"]).await;
    assert_eq!(
        serde_json::from_str::<Value>(&summary).unwrap(),
        json!({ "queue": "orders", "deleted": 2 })
    );

    assert_eq!(rabbit.drain_text("orders").await, ["0"]);
    assert_eq!(rabbit.drain_text("orders.dlq").await, ["2", "4"]);
}

#[tokio::test]
async fn a_purge_without_a_terminal_needs_yes() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 2).await;

    let (code, _, error) = run(&rabbit.url(), &["purge", "orders"]).await;

    assert_eq!((code, rabbit.ready("orders.dlq").await), (2, 2));
    assert!(error.contains("--yes"), "{error}");
}

#[tokio::test]
async fn no_help_or_error_shows_the_password() {
    let rabbit = Rabbit::shared().await;
    let wrong = rabbit.url().replace("guest@", "s3cret@");
    let flag = format!("--url={wrong}?unknown=1");
    for (url, arguments, expected) in [
        (&*wrong, &["list", "--help"][..], 0),
        (&wrong, &["list", "orders"], 1),
        (&wrong, &["list", "orders", &flag], 1),
        (&wrong, &["list", "orders", &wrong], 2),
        (&wrong, &["list", "orders", "--limit", &wrong], 2),
        (&rabbit.url(), &["list", &wrong], 1),
        ("", &["list", "orders"], 2),
    ] {
        let (code, out, error) = run(url, arguments).await;
        assert_eq!(code, expected, "{arguments:?}: {error}");
        assert!(!(out + &error).contains("s3cret"), "{arguments:?}: {error}");
    }
}

#[tokio::test]
async fn a_closed_pipe_ends_a_listing_quietly() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 50).await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut list = command(&rabbit.url(), &["list", "orders", "--json"]);
    list.stdout(writer).stderr(Stdio::piped());

    let output = tokio::task::spawn_blocking(move || list.output()).await.unwrap().unwrap();

    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
    assert_eq!(rabbit.ready("orders.dlq").await, 50);
}

#[tokio::test]
async fn a_replay_that_is_killed_again_and_again_loses_nothing() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("orders").await;
    declare_our_parking_queue(&rabbit).await;
    fill(&rabbit, 1000).await;
    let proxy = rabbit.proxy();

    for step in ["basic.consume", "basic.cancel", "basic.ack"] {
        let reached = proxy.stall_before(step);
        let mut replay =
            Child::spawn(&mut command(&proxy.url(), &["replay", "orders", "--limit", "100"]));
        reached.fired().await;
        replay.kill();
        proxy.cut();
        eventually("its messages are back", || async {
            rabbit.list_connections().await.is_empty()
        })
        .await;
    }
    assert_eq!(run(&rabbit.url(), &["replay", "orders"]).await.0, 0);

    until_ready(&rabbit, "orders.dlq", 0).await;
    assert_eq!(distinct(rabbit.drain_text("orders").await), numbers(0..1000));
}

#[tokio::test]
async fn tls_takes_its_files_from_the_command_line() {
    let rabbit = SecureRabbit::shared().await;
    park(&rabbit, 1).await;
    let (folder, certificates) = (tempfile::tempdir().unwrap(), rabbit.certificates());
    let file = |flag: &str, pem: &str| {
        std::fs::write(folder.path().join(flag), pem).unwrap();
        format!("--{flag}={}", folder.path().join(flag).display())
    };
    let ca = file("ca-file", &certificates.ca);
    let cert = file("cert-file", &certificates.client.certificate);
    let key = file("key-file", &certificates.client.key);

    assert_eq!(run(&rabbit.tls_url(), &["list", "orders"]).await.0, 1);
    let (code, table, error) =
        run(&rabbit.tls_url(), &["list", "orders", &ca, &cert, &key, "--external-auth"]).await;
    assert_eq!((code, table.lines().count()), (0, 2), "{error}");
}

/// Replays from `orders` with this body on stdin.
async fn correct(rabbit: &Rabbit, body: &str, arguments: &[&str]) -> (i32, String, String) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut writer, body.as_bytes()).unwrap();
    drop(writer);
    let mut replay = command(&rabbit.url(), &["replay", "orders", "--body", "-"]);
    replay.args(arguments).stdin(reader);
    output(replay).await
}

#[tokio::test]
async fn a_new_body_is_shown_by_a_dry_run_and_then_sent() {
    let (rabbit, broker) = crate::support::setup().await;
    park(&rabbit, 2).await;
    let parked = Message::json(&"bad").unwrap().with_id("o-1").gzip();
    broker.publisher().send(Destination::queue("orders.dlq"), parked).await.unwrap();
    let body = "{\n  \"note\": \"longer than what a table shows of a body\"\n}";

    let (code, shown, summary) = correct(&rabbit, body, &["--id", "o-1", "--dry-run"]).await;
    assert_eq!((code, &*summary), (0, "Would replay 1 parked message of \"orders\".\n"));
    assert!(shown.ends_with(&format!("\n{body}\n")), "{shown}");
    let (_, line, _) = correct(&rabbit, body, &["--id", "o-1", "--dry-run", "--json"]).await;
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["body"], body);
    assert_eq!(rabbit.ready("orders").await, 0);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, body).unwrap();
    let arguments = ["replay", "orders", "--id", "o-1", "--body", file.path().to_str().unwrap()];
    let (code, summary, _) = run(&rabbit.url(), &arguments).await;

    assert_eq!((code, &*summary), (0, "Replayed 1 parked message of \"orders\".\n"));
    let sent = Message::bytes(rabbit.receive("orders").await.data).with_content_encoding("gzip");
    assert_eq!(sent.decompressed().unwrap().body(), body.as_bytes());
    assert_eq!(rabbit.drain_text("orders.dlq").await, ["0", "1"]);
}

#[tokio::test]
async fn a_new_body_is_refused_unless_it_suits_exactly_one_message() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 0).await;
    let twin = BasicProperties::default()
        .with_message_id("o-1".into())
        .with_content_type("application/json".into());
    rabbit.publish_many_with("", "orders.dlq", ["1", "2"].map(|body| (body, twin.clone()))).await;

    for (body, arguments, expected, why) in [
        ("3", &["--id", "o-1"][..], 1, "but 2 match"),
        ("3", &["--id", "o-2"], 1, "no parked message matches"),
        ("{", &["--limit", "1"], 1, "not the expected JSON"),
        ("", &["--limit", "1"], 2, "is empty"),
    ] {
        let (code, _, error) = correct(&rabbit, body, arguments).await;
        assert!(code == expected && error.contains(why), "{code} {error}");
    }
    let (code, _, error) = run(&rabbit.url(), &["replay", "orders", "--body", "missing"]).await;
    assert!(code == 2 && error.contains("cannot read the body"), "{error}");

    assert_eq!(correct(&rabbit, "3", &["--id", "o-1", "--limit", "1"]).await.0, 0);
    assert_eq!(rabbit.drain_text("orders").await, ["3"]);
    assert_eq!(rabbit.drain_text("orders.dlq").await, ["2"]);
}
