//! A consumer group whose replicas share this process, each with a connection of its own.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rabbit_listener::{Broker, Delivery, ListenerContainer, Message, Partitioned, State};

const KEYS: usize = 10_000;

pub struct Group {
    broker: Broker,
    partitioned: Partitioned,
    tally: Arc<Mutex<Tally>>,
}

#[derive(Default)]
struct Tally {
    call: Duration,
    sent: usize,
    handled: usize,
    /// By queue: the running calls, and when one last ended.
    partitions: HashMap<String, (usize, Instant)>,
    longest_pause: Duration,
}

async fn listen(State(tally): State<Arc<Mutex<Tally>>>, delivery: Delivery) {
    let call = {
        let (Tally { partitions, longest_pause, call, .. }, now) =
            (&mut *tally.lock().unwrap(), Instant::now());
        let (running, ended) = partitions.entry(delivery.queue().into()).or_insert((0, now));
        if *running == 0 {
            *longest_pause = (now - *ended).max(*longest_pause);
        }
        *running += 1;
        *call
    };
    if !call.is_zero() {
        tokio::time::sleep(call).await;
    }
    let tally = &mut *tally.lock().unwrap();
    tally.handled += 1;
    if let Some((running, ended)) = tally.partitions.get_mut(delivery.queue()) {
        (*running, *ended) = (*running - 1, Instant::now());
    }
}

impl Group {
    /// Each call of its listener waits for `call`.
    pub async fn new(broker: &Broker, partitions: u16, call: Duration) -> Result<Self> {
        let partitioned = Partitioned::new("bench", partitions);
        broker.declare(partitioned.group("group")).await?;
        let tally = Arc::new(Mutex::new(Tally { call, ..Tally::default() }));
        Ok(Self { broker: broker.clone(), partitioned, tally })
    }

    pub async fn replica(&self, in_flight: usize) -> Result<ListenerContainer> {
        let builder = ListenerContainer::builder(&self.broker)
            .partitions(self.partitioned.group("group"))
            .in_flight(in_flight);
        Ok(builder.state(Arc::clone(&self.tally)).handler(listen).start().await?)
    }

    /// Sends until this many wait.
    pub async fn fill_to(&self, backlog: usize) -> Result<()> {
        let numbers = {
            let tally = &mut *self.tally.lock().unwrap();
            let end = tally.sent.max(tally.handled + backlog);
            std::mem::replace(&mut tally.sent, end)..end
        };
        let message = |number| Message::bytes(vec![0; 256]).with_key(format!("{}", number % KEYS));
        let publisher = self.broker.publisher();
        let sent = publisher.send_all(self.partitioned.destination(), numbers.map(message)).await;
        ensure!(sent.iter().all(Result::is_ok), "a send failed");
        Ok(())
    }

    pub fn handled(&self) -> usize {
        self.tally.lock().unwrap().handled
    }

    /// The longest that any partition has had no call, since this was last asked.
    pub fn take_longest_pause(&self) -> Duration {
        std::mem::take(&mut self.tally.lock().unwrap().longest_pause)
    }

    pub async fn delete(self) -> Result<()> {
        for queue in self.partitioned.group("group").queues() {
            self.broker.delete_queue(queue.name()).await?;
        }
        self.broker.delete_queue("bench.partitions").await?;
        Ok(())
    }
}
