//! `rabbit-listener check`. A test of a finding shows the harm, runs the printed cure, and shows
//! that the harm is gone.

mod clean;
mod companions;
mod loss;
mod order;
mod partitions;
mod permissions;
mod policies;
mod reaching;

use std::process::Command;

use harness::{Rabbit, json, throughout};
use serde_json::Value;

use crate::{
    failures::{command::output, until_ready},
    support::ms,
};

fn command(rabbit: &Rabbit, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rabbit-listener"));
    command.env("AMQP_URL", rabbit.url()).env("MANAGEMENT_URL", rabbit.node().management_url());
    command.arg("check").args(arguments);
    command
}

/// Each risk, as in `orders lose expires`.
async fn risks(rabbit: &Rabbit, arguments: &[&str]) -> Vec<String> {
    let (code, report, error) = output(command(rabbit, &[&["--json"], arguments].concat())).await;
    assert!(code < 2, "{report}{error}");
    let report: Value = serde_json::from_str(&report).unwrap();
    let risks = report["risks"].as_array().unwrap();
    assert_eq!((code, &report["unchecked"]), (i32::from(!risks.is_empty()), &json!([])));
    let words =
        |risk: &Value| ["queue", "harm", "risk"].map(|it| risk[it].as_str().unwrap()).join(" ");
    risks.iter().map(words).collect()
}

/// Expects just these risks, runs the commands that are printed for them, and expects none.
async fn cure(rabbit: &Rabbit, arguments: &[&str], expected: &[&str]) {
    assert_eq!(risks(rabbit, arguments).await, expected);
    run_printed(rabbit, &output(command(rabbit, arguments)).await.1).await;
    assert_eq!(risks(rabbit, arguments).await, [""; 0]);
}

/// Has a real shell read each command, and gives the words to the broker's own `rabbitmqctl`.
async fn run_printed(rabbit: &Rabbit, report: &str) {
    const RECORD: &str =
        r#"rabbitmqctl() { printf '%s\0' "$@"; [ "$1" != import_definitions ] || cat; }"#;
    for line in report.lines().filter_map(|line| line.strip_prefix("    ")) {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{RECORD}; {line}")]);
        let (code, words, error) = output(shell).await;
        assert_eq!((code, &*error), (0, ""), "{line}");
        match words.split_terminator('\0').collect::<Vec<_>>()[..] {
            // The harness cannot feed its stdin. The API has the same importer.
            ["import_definitions", definitions] => {
                let definitions = serde_json::from_str(definitions).unwrap();
                rabbit.node().api("POST", "definitions", definitions).await;
            }
            ref words => drop(rabbit.node().ctl(words).await),
        }
    }
}

/// A quorum queue with no risk of its own, and these arguments besides.
async fn declare(rabbit: &Rabbit, queue: &str, arguments: Value) {
    let mut all = json!({
        "x-queue-type": "quorum",
        "x-delivery-limit": i32::MAX,
        "x-consumer-disconnected-timeout": 1000,
    });
    all.as_object_mut().unwrap().extend(arguments.as_object().unwrap().clone());
    all.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    rabbit.declare(queue, all).await;
}

/// For several times as long as the times to live in these tests.
async fn stays_ready(rabbit: &Rabbit, queue: &str, count: usize) {
    until_ready(rabbit, queue, count).await;
    let what = format!("{count} messages stay in {queue}");
    throughout(ms(600), &what, || async { rabbit.ready(queue).await as usize == count }).await;
}

async fn bodies(rabbit: &Rabbit, queue: &str, count: usize) -> Vec<String> {
    until_ready(rabbit, queue, count).await;
    rabbit.drain_text(queue).await
}
