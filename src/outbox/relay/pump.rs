//! A relay's main loop: it reads rows, and writes back what the broker has said of them.
//!
//! Its statements run one after another, so a read never sees a row that is being deleted or moved.
//! Sends go on meanwhile.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    Expected,
    cursor::Cursor,
    database_failed,
    sends::Sends,
    shards::Shards,
    status::{Part, Status},
    store::{Page, Store},
    window::Changes,
};
use crate::{sql::Database, util::Backoff};

/// How often it looks for what other processes have written, and for what has fallen due.
const POLL: Duration = Duration::from_millis(50);
/// While a row is expected, it looks after this part of the time since that was written.
const EXPECTED_PART: u32 = 4;
/// Each row of the latest read adds this to the shortest pause, so that busy writers get few, large
/// reads.
const PAUSE_PER_ROW: Duration = Duration::from_millis(1);
const LONGEST_BUSY_PAUSE: Duration = Duration::from_millis(8);
/// Confirmed rows are deleted once there are this many, or else at the next poll.
const DELETED_AT_ONCE: usize = 1024;
/// How often it reads from the first row, and wakes held keys, in case rows were changed by hand.
const SWEEP: Duration = Duration::from_secs(20);

#[derive(Default)]
struct Cursors {
    ready: Cursor,
    scheduled: Cursor,
}

pub(super) struct Pump<'a, DB: Database> {
    store: &'a Store<DB>,
    status: &'a Status,
    expected: &'a Expected,
    sends: Sends<'a>,
    shards: Shards,
    cursors: Cursors,
    /// Taken from the window, and not yet known to be written.
    unwritten: Option<Changes>,
    /// When the latest read ended, and how many rows it gave. `None` if there are more.
    read: Option<(Instant, usize)>,
    next_poll: Instant,
    next_sweep: Instant,
}

impl<'a, DB: Database> Pump<'a, DB> {
    pub(super) fn new(
        store: &'a Store<DB>,
        status: &'a Status,
        expected: &'a Expected,
        sends: Sends<'a>,
    ) -> Self {
        let (now, (shards, cursors, unwritten, read)) = (Instant::now(), Default::default());
        Self {
            store,
            status,
            expected,
            sends,
            shards,
            cursors,
            unwritten,
            read,
            next_poll: now,
            next_sweep: now,
        }
    }

    pub(super) async fn run(&mut self, stopping: &CancellationToken) {
        let mut backoff = Backoff::default();
        while !stopping.is_cancelled() {
            let failure = self.step().await.err().map(database_failed);
            let failed = failure.is_some();
            self.status.report(Part::Rows, failure);
            if failed {
                (self.cursors, self.read) = Default::default();
                stopping
                    .run_until_cancelled(self.sends.meanwhile(sleep(backoff.next_pause())))
                    .await;
            } else {
                backoff = Backoff::default();
                stopping.run_until_cancelled(self.wait()).await;
            }
        }
    }

    /// Waits for the answers to what has been sent, and writes them.
    pub(super) async fn finish(&mut self, patience: Duration) -> sqlx::Result<()> {
        self.expected.watch(Shards::NONE);
        self.sends.window.keep(Shards::NONE);
        self.sends.until(sleep(patience), Sends::is_idle).await;
        self.write().await?;
        self.write().await
    }

    async fn step(&mut self) -> sqlx::Result<()> {
        let now = Instant::now();
        self.follow_lease(now);
        let polling = now >= self.next_poll;
        if polling || self.unwritten.is_some() || must_write(&self.sends) {
            self.write().await?;
        }
        if polling {
            self.next_poll = now + POLL;
        }
        if self.shards == Shards::NONE || !self.sends.window.has_room() {
            return Ok(());
        }
        if polling {
            self.poll(now).await?;
        }
        if polling || self.next_read().is_some_and(|due| due <= now) {
            let read = self.store.read(self.shards, &mut self.cursors.ready);
            let Page { rows, has_more } = self.sends.meanwhile(read).await?;
            self.read = (!has_more).then(|| (Instant::now(), rows.len()));
            self.expected.seen(rows.iter().map(|row| row.id));
            rows.into_iter().for_each(|row| self.sends.window.add(row));
        }
        Ok(())
    }

