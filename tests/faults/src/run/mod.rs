//! Starts everything, injects the faults one after another, and winds down.

mod messages;
mod network;
mod nodes;
mod partitions;
mod replicas;
mod wind_down;

use std::{path::Path, time::Duration};

use harness::Cluster;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::partitions::partitions;
use crate::{
    Options,
    fleet::{self, Fleet},
    journal::now,
    probe,
    quiet::QuietSender,
    record::{Disconnection, Record},
    schedule::{self, Fault, Kind},
    traffic::{Label, QUEUES},
    wait::until,
};

const NODES: usize = 3;
/// How long an alarm or a short stall lasts.
const HOLD: Duration = Duration::from_secs(2);

struct Run<'a> {
    fleet: &'a Fleet<'a>,
    cluster: &'a Cluster,
    folder: &'a Path,
    queues: Vec<String>,
    parking_queues: Vec<String>,
    record: Record,
}

pub async fn run(options: Options, folder: &Path) -> Record {
    let cluster = Cluster::start(NODES).await;
    let queues = Vec::from(QUEUES.map(str::to_owned));
    let parking_queues: Vec<_> = queues.iter().map(|queue| parking_queue(queue)).collect();
    // RabbitMQ can lose a quorum queue that is declared a moment before all nodes are killed, as
    // one made at first need could be.
    for queue in &parking_queues {
        cluster.declare_quorum(queue).await;
    }
    let fleet = Fleet::new(&cluster, folder, options);
    let record = Record { replicas: options.replicas.into(), ..Record::default() };
    let mut run = Run { fleet: &fleet, cluster: &cluster, folder, queues, parking_queues, record };
    let whole_run = async {
        run.start_fleet().await.expect("start the fleet");
        let probes = probe::start(&cluster, folder);
        let quiet = QuietSender::start(&cluster, folder, options.seed);
        let began = now();
        let outcome = run.inject_all(&schedule::plan(options), &quiet).await;
        run.record.span = began..now();
        drop((probes, quiet));
        run.record.incidents.extend(outcome.err());
        let replicas = Vec::from_iter(fleet.replicas());
        run.wind_down(&replicas, replicas.len()).await;
    };
    tokio::select! {
        () = whole_run => {}
        never = fleet.supervise() => match never {},
    }
    Record { lives: fleet.lives(), ..run.record }
}

impl Run<'_> {
    async fn start_fleet(&self) -> Result<(), String> {
        let publisher = self.fleet.publisher();
        // The first replica makes the queues.
        for stage in [0..1, 1..publisher, publisher..publisher + 1] {
            stage.for_each(|index| self.fleet.start(index));
            self.fleet.settle().await?;
        }
        Ok(())
    }

    async fn inject_all(&mut self, faults: &[Fault], quiet: &QuietSender) -> Result<(), String> {
        let start = Instant::now();
        let mut due = start + schedule::WARM_UP;
        for (index, fault) in (1..).zip(faults) {
            sleep_until(due).await;
            due += fault.slot;
            eprintln!("{:>5.0?} fault {index}: {:?}", start.elapsed(), fault.kind);
            self.record.faults.push((now(), fault.kind));
            let failed = |what| format!("after fault {index} ({:?}), {what}", fault.kind);
            self.inject(fault, quiet).await.map_err(failed)?;
            self.fleet.settle().await.map_err(failed)?;
            self.until_flowing().await.map_err(failed)?;
        }
        Ok(())
    }

    async fn inject(&mut self, fault: &Fault, quiet: &QuietSender) -> Result<(), String> {
        let rng = &mut fault.rng();
        match fault.kind {
            Kind::KillLeader | Kind::KillFollower | Kind::RestartNode => {
                self.lose_node(fault.kind, rng).await
            }
            Kind::KillCluster => self.kill_cluster().await,
            Kind::MemoryAlarm => self.raise_alarm(rng).await,
            Kind::CutOne => self.cut_one(rng).await,
            Kind::CutAll => self.cut_all(quiet).await,
            Kind::ShortStall => self.stall_briefly(quiet).await,
            Kind::SilentStall => self.stall_for_good(quiet).await,
            Kind::KillReplica => self.kill_busy_replica().await,
            Kind::RollingDeploy => self.deploy(rng).await,
            Kind::Pauses => self.pause_replicas(rng).await,
            Kind::Scaling => self.scale(rng).await,
            Kind::SlowCalls => self.slow_calls(rng).await,
            Kind::LargeBodies => self.send_large_bodies(rng).await,
            Kind::Killers => self.send_killers(rng).await,
        }
    }

    /// Waits until every flow has made progress.
    async fn until_flowing(&self) -> Result<(), String> {
        // Calls that were running when the fault struck prove nothing.
        sleep(Duration::from_millis(300)).await;
        let flows = fleet::flows(self.record.replicas).into_iter();
        let flows: Vec<_> = flows.map(|(flow, _)| (flow.bytes(self.folder), flow)).collect();
        for (before, flow) in flows {
            let complaint = format!("{} stays silent", flow.name());
            until(&complaint, async || flow.bytes(self.folder) > before).await?;
        }
        Ok(())
    }

    /// Waits for traffic to resume after a fault that ended the connections of a member, or of any.
    async fn until_reconnected(&mut self, member: Option<usize>) -> Result<(), String> {
        let flowing = self.until_flowing().await;
        let &(began, _) = self.record.faults.last().expect("a fault");
        let member = member.map(|index| self.fleet.members[index].name.clone());
        self.record.disconnections.push(Disconnection { member, span: began..now() });
        flowing
    }

    /// Moves what the parking queues hold into the record.
    async fn collect_parked(&mut self) {
        for queue in &self.parking_queues {
            let copies = self.cluster.drain(queue).await;
            for copy in copies {
                match Label::of(&copy.data) {
                    Some(label) => self.record.parked.push(label),
                    None => self.record.parked_unlabelled += 1,
                }
            }
        }
    }
}

fn parking_queue(queue: &str) -> String {
    format!("{queue}.dlq")
}
