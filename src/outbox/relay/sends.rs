//! The messages that a relay has sent, and the broker has yet to answer.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, interval};

use super::{
    route::Route,
    status::{Part, Status},
    window::{Refusal, Row, RowId, Window},
};
use crate::{Broker, Destination, Error, ErrorKind, Message, message::Text, outbox::entry};

/// With no answer at all for this long, the relay is stalled.
const SILENCE: Duration = Duration::from_secs(3);
/// Beyond this many, idle routes are closed.
const KEPT_ROUTES: usize = 16;

type Answer = (RowId, u32, Result<(), Box<Failed>>);

struct Failed {
    error: Error,
    /// Unless its row cannot be read.
    sent: Option<(Destination, Message)>,
}

pub(super) struct Sends<'a> {
    broker: &'a Broker,
    status: &'a Status,
    pub(super) window: Window,
    /// By exchange.
    routes: HashMap<Text, Arc<Route>>,
    unanswered: FuturesUnordered<BoxFuture<'a, Answer>>,
    /// When the broker last answered, or had nothing to answer.
    heard: Instant,
}

impl<'a> Sends<'a> {
    pub(super) fn new(broker: &'a Broker, status: &'a Status) -> Self {
        let (window, routes, unanswered) = Default::default();
        Self { broker, status, window, routes, unanswered, heard: Instant::now() }
    }

    /// Keeps sending until `work` is done.
    pub(super) async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> T {
        match self.until(work, |_| false).await {
            Some(result) => result,
            None => unreachable!("only the work can end the wait"),
        }
    }

    /// Keeps sending until `work` is done or `enough` holds.
    pub(super) async fn until<T>(
        &mut self,
        work: impl Future<Output = T>,
        enough: impl Fn(&Self) -> bool,
    ) -> Option<T> {
        let (mut work, mut look) = (pin!(work), interval(SILENCE / 6));
        loop {
            self.send_what_is_ready();
            if enough(self) {
                return None;
            }
            tokio::select! {
                biased;
                result = &mut work => return Some(result),
                Some(answer) = self.unanswered.next() => {
                    self.take(answer);
                    while let Some(Some(answer)) = self.unanswered.next().now_or_never() {
                        self.take(answer);
                    }
                    self.heard = Instant::now();
                    self.status.report(Part::Broker, None);
                }
                _ = look.tick(), if !self.is_idle() => self.report_silence(),
            }
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unanswered.is_empty()
    }

    fn send_what_is_ready(&mut self) {
        let now = Instant::now();
        if self.is_idle() {
            self.heard = now;
        }
        // Once its lease has ended, another relay may be sending the same rows.
        if self.status.state().lease.is_none_or(|(_, end)| end <= now) {
            return;
        }
        while let Some(Row { id, attempts, record, .. }) = self.window.next() {
            let sending = entry::open(&record).map(|sent| (self.route(&sent.0), sent));
            let broker = self.broker;
            let answer = async move {
                let (route, sent) = sending.map_err(|error| Failed { error, sent: None })?;
                let Err(error) = route.send(sent.0.clone(), sent.1.clone()).await else {
                    return Ok(());
                };
                let error = Box::pin(broker.0.publishing.counts.explain(&sent.0, error)).await;
                Err(Box::new(Failed { error, sent: Some(sent) }))
            };
            self.unanswered.push(answer.map(move |answer| (id, attempts, answer)).boxed());
        }
    }

    fn route(&mut self, Destination { exchange, .. }: &Destination) -> Arc<Route> {
        if let Some(route) = self.routes.get(exchange) {
            return Arc::clone(route);
        }
        if self.routes.len() >= KEPT_ROUTES {
            self.routes.retain(|_, route| Arc::strong_count(route) > 1);
        }
        let route = Arc::new(Route::new(self.broker.0.publishing.relay_channel()));
        Arc::clone(self.routes.entry(exchange.clone()).or_insert(route))
    }

    /// A channel sends again by itself through any outage, so an error is about the message.
    fn take(&mut self, (row, attempts, answer): Answer) {
        match answer.map_err(|failed| *failed) {
            Ok(()) => {
                self.status.meters.sent.increment(1);
                self.window.confirmed(row);
            }
            // The broker handle has been closed, and the row stays as it is.
            Err(Failed { error, .. })
                if matches!(error.kind(), ErrorKind::NotSent | ErrorKind::Unknown)
                    && self.broker.0.closing.is_cancelled() => {}
            Err(Failed { error, sent }) => {
                let (attempts, error) = (attempts.saturating_add(1), error.to_string());
                self.status.refused(sent.as_ref(), attempts, &error);
                self.window.refused(Refusal { row, attempts, error });
            }
        }
    }

    fn report_silence(&self) {
        let waiting = self.routes.values().find(|route| Arc::strong_count(route) > 1);
        if let Some(route) = waiting.filter(|_| self.heard.elapsed() >= SILENCE) {
            self.status.report(Part::Broker, Some(route.channel.delay()));
        }
    }
}
