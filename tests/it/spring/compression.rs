use rabbit_listener::RetryPolicy;

use super::{Work, deflate, encoded, gzip, obey};
use crate::support::ms;

#[tokio::test]
async fn layers_of_compression_are_all_undone() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    let body = gzip(deflate(gzip(b"gr\xfc\xdfe")));
    work.publish(body, encoded("gzip, deflate, gzip, ISO-8859-1")).await;
    assert_eq!(work.seen.at_least(1).await, ["grüße"]);
}

#[tokio::test]
async fn a_colon_after_the_format_is_read_like_a_comma() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    work.publish(gzip("grüße"), encoded("gzip:UTF-8")).await;
    assert_eq!(work.seen.at_least(1).await, ["grüße"]);
}

#[tokio::test]
async fn corrupt_compression_is_parked_as_it_came() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    let text = "some text that is long enough to be cut in the middle";
    let cut = |bytes: Vec<u8>, lost: usize| bytes[..bytes.len() - lost].to_vec();
    let mut bad_checksum = gzip(text);
    *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    for (case, body, encoding, format) in [
        ("not compressed", text.into(), "gzip, UTF-8", "gzip"),
        ("empty", Vec::new(), "gzip", "gzip"),
        ("cut short", cut(gzip(text), 20), "gzip", "gzip"),
        ("a bad checksum", bad_checksum, "gzip", "gzip"),
        ("the other format", gzip(text), "deflate", "deflate"),
        ("a bad inner layer", gzip(text), "gzip, deflate", "deflate"),
        ("cut short", cut(deflate(text), 20), "deflate", "deflate"),
        ("without its checksum", cut(deflate(text), 4), "deflate", "deflate"),
        ("empty", Vec::new(), "deflate", "deflate"),
    ] {
        eprintln!("{encoding}: {case}");
        let reason = work.reason_for_parking(&body, encoded(encoding)).await;
        assert!(reason.contains(&format!("not valid {format}")), "{reason}");
    }
    work.assert_untouched().await;
}

#[tokio::test]
async fn a_body_of_exactly_the_limit_passes_and_one_byte_more_is_parked() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder().max_decompressed_size(1000)).await;
    let reason = work.reason_for_parking(&deflate("x".repeat(1001)), encoded("deflate")).await;
    assert!(reason.contains("limit of 1000 bytes"), "{reason}");
    work.publish(deflate("x".repeat(1000)), encoded("deflate")).await;
    assert_eq!(work.seen.at_least(1).await, ["x".repeat(1000)]);
}

#[tokio::test]
async fn all_layers_count_against_one_limit() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder().max_decompressed_size(1000)).await;
    let body = gzip(gzip("x".repeat(1000)));
    let reason = work.reason_for_parking(&body, encoded("gzip, gzip")).await;
    assert!(reason.contains("limit of 1000 bytes"), "{reason}");
}

#[tokio::test]
async fn a_compressed_message_stays_compressed_through_a_delay_and_parking() {
    let work = Work::new().await;
    let builder = work.builder().retry(RetryPolicy::no_retries().delayed([ms(20)]));
    let _container = builder.state(work.seen.clone()).handler(obey).start().await.unwrap();
    assert_eq!(work.reason_for_parking(&gzip("always"), encoded("gzip, UTF-8")).await, "no");
    assert_eq!(work.seen.all(), ["always", "always"]);
}
