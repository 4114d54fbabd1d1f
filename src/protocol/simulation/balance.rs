//! The invariants that only partitions have: shares, moves, handovers and turns.

use std::{collections::BTreeSet, time::Duration};

use model::ChannelId;

use super::{
    Time,
    audit::check,
    driver::WorkerId,
    scenario::{Fault, Scenario},
    world::{Step, Verdict, World},
};

const INSPECT_EVERY: Duration = Duration::from_millis(250);
/// After a change, beside the time that calls take to end.
const EVEN_WITHIN: Duration = Duration::from_secs(10);
/// Beside the time that calls take to end.
const HANDOVER: Duration = Duration::from_secs(4);
/// A worker may wait this long for a batch to fill or marks to be counted, before it asks for a slot.
const BEFORE_ASKING: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Balance {
    /// When the latest change was, or when both sides will know of it.
    changed: Time,
    faults_left: usize,
    /// Since then, shares have been even.
    even: bool,
    /// Since then, every replica has come to agree with the broker, and nothing is left to move.
    settled: bool,
    /// The replica that has joined a settled group, and the partitions that have moved since.
    newcomer: Option<(usize, BTreeSet<usize>)>,
    /// For each partition, the channel that is holding it up, and since when.
    frozen: Vec<Option<(ChannelId, Time)>>,
    pub(super) figures: Figures,
}

/// How much schedules have covered, and the worst that they have seen.
#[derive(Debug, Default)]
pub(super) struct Figures {
    schedules: usize,
    messages: usize,
    changes: usize,
    time: Duration,
    /// The sizes at which a group has settled.
    sizes: BTreeSet<usize>,
    settlings: usize,
    joins_checked: usize,
    moves: usize,
    repeats: usize,
    slowest_balance: Duration,
    slowest_handover: Duration,
}

impl Figures {
    pub(super) fn add(&mut self, world: &World) {
        let (more, faults) = (&world.balance.figures, world.scenario.faults.iter());
        self.schedules += 1;
        self.messages += world.scenario.messages.len();
        self.changes += faults.filter(|(_, fault)| !matches!(fault, Fault::Dismiss(_))).count();
        self.time += world.now;
        self.sizes.extend(&more.sizes);
        self.settlings += more.settlings;
        self.joins_checked += more.joins_checked;
        self.moves += more.moves;
        self.repeats += world.audit.repeats;
        self.slowest_balance = self.slowest_balance.max(more.slowest_balance);
        self.slowest_handover = self.slowest_handover.max(more.slowest_handover);
    }
}

impl Balance {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let (faults_left, frozen) = (scenario.faults.len(), vec![None; scenario.queues()]);
        Self { faults_left, frozen, ..Self::default() }
    }

    pub(super) fn disturbed(&mut self, newcomer: Option<usize>, now: Time) {
        self.newcomer = newcomer.filter(|_| self.settled).map(|replica| (replica, BTreeSet::new()));
        (self.even, self.settled, self.faults_left) = (false, false, self.faults_left - 1);
        self.unsettled_until(now);
    }

    pub(super) fn unsettled_until(&mut self, time: Time) {
        self.changed = self.changed.max(time);
    }
}

impl World {
    /// A group's schedule goes on until the balance is back after its last change.
    pub(super) fn is_at_rest(&self) -> bool {
        self.scenario.group.is_none() || (self.balance.settled && self.balance.faults_left == 0)
    }

    /// The worker has started a call.
    pub(super) fn take_slot(&mut self, id: WorkerId) -> Verdict {
        self.replicas[id.replica].calls += 1;
        let calls = self.replicas[id.replica].calls;
        let most = self.scenario.group.as_ref().map_or(usize::MAX, |group| group.in_flight);
        check!(calls <= most, "replica {} has {calls} calls in flight", id.replica);
        Ok(())
    }

    /// The queue's active consumer has lost its place.
    pub(super) fn note_move(&mut self, queue: usize) -> Verdict {
        check!(!self.balance.settled, "partition {queue} moved in a settled group");
        self.balance.figures.moves += 1;
        self.balance.newcomer.iter_mut().for_each(|(_, moved)| _ = moved.insert(queue));
        Ok(())
    }

    pub(super) fn inspect(&mut self) -> Verdict {
        let Some(group) = &self.scenario.group else { return Ok(()) };
        let (call, latency) = (group.longest_call, self.scenario.latency);
        let rounds = group.partitions.div_ceil(group.in_flight);
        self.at(self.now + INSPECT_EVERY, Step::Inspect);
        self.check_turns(BEFORE_ASKING + (call + latency * 8) * (rounds as u32 + 1))?;
        self.check_handovers(HANDOVER + call)?;
        // This is the last look before the time is up.
        self.check_shares(EVEN_WITHIN + call - INSPECT_EVERY)
    }

