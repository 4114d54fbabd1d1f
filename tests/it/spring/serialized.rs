use harness::lapin::BasicProperties;
use rabbit_listener::{Json, State};

use super::Work;
use crate::support::{Seen, record};

/// The string "hi", as `ObjectOutputStream` writes it.
const SERIALIZED: &[u8] = b"\xac\xed\0\x05t\0\x02hi";

fn java_object() -> BasicProperties {
    BasicProperties::default().with_content_type("application/x-java-serialized-object".into())
}

#[tokio::test]
async fn a_java_serialized_body_reaches_a_bytes_listener_unchanged() {
    let (work, seen) = (Work::new().await, Seen::new());
    let builder = work.builder().state(seen.clone());
    let _container = builder.handler(record::<Vec<u8>>).start().await.unwrap();
    work.publish(SERIALIZED, java_object()).await;
    assert_eq!(seen.at_least(1).await, [SERIALIZED]);
}

#[tokio::test]
async fn a_java_serialized_body_is_not_text_even_in_a_charset_that_takes_any_bytes() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    let properties = java_object().with_content_encoding("ISO-8859-1".into());
    let reason = work.reason_for_parking(SERIALIZED, properties).await;
    assert!(reason.contains("Java-serialized"), "{reason}");
    work.assert_untouched().await;
}

#[tokio::test]
async fn a_java_serialized_body_is_parked_by_a_json_listener_with_the_remedy() {
    let work = Work::new().await;
    let listener =
        async |State(seen): State<Seen<String>>, Json(text): Json<String>| seen.push(text);
    let _container =
        work.builder().state(work.seen.clone()).handler(listener).start().await.unwrap();
    let reason = work.reason_for_parking(SERIALIZED, java_object()).await;
    assert!(reason.contains("Java-serialized") && reason.contains("use JSON"), "{reason}");
    assert_eq!(work.seen.len(), 0);
}
