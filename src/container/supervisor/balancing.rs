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

impl Supervisor {
    /// Gives the pools their roles, before a start looks at whether they have subscribed.
    pub(super) fn take_share(&self, seat: Seat) -> (Seat, Claims) {
        let claims = Claims::new(seat.partitions.queues.len());
        self.assign(&claims, &seat, Role::None);
        (seat, claims)
    }

    /// `others` is its role in the partitions that are not its own.
    fn assign(&self, claims: &Claims, seat: &Seat, others: Role) {
        let (mut changed, share) = (false, claims.share(&seat.seating));
        for (pool, own) in pools(&mut lock(&self.plan)).zip(share) {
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

    /// Ends when a stopping replica has left its seat.
    pub(super) async fn keep_seat(&self, (mut seat, claims): (Seat, Claims)) {
        let running = |plan: &Plan| plan.run.iter().any(|run| !run.stopping);
        let lines = LogLimit::new("balancing", Some(seat.partitions.name()));
        let (mut failing, mut pause) = (None, seat.seating.next_roll_call());
        loop {
            let regular = tokio::select! {
                () = sleep(pause) => true,
                () = seat.news() => false,
                () = self.wait_for(|plan| (plan.paused || !running(plan)).then_some(())) => {
                    seat.leave().await;
                    self.assign(&claims, &seat, Role::None);
                    let end = |plan: &mut Plan| (!plan.paused || !running(plan)).then(|| running(plan));
                    if !self.wait_for(end).await {
                        return;
                    }
                    false
                }
            };
            let mut kept = seat.keep().await;
            let sees_the_others = kept.is_ok();
            if sees_the_others {
                self.assign(&claims, &seat, Role::None);
                // After news the others are calling the roll, and would count it in both seats.
                kept = if regular { seat.move_down().await } else { kept };
            }
            let Err(error) = kept else {
                (failing, pause) = (None, seat.seating.next_roll_call());
                continue;
            };
            let (since, backoff) = failing.get_or_insert((Instant::now(), Backoff::default()));
            pause = backoff.next_pause();
            if since.elapsed() > PASSING {
                if !sees_the_others {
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
