use super::{Work, batch, framed, gzip};

#[tokio::test]
async fn a_badly_framed_batch_is_parked_whole_and_none_of_it_is_handled() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    let good = framed(&["one", "two"]);
    let negative_length = [&good[..], &(-1_i32).to_be_bytes(), b"x"].concat();
    let overlong_length = [&good[..], &i32::MAX.to_be_bytes(), b"x"].concat();
    let stray_bytes = [&good[..], b"\0\0"].concat();
    let cut_short = good[..good.len() - 1].to_vec();
    for body in [negative_length, overlong_length, stray_bytes, cut_short, Vec::new()] {
        let reason = work.reason_for_parking(&body, batch("batch-1")).await;
        assert!(reason.contains("badly framed"), "{reason}");
    }
    work.assert_untouched().await;
}

#[tokio::test]
async fn bad_framing_inside_compression_is_parked_still_compressed() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    let properties = batch("batch-1").with_content_encoding("gzip, UTF-8".into());
    let reason = work.reason_for_parking(&gzip(b"\0\0\0\x09short"), properties).await;
    assert!(reason.contains("badly framed"), "{reason}");
}

#[tokio::test]
async fn a_small_body_of_a_million_empty_fragments_is_parked() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    let properties = batch("batch-1").with_content_encoding("gzip".into());
    let body = gzip(vec![0; 40_000]).repeat(100);
    let reason = work.reason_for_parking(&body, properties).await;
    assert!(reason.contains("more than 65536 fragments"), "{reason}");
    work.assert_untouched().await;
}

#[tokio::test]
async fn an_empty_fragment_is_a_message() {
    let work = Work::new().await;
    let _container = work.record_text(work.builder()).await;
    work.publish(framed(&["", "two", ""]), batch("batch-1")).await;
    assert_eq!(work.seen.at_least(3).await, ["", "two", ""]);
}
