//! A relay's way to one exchange.
//!
//! A missing or forbidden exchange closes the channel, which then tries each of its unconfirmed
//! messages singly. So each exchange has a channel of its own, and until it has taken a message,
//! one send at a time finds out whether it does.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::{Destination, Error, Message, publisher::ConfirmChannel};

/// How long an exchange's refusal is believed, and how long a send waits to hear of one.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Route {
    pub(super) channel: ConfirmChannel,
    works: AtomicBool,
    /// Locked by the send that finds out.
    refusal: Mutex<Option<(Instant, Error)>>,
}

impl Route {
    pub(super) fn new(channel: ConfirmChannel) -> Self {
        Self { channel, works: false.into(), refusal: Mutex::default() }
    }

    pub(super) async fn send(
        &self,
        destination: Destination,
        message: Message,
    ) -> Result<(), Error> {
        let mut probe = None;
        if !self.works.load(Relaxed) {
            probe = timeout(PATIENCE, self.refusal.lock()).await.ok();
            probe.take_if(|_| self.works.load(Relaxed));
        }
        if let Some(Some((at, refusal))) = probe.as_deref()
            && at.elapsed() < PATIENCE
        {
            return Err(refusal.clone());
        }
        let answer = self.channel.send(destination, message).await;
        let refusal = answer.as_ref().err().filter(|error| is_about_exchange(error));
        self.works.store(refusal.is_none(), Relaxed);
        if let Some(mut probe) = probe {
            *probe = refusal.map(|refusal| (Instant::now(), refusal.clone()));
        }
        answer
    }
}

fn is_about_exchange(error: &Error) -> bool {
    let text = error.to_string();
    text.contains("NOT_FOUND - no exchange '") || text.contains(" access to exchange '")
}
