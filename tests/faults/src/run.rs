//! Starts everything, injects the faults one after another, and winds down.

use std::{ops::Range, path::Path, time::Duration};

use harness::{Cluster, Proxy};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    Options,
    fleet::{self, Member, PUBLISHER, WORKERS},
    journal::{Series, Time, micros, now},
    probe,
    programs::CONTAINER,
    schedule::{self, Fault, Kind},
    traffic::{self, ORDERED, QUEUES},
};

const NODES: usize = 3;
/// The library's default, which the audit holds it to.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// How long an alarm or a short stall lasts.
const HOLD: Duration = Duration::from_secs(2);
/// Whatever takes this long has hung.
const HUNG: Duration = Duration::from_secs(90);

/// What the run itself saw. The rest of the evidence is in the journals.
#[derive(Default)]
pub struct Record {
    pub seed: u64,
    /// From the first message to the end of the last fault.
    pub span: Range<Time>,
    pub faults: Vec<(Time, Kind)>,
    pub outages: Vec<Outage>,
    /// The numbers in the parking queues.
    pub parked: Vec<u64>,
    /// Hangs and crashes.
    pub incidents: Vec<String>,
}

/// A time in which a flow could not be served, for a reason that the probe does not meet.
pub struct Outage {
    /// `None` stands for all of them.
    pub flow: Option<Series>,
    pub span: Range<Time>,
}

struct Run<'a> {
    /// The workers, and then the publisher.
    members: Vec<Member>,
    cluster: Cluster,
    folder: &'a Path,
    record: Record,
}

pub async fn run(options: Options, folder: &Path) -> Record {
    let cluster = Cluster::start(NODES).await;
    // RabbitMQ can lose a quorum queue that is declared a moment before all nodes are killed, as
    // one made at first need could be.
    for queue in parking_queues() {
        cluster.declare_quorum(&queue).await;
    }
    let mut members = Vec::new();
    for name in WORKERS.into_iter().chain([PUBLISHER]) {
        members.push(Member::start(name, &cluster, folder, options).await);
    }
    let probes = probe::start(&cluster, folder);
    let record = Record { seed: options.seed, span: now()..now(), ..Record::default() };
    let mut run = Run { members, cluster, folder, record };

    let outcome = run.inject_all(&schedule::plan(options)).await;
    run.record.span.end = now();
    drop(probes);
    run.record.incidents.extend(outcome.err());
    run.wind_down().await;
    run.record
}

