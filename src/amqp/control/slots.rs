//! Shares out the channels that a connection may have open.

use std::sync::Arc;

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

use crate::{Error, ErrorKind};

pub(super) struct Slots {
    limit: u16,
    free: Arc<Semaphore>,
    /// What is not promised to a lasting channel. Waiting helps only while some is left.
    unpromised: Arc<Semaphore>,
}

/// The right to one open channel.
pub(crate) struct Slot {
    /// When waiting for the channel's number ends.
    pub(super) deadline: Instant,
    _taken: OwnedSemaphorePermit,
    promised: Option<OwnedSemaphorePermit>,
}

impl Slot {
    pub(super) fn is_lasting(&self) -> bool {
        self.promised.is_some()
    }
}

impl Slots {
    pub(super) fn new(limit: u16) -> Self {
        let all = || Arc::new(Semaphore::new(limit.into()));
        Self { limit, free: all(), unpromised: all() }
    }

    /// For a channel that is closed after one job. Callers wait in turn.
    pub(super) async fn brief(&self, deadline: Instant) -> Result<Slot, Error> {
        match timeout_at(deadline, Arc::clone(&self.free).acquire_owned()).await {
            Ok(Ok(_taken)) => Ok(Slot { deadline, _taken, promised: None }),
            _ => Err(self.none_came_free()),
        }
    }

    /// For a channel that stays open. It waits for brief ones, but not for its own kind.
    pub(super) async fn lasting(&self, deadline: Instant) -> Result<Slot, Error> {
        let promised = Arc::clone(&self.unpromised).try_acquire_owned().map_err(|_| {
            Error::new(
                ErrorKind::InvalidSettings,
                format_args!(
                    "the connection's limit of {} channels (channel_max) is reached, and each \
                     worker needs one; use fewer `consumers` with more `in_flight`, spread the \
                     queues over several containers, or raise channel_max on the broker and in \
                     the URL",
                    self.limit
                ),
            )
        })?;
        Ok(Slot { promised: Some(promised), ..self.brief(deadline).await? })
    }

    /// The lasting channels.
    pub(super) fn promised(&self) -> usize {
        usize::from(self.limit) - self.unpromised.available_permits()
    }

    pub(super) fn none_came_free(&self) -> Error {
        Error::new(
            ErrorKind::Timeout,
            format_args!(
                "none of the connection's {} channels (channel_max) came free in time; make fewer \
                 calls at once, or raise `timeout` or channel_max",
                self.limit
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, time::Duration};

    use futures::FutureExt;

    use super::*;

    fn soon() -> Instant {
        Instant::now() + Duration::from_secs(1)
    }

    #[tokio::test(start_paused = true)]
    async fn a_lasting_channel_waits_for_a_brief_one_but_not_for_a_lasting_one() {
        let slots = Slots::new(1);
        let brief = slots.brief(soon()).await.unwrap();
        let mut waiting = pin!(slots.lasting(soon()));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(brief);
        let lasting = waiting.await.unwrap();
        let refused = slots.lasting(soon()).now_or_never().unwrap().err().unwrap();
        assert_eq!(refused.kind(), ErrorKind::InvalidSettings);
        drop(lasting);
        slots.lasting(soon()).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_ends_at_its_deadline_and_names_the_limit() {
        let (slots, deadline) = (Slots::new(1), soon());
        let _held = slots.lasting(deadline).await.unwrap();
        let error = slots.brief(deadline).await.err().unwrap();
        assert_eq!((error.kind(), Instant::now()), (ErrorKind::Timeout, deadline));
        assert!(error.to_string().contains("1 channels (channel_max)"), "{error}");
    }
}
