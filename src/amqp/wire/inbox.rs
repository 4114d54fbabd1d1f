//! What the broker sends on a channel: a bounded buffer that the socket's task fills.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::sync::mpsc;

use super::{
    guard::{ChannelEvent, Inbound},
    socket::Liveness,
};
use crate::Error;

pub(crate) struct Inbox {
    reads: mpsc::Receiver<Vec<ChannelEvent>>,
    /// What is left of the latest reads.
    events: VecDeque<ChannelEvent>,
    liveness: Arc<Liveness>,
}

impl Inbox {
    pub(in crate::amqp) fn new(
        reads: mpsc::Receiver<Vec<ChannelEvent>>,
        liveness: Arc<Liveness>,
    ) -> Self {
        Self { reads, events: VecDeque::new(), liveness }
    }

    /// The next event. After the last one of a channel that has ended, the cause.
    pub(crate) async fn next(&mut self) -> Result<ChannelEvent, Error> {
        match poll_fn(|cx| self.poll_next(cx)).await {
            Some(event) => Ok(event),
            None => Err(self.liveness.ended().await),
        }
    }

    /// Gives `None` after the last event of a channel that has ended.
    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<ChannelEvent>> {
        if self.events.is_empty() {
            self.events = ready!(self.reads.poll_recv(cx)).unwrap_or_default().into();
        }
        Poll::Ready(self.events.pop_front())
    }

    pub(crate) fn try_next(&mut self) -> Option<ChannelEvent> {
        if self.events.is_empty() {
            self.events = self.reads.try_recv().ok()?.into();
        }
        self.events.pop_front()
    }

    /// The answer to a `basic.get`, past any other events. If the channel ends, it never comes.
    pub(in crate::amqp) async fn got(&mut self) -> Option<Box<Inbound>> {
        while let Some(read) = self.reads.recv().await {
            let mut answer = None;
            for event in read {
                match event {
                    ChannelEvent::Got(got) => answer = Some(got),
                    other => self.events.push_back(other),
                }
            }
            if let Some(got) = answer {
                return got;
            }
        }
        std::future::pending().await
    }
}