impl Run<'_> {
    async fn inject_all(&mut self, faults: &[Fault]) -> Result<(), String> {
        let start = Instant::now();
        let mut due = start + schedule::WARM_UP;
        for (index, fault) in (1..).zip(faults) {
            sleep_until(due).await;
            due += fault.slot;
            eprintln!("{:>5.0?} fault {index}: {:?}", start.elapsed(), fault.kind);
            self.record.faults.push((now(), fault.kind));
            let failed = |what| format!("after fault {index} ({:?}), {what}", fault.kind);
            self.inject(fault).await.map_err(failed)?;
            self.until_flowing().await.map_err(failed)?;
        }
        Ok(())
    }

    async fn inject(&mut self, fault: &Fault) -> Result<(), String> {
        let began = now();
        match fault.kind {
            Kind::KillLeader | Kind::KillFollower | Kind::RestartNode => {
                let node = self.cluster.node(self.choose_node(fault).await?);
                if fault.kind == Kind::RestartNode {
                    node.stop().await
                } else {
                    node.kill().await
                }
                // The two that are left must do.
                let flowing = self.until_flowing().await;
                node.start().await;
                flowing?;
            }
            Kind::KillCluster => {
                for node in self.cluster.nodes() {
                    node.kill().await;
                }
                self.cluster.start_all().await;
            }
            Kind::MemoryAlarm => {
                let node = self.cluster.node(fault.pick(NODES));
                node.memory_alarm(true).await;
                sleep(HOLD).await;
                node.memory_alarm(false).await;
            }
            Kind::CutOne => {
                self.members[fault.pick(self.members.len())].proxies.iter().for_each(Proxy::cut);
            }
            Kind::CutAll => self.proxies().for_each(Proxy::cut),
            Kind::ShortStall => {
                self.proxies().for_each(Proxy::stall);
                sleep(HOLD).await;
                self.proxies().for_each(Proxy::resume);
                self.record.outages.push(Outage { flow: None, span: began..now() });
            }
            Kind::SilentStall => self.stall_for_good().await?,
            Kind::KillWorker => {
                let worker = fleet::next_busy(&mut self.members).await;
                // Time for an ack that was sent too early to reach the broker.
                sleep(Duration::from_millis(50)).await;
                worker.kill_and_replace();
            }
        }
        Ok(())
    }

    async fn choose_node(&self, fault: &Fault) -> Result<usize, String> {
        let (queue, mut leader) = (QUEUES[fault.pick(QUEUES.len())], None);
        until("the queue has no leader", async || {
            leader = self.cluster.leader(queue).await;
            leader.is_some()
        })
        .await?;
        let step = match fault.kind {
            Kind::KillLeader => 0,
            Kind::KillFollower => 1,
            _ => fault.pick(NODES),
        };
        Ok((leader.unwrap_or_default() + step) % NODES)
    }

    /// Leaves every connection half-open, so that only heartbeats can end it.
    async fn stall_for_good(&mut self) -> Result<(), String> {
        let stalled = self.consuming_connections().await;
        self.proxies().for_each(Proxy::stall);
        let began = now();
        self.record.outages.push(Outage { flow: None, span: began..began + micros(2 * HEARTBEAT) });
        sleep(2 * HEARTBEAT).await;
        // The broker needs up to three heartbeats, and keeps the active consumer until then.
        until("the broker keeps the stalled connections", async || {
            !self.consuming_connections().await.iter().any(|id| stalled.contains(id))
        })
        .await?;
        let flow = Some(Series::calls(ORDERED));
        self.record.outages.push(Outage { flow, span: began..now() });
        Ok(())
    }

    /// The broker's own ids for the connections on which the workers consume.
    async fn consuming_connections(&self) -> Vec<Value> {
        let query = format!(
            r#"[list_to_binary(pid_to_list(Reader))
                || Reader <- rabbit_networking:connections(),
                   [{{_, Table}}] <- [catch rabbit_reader:info(Reader, [client_properties])],
                   is_list(Table),
                   {{<<"connection_name">>, _, Name}} <- Table,
                   binary:match(Name, <<"{CONTAINER}">>) =/= nomatch]"#
        );
        serde_json::from_value(self.cluster.node(0).eval(&query).await).expect("a list")
    }

    fn proxies(&self) -> impl Iterator<Item = &Proxy> {
        self.members.iter().flat_map(|member| &member.proxies)
    }

    /// Waits until every flow has made progress.
    async fn until_flowing(&self) -> Result<(), String> {
        // Calls that were running when the fault struck prove nothing.
        sleep(Duration::from_millis(300)).await;
        let flows = fleet::flows().into_iter().map(|(flow, _)| (flow.bytes(self.folder), flow));
        for (before, flow) in flows.collect::<Vec<_>>() {
            let complaint = format!("{} stays silent", flow.name());
            until(&complaint, async || flow.bytes(self.folder) > before).await?;
        }
        Ok(())
    }

    async fn wind_down(&mut self) {
        let Self { members, cluster, record, folder, .. } = self;
        let (publisher, workers) = members.split_last_mut().expect("a publisher");
        record.incidents.extend(stop(publisher).await.err());
        // A standby that has died leaves no other trace.
        let mut consumers = Vec::new();
        let whole = until("some worker has not one consumer for each queue", async || {
            consumers = cluster.list_consumers().await;
            let count = |queue| consumers.iter().filter(|found| found.queue == queue).count();
            QUEUES.into_iter().all(|queue| count(queue) == workers.len())
        });
        record.incidents.extend(whole.await.err().map(|what| format!("{what}: {consumers:?}")));
        let empty = async || {
            for queue in QUEUES {
                if cluster.ready(queue).await > 0 {
                    return false;
                }
            }
            // A message between two attempts is in no queue, but its next call comes within this time.
            let journalled = || QUEUES.map(|queue| Series::calls(queue).bytes(folder));
            let before = journalled();
            sleep(Duration::from_millis(2500)).await;
            journalled() == before
        };
        record.incidents.extend(until("the queues are not empty", empty).await.err());
        for worker in workers {
            record.incidents.extend(stop(worker).await.err());
        }
        for queue in QUEUES {
            let left = cluster.ready(queue).await;
            record
                .incidents
                .extend((left > 0).then(|| format!("{left} messages are left in {queue}")));
        }
        for queue in parking_queues() {
            let copies = cluster.drain(&queue).await;
            record.parked.extend(copies.iter().filter_map(|copy| traffic::number(&copy.data)));
        }
    }
}

fn parking_queues() -> [String; 2] {
    QUEUES.map(|queue| format!("{queue}.dlq"))
}

async fn stop(Member { name, child, .. }: &mut Member) -> Result<(), String> {
    child.terminate();
    until(&format!("{name} has not stopped"), async || child.status().is_some()).await?;
    match child.wait().await {
        status if status.success() => Ok(()),
        status => Err(format!("{name} ended with {status}")),
    }
}

/// A hang is a result for the report, where the harness's waits would panic.
async fn until(complaint: &str, mut condition: impl AsyncFnMut() -> bool) -> Result<(), String> {
    let poll = async {
        while !condition().await {
            sleep(Duration::from_millis(200)).await;
        }
    };
    timeout(HUNG, poll).await.map_err(|_| format!("{complaint} after {HUNG:?}"))
}