    /// Slots go round, so a partition waits at most for one call of each other.
    fn check_turns(&mut self, longest: Duration) -> Verdict {
        let (now, instant) = (self.now, self.instant());
        for replica in &mut self.replicas {
            let barred = replica.gate.circuit_open() || replica.gate.is_throttled(instant);
            for driver in &mut replica.workers {
                let Some(since) = &mut driver.waiting else { continue };
                *since = if barred { now } else { *since };
                check!(now - *since <= longest, "{:?} has had no turn since {since:?}", driver.id);
            }
        }
        Ok(())
    }

    fn check_handovers(&mut self, longest: Duration) -> Verdict {
        for queue in 0..self.scenario.queues() {
            let (holder, now) = (self.in_the_way(queue), self.now);
            let Balance { frozen, figures, .. } = &mut self.balance;
            let same = frozen[queue].filter(|&(channel, _)| Some(channel) == holder);
            frozen[queue] = same.or(holder.map(|channel| (channel, now)));
            if let Some((_, since)) = same {
                check!(now - since <= longest, "partition {queue} has been frozen since {since:?}");
                figures.slowest_handover = figures.slowest_handover.max(now - since);
            }
        }
        Ok(())
    }

    /// A live consumer that keeps a live successor waiting.
    fn in_the_way(&self, queue: usize) -> Option<ChannelId> {
        let active = self.broker.active(queue).filter(|active| !active.silent)?;
        let mut others = self.broker.open_channels(queue);
        others.any(|other| !other.silent && other.id != active.id).then_some(active.id)
    }

    fn check_shares(&mut self, longest: Duration) -> Verdict {
        if self.balance.settled {
            return Ok(());
        }
        let owner = |queue| self.broker.active(queue).filter(|it| !it.silent).map(|it| it.worker);
        let owners: Vec<_> = (0..self.scenario.queues()).filter_map(owner).collect();
        let wanted = (0..self.replicas.len()).filter(|&replica| self.roster.wanted[replica]);
        let share = |replica| owners.iter().filter(|owner| owner.replica == replica).count();
        let shares: Vec<_> = wanted.map(share).collect();
        let least = self.scenario.queues() / shares.len();
        let even = shares.iter().sum::<usize>() == self.scenario.queues()
            && shares.iter().all(|share| (least..=least + 1).contains(share));
        let agreed = even && self.now >= self.balance.changed && self.is_agreed(&owners);
        let (waited, balance) = (self.now.saturating_sub(self.balance.changed), &mut self.balance);
        check!(even || waited <= longest, "the shares are {shares:?} after {waited:?}");
        check!(agreed || waited <= longest, "the replicas disagree after {waited:?}");
        if !std::mem::replace(&mut balance.even, even) && even {
            balance.figures.slowest_balance = balance.figures.slowest_balance.max(waited);
        }
        if !agreed {
            return Ok(());
        }
        balance.settled = true;
        balance.figures.settlings += 1;
        balance.figures.sizes.insert(shares.len());
        if let Some((newcomer, moved)) = balance.newcomer.take() {
            balance.figures.joins_checked += 1;
            let its = owners.iter().filter(|it| it.replica == newcomer).map(|it| it.queue);
            check!(moved.iter().copied().eq(its), "replica {newcomer}'s join moved {moved:?}");
        }
        self.log(format_args!("the group has settled, with shares of {shares:?}"));
        Ok(())
    }

    /// Whether N replicas have the first N seats and know it, and each
    /// partition is with the worker that is meant to keep it.
    fn is_agreed(&self, owners: &[WorkerId]) -> bool {
        let replicas = self.roster.wanted.iter().filter(|&&wanted| wanted).count();
        let agrees = |(index, &wanted): (usize, &bool)| {
            let replica = &self.replicas[index];
            let Some(member) = replica.member.as_ref().filter(|_| wanted) else {
                return !replica.running;
            };
            replica.is_working()
                && member.seated
                && member.seating.taken.iter().copied().eq(0..replicas)
                && member.pools.iter().all(|pool| pool.worker.is_some() == pool.assigned)
        };
        let stays = |owner: &WorkerId| {
            let member = self.replicas[owner.replica].member.as_ref();
            member.is_some_and(|member| member.pools[owner.queue].assigned)
                && self.broker.open_channels(owner.queue).all(|channel| !channel.silent)
        };
        self.seats.taken.keys().copied().eq(0..replicas)
            && self.roster.wanted.iter().enumerate().all(agrees)
            && owners.iter().all(stays)
    }
}
