//! Replicas of one consumer group, and a journal that checks each call as it begins.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use harness::{Proxy, Rabbit, eventually};
use rabbit_listener::{
    Broker, ContainerBuilder, Delivery, Destination, HasListener, ListenerContainer, Message,
    Partitioned, Partitions, QueueState,
};

use crate::support::{builder, connect, setup};

pub(super) struct Rig {
    pub(super) rabbit: Rabbit,
    pub(super) broker: Broker,
    pub(super) accounts: Partitioned,
    pub(super) journal: Journal,
    /// The next number of each key.
    pub(super) sent: Mutex<HashMap<usize, usize>>,
}

pub(super) struct Replica {
    pub(super) container: ListenerContainer,
    pub(super) proxy: Proxy,
}

impl Replica {
    /// The partitions that its health shows in `state`.
    pub(super) fn partitions(&self, state: QueueState) -> BTreeSet<usize> {
        let queues = self.container.health().queues.into_iter().enumerate();
        queues.filter(|(_, queue)| queue.state == state).map(|(number, _)| number).collect()
    }

    pub(super) fn serving(&self) -> BTreeSet<usize> {
        self.partitions(QueueState::Consuming)
    }

    /// To the broker, this is its death.
    pub(super) fn cut_off(&self) {
        self.proxy.refuse_new();
        self.proxy.cut();
    }
}

impl Rig {
    pub(super) async fn new(count: u16) -> Self {
        let (rabbit, broker) = setup().await;
        let (accounts, journal) = (Partitioned::new("accounts", count), Journal::default());
        Self { rabbit, broker, accounts, journal, sent: Mutex::default() }
    }

    pub(super) fn group(&self) -> Partitions {
        self.accounts.group("billing")
    }

    pub(super) async fn start(
        &self,
        finish: impl FnOnce(ContainerBuilder) -> ContainerBuilder<HasListener>,
    ) -> Replica {
        let proxy = self.rabbit.proxy();
        let broker = connect(proxy.url()).await;
        let container = finish(builder(&broker).partitions(self.group())).start().await.unwrap();
        Replica { container, proxy }
    }

    /// One whose calls take `call`, and go in the journal.
    pub(super) async fn replica(&self, name: usize, call: Duration) -> Replica {
        self.start(|builder| self.journal.listen(builder.in_flight(8), name, call)).await
    }

    /// Sends each key its next `each` numbers.
    pub(super) async fn send_keys(&self, to: Destination, keys: Range<usize>, each: usize) {
        let numbered = |key: usize| {
            let mut sent = self.sent.lock().unwrap();
            let next = sent.entry(key).or_default();
            Message::text(std::mem::replace(next, *next + 1).to_string()).with_key(key.to_string())
        };
        let messages = (0..each).flat_map(|_| keys.clone()).map(numbered);
        for sent in self.broker.publisher().send_all(to, messages).await {
            sent.unwrap();
        }
    }

    pub(super) async fn send(&self, keys: usize, each: usize) {
        self.send_keys(self.accounts.destination(), 0..keys, each).await;
    }

    /// Waits until all that was sent has been handled, and gives the number of repeated calls.
    pub(super) async fn until_handled(&self) -> usize {
        let sent = self.sent.lock().unwrap().values().sum::<usize>();
        let handled = || self.journal.read(|book| book.next.values().sum::<usize>());
        eventually("all are handled", || async { handled() == sent }).await;
        self.journal.read(|book| book.repeated)
    }

    /// Waits until real deliveries show even shares, and health agrees. `replicas` have their names.
    pub(super) async fn until_balanced(&self, replicas: &[(usize, &Replica)]) {
        let count = self.group().queues().len();
        eventually("the shares are even", || async {
            self.send(count * 12, 1).await;
            self.until_handled().await;
            let shares =
                replicas.iter().map(|&(name, replica)| (self.journal.served(name), replica));
            let shares: Vec<_> = shares.collect();
            shares.iter().map(|(served, _)| served.len()).sum::<usize>() == count
                && shares.iter().all(|(served, replica)| {
                    served.len().wrapping_sub(count / replicas.len()) <= 1
                        && *served == replica.serving()
                })
        })
        .await;
    }
}

#[derive(Clone, Default)]
pub(super) struct Journal(Arc<Mutex<Book>>);

#[derive(Default)]
pub(super) struct Book {
    /// By key, the first number that has not been called.
    next: HashMap<String, usize>,
    running: Vec<String>,
    /// Who made each partition's latest call.
    servers: BTreeMap<usize, usize>,
    repeated: usize,
    pub(super) most_at_once: usize,
    faults: Vec<String>,
}

impl Journal {
    /// Fails if any call has overlapped or overtaken one of its key.
    pub(super) fn read<T>(&self, read: impl FnOnce(&Book) -> T) -> T {
        let book = self.0.lock().unwrap();
        assert_eq!(book.faults, [""; 0]);
        read(&book)
    }

    pub(super) fn served(&self, name: usize) -> BTreeSet<usize> {
        self.read(|book| book.servers.iter().filter(|it| *it.1 == name).map(|it| *it.0).collect())
    }

    pub(super) fn listen(
        &self,
        builder: ContainerBuilder,
        name: usize,
        call: Duration,
    ) -> ContainerBuilder<HasListener> {
        let journal = self.clone();
        builder.handler(move |delivery: Delivery| journal.clone().call(name, delivery, call))
    }

    pub(super) async fn call(self, name: usize, delivery: Delivery, takes: Duration) {
        let key = delivery.key().unwrap().to_owned();
        self.begin(name, &key, &delivery);
        if !takes.is_zero() {
            tokio::time::sleep(takes).await;
        }
        self.0.lock().unwrap().running.retain(|running| *running != key);
    }

    fn begin(&self, name: usize, key: &str, delivery: &Delivery) {
        let book = &mut *self.0.lock().unwrap();
        let number: usize = delivery.to_text().unwrap().parse().unwrap();
        let next = book.next.entry(key.to_owned()).or_default();
        if number > *next || book.running.iter().any(|running| running == key) {
            book.faults.push(format!("{name} called {number} of key {key}, whose next is {next}"));
        }
        book.repeated += usize::from(number < *next);
        *next += usize::from(number == *next);
        book.running.push(key.to_owned());
        book.most_at_once = book.most_at_once.max(book.running.len());
        let partition = delivery.queue().rsplit(['.', '-']).next().unwrap().parse().unwrap();
        book.servers.insert(partition, name);
    }
}