    fn follow_lease(&mut self, now: Instant) {
        let mut state = self.status.state();
        let granted = state.granted(now);
        if granted != self.shards {
            self.sends.window.keep(granted);
            self.expected.watch(granted);
            (self.shards, self.cursors, self.read) = (granted, Cursors::default(), None);
            state.in_use = state.in_use | granted;
        }
        if state.in_use != granted {
            state.in_use = granted | self.sends.window.shards();
        }
    }

    async fn write(&mut self) -> sqlx::Result<()> {
        let changes = self.unwritten.get_or_insert_with(|| self.sends.window.take_changes());
        if changes.len() > 0 {
            self.sends.meanwhile(self.store.write(changes)).await?;
        }
        self.unwritten.take().into_iter().for_each(|changes| self.sends.window.written(changes));
        Ok(())
    }

    /// Takes up the scheduled and the held rows whose time has come.
    async fn poll(&mut self, now: Instant) -> sqlx::Result<()> {
        let (store, shards) = (self.store, self.shards);
        if now >= self.next_sweep && self.read.is_some() {
            self.sends.meanwhile(store.wake_all(shards)).await?;
            (self.next_sweep, self.cursors) = (now + SWEEP, Cursors::default());
        }
        let cursor = &mut self.cursors.scheduled;
        let due = self.sends.meanwhile(store.due(shards, cursor, POLL)).await?;
        match due.scheduled_in {
            Some(Duration::ZERO) if self.sends.meanwhile(store.promote(shards, cursor)).await? => {
                self.next_poll = now;
            }
            // The database counts in whole milliseconds, or the row is being cancelled.
            Some(Duration::ZERO) => self.next_poll = now + POLL / 5,
            Some(wait) => self.next_poll = self.next_poll.min(Instant::now() + wait),
            None => {}
        }
        if due.held && !self.sends.window.has_held_rows() {
            let rows = self.sends.meanwhile(store.read_held(shards)).await?;
            rows.into_iter().for_each(|row| self.sends.window.add(row));
            self.next_poll = self.next_poll.min(now + POLL / 5);
        }
        Ok(())
    }

    /// When to read ahead of the next poll, if there is reason to.
    fn next_read(&self) -> Option<Instant> {
        let Some((read, rows)) = self.read else { return Some(self.next_poll - POLL) };
        let written = self.expected.latest()?;
        let shortest = LONGEST_BUSY_PAUSE.min(PAUSE_PER_ROW * rows.max(1) as u32);
        Some(
            (read + shortest.max((read - written) / EXPECTED_PART))
                .max(written + PAUSE_PER_ROW / 2),
        )
    }

    async fn wait(&mut self) {
        let reads = self.shards != Shards::NONE;
        let (due, more) = (self.next_read(), reads && self.read.is_none());
        let due = due.filter(|_| reads && self.sends.window.has_room());
        let time = due.map_or(self.next_poll, |due| due.min(self.next_poll));
        let woken = async {
            tokio::select! {
                () = sleep_until(time), if time > Instant::now() => {}
                () = tokio::task::yield_now(), if time <= Instant::now() => {}
                () = self.expected.added.notified(), if due.is_none_or(|due| due > Instant::now() + LONGEST_BUSY_PAUSE) => {}
            }
        };
        self.sends
            .until(woken, |sends| must_write(sends) || (more && sends.window.has_room()))
            .await;
    }
}

/// Until a blocked row is held, a discard of the one ahead would let later rows overtake it.
fn must_write(sends: &Sends<'_>) -> bool {
    let changes = sends.window.changes();
    changes.len() >= DELETED_AT_ONCE || !changes.blocked.is_empty()
}
