//! Decompression in a process whose memory the kernel limits.

use std::process::Command;

use harness::{Child, PATIENCE, within};

use super::{Work, encoded, gzip, header};
use crate::support::example;

const MIB: usize = 1 << 20;

/// Starts a worker that cannot allocate more than `cap` MiB.
fn capped_worker(work: &Work, cap: usize, arguments: &[&str]) -> Child {
    let script = format!(r#"ulimit -c 0 && ulimit -d {} && exec "$@""#, cap * 1024);
    Child::spawn(
        Command::new("sh")
            .args(["-c", &script, "sh"])
            .arg(example("decompressing_worker").get_program())
            .arg(work.rabbit.url())
            .args(arguments),
    )
}

/// Gzip members can follow one another, which makes a big one cheap to build.
fn zeros(mebibytes: usize) -> Vec<u8> {
    gzip(vec![0; MIB]).repeat(mebibytes)
}

#[tokio::test]
async fn a_gibibyte_bomb_is_parked_by_a_worker_that_is_capped_at_a_quarter_of_it() {
    let (work, bomb) = (Work::new().await, zeros(1024));
    work.publish(&bomb, encoded("gzip")).await;
    work.rabbit.publish("work", "next").await;

    let mut worker = capped_worker(&work, 256, &["single"]);
    assert_eq!(worker.line().await.as_deref(), Some("4"));
    let parked = work.rabbit.receive("work.dlq").await;
    assert!(parked.data == bomb, "the parked body is the original");
    let reason = header(&parked, "x-exception-message").as_long_string().unwrap().to_string();
    assert!(reason.contains(&format!("limit of {} bytes", 64 * MIB)), "{reason}");
}

#[tokio::test]
async fn the_cap_binds_a_worker_whose_limit_is_lifted() {
    let work = Work::new().await;
    work.publish(zeros(40), encoded("gzip")).await;
    let mut worker = capped_worker(&work, 32, &["single", &usize::MAX.to_string()]);
    // A failed allocation ends the process, unless the reader reports it as an error.
    let parked = async { header(&work.rabbit.receive("work.dlq").await, "x-exception-message") };
    let ended = async {
        tokio::select! {
            line = worker.line() => assert_eq!(line, None),
            reason = parked => assert!(reason.as_long_string().unwrap().to_string().contains("memory")),
        }
    };
    within(PATIENCE, ended).await;
}

#[tokio::test]
async fn many_bodies_just_under_the_limit_are_not_held_decompressed_at_once() {
    const COUNT: usize = 50;
    let body = zeros(1);
    for way in ["keyed", "batch"] {
        let work = Work::new().await;
        let messages = std::iter::repeat_n((&body, encoded("gzip")), COUNT);
        work.rabbit.publish_many_with("", "work", messages).await;

        let mut worker = capped_worker(&work, 32, &[way, &(MIB + 1).to_string()]);
        for _ in 0..COUNT {
            assert_eq!(worker.line().await, Some(MIB.to_string()), "{way}");
        }
    }
}
