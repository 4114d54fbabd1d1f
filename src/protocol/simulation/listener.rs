//! The listener's calls, and the copies that follow their failures.

use std::time::Duration;

use super::{
    driver::{WorkerId, WorkerStep},
    scenario::{Behaviour, Regression, number},
    world::{Step, Verdict, World},
};
use crate::{
    listener::{self, Fault},
    protocol::{Call, Disposition, Event, Unsettled},
};

impl World {
    pub(super) fn start_call(
        &mut self,
        id: WorkerId,
        channel: Option<usize>,
        call: Call,
    ) -> Verdict {
        let numbers: Vec<_> = call.batch.iter().map(|one| number(&one.delivery)).collect();
        self.log(format_args!("{id:?} calls {numbers:?}"));
        let live = channel.is_some_and(|channel| !self.broker.channels[channel].silent);
        self.audit.called(&self.scenario, id, &call, live)?;
        let marked = self.driver(id).is_some_and(|driver| driver.marked.remove(&call.id));
        self.use_dependency(id.replica, marked)?;
        self.take_slot(id)?;
        let takes = numbers.iter().map(|&number| self.scenario.messages[number].takes).max();
        let took = takes.unwrap_or_default() + self.up_to(Duration::from_micros(100));
        self.at(self.now + took, Step::Worker(id, WorkerStep::CallEnds(Box::new(call), took)));
        Ok(())
    }

    pub(super) fn end_call(&mut self, id: WorkerId, mut call: Call, took: Duration) -> Verdict {
        let behaviour = |one: &Unsettled| self.scenario.messages[number(&one.delivery)].behaviour;
        if let Some(killer) = call.batch.iter().find(|one| match behaviour(one) {
            Behaviour::Killer => true,
            Behaviour::KillerOnRetry => one.progress.attempts > 0,
            _ => false,
        }) {
            let killer = number(&killer.delivery);
            self.log(format_args!("{killer} kills replica {}", id.replica));
            self.audit.crashed(&self.scenario, killer, self.now)?;
            self.kill(id.replica);
            return Ok(());
        }
        for one in &mut call.batch {
            let message = number(&one.delivery);
            let action = match self.scenario.messages[message].behaviour {
                Behaviour::Flaky | Behaviour::KillerOnRetry if one.progress.attempts == 0 => {
                    Some(listener::Action::Retry)
                }
                Behaviour::Hopeless => Some(listener::Action::Permanent),
                _ => self.ask_dependency(id.replica, message),
            };
            if let Some(driver) = self.driver(id) {
                driver.failed.remove(&message);
                driver.failed.extend(action.map(|_| message));
            }
            one.outcome =
                action.map_or(Ok(None), |action| Err(Fault { action, text: String::new() }.into()));
        }
        self.audit.returned(id, &call, self.now);
        self.replicas[id.replica].calls -= 1;
        if took >= Duration::from_secs(2)
            && self.scenario.regression == Some(Regression::SubscribeBeforeClosing)
            && self.scenario.is_sole()
            && self.replicas[id.replica].workers.len() == 1
        {
            self.add_worker(id.replica, id.queue)?;
            self.within(self.scenario.latency * 10, Step::Worker(id, WorkerStep::Stop));
        }
        self.advance(id, Some(Event::CallEnded { call, took, frees_slot: true }))
    }

    pub(super) fn store(
        &mut self,
        id: WorkerId,
        unsettled: &Unsettled,
        disposition: &Disposition,
    ) -> Verdict {
        let message = number(&unsettled.delivery);
        self.log(format_args!("broker: stores {message} for {disposition:?}"));
        if matches!(disposition, Disposition::Renew) {
            self.scenario.messages[message].inherited = false;
            self.audit.renewed(message);
            self.publish(message);
            return Ok(());
        }
        let excused =
            unsettled.progress.attempts > 0 && self.excuses_parking(id.replica, message)?;
        self.audit.parked(&self.scenario, unsettled, excused, self.now)
    }
}
