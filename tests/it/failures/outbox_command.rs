//! `rabbit-listener outbox`.

use std::process::Command;

use futures::TryStreamExt;
use harness::{eventually, json};
use rabbit_listener::{
    Destination, Message,
    outbox::{Outbox, OutboxDatabase, RefusedMessage},
};
use serde_json::Value;

use super::command::output;
use crate::support::setup;

const PROGRAM: &str = env!("CARGO_BIN_EXE_rabbit-listener");

async fn run(url: &str, arguments: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(PROGRAM);
    command.env_remove("AMQP_URL").env("DATABASE_URL", url).arg("outbox").args(arguments);
    output(command).await
}

async fn refused(outbox: &Outbox<impl OutboxDatabase>) -> Vec<RefusedMessage> {
    outbox.refused().list().try_collect().await.unwrap()
}

/// Has a relay meet a refusal of each message, and stop.
async fn refuse<DB: OutboxDatabase>(url: &str, queue: &str, ids: &[&str]) -> Outbox<DB> {
    let (_rabbit, broker) = setup().await;
    let pool = sqlx::Pool::<DB>::connect(url).await.unwrap();
    let outbox = Outbox::new(pool.clone());
    outbox.set_up().await.unwrap();
    let expected = refused(&outbox).await.len() + ids.len();
    let mut tx = pool.begin().await.unwrap();
    for id in ids {
        let message = Message::text(*id).with_id(*id).with_key(*id);
        outbox.send(&mut tx, Destination::queue(queue), message).await.unwrap();
    }
    tx.commit().await.unwrap();
    let relay = outbox.relay(&broker).start().await.unwrap();
    eventually("all are refused", || async { refused(&outbox).await.len() == expected }).await;
    relay.stop().await;
    outbox
}

async fn list_retry_and_drop<DB: OutboxDatabase>(url: &str) {
    let outbox = refuse::<DB>(url, "nowhere", &["a", "b", "c"]).await;

    let (code, table, summary) = run(url, &["list"]).await;
    assert_eq!((code, &*summary), (0, "Found 3 refused messages.\n"));
    assert!(table.starts_with("ID  AGE") && table.lines().count() == 4, "{table}");
    let flag = format!("--database-url={url}");
    let (_, line, _) = run("", &["list", "--json", "--id", "b", &flag]).await;
    let line: Value = serde_json::from_str(&line).unwrap();
    let fields = ["id", "key", "routing_key", "body"].map(|name| line[name].clone());
    assert_eq!(json!(fields), json!(["b", "b", "nowhere", "b"]));
    assert!(line["attempts"].as_u64() > Some(0) && line["error"].is_string(), "{line}");

    for action in ["retry", "drop"] {
        let (code, table, summary) = run(url, &[action, "--dry-run"]).await;
        assert_eq!((code, table.lines().count()), (0, 4));
        assert_eq!(summary, format!("Would {action} 3 refused messages.\n"));
    }
    let (code, _, error) = run(url, &["drop"]).await;
    assert!(code == 2 && error.contains("--yes"), "{error}");
    assert_eq!(refused(&outbox).await.len(), 3);

    assert_eq!(run(url, &["retry", "--id", "a"]).await.1, "Retried 1 refused message.\n");
    let (_, summary, _) = run(url, &["drop", "--id", "a", "--id", "c", "--yes", "--json"]).await;
    assert_eq!(summary, "{\"dropped\":2}\n");
    let left = refused(&outbox).await;
    assert_eq!(left.iter().map(|one| one.message.id()).collect::<Vec<_>>(), [Some("b")]);
}

#[cfg(feature = "postgres")]
mod postgres {
    use harness::Postgres;

    use super::*;

