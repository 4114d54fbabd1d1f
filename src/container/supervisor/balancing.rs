//! Keeps a replica's share of its group's partitions.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Plan, Pool, Seat, Supervisor};
use crate::{
    protocol::{Claims, Role},
    telemetry::LogLimit,
    util::{Backoff, lock},
};

/// A fault that lasts no longer than this is part of a reconnect, which the workers report.
const PASSING: Duration = Duration::from_secs(5);
/// A broker that is merely slow would get slower if every replica subscribed to every partition.
const SLOW: Duration = Duration::from_secs(30);

impl Supervisor {
    /// Makes a start wait until the pools have their roles.
    pub(super) fn begin_joining(&self, seat: Seat) -> (Seat, Claims) {
        let claims = Claims::new(seat.partitions.queues.len());
        self.set_joining(true);
        (seat, claims)
    }

    fn set_joining(&self, joining: bool) {
        if let Some(run) = &mut lock(&self.plan).run
            && std::mem::replace(&mut run.joining, joining) != joining
        {
            self.container.changed.notify_waiters();
        }
    }

    /// `others` is its role in the partitions that are not its own.
    fn assign(&self, claims: &Claims, seat: &Seat, others: Role) {
        let (mut changed, share) = (false, claims.share(&seat.seating));
        for (number, (pool, own)) in pools(&mut lock(&self.plan)).zip(share).enumerate() {
            let others = if seat.is_unserved(number) { Role::Standby } else { others };
            changed |= pool.assign(if own { Role::Assigned } else { others });
        }
        if changed {
            self.container.changed.notify_waiters();
            let share = claims.share(&seat.seating).enumerate();
            tracing::info!(
                group = seat.partitions.name(),
                seat = seat.seating.seat,
                replicas = seat.seating.taken.len(),
                partitions = ?Vec::from_iter(share.filter_map(|(number, own)| own.then_some(number))),
                "this replica has a new share of the partitions"
            );
        }
    }

    /// The partitions of its share that have long had no consumer here. `since` has when each was
    /// first seen so.
    fn unserved(&self, since: &mut [Option<Instant>]) -> Vec<usize> {
        for (pool, since) in pools(&mut lock(&self.plan)).zip(&mut *since) {
            *since = pool.is_unserved().then(|| since.unwrap_or_else(Instant::now));
        }
        let long = |&number: &usize| since[number].is_some_and(|it| it.elapsed() > PASSING);
        (0..since.len()).filter(long).collect()
    }

    /// Ends when a stopping replica has left its seat.
    pub(super) async fn keep_seat(&self, (mut seat, claims): (Seat, Claims)) {
        let running = |plan: &Plan| plan.run.iter().any(|run| !run.stopping);
        let lines = LogLimit::new("balancing", Some(seat.partitions.name()));
        let (mut failing, mut pause) = (None, Duration::ZERO);
        let mut unserved_since = vec![None; seat.partitions.queues.len()];
        loop {
            let regular = tokio::select! {
                biased;
                () = self.wait_for(|plan| (plan.paused || !running(plan)).then_some(())) => {
                    self.set_joining(true);
                    unserved_since.fill(None);
                    seat.leave().await;
                    self.assign(&claims, &seat, Role::None);
                    let end = |plan: &mut Plan| (!plan.paused || !running(plan)).then(|| running(plan));
                    if !self.wait_for(end).await {
                        return;
                    }
                    false
                }
                () = seat.news() => false,
                () = sleep(pause) => true,
            };
            let mut kept = seat.keep().await;
            let sees_the_others = kept.is_ok();
            if sees_the_others {
                self.assign(&claims, &seat, Role::None);
            }
            self.set_joining(false);
            let unserved = self.unserved(&mut unserved_since);
            if sees_the_others && !unserved.is_empty() {
                seat.report_unserved(&unserved).await;
            }
            // After news the others are calling the roll, and would count it in both seats.
            if sees_the_others && regular {
                kept = seat.move_down().await;
            }
            let Err(error) = kept else {
                (failing, pause) = (None, seat.seating.next_roll_call());
                continue;
            };
            let (since, backoff) = failing.get_or_insert((Instant::now(), Backoff::default()));
            pause = backoff.next_pause();
            if since.elapsed() > PASSING {
                if !sees_the_others && (since.elapsed() > SLOW || !seat.is_slowness(&error)) {
                    self.assign(&claims, &seat, Role::Standby);
                }
                let cause = format!("the partitions are not being balanced; still trying: {error}");
                if lines.admit_unless_repeated(&cause) {
                    tracing::warn!(group = seat.partitions.name(), "{cause}");
                }
                // A worker's own trouble says more.
                let mut plan = lock(&self.plan);
                let working = pools(&mut plan).filter(|pool| pool.is_working());
                working.for_each(|pool| pool.context.log.failing(&cause, false));
            }
        }
    }
}

/// One for each partition, in order, until a stop.
fn pools(plan: &mut Plan) -> impl Iterator<Item = &mut Pool> {
    plan.run.iter_mut().filter(|run| !run.stopping).flat_map(|run| &mut run.pools)
}
