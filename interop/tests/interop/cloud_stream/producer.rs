//! Configures and drives `Producer.java`.

use std::time::Duration;

use harness::{Child, PATIENCE, Rabbit, within};
use rabbit_listener::{Broker, BrokerSettings};

use crate::java;

/// The consumer group whose queues Spring declares.
pub(super) const GROUP: &str = "billing";

/// On a busy machine, Spring Boot takes longer to start than `Child::line` waits.
const START_LIMIT: Duration = Duration::from_secs(120);

pub(super) struct Producer(Child);

impl Producer {
    /// Returns once Spring has declared each destination, with its count of partitions.
    pub(super) async fn start(rabbit: &Rabbit, log: &str, destinations: &[(&str, u16)]) -> Self {
        let bindings: Vec<_> = destinations.iter().map(|(name, _)| binding(name)).collect();
        let mut properties = vec![
            format!("spring.rabbitmq.addresses={}", rabbit.url()),
            // Otherwise a binding declares nothing until its first message.
            format!("spring.cloud.stream.output-bindings={}", bindings.join(";")),
        ];
        for (binding, (name, count)) in bindings.iter().zip(destinations) {
            let common = format!("spring.cloud.stream.bindings.{binding}");
            let binder = format!("spring.cloud.stream.rabbit.bindings.{binding}");
            properties.extend([
                format!("{common}.destination={name}"),
                format!("{common}.producer.partition-key-expression=headers['key']"),
                format!("{common}.producer.partition-count={count}"),
                format!("{common}.producer.required-groups={GROUP}"),
                format!("{binder}.producer.quorum.enabled=true"),
                format!("{binder}.producer.single-active-consumer=true"),
            ]);
        }
        let mut command = java::command("cloud-stream", "interop.Producer", log);
        let mut java = Child::spawn(command.args(properties.iter().map(|it| format!("--{it}"))));
        within(START_LIMIT, async {
            while !java.lines_so_far().iter().any(|line| line == "started") {
                assert_eq!(java.status(), None, "Spring has exited; see {log}.log");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        })
        .await;
        Self(java)
    }

    /// Spring sends in the order of these calls, which do not wait for it.
    pub(super) fn send(&mut self, destination: &str, key: &str, body: &str) {
        self.0.write_line(&format!("{}\t{key}\t{body}", binding(destination)));
    }
}

fn binding(destination: &str) -> String {
    format!("to-{destination}")
}

pub(super) async fn connect(rabbit: &Rabbit) -> Broker {
    let mut settings = BrokerSettings::from(rabbit.url());
    settings.connect_timeout = PATIENCE;
    Broker::connect(settings).await.unwrap()
}
