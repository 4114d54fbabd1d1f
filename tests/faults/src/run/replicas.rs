//! What happens to a fleet in service: kills, deploys, pauses, scaling and slow calls.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use tokio::time::sleep;

use super::Run;
use crate::{
    fleet::SURVIVOR,
    journal::{Series, Time, now},
    programs::{Instruction, Notice},
    record::{Outage, Signal},
    traffic::{ORDERED, SERIAL, SHARED},
    wait::as_soon_as,
};

/// In milliseconds: the time between two steps of a deploy, a run of pauses or a scaling.
const INTERVAL: Range<u64> = 20..700;
/// The calls meanwhile, which are slow enough for each step to meet running calls and full buffers.
const BUSY_CALLS: Range<u64> = 100..500;
/// Far slower than usual, and yet well within the time that the audit allows a silence.
const SLOW_CALLS: Range<u64> = 1_000..1_500;
const SLOW_SPELL: Duration = Duration::from_secs(5);
/// How many pauses, or changes of scale, make one fault.
const ROUNDS: usize = 8;
const MOST_CONSUMERS: usize = 4;

fn millis(range: Range<u64>, rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(range))
}

impl Run<'_> {
    /// Mostly a single active consumer, which an even choice in a large fleet would seldom hit.
    pub(super) fn choose_replica(&self, rng: &mut Rng) -> usize {
        match rng.u8(..3) {
            0 => self.fleet.last_active(ORDERED),
            1 => self.fleet.last_active(SERIAL),
            _ => rng.usize(self.fleet.replicas()),
        }
    }

    pub(super) async fn kill_busy_replica(&self) -> Result<(), String> {
        let (before, mut busy) = (self.fleet.times_heard(Notice::BeganSlowCall), None);
        as_soon_as("no replica begins a slow call", || {
            let since = self.fleet.times_heard(Notice::BeganSlowCall);
            busy = self.fleet.replicas().find(|&i| i != SURVIVOR && since[i] > before[i]);
            busy.is_some()
        })
        .await?;
        // Time for an ack that was sent too early to reach the broker.
        sleep(Duration::from_millis(50)).await;
        self.fleet.replace(busy.expect("a busy replica"), Signal::Kill);
        Ok(())
    }

    /// Replaces each replica once, without waiting for the one before.
    pub(super) async fn deploy(&mut self, rng: &mut Rng) -> Result<(), String> {
        let mut old: Vec<_> = self.fleet.replicas().collect();
        rng.shuffle(&mut old);
        self.fleet.slow_down(millis(BUSY_CALLS, rng));
        while !old.is_empty() {
            sleep(millis(INTERVAL, rng)).await;
            let chosen = self.choose_replica(rng);
            match old.remove(old.iter().position(|&index| index == chosen).unwrap_or(0)) {
                // It must give up its places too, or it would soon be the active consumer for good.
                SURVIVOR => self.resume(SURVIVOR, self.pause(SURVIVOR)),
                index => self.fleet.replace(index, Signal::Terminate),
            }
        }
        self.end_slowness().await
    }

    pub(super) async fn pause_replicas(&mut self, rng: &mut Rng) -> Result<(), String> {
        self.fleet.slow_down(millis(BUSY_CALLS, rng));
        for _ in 0..ROUNDS {
            let index = self.choose_replica(rng);
            let paused = self.pause(index);
            sleep(millis(INTERVAL, rng)).await;
            self.resume(index, paused);
        }
        self.end_slowness().await
    }

    pub(super) async fn scale(&self, rng: &mut Rng) -> Result<(), String> {
        self.fleet.slow_down(millis(BUSY_CALLS, rng));
        for _ in 0..ROUNDS {
            for index in self.fleet.replicas() {
                self.fleet.tell(index, Instruction::Scale(rng.usize(1..=MOST_CONSUMERS)));
            }
            sleep(millis(INTERVAL, rng)).await;
        }
        self.fleet.replicas().for_each(|index| self.fleet.tell(index, Instruction::Scale(1)));
        self.end_slowness().await
    }

    pub(super) async fn slow_calls(&self, rng: &mut Rng) -> Result<(), String> {
        self.fleet.slow_down(millis(SLOW_CALLS, rng));
        sleep(SLOW_SPELL).await;
        self.end_slowness().await
    }

    async fn end_slowness(&self) -> Result<(), String> {
        let settled = self.fleet.settle().await;
        self.fleet.slow_down(Duration::ZERO);
        settled
    }

    /// Returns the time, for [`resume`](Self::resume).
    pub(super) fn pause(&self, index: usize) -> Time {
        self.fleet.tell(index, Instruction::Pause);
        now()
    }

    /// The pause excuses only this replica's silence. The others must take over its queues.
    pub(super) fn resume(&mut self, index: usize, paused: Time) {
        self.fleet.tell(index, Instruction::Resume);
        let flow = Some(Series::calls(SHARED).by(&self.fleet.members[index].name));
        self.record.outages.push(Outage { flow, span: paused..now() });
    }
}
