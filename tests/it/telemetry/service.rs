//! `examples/service.rs`, run as an operator would run it.

use harness::{Child, Rabbit, eventually};
use serde_json::Value;

use super::sample;
use crate::support::example;

async fn get(url: String) -> (u16, String) {
    let call = move || {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(harness::PATIENCE)).build().new_agent();
        let mut response = agent.get(url).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    };
    tokio::task::spawn_blocking(call).await.unwrap()
}

#[tokio::test]
async fn the_example_service_serves_health_and_metrics_and_stops_cleanly_on_sigterm() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let mut service = Child::spawn(
        example("service")
            .env("AMQP_URL", proxy.url())
            .env("RUST_LOG", "info")
            .env("SERVICE__HTTP", "127.0.0.1:0")
            .env("SERVICE__BROKER__CONNECT_TIMEOUT", "30s")
            .env("SERVICE__ORDERS__CONSUMERS", "3"),
    );
    let line = service.line_containing("listening on").await;
    let root = line.split(' ').next_back().unwrap();
    let fetch = |path| get(format!("{root}/{path}"));

    let (status, body) = fetch("healthz").await;
    let health: Value = serde_json::from_str(&body).unwrap();
    assert_eq!((status, &health["queues"][0]["state"]), (200, &"consuming".into()));
    assert_eq!(health["name"], "shipping", "from the file");
    assert_eq!(health["queues"][0]["workers"], 3, "from the environment");

    rabbit.publish_many("orders", [r#"{"id":1,"quantity":2}"#, r#"{"id":2,"quantity":0}"#]).await;
    for outcome in ["acked", "parked"] {
        let series = format!(r#"outcomes_total{{queue="orders",outcome="{outcome}"}}"#);
        eventually(&series, || async { sample(&fetch("metrics").await.1, &series) == Some(1.0) })
            .await;
    }

    proxy.refuse_new();
    proxy.cut();
    eventually("it is not ready", || async { fetch("healthz").await.0 == 503 }).await;
    proxy.accept_new();
    eventually("it is ready again", || async { fetch("healthz").await.0 == 200 }).await;

    service.terminate();
    assert!(service.line_containing("stopped").await.contains("clean=true"));
    assert!(service.wait().await.success());
    assert_eq!(rabbit.consumers("orders").await, 0);
}
