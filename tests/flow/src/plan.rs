//! All that the seed decides.

use std::{fmt, time::Duration};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::{Options, service::Service};

/// Few enough that requests of one customer often race, in both replicas.
const CUSTOMERS: i64 = 50;
const ORDERS_PER_ROUND: u32 = 20_000;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Request {
    pub id: i64,
    pub customer: i64,
    /// The service does all of its work, sends included, and then rolls it back.
    pub roll_back: bool,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Replica {
    pub service: Service,
    pub number: u8,
}

impl Replica {
    pub fn all() -> impl Iterator<Item = Self> {
        Service::ALL.into_iter().flat_map(|service| [1, 2].map(|number| Self { service, number }))
    }
}

impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.service.name(), self.number)
    }
}

#[derive(Clone, Copy)]
pub enum Victim {
    Replica(Replica),
    Broker,
    Postgres,
}

impl fmt::Display for Victim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Replica(replica) => replica.fmt(f),
            Self::Broker => f.write_str("the broker"),
            Self::Postgres => f.write_str("PostgreSQL"),
        }
    }
}

pub struct Kill {
    pub victim: Victim,
    /// It comes when this many requests have begun.
    pub at: usize,
    /// Whether the flow first catches up, so that every step is busy when the kill comes. Otherwise
    /// it lands in the recovery from the one before.
    pub caught_up: bool,
    pub downtime: Duration,
}

pub struct Plan {
    pub requests: Vec<Request>,
    pub kills: Vec<Kill>,
}

impl Plan {
    pub fn new(Options { seed, orders, rounds, .. }: Options) -> Self {
        let mut rng = Rng::with_seed(seed);
        let requests = requests(&mut rng, orders);
        let rounds = rounds.unwrap_or(orders.div_ceil(ORDERS_PER_ROUND));
        Self { kills: kills(&mut rng, rounds, requests.len()), requests }
    }
}

fn requests(rng: &mut Rng, mut orders: u32) -> Vec<Request> {
    let mut requests = Vec::new();
    while orders > 0 {
        let (id, roll_back) = (requests.len() as i64, rng.u8(..11) == 0);
        requests.push(Request { id, customer: rng.i64(0..CUSTOMERS), roll_back });
        orders -= u32::from(!roll_back);
    }
    requests
}

fn kills(rng: &mut Rng, rounds: u32, requests: usize) -> Vec<Kill> {
    let mut victims = Vec::new();
    for _ in 0..rounds {
        let mut round: Vec<_> = Replica::all().map(Victim::Replica).collect();
        round.extend([Victim::Broker, Victim::Postgres]);
        rng.shuffle(&mut round);
        victims.extend(round);
    }
    let gap = requests / (victims.len() + 1);
    let kill = |(index, victim)| Kill {
        victim,
        at: gap * (index + 1) + rng.usize(..=gap / 4),
        // A server is killed only once in a round, so that kill must find traffic.
        caught_up: rng.bool() || !matches!(victim, Victim::Replica(_)),
        downtime: Duration::from_millis(rng.u64(..1_000)),
    };
    victims.into_iter().enumerate().map(kill).collect()
}
