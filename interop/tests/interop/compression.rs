use rabbit_listener::Message;
use serde_json::json;

use crate::peer::{Order, Peers, order};

#[tokio::test]
async fn what_spring_compresses_is_decoded_unasked() {
    let peers = Peers::new().await;
    let mut inbox = peers.inbox("rust").await;
    for formats in [&["gzip"][..], &["deflate"], &["deflate", "gzip"]] {
        peers.spring_sends("grüße", json!({"compress": formats, "charset": "UTF-16"})).await;
        assert_eq!(inbox.next().await.to_text().unwrap(), "grüße", "{formats:?}");

        peers.spring_sends(("Order", order(1)), json!({"compress": formats, "json": true})).await;
        assert_eq!(inbox.next().await.to_json::<Order>().unwrap(), order(1), "{formats:?}");

        peers.spring_sends(("byte[]", [0, 255]), json!({"compress": formats})).await;
        let delivery = inbox.next().await;
        assert_eq!((delivery.body(), delivery.content_encoding()), (&[0, 255][..], None));
    }
}

#[tokio::test]
async fn our_gzip_is_marked_as_spring_marks_its_own() {
    let peers = Peers::new().await;
    peers.spring_sends("hello", json!({"compress": ["gzip"]})).await;
    let theirs = peers.rabbit.receive("rust").await.properties;
    let theirs = theirs.content_encoding().as_ref().map(|encoding| encoding.as_str());
    assert_eq!(theirs, Some("gzip, UTF-8"));
    assert_eq!(Message::text("hello").gzip().content_encoding(), theirs);
}

#[tokio::test]
async fn both_of_springs_decompressors_read_our_gzip() {
    let peers = Peers::new().await;
    for decompressor in ["gzip", "delegating"] {
        let options = json!({"decompress": decompressor});
        let text = peers.spring_reads(Message::text("grüße").gzip(), options.clone()).await;
        assert_eq!(text["payload"], "grüße");
        let bytes = peers.spring_reads(Message::bytes(vec![0, 255]).gzip(), options).await;
        assert_eq!(bytes["payload"], json!(["byte[]", [0, 255]]));
    }
}

#[tokio::test]
async fn a_compressed_request_gets_springs_compressed_reply_decoded() {
    let peers = Peers::new().await;
    peers.spring("listen", json!("Compressing")).await;
    assert_eq!(peers.ask_spring(Message::text("ü").gzip()).await.to_text().unwrap(), "üü");
}

#[tokio::test]
async fn a_body_past_the_limit_is_parked_as_spring_compressed_it() {
    let peers = Peers::new().await;
    peers.rabbit.declare_classic("rust.dlq").await;
    let builder = peers.builder().max_decompressed_size(1000);
    let _container = builder.handler(async || {}).start().await.unwrap();
    peers.spring_sends("x".repeat(1001), json!({"compress": ["gzip"]})).await;

    let parked = peers.spring("receive", json!({"from": "rust.dlq", "decompress": "gzip"})).await;
    assert_eq!(parked["payload"], "x".repeat(1001));
    let reason = parked["headers"]["x-exception-message"].as_str().unwrap();
    assert!(reason.contains("limit of 1000 bytes"), "{reason}");
}

#[tokio::test]
async fn a_zip_body_stays_as_it_came_and_is_not_taken_for_text() {
    let peers = Peers::new().await;
    peers.spring_sends("hello", json!({"compress": ["zip"]})).await;
    let delivery = peers.inbox("rust").await.next().await;
    assert!(delivery.body().starts_with(b"PK"));
    let error = delivery.to_text().unwrap_err().to_string();
    assert!(error.contains("zip"), "{error}");
}
