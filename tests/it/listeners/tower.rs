use ::tower::{BoxError, ServiceBuilder};
use rabbit_listener::{Delivery, TowerListener, testing};

use super::*;
use crate::support::ms;

async fn double(delivery: Delivery) -> Result<Json<u64>, BoxError> {
    let number = delivery.to_json()?;
    tokio::time::sleep(ms(number)).await;
    Ok(Json(2 * number))
}

async fn through_a_timeout(body: &str) -> Report {
    let service = ServiceBuilder::new().timeout(ms(100)).service_fn(double);
    deliver(testing::builder().listener(TowerListener(service)), asking(Message::text(body))).await
}

#[tokio::test(start_paused = true)]
async fn a_services_response_is_the_reply() {
    assert_eq!(reply_text(through_a_timeout("21").await), "42");
}

#[tokio::test(start_paused = true)]
async fn a_layers_error_is_retried_and_a_decoding_error_is_not() {
    assert_parked(&through_a_timeout("500").await, 4, "timed out");
    assert_parked(&through_a_timeout("{").await, 1, "JSON");
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_until_the_service_is_ready() {
    let service = ServiceBuilder::new().concurrency_limit(1).service_fn(double);
    let container =
        TestContainer::new(testing::builder().listener(TowerListener(service))).unwrap();
    let call = || container.deliver(asking(Message::text("100")));
    let (first, second) = tokio::join!(call(), call());
    assert_eq!((first.elapsed, second.elapsed, second.attempts), (ms(100), ms(200), 1));
}
