//! A stop waits for calls, and for nothing that keeps arriving.

use harness::{eventually, json};
use rabbit_listener::{Destination, Exhausted, Queue, RetryPolicy};

use crate::container::script::*;

#[tokio::test]
async fn a_stop_ends_at_once_while_rejected_messages_keep_coming_back() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let back_to_q = json!({
        "x-queue-type": "quorum",
        "x-message-ttl": 20,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "q",
    });
    rabbit.declare("wait", back_to_q).await;
    let queue = Queue::quorum("q").dead_letter_to(Destination::queue("wait"));
    fill(&rabbit, &broker, queue.clone(), numbered("fail", 0..10)).await;
    let retry = RetryPolicy::no_retries().then(Exhausted::Reject);
    let container = script.on(&broker, queue).retry(retry).start().await.unwrap();
    // Each lap adds to a message's count of returns, and a worker may park one whose count is high.
    eventually("they have gone round many times", || async {
        proxy.sent("basic.reject").len() >= 10 * 13 || rabbit.ready("q.dlq").await > 0
    })
    .await;

    assert_eq!(stop_promptly(&container).await.abandoned, 0);
}
