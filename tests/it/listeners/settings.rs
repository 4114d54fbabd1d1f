use config::{Config, ConfigError, Environment, File, FileFormat};
use harness::json;
use rabbit_listener::{
    AckMode, BrokerSettings, CircuitBreaker, ContainerSettings, Destination, Exhausted, RateLimit,
    RetryPolicy, testing,
};
use serde::Deserialize;

use super::*;
use crate::support::{connect, ms};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct App {
    broker: BrokerSettings,
    orders: ContainerSettings,
}

const TOML: &str = r#"
    [broker]
    urls = ["amqp://127.0.0.1:1", "amqp://127.0.0.1:2"]
    heartbeat = "30s"
    shuffle = false

    [orders]
    queues = ["eu", "us"]
    consumers = "2-8"
    in_flight = 16
    prefetch = 100
    ack_mode = "manual"
    call_timeout = "1m 30s"
    reply_to = "results/done"
    expedite = true
    consumer_priority = -1
    max_decompressed_size = "1 MiB"
    retry = { in_process = ["250ms"], delayed = ["5s", "1m"], then = "park:failed" }
    circuit_breaker.failures = 9
    rate_limit = "600/min"
"#;

#[track_caller]
fn assert_as_in_the_toml(App { broker, orders }: App) {
    assert_eq!((broker.urls.len(), broker.heartbeat, broker.shuffle), (2, ms(30_000), false));
    let mut expected = ContainerSettings::default();
    expected.queues = vec!["eu".into(), "us".into()];
    expected.consumers = 2..=8;
    expected.in_flight = 16;
    expected.prefetch = Some(100);
    expected.ack_mode = AckMode::Manual;
    expected.call_timeout = Some(ms(90_000));
    expected.reply_to = Some(Destination::exchange("results", "done"));
    expected.expedite = true;
    expected.consumer_priority = -1;
    expected.max_decompressed_size = 1 << 20;
    expected.retry = RetryPolicy::no_retries()
        .in_process([ms(250)])
        .delayed([ms(5000), ms(60_000)])
        .then(Exhausted::ParkIn(Destination::queue("failed")));
    expected.circuit_breaker = Some(CircuitBreaker::new(9, ms(2000)));
    expected.rate_limit = Some(RateLimit::new(600, ms(60_000)));
    assert_eq!(orders, expected);
}

/// Loads `file` with `variables` over it, which are given by their dotted keys.
fn layered(file: &str, variables: &[(&str, &str)]) -> Result<App, ConfigError> {
    let variable = |&(key, value): &(&str, &str)| {
        (format!("APP__{}", key.replace('.', "__").to_uppercase()), value.to_owned())
    };
    let environment = Environment::with_prefix("APP").separator("__");
    Config::builder()
        .add_source(File::from_str(file, FileFormat::Toml))
        .add_source(environment.source(Some(variables.iter().map(variable).collect())))
        .build()?
        .try_deserialize()
}

#[test]
fn settings_load_from_toml() {
    assert_as_in_the_toml(toml::from_str(TOML).unwrap());
    assert_as_in_the_toml(layered(TOML, &[]).unwrap());
}

#[test]
fn settings_load_from_json() {
    let json = serde_json::to_string(&toml::from_str::<toml::Value>(TOML).unwrap()).unwrap();
    assert_as_in_the_toml(serde_json::from_str(&json).unwrap());
}

#[test]
fn settings_load_from_environment_variables_that_are_all_text() {
    let variables = [
        ("broker.url", "amqp://127.0.0.1:1, amqp://127.0.0.1:2"),
        ("broker.heartbeat", "30 s"),
        ("broker.shuffle", "False"),
        ("orders.queues", "eu, us"),
        ("orders.consumers", "2 - 8"),
        ("orders.in_flight", "16"),
        ("orders.prefetch", "100\r"),
        ("orders.ack_mode", "MANUAL"),
        ("orders.call_timeout", "90s"),
        ("orders.reply_to", "results/done"),
        ("orders.expedite", "1"),
        ("orders.consumer_priority", "-1"),
        ("orders.max_decompressed_size", "1048576"),
        ("orders.retry.in_process", "250ms"),
        ("orders.retry.delayed", "5s,1m"),
        ("orders.retry.then", "park:failed"),
        ("orders.circuit_breaker.failures", "9"),
        ("orders.rate_limit", "600 / minute"),
    ];
    assert_as_in_the_toml(layered("", &variables).unwrap());
}

