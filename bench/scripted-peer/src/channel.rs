//! One channel: its consumers, their prefetch, and the deliveries that await an ack.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::ShortString;
use anyhow::{Context, Result, bail, ensure};

use crate::ledger::Ledger;
use crate::replay::Replay;
use crate::wire;

#[derive(Debug, Default)]
pub struct Channel {
    id: u16,
    /// For consumers yet to be created, as on RabbitMQ; 0 is no limit.
    prefetch: u16,
    /// Cancelled ones stay, since their deliveries can still be acked.
    consumers: Vec<Consumer>,
    /// The consumer of each delivery up to `last_tag`, or `None` where it is settled.
    unacked: VecDeque<Option<usize>>,
    last_tag: u64,
    pub confirming: bool,
    published: u64,
    confirmed: u64,
}

#[derive(Debug)]
struct Consumer {
    tag: ShortString,
    /// `None` once there is nothing to take from.
    queue: Option<usize>,
    credit: u64,
    replay: Replay,
}

impl Channel {
    pub fn new(id: u16) -> Self {
        Self { id, ..Self::default() }
    }

    /// Carries out a method of the `basic` class, and gives its answer.
    pub fn call(
        &mut self,
        method: basic::AMQPMethod,
        ledger: &mut Ledger,
    ) -> Result<Option<basic::AMQPMethod>> {
        use basic::AMQPMethod as Basic;
        Ok(match method {
            Basic::Ack(ack) => {
                ledger.tally.acked += self.ack(&ack)?;
                None
            }
            Basic::Publish(_) => {
                self.published += 1;
                ledger.tally.published += 1;
                None
            }
            Basic::Qos(qos) => {
                ensure!(!qos.global, "a global prefetch is not scripted");
                self.prefetch = qos.prefetch_count;
                Some(Basic::QosOk(basic::QosOk {}))
            }
            Basic::Consume(consume) => {
                let answered = !consume.nowait;
                let consumer_tag = self.consume(consume, ledger)?;
                answered.then_some(Basic::ConsumeOk(basic::ConsumeOk { consumer_tag }))
            }
            Basic::Cancel(basic::Cancel { consumer_tag, nowait }) => {
                for consumer in self.consumers.iter_mut().filter(|c| c.tag == consumer_tag) {
                    consumer.queue = None;
                }
                (!nowait).then_some(Basic::CancelOk(basic::CancelOk { consumer_tag }))
            }
            other => bail!("{other:?} is not scripted"),
        })
    }

    fn consume(&mut self, mut consume: basic::Consume, ledger: &Ledger) -> Result<ShortString> {
        let queue = ledger.find(consume.queue.as_str());
        ensure!(queue.is_none() || !consume.no_ack, "contestants have to ack");
        if consume.consumer_tag.as_str().is_empty() {
            // As long as the tags that RabbitMQ makes up.
            consume.consumer_tag = format!("amq.ctag-{:022}", self.consumers.len()).into();
        }
        self.consumers.push(Consumer {
            tag: consume.consumer_tag.clone(),
            queue,
            credit: if self.prefetch == 0 { ledger.job.count } else { self.prefetch.into() },
            replay: Replay::new(&ledger.job, self.id, &consume),
        });
        Ok(consume.consumer_tag)
    }

    /// Gives the number of deliveries settled. Like RabbitMQ, it refuses a tag that is not
    /// outstanding, even in a cumulative ack.
    fn ack(&mut self, ack: &basic::Ack) -> Result<u64> {
        let oldest_tag = self.last_tag + 1 - self.unacked.len() as u64;
        let last = (ack.delivery_tag.checked_sub(oldest_tag).map(|index| index as usize))
            .filter(|&index| matches!(self.unacked.get(index), Some(Some(_))))
            .with_context(|| format!("unknown delivery tag {}", ack.delivery_tag))?;
        let first = if ack.multiple { 0 } else { last };
        let mut settled = 0;
        for consumer in self.unacked.range_mut(first..=last).filter_map(Option::take) {
            self.consumers[consumer].credit += 1;
            settled += 1;
        }
        while self.unacked.front() == Some(&None) {
            self.unacked.pop_front();
        }
        Ok(settled)
    }

    /// Confirms every publish so far with one frame.
    pub fn confirm(&mut self, output: &mut Vec<u8>) {
        if self.confirming && self.confirmed < self.published {
            self.confirmed = self.published;
            let ack = basic::Ack { delivery_tag: self.confirmed, multiple: true };
            wire::encode_method(self.id, AMQPClass::Basic(basic::AMQPMethod::Ack(ack)), output);
        }
    }

    /// Delivers what the prefetch allows, until `output` holds `limit` bytes.
    pub fn deliver(&mut self, ledger: &mut Ledger, output: &mut Vec<u8>, limit: usize) {
        for (index, consumer) in self.consumers.iter_mut().enumerate() {
            while consumer.credit > 0
                && output.len() < limit
                && let Some(stamp) = consumer.queue.and_then(|queue| ledger.take(queue))
            {
                consumer.credit -= 1;
                self.last_tag += 1;
                self.unacked.push_back(Some(index));
                consumer.replay.write(self.last_tag, stamp, output);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use basic::AMQPMethod as Basic;
    use contest::Job;

    use super::*;

    struct Script(Channel, Ledger);

    impl Script {
        fn new() -> Self {
            Self(Channel::new(1), Ledger::new(&Job { count: 100, ..Job::default() }))
        }

        /// Gives the number of deliveries made so far.
        fn call(&mut self, method: Basic) -> Result<u64> {
            self.0.call(method, &mut self.1)?;
            self.0.deliver(&mut self.1, &mut Vec::new(), usize::MAX);
            Ok(self.0.last_tag)
        }

        fn consume(&mut self, tag: &str, prefetch_count: u16) -> u64 {
            self.call(Basic::Qos(basic::Qos { prefetch_count, global: false })).unwrap();
            let (queue, consumer_tag) = (self.1.job.queue.as_str().into(), tag.into());
            self.call(Basic::Consume(basic::Consume { queue, consumer_tag, ..Default::default() }))
                .unwrap()
        }

        fn ack(&mut self, delivery_tag: u64, multiple: bool) -> Result<u64> {
            self.call(Basic::Ack(basic::Ack { delivery_tag, multiple }))
        }
    }

    #[test]
    fn a_second_consumer_widens_the_prefetch_and_one_ack_covers_both() {
        let mut script = Script::new();
        assert_eq!(script.consume("narrow", 1), 1);
        assert_eq!(script.consume("wide", 10), 11);
        let cancel = basic::Cancel { consumer_tag: "narrow".into(), nowait: false };
        script.call(Basic::Cancel(cancel)).unwrap();
        assert_eq!(script.ack(5, true).unwrap(), 15);
        assert_eq!(script.1.tally.acked, 5);
    }

    #[test]
    fn an_ack_must_name_an_outstanding_tag() {
        let mut script = Script::new();
        script.consume("only", 5);
        script.ack(3, false).unwrap();
        assert!(script.ack(3, true).is_err());
        assert!(script.ack(50, false).is_err());
        script.ack(4, true).unwrap();
        assert_eq!(script.1.tally.acked, 4);
    }
}
