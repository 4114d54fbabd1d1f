//! When to ask the broker how many messages wait in a queue.

use std::time::Duration;

use tokio::time::Instant;

/// For a count that is known to have changed, or that is being watched.
const SOON: Duration = Duration::from_secs(1);
const USUALLY: Duration = Duration::from_secs(10);
/// With many queues, a container asks about one in this time, on average.
const EACH: Duration = Duration::from_millis(40);
/// Each refusal is an error in the broker's log, so it is risked this many times more rarely.
const REFUSED: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Ready(u32),
    /// A parking queue or a delay queue is made when it is first needed.
    Missing,
    Forbidden,
    Failed,
}

#[derive(Debug, Default)]
pub(crate) struct Count {
    answer: Option<Answer>,
    asked: Option<Instant>,
    hurried: bool,
}

impl Count {
    /// Whether to ask now, if the container counts `queues` in all.
    pub(crate) fn asks(&mut self, queues: usize, now: Instant) -> bool {
        let usual = USUALLY.max(EACH * queues as u32);
        let pause = match self.answer {
            Some(Answer::Forbidden) => usual * REFUSED,
            _ if self.hurried => SOON,
            Some(Answer::Missing) => usual * REFUSED,
            _ => usual,
        };
        let due = self.asked.is_none_or(|asked| now >= asked + pause);
        if due {
            (self.asked, self.hurried) = (Some(now), false);
        }
        due
    }

    pub(crate) fn hurry(&mut self) {
        self.hurried = true;
    }

    pub(crate) fn answered(&mut self, answer: Answer) {
        self.answer = Some(answer);
    }

    pub(crate) fn exists(&self) -> bool {
        matches!(self.answer, Some(Answer::Ready(_)))
    }

    pub(crate) fn is_missing(&self) -> bool {
        self.answer == Some(Answer::Missing)
    }

    pub(crate) fn ready(&self) -> Option<u32> {
        match self.answer? {
            Answer::Ready(ready) => Some(ready),
            Answer::Missing => Some(0),
            Answer::Forbidden | Answer::Failed => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The questions about one of `queues` in an hour, if it is hurried in each of the first seconds.
    fn questions(queues: usize, answer: Answer, hurried: u32) -> usize {
        let (mut count, start) = (Count::default(), Instant::now());
        let asks = |second: &u32| {
            if *second < hurried {
                count.hurry();
            }
            let asks = count.asks(queues, start + SOON * *second);
            count.answered(answer);
            asks
        };
        (0..3600).filter(asks).count()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn questions_are_few_however_many_queues(queues in 1..2000_usize, hurried in 1..50_u32) {
            let usual = questions(queues, Answer::Ready(1), 0);
            prop_assert!((usual - 1) * queues <= 25 * 3600);
            prop_assert!(queues > 250 || usual == 360);
            for refusal in [Answer::Missing, Answer::Forbidden] {
                prop_assert!(questions(queues, refusal, 0) <= 6);
            }
            prop_assert!(questions(queues, Answer::Missing, hurried) >= hurried as usize);
            prop_assert!(questions(queues, Answer::Forbidden, hurried) <= 6);
        }
    }
}