    #[tokio::test]
    async fn a_server_that_has_tls_is_reached_over_it_and_checked() {
        let (server, ours) = (Postgres::private().await, harness::Certificates::generate("ours"));
        let pem = [&*ours.server.certificate, &ours.server.key].concat().replace('\n', "|");
        // The server writes the file itself, since it takes a key only from one that it owns.
        let write =
            format!("COPY (SELECT string_to_table('{pem}', '|')) TO PROGRAM 'cat > tls.pem'");
        server.sql(&write).await;
        for setting in ["ssl_cert_file = 'tls.pem'", "ssl_key_file = 'tls.pem'", "ssl = on"] {
            server.sql(&format!("ALTER SYSTEM SET {setting}")).await;
        }
        server.stop().await;
        server.start().await;
        refuse::<sqlx::Postgres>(&server.url(), "nowhere", &["a"]).await;

        for (ca, expected) in [(ours.ca, 0), (harness::Certificates::generate("other").ca, 1)] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, ca).unwrap();
            let (url, ca) = (server.url().replace("127.0.0.1", "localhost"), file.path().display());
            let url = format!("{url}?sslmode=verify-full&sslrootcert={ca}");
            let (code, _, error) = run(&url, &["list"]).await;
            assert_eq!((code, error.contains("certificate")), (expected, expected == 1), "{error}");
        }
    }

    #[tokio::test]
    async fn refused_messages_are_listed_retried_and_dropped_without_a_broker() {
        let server = Postgres::shared().await;
        list_retry_and_drop::<sqlx::Postgres>(&server.url()).await;
    }

    #[tokio::test]
    async fn no_help_or_error_shows_the_password() {
        let server = Postgres::shared().await;
        let mut wrong = url::Url::parse(&server.url()).unwrap();
        wrong.set_username("nobody").and(wrong.set_password(Some("s3cret"))).unwrap();
        let wrong = wrong.as_str();
        let flag = format!("--database-url={wrong}?sslmode=unknown");
        for (url, arguments, expected) in [
            (wrong, &["list", "--help"][..], 0),
            (wrong, &["list"], 1),
            ("", &["list", &flag], 1),
            ("", &["list", wrong], 2),
            ("", &["list", "user=nobody password=s3cret"], 2),
            (&wrong.replace("postgres", "other"), &["list"], 2),
            ("", &["list"], 2),
        ] {
            let (code, out, error) = run(url, arguments).await;
            assert_eq!(code, expected, "{arguments:?}: {error}");
            assert!(!(out + &error).contains("s3cret"), "{arguments:?}: {error}");
        }
    }
}

#[cfg(feature = "sqlite")]
mod sqlite {
    use std::{
        io::{Read, Write},
        process::Stdio,
    };

    use sqlx::Sqlite;
    use tempfile::NamedTempFile;

    use super::*;

    fn database() -> (String, NamedTempFile) {
        let file = NamedTempFile::new().unwrap();
        (format!("sqlite:{}", file.path().display()), file)
    }

    #[tokio::test]
    async fn refused_messages_are_listed_retried_and_dropped_without_a_broker() {
        let (url, _file) = database();
        list_retry_and_drop::<Sqlite>(&url).await;
    }

    #[tokio::test]
    async fn a_messages_text_is_inert_in_the_terminal() {
        let (url, _file) = database();
        let odd = "a\u{1b}[2J\u{9b}1m\u{202e}\r\n";
        refuse::<Sqlite>(&url, odd, &[odd]).await;

        let (table, json) = (run(&url, &["list"]).await.1, run(&url, &["list", "--json"]).await.1);

        assert!(!format!("{table}{json}").contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']));
        assert_eq!(table.lines().count(), 2, "{table}");
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["key"], odd);
    }

    #[tokio::test]
    async fn a_missing_file_or_table_is_an_error_and_is_not_created() {
        let (url, file) = database();
        let (code, _, error) = run(&url, &["list"]).await;
        assert!(code == 1 && error.contains("no such table"), "{error}");

        let path = file.path().to_owned();
        drop(file);
        assert_eq!((run(&url, &["list"]).await.0, path.exists()), (1, false));
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_drop_spares_what_is_refused_while_its_question_waits() {
        let (url, _file) = database();
        refuse::<Sqlite>(&url, "nowhere", &["early"]).await;
        // `script` gives the command a terminal.
        let mut terminal = Command::new("script");
        terminal.args(["-qec", &format!("'{PROGRAM}' outbox drop"), "/dev/null"]);
        terminal.env("DATABASE_URL", &url).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut terminal = terminal.spawn().unwrap();
        let mut question = *b"Delete 1 refused message for good?";
        terminal.stdout.as_mut().unwrap().read_exact(&mut question).unwrap();
        assert_eq!(&question, b"Delete 1 refused message for good?");

        let outbox = refuse::<Sqlite>(&url, "nowhere", &["late"]).await;
        terminal.stdin.as_mut().unwrap().write_all(b"y\n").unwrap();

        assert!(terminal.wait().unwrap().success());
        let left = refused(&outbox).await;
        assert_eq!(left.iter().map(|one| one.message.id()).collect::<Vec<_>>(), [Some("late")]);
    }
}
