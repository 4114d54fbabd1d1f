//! Does what each message's fate says, and journals every call.

use std::{
    collections::HashMap,
    panic, process,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rabbit_listener::{Delivery, Failure, MessageListener, async_trait};

use super::{Post, control::Notice, sampling};
use crate::{
    journal::{Journal, Outcome, Series, Time, micros, now},
    partitions::{self, PARTITIONED},
    traffic::{self, Fate, Label},
};

#[derive(Clone)]
pub struct Listener {
    calls: Arc<HashMap<&'static str, Journal>>,
    peaks: Arc<Journal>,
    least_micros: Arc<AtomicU64>,
}

impl Listener {
    pub fn new(post: &Post, queues: &[&'static str]) -> Self {
        let calls = queues.iter().map(|&queue| (queue, post.journal(Series::calls(queue))));
        Self {
            calls: Arc::new(calls.collect()),
            peaks: Arc::new(post.journal(Series::peaks())),
            least_micros: Arc::default(),
        }
    }

    pub fn slow_down(&self, least: Duration) {
        self.least_micros.store(micros(least), Relaxed);
    }

    fn journal(&self, queue: &str, Label { number, .. }: Label) -> &Journal {
        if traffic::queue(number) != PARTITIONED {
            return &self.calls[queue];
        }
        // The audit takes the partition from the number. This panic gets a stray message parked.
        assert_eq!(queue, partitions::queue(partitions::of(number)), "the queue of {number}");
        &self.calls[PARTITIONED]
    }

    fn duration(&self, Label { number, fate }: Label, outcome: Outcome) -> Duration {
        let usual = Duration::from_millis(match fate {
            Fate::SucceedsSlowly => 150,
            Fate::IsLarge => 400,
            // Calls of uneven length would overtake one another if nothing kept them in order.
            _ => number % 3,
        });
        // Several slow failures in a row would be a silence of the listener's own making.
        let least = if outcome == Outcome::Done { self.least_micros.load(Relaxed) } else { 0 };
        usual.max(Duration::from_micros(least))
    }
}

#[async_trait]
impl MessageListener for Listener {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let Some(label) = Label::of(delivery.body()) else { return Ok(()) };
        let call = Call::begin(self.journal(delivery.queue(), label), label);
        let (outcome, result) = match (label.fate, delivery.attempt() == 1) {
            (Fate::FailsOnce, true) => (Outcome::Failed, Err(Failure::retry("as planned"))),
            (Fate::FailsPermanently, _) => (Outcome::Failed, Err(Failure::permanent("as planned"))),
            (Fate::PanicsOnce, true) | (Fate::AlwaysPanics, _) => (Outcome::Panicked, Ok(())),
            (Fate::Kills, _) => (Outcome::Crashed, Ok(())),
            _ => (Outcome::Done, Ok(())),
        };
        if label.fate == Fate::SucceedsSlowly {
            Notice::BeganSlowCall.give();
        }
        tokio::time::sleep(self.duration(label, outcome)).await;
        call.end(outcome);
        match outcome {
            // Unlike `panic!`, this prints nothing, so that a real panic stands out.
            Outcome::Panicked => panic::resume_unwind(Box::new("as planned")),
            Outcome::Crashed => {
                sampling::note_peak(&self.peaks);
                process::abort()
            }
            _ if label.fate == Fate::IsLarge => Notice::HandledLargeBody.give(),
            _ => {}
        }
        result
    }
}

/// Journals on drop, since a call that the library abandons can overlap another too.
struct Call<'a> {
    journal: &'a Journal,
    label: Label,
    began: Time,
    outcome: Outcome,
}

impl<'a> Call<'a> {
    fn begin(journal: &'a Journal, label: Label) -> Self {
        Self { journal, label, began: now(), outcome: Outcome::Abandoned }
    }

    fn end(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.journal.note(self.label, self.began, self.outcome);
    }
}
