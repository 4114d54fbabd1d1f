//! What shows only in a process of its own: signals, and what is left after a stop.

use harness::{Child, Rabbit};

use super::script::*;
use crate::support::example;

#[cfg(unix)]
#[tokio::test]
async fn a_signal_lets_the_running_call_finish_and_its_ack_arrive() {
    for signal in ["TERM", "INT"] {
        let rabbit = Rabbit::shared().await;
        rabbit.declare_classic("legacy-greetings").await;
        let mut child = Child::spawn(example("greeter").env("AMQP_URL", rabbit.url()));
        child.line_containing("hello, world").await;
        rabbit.publish("legacy-greetings", "").await;
        let parked = rabbit.receive("legacy-greetings.dlq").await;
        assert_eq!(text_header(&parked, "x-exception-message"), "no name");

        rabbit.publish_many("greetings", ["latecomer", "next"]).await;
        child.line_containing("waiting for the stop").await;
        child.signal(signal);
        assert_eq!(child.remaining_lines().await, ["hello, latecomer"]);
        assert!(child.wait().await.success());
        assert_eq!(left(&rabbit, "greetings").await, 1);
        assert_eq!(rabbit.drain_text("greetings").await, ["next"]);
    }
}

/// The worker counts its threads and sockets in `/proc`.
#[cfg(target_os = "linux")]
mod leftovers {
    use super::*;

    async fn nothing_is_left(ending: &str, half_open: bool) {
        let rabbit = Rabbit::shared().await;
        let proxy = rabbit.proxy();
        rabbit.declare_classic("q.dlq").await;
        let mut child = Child::spawn(example("leftovers").arg(ending).env("AMQP_URL", proxy.url()));
        child.line_containing("started").await;
        // A recovery must leave nothing behind either.
        proxy.cut();
        let busy = child.line_containing("busy").await;
        assert!(!busy.contains(" 0 "), "{busy}");
        if half_open {
            proxy.stall();
        }
        child.terminate();
        assert_eq!(child.line_containing("left").await, "left: 0 tasks, 0 threads, 0 sockets");
    }

    #[tokio::test]
    async fn nothing_of_a_stopped_container_is_left() {
        nothing_is_left("stop", false).await;
    }

    #[tokio::test]
    async fn nothing_is_left_of_handles_that_were_closed() {
        nothing_is_left("close", false).await;
    }

    #[tokio::test]
    async fn nothing_is_left_of_handles_that_were_dropped() {
        nothing_is_left("drop", false).await;
    }

    #[tokio::test]
    async fn nothing_is_left_of_handles_that_were_dropped_on_half_open_sockets() {
        nothing_is_left("drop", true).await;
    }
}
