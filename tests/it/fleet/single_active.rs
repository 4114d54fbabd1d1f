//! A single active consumer moves only when it must, and the next one goes on where it stopped.

use harness::{Cluster, Fields, json};
use rabbit_listener::{
    Broker, BrokerSettings, Delivery, Failure, ListenerContainer, MessageListener, Queue,
    async_trait,
};

use super::{audit::*, slow_stretch};
use crate::{
    container::script::*,
    support::{Seen, builder, connect, ms, setup},
};

/// `queue` may be a bare name, which leaves the listener to find out what kind it has.
async fn stays_with_the_first_container(kind: &str, queue: Queue) {
    let ((rabbit, proxy, broker), bodies) = (proxied().await, slow_stretch());
    rabbit.declare("q", json!({ "x-queue-type": kind, "x-single-active-consumer": true })).await;
    let (active, standby) = (Script::new(), Script::new());
    let _active = active.start(&broker, queue.clone()).await;
    let _standby = standby.start(&broker, queue).await;

    rabbit.publish_many("q", &bodies).await;

    let handled = || [active.handled.all(), standby.handled.all()].concat();
    until_all_handled(&rabbit, &bodies, handled).await;
    assert_eq!(standby.calls.len(), 0, "the standby was called");
    assert_in_order(&bodies, &handled());
    let on_q = |fields: &&Fields| matches!(fields, Fields::Consume { queue, .. } if queue == "q");
    let subscriptions = sent(&proxy, "basic.consume").iter().filter(on_q).count();
    assert_eq!(subscriptions, 2, "each container subscribes once");
}

#[tokio::test]
async fn a_classic_queue_stays_with_its_active_consumer_at_any_pace() {
    stays_with_the_first_container("classic", Queue::classic("q").single_active_consumer()).await;
}

#[tokio::test]
async fn a_quorum_queue_stays_with_its_active_consumer_at_any_pace() {
    stays_with_the_first_container("quorum", Queue::quorum("q").single_active_consumer()).await;
}

#[tokio::test]
async fn a_queue_known_only_by_name_stays_with_its_active_consumer_at_any_pace() {
    stays_with_the_first_container("quorum", "q".into()).await;
}

/// Notes the start and the end of each call in a journal that all replicas share.
struct Journalled {
    script: Script,
    journal: Seen<String>,
}

#[async_trait]
impl MessageListener for Journalled {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let body = delivery.to_text()?.into_owned();
        self.journal.push(body.clone());
        let outcome = self.script.on_message(delivery).await;
        self.journal.push(body);
        outcome
    }
}

async fn keyed_replica(broker: &Broker, journal: &Seen<String>) -> (Script, ListenerContainer) {
    let script = Script::new();
    script.set_pace(ms(500));
    let container = builder(broker)
        .queue(Queue::quorum("q").single_active_consumer())
        .in_flight(64)
        .order_by(|delivery| Some(key(&delivery.to_text().ok()?).to_owned()))
        .listener(Journalled { script: script.clone(), journal: journal.clone() });
    (script, container.start().await.unwrap())
}

#[tokio::test]
async fn a_rolling_deploy_keeps_the_order_of_keys_and_overlaps_no_calls() {
    let ((rabbit, broker), journal, bodies) = (setup().await, Seen::new(), keyed(800, 64));
    let (first_script, first) = keyed_replica(&broker, &journal).await;
    let (second_script, second) = keyed_replica(&broker, &journal).await;
    rabbit.publish_many("q", &bodies).await;
    first_script.handled.at_least(64).await;

    stop_promptly(&first).await;
    let (third_script, _third) = keyed_replica(&broker, &journal).await;
    second_script.calls.at_least(1).await;
    stop_promptly(&second).await;
    third_script.set_pace(None);

    let scripts = [first_script, second_script, third_script];
    let handled = || scripts.iter().flat_map(|script| script.handled.all()).collect();
    until_all_handled(&rabbit, &bodies, handled).await;
    let mut journal = journal.all();
    assert_in_key_order(&bodies, &journal);
    journal.sort_by_key(|body| key(body).to_owned());
    let overlaps = journal.chunks_exact(2).filter(|call| call[0] != call[1]).count();
    assert_eq!(overlaps, 0, "calls for one key ran at once");
}

/// Unless its queue says otherwise, RabbitMQ 4.3 keeps such a consumer's deliveries for a minute,
/// which is twice the patience of this test.
#[tokio::test]
async fn a_consumer_whose_node_is_killed_goes_on_in_order_through_another() {
    let (cluster, script) = (Cluster::start(3).await, Script::new());
    let bodies =
        [numbered("n", 0..50), vec!["unavailable".into()], numbered("n", 50..100)].concat();
    let (queue, urls) = (Queue::quorum("q").single_active_consumer(), cluster.urls());
    // The first node leads the queue, and the consumer is on the second.
    fill(&cluster, &connect(&urls[0]).await, queue.clone(), &bodies).await;
    let mut settings = BrokerSettings::from(urls[1..].join(","));
    settings.shuffle = false;
    let broker = connect(settings).await;
    let _container = script.on(&broker, queue).start().await.unwrap();
    script.calls.at_least(51).await;

    let mut events = broker.events();
    cluster.node(1).kill().await;
    until_recovered(&mut events).await;

    script.release();
    until_all_handled(&cluster, &bodies, || script.handled.all()).await;
    assert_in_order(&bodies, &script.handled.all());
}
