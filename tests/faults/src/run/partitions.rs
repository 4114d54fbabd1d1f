//! The run with partitions: it changes the fleet, and lets the shares settle each time.

use std::{path::Path, time::Duration};

use fastrand::Rng;
use harness::{Cluster, Proxy};
use tokio::time::{Instant, sleep, sleep_until};

use super::{NODES, Run, parking_queue};
use crate::{
    Options,
    fleet::Fleet,
    journal::{ProcessId, Series, Tail, Time, micros, now},
    partitions,
    record::{Change, Disconnection, Record, Signal},
    shares,
    walk::{self, Event},
};

/// Far beyond what the audit allows, so that its report can say how late the balance was.
const NEVER: Duration = Duration::from_secs(60);

struct Walk<'a> {
    run: Run<'a>,
    /// The members that have a replica at work.
    live: Vec<usize>,
    /// The node that was last killed.
    node: usize,
    calls: Tail,
    rng: Rng,
}

pub async fn partitions(options: Options, folder: &Path) -> Record {
    let cluster = Cluster::start(if options.cluster { NODES } else { 1 }).await;
    let fleet = Fleet::new(&cluster, folder, options);
    let queues: Vec<_> = partitions::queues().collect();
    let parking_queues = if options.competing {
        queues.iter().map(|queue| parking_queue(queue)).collect()
    } else {
        vec![parking_queue(&partitions::group())]
    };
    for queue in &parking_queues {
        cluster.declare_quorum(queue).await;
    }
    let record = Record { replicas: options.replicas.into(), ..Record::default() };
    let mut walk = Walk {
        run: Run { fleet: &fleet, cluster: &cluster, folder, queues, parking_queues, record },
        live: Vec::new(),
        node: 0,
        calls: Tail::new(Series::all_calls()),
        rng: Rng::with_seed(options.seed),
    };
    let whole_run = async {
        // The first replica makes the queues.
        walk.join(1);
        fleet.settle().await.expect("start a replica");
        let began = now();
        let outcome = walk.take_all(options).await;
        walk.run.record.span = began..now();
        walk.run.record.incidents.extend(outcome.err());
        // Only a partition's owner subscribes to it.
        let consumers = if options.competing { walk.live.len() } else { 1 };
        walk.run.wind_down(&walk.live, consumers).await;
    };
    tokio::select! {
        () = whole_run => {}
        never = fleet.supervise() => match never {},
    }
    Record { lives: fleet.lives(), ..walk.run.record }
}

impl Walk<'_> {
    async fn take_all(&mut self, options: Options) -> Result<(), String> {
        let start = Instant::now();
        self.take(Event::Start, start).await?;
        let faults = walk::laps(options.seed, options.replicas.into(), options.cluster);
        for (index, event) in (1..=options.faults.into()).zip(faults) {
            eprintln!(
                "{:>5.0?} fault {index}: {event:?} with {} live",
                start.elapsed(),
                self.live.len()
            );
            let due = start + walk::SLOT * index;
            let failed = |what| format!("after fault {index} ({event:?}), {what}");
            let mut outcome = self.take(event, due).await.map_err(failed);
            if event == Event::KillNode {
                // The node's return may mend what its death broke, and then the run can go on.
                self.run.record.incidents.extend(outcome.err());
                outcome = self.take(Event::NodeReturns, due).await.map_err(failed);
            }
            outcome?;
        }
        Ok(())
    }

    /// Lasts until `due` at least, and until the shares are even.
    async fn take(&mut self, event: Event, due: Instant) -> Result<(), String> {
        let (began, before) = (now(), self.live_processes());
        let disconnection = self.inject(event).await;
        let live = self.live_processes();
        let ended = before.into_iter().filter(|id| !live.contains(id)).collect();
        let mut change = Change { event, span: began..began, ended, live };
        let settled = self.run.fleet.settle().await;
        sleep_until(due).await;
        let even = self.until_even(&mut change).await;
        let span = began..*even.as_ref().unwrap_or(&change.span.end);
        let record = &mut self.run.record;
        record.disconnections.extend(disconnection.map(|member| Disconnection { member, span }));
        record.changes.push(change);
        settled.and(even.map(drop))
    }

    /// If it ends connections, returns whose: one member's, or anybody's.
    async fn inject(&mut self, event: Event) -> Option<Option<String>> {
        let (fleet, cluster) = (self.run.fleet, self.run.cluster);
        match event {
            Event::Start => fleet.start(fleet.publisher()),
            Event::Join(count) => self.join(count),
            Event::Stop(count) => self.end(count, Signal::Terminate),
            Event::Kill(count) => self.end(count, Signal::Kill),
            Event::Deploy => fleet.replace(self.any_live(), Signal::Terminate),
            Event::Crash => fleet.replace(self.any_live(), Signal::Kill),
            Event::CutOne => {
                let member = &fleet.members[self.any_live()];
                member.proxies.iter().for_each(Proxy::cut);
                return Some(Some(member.name.clone()));
            }
            Event::CutAll => {
                fleet.members.iter().flat_map(|member| &member.proxies).for_each(Proxy::cut);
                return Some(None);
            }
            Event::KillNode => {
                self.node = self.rng.usize(..NODES);
                cluster.node(self.node).kill().await;
                return Some(None);
            }
            Event::NodeReturns => cluster.node(self.node).start().await,
        }
        None
    }

    fn join(&mut self, count: usize) {
        for _ in 0..count {
            let free = self.run.fleet.replicas().find(|index| !self.live.contains(index));
            let index = free.expect("room in the fleet");
            self.run.fleet.start(index);
            self.live.push(index);
        }
    }

    fn end(&mut self, count: usize, signal: Signal) {
        self.rng.shuffle(&mut self.live);
        self.live.drain(..count).for_each(|index| self.run.fleet.signal(index, signal));
    }

    fn any_live(&mut self) -> usize {
        self.live[self.rng.usize(..self.live.len())]
    }

    fn live_processes(&self) -> Vec<ProcessId> {
        self.live.iter().map(|&index| self.run.fleet.current_id(index)).collect()
    }

    /// Extends the change's span until the shares are even, and returns since when they are.
    async fn until_even(&mut self, change: &mut Change) -> Result<Time, String> {
        let mut calls = Vec::new();
        loop {
            change.span.end = now();
            // A call that has just ended is not yet in its journal, and the audit will see it.
            sleep(Duration::from_millis(150)).await;
            calls.extend(self.calls.news(self.run.folder));
            match shares::even_since(&calls, &change.span, &change.live) {
                Err(_) if change.span.end < change.span.start + micros(NEVER) => {}
                outcome => return outcome.map_err(|what| format!("{what} after {NEVER:?}")),
            }
        }
    }
}