#[test]
fn a_variable_overrides_the_file_and_an_empty_one_unsets() {
    let variables = [("orders.consumers", "4"), ("orders.prefetch", ""), ("orders.queues", "")];
    let orders = layered(TOML, &variables).unwrap().orders;
    assert_eq!((orders.consumers, orders.prefetch, orders.in_flight), (4..=4, None, 16));
    assert!(orders.queues.is_empty());
}

#[test]
fn the_circuit_breaker_can_be_turned_off() {
    for app in [
        layered("orders.circuit_breaker = false", &[]),
        layered("", &[("orders.circuit_breaker", "off")]),
    ] {
        assert_eq!(app.unwrap().orders.circuit_breaker, Some(CircuitBreaker::off()));
    }
}

#[test]
fn what_is_left_out_or_null_has_its_default() {
    for orders in [json!({}), json!({ "prefetch": null, "circuit_breaker": null, "name": null })] {
        let orders: ContainerSettings = serde_json::from_value(orders).unwrap();
        assert_eq!(orders, ContainerSettings::default());
    }
}

#[test]
fn an_unknown_key_or_a_bad_value_gets_an_error_that_names_the_key_in_every_format() {
    let mistakes = [
        ("orders.prefech", "10"),
        ("orders.retry.delays", "5s"),
        ("orders.circuit_breaker.threshold", "5"),
        ("broker.hartbeat", "5s"),
        ("broker.tls.ca", "ca.pem"),
        ("orders.prefetch", "70000"),
        ("orders.in_flight", "-1"),
        ("orders.consumers", "2 to 8"),
        ("orders.call_timeout", "30"),
        ("orders.ack_mode", "none"),
        ("orders.expedite", "maybe"),
        ("orders.max_decompressed_size", "big"),
        ("orders.retry.delayed", "5s, soon"),
        ("orders.retry.then", "requeue"),
        ("orders.circuit_breaker.probe_every", "often"),
        ("broker.heartbeat", "15"),
        ("broker.tls.external_auth", "sure"),
    ];
    let mut unnamed = Vec::new();
    for (key, value) in mistakes {
        let toml = format!("{key} = {value:?}");
        let json = key.rsplit('.').fold(json!(value), |inner, name| json!({ name: inner }));
        let errors = [
            toml::from_str::<App>(&toml).unwrap_err().to_string(),
            // By itself, serde_json gives only the line and column of a bad value.
            serde_path_to_error::deserialize::<_, App>(json).unwrap_err().to_string(),
            layered("", &[(key, value)]).unwrap_err().to_string(),
        ];
        let name = key.rsplit('.').next().unwrap();
        unnamed.extend(errors.into_iter().filter(|error| !error.contains(name)));
    }
    assert!(unnamed.is_empty(), "{unnamed:#?}");
}

#[test]
fn an_impossible_combination_gets_an_error_that_names_its_keys() {
    let cases = [
        ("consumers = '8-2'", &["`consumers`"][..]),
        ("consumers = 0", &["`consumers`"]),
        ("in_flight = 0", &["`in_flight`"]),
        ("prefetch = 0", &["`prefetch`"]),
        ("in_flight = 20\nprefetch = 10", &["`in_flight`", "`prefetch`"]),
        ("exclusive = true\nconsumers = 2", &["`exclusive`", "`consumers`"]),
        ("ack_mode = 'on-receipt'\nretry.delayed = '5s'", &["`ack_mode`", "`retry.delayed`"]),
        ("call_timeout = '0s'", &["`call_timeout`"]),
        ("retry.then = 'park:jobs'", &["`retry.then`"]),
        ("circuit_breaker.failures = 0", &["`circuit_breaker.failures`"]),
        ("queues = 'jobs'", &["\"jobs\"", "twice"]),
    ];
    for (toml, names) in cases {
        let builder = testing::builder().settings(toml::from_str(toml).unwrap());
        assert_refused(builder.queue(QUEUE).handler(async || ()), names);
    }
}

#[tokio::test]
async fn loaded_settings_reach_the_broker() {
    let (rabbit, _broker) = with_queue(0..0).await;
    let variables = [
        ("broker.url", &*rabbit.url()),
        ("broker.heartbeat", "20s"),
        ("orders.name", "shop"),
        ("orders.queues", QUEUE),
        ("orders.consumers", "3"),
        ("orders.consumer_priority", "7"),
    ];
    let App { broker, orders } = layered("", &variables).unwrap();
    let _container = Probe::new().start(builder(&connect(broker).await).settings(orders)).await;
    let consumers = rabbit.list_consumers().await;
    assert_eq!(consumers.iter().map(|consumer| consumer.priority).collect::<Vec<_>>(), [7; 3]);
    let connections = rabbit.list_connections().await;
    assert!(connections.iter().any(|open| open.name.contains("shop") && open.heartbeat == 20));
}
