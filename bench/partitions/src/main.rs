//! Times partitions. They have no peer, so this stands apart from the runner.

mod group;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cpu_time::ProcessTime;
use futures::future::try_join_all;
use rabbit_listener::Broker;
use tokio::time::sleep;

use group::Group;

const CALL: Duration = Duration::from_millis(10);
const IN_FLIGHT: usize = 16;
const SETTLING: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(4);
const ROUNDS: usize = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").context("run it through scripts/servers")?;
    let broker = Broker::connect(url).await?;
    // First, while the process has done nothing else.
    idle(&broker).await?;
    for partitions in [16, 64] {
        scaling(&broker, partitions).await?;
        moves(&broker, partitions).await?;
        quick(&broker, partitions).await?;
    }
    broker.close().await;
    Ok(())
}

async fn idle(broker: &Broker) -> Result<()> {
    let group = Group::new(broker, 256, CALL).await?;
    let replica = group.replica(IN_FLIGHT).await?;
    sleep(SETTLING).await;
    let (cpu, time) = (ProcessTime::now(), Duration::from_secs(20));
    sleep(time).await;
    let cpu = 100.0 * cpu.elapsed().div_duration_f64(time);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?;
    println!("256 idle partitions: {cpu:.2}% of a core, and a peak of {}", peak.trim());
    replica.stop().await;
    group.delete().await
}

async fn scaling(broker: &Broker, partitions: u16) -> Result<()> {
    let group = Group::new(broker, partitions, CALL).await?;
    let rate = async |replicas: usize| {
        let ideal = (replicas * IN_FLIGHT) as f64 * (SETTLING + WINDOW).div_duration_f64(CALL);
        group.fill_to(ideal as usize * 5 / 4).await?;
        let running = try_join_all((0..replicas).map(|_| group.replica(IN_FLIGHT))).await?;
        sleep(SETTLING).await;
        let (before, began) = (group.handled(), Instant::now());
        sleep(WINDOW).await;
        let rate = (group.handled() - before) as f64 / began.elapsed().as_secs_f64();
        futures::future::join_all(running.iter().map(|replica| replica.stop())).await;
        anyhow::Ok(rate)
    };
    for _ in 0..ROUNDS {
        let (one, eight) = (rate(1).await?, rate(8).await?);
        let ratio = eight / one;
        println!(
            "{partitions} partitions: 1 replica {one:.0}/s, 8 replicas {eight:.0}/s, {ratio:.2}"
        );
    }
    group.delete().await
}

/// The oldest of three replicas is replaced, again and again.
async fn moves(broker: &Broker, partitions: u16) -> Result<()> {
    let group = Group::new(broker, partitions, CALL).await?;
    group.fill_to(130_000).await?;
    let mut running = try_join_all((0..3).map(|_| group.replica(IN_FLIGHT))).await?;
    let pause = async || {
        sleep(SETTLING).await;
        group.take_longest_pause()
    };
    pause().await;
    let (steady, mut joins, mut stops) = (pause().await, Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        running.push(group.replica(IN_FLIGHT).await?);
        joins.push(pause().await);
        running.remove(0).stop().await;
        stops.push(pause().await);
    }
    println!(
        "{partitions} partitions: the longest with no call is {steady:.0?} when steady, \
         {joins:.0?} at joins, {stops:.0?} at stops"
    );
    futures::future::join_all(running.iter().map(|replica| replica.stop())).await;
    group.delete().await
}

async fn quick(broker: &Broker, partitions: u16) -> Result<()> {
    const COUNT: usize = 100_000;
    for in_flight in [1, IN_FLIGHT] {
        let group = Group::new(broker, partitions, Duration::ZERO).await?;
        let began = Instant::now();
        group.fill_to(COUNT).await?;
        let (sent, began) = (COUNT as f64 / began.elapsed().as_secs_f64(), Instant::now());
        let replica = group.replica(in_flight).await?;
        while group.handled() < COUNT {
            sleep(CALL).await;
        }
        let handled = COUNT as f64 / began.elapsed().as_secs_f64();
        println!(
            "{partitions} partitions: sent {sent:.0}/s; an empty listener with {in_flight} in \
             flight {handled:.0}/s"
        );
        replica.stop().await;
        group.delete().await?;
    }
    Ok(())
}
