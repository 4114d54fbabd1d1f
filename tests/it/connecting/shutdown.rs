//! A whole shutdown has one deadline.

use std::{
    future::{pending, ready},
    time::{Duration, Instant},
};

use harness::{Proxy, Rabbit, eventually, throughout, within};
use rabbit_listener::{
    Broker, ContainerGroup, Destination, ErrorKind, ListenerContainer, Message, Queue, SendError,
};
use tokio::task::JoinHandle;

use crate::{
    container::script::{HOUR, PROMPT, Script, proxied_with},
    support::ms,
};

const LIMIT: Duration = Duration::from_secs(5);
/// What a silent broker may add, and a little for a busy machine. It is less than a second `LIMIT`.
const EXTRA: Duration = Duration::from_millis(4500);

/// Two containers and a send, on a broker that has gone silent.
struct Silence {
    _servers: (Rabbit, Proxy),
    broker: Broker,
    group: ContainerGroup,
    send: JoinHandle<Result<String, SendError>>,
}

impl Silence {
    async fn new(limit: Option<Duration>) -> Self {
        let (rabbit, proxy, broker) = proxied_with(|settings| {
            (settings.shutdown_timeout, settings.heartbeat) = (limit, HOUR);
        })
        .await;
        let builders = ["a", "b"].map(|queue| Script::new().on(&broker, Queue::classic(queue)));
        let group = ContainerGroup::start(builders).await.unwrap();
        let send = stalled_send(&proxy, &broker).await;
        proxy.stall();
        Self { _servers: (rabbit, proxy), broker, group, send }
    }

    fn first(&self) -> &ListenerContainer {
        &self.group.containers()[0]
    }

    async fn assert_ends_at(&self, limit: Duration, stopping: impl Future) {
        let began = Instant::now();
        within(limit + EXTRA, async {
            stopping.await;
            self.broker.close().await;
        })
        .await;
        assert!(began.elapsed() >= limit, "it gave up early");
        assert!(self.group.health().iter().all(|health| !health.running));
        eventually("the send is answered", || async { self.send.is_finished() }).await;
    }
}

async fn stalled_send(proxy: &Proxy, broker: &Broker) -> JoinHandle<Result<String, SendError>> {
    let (stalled, publisher) = (proxy.stall_before("basic.publish"), broker.publisher());
    let send = tokio::spawn(async move {
        publisher.with_timeout(HOUR).send(Destination::topic("t"), Message::text("")).await
    });
    stalled.fired().await;
    send
}

#[tokio::test]
async fn with_no_settings_a_run_and_a_close_on_a_silent_broker_end_within_30_seconds() {
    let silence = Silence::new(None).await;
    silence.assert_ends_at(Duration::from_secs(25), silence.first().run_until(ready(()))).await;
    assert_eq!(silence.send.await.unwrap().unwrap_err().kind(), ErrorKind::Unknown);
}

#[tokio::test]
async fn a_close_fits_the_containers_and_the_sends_into_the_limit() {
    Silence::new(Some(LIMIT)).await.assert_ends_at(LIMIT, ready(())).await;
}

#[tokio::test]
async fn a_groups_run_and_the_close_share_the_limit() {
    let silence = Silence::new(Some(LIMIT)).await;
    silence.assert_ends_at(LIMIT, silence.group.run_until(ready(()))).await;
}

#[tokio::test]
async fn a_group_does_not_stop_one_container_after_another() {
    let silence = Silence::new(Some(LIMIT)).await;
    let run = silence.group.run_until(pending::<()>());
    silence.assert_ends_at(LIMIT, async { tokio::join!(run, silence.first().stop()) }).await;
}

#[tokio::test]
async fn a_stop_that_was_followed_by_a_start_takes_no_time_from_the_close() {
    let (rabbit, proxy, broker) = proxied_with(|it| it.shutdown_timeout = Some(LIMIT)).await;
    let script = Script::new();
    let container = script.start(&broker, Queue::classic("q")).await;
    rabbit.publish("q", "hold").await;
    script.calls.at_least(1).await;
    assert_eq!(within(PROMPT, container.stop()).await.abandoned, 1);
    script.release();
    container.start().await.unwrap();
    script.until_handled("hold").await;

    let send = stalled_send(&proxy, &broker).await;
    tokio::join!(broker.close(), async {
        throughout(ms(2500), "the send is waited for", || async { !send.is_finished() }).await;
        proxy.resume();
    });
    send.await.unwrap().unwrap();
}

#[tokio::test]
async fn stops_that_follow_one_another_share_the_limit() {
    let (rabbit, _proxy, broker) = proxied_with(|it| it.shutdown_timeout = Some(LIMIT)).await;
    let (script, mut containers) = (Script::new(), Vec::new());
    for queue in ["a", "b", "c"] {
        containers.push(script.start(&broker, Queue::classic(queue)).await);
        rabbit.publish(queue, "hold").await;
    }
    script.calls.at_least(3).await;
    within(LIMIT + EXTRA, async {
        for container in &containers {
            assert_eq!(container.stop().await.abandoned, 1);
        }
        broker.close().await;
    })
    .await;
}
