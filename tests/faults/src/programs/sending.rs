//! Where the publisher sends each key, and how fast.

use rabbit_listener::{Destination, Message};

use super::partitioned;
use crate::{
    Options, partitions, schedule,
    traffic::{self, KEYS, Label},
    walk,
};

/// Any slower, and a pause between two messages could pass for an outage.
const LEAST_RATE: f64 = 100.0;
const LEAST_RATE_PER_REPLICA: f64 = 12.0;
const LEAST_RATE_PER_PARTITION: f64 = 3.0;

pub struct Plan {
    /// The first message's number.
    pub first: u64,
    /// Messages a second.
    pub rate: f64,
    /// One for each key.
    pub routes: Vec<Route>,
}

pub struct Route {
    pub destination: Destination,
    key: Option<String>,
}

impl Plan {
    pub fn of_queues(options: Options) -> Self {
        let planned = schedule::length(&schedule::plan(options));
        let rate = (options.messages as f64 / planned.as_secs_f64())
            .max(LEAST_RATE)
            .max(LEAST_RATE_PER_REPLICA * f64::from(options.replicas));
        let route = |key| Route { destination: Destination::queue(traffic::queue(key)), key: None };
        Self { first: 0, rate, routes: (0..KEYS).map(route).collect() }
    }

    pub fn of_partitions(options: Options) -> Self {
        let planned = walk::SLOT * options.faults.into();
        let rate = (options.messages as f64 / planned.as_secs_f64())
            .max(LEAST_RATE_PER_PARTITION * partitions::COUNT as f64);
        let route = |key| {
            let destination = if options.competing {
                Destination::queue(partitions::queue(partitions::of_key(key)))
            } else {
                partitioned::accounts().destination()
            };
            Route { destination, key: Some(partitions::key_text(key)) }
        };
        Self { first: partitions::FIRST, rate, routes: (0..partitions::KEYS).map(route).collect() }
    }
}

impl Route {
    pub fn message(&self, label: Label) -> Message {
        let message = Message::bytes(label.body());
        match &self.key {
            Some(key) => message.with_key(key.as_str()),
            None => message,
        }
    }
}
