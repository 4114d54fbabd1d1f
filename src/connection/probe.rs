//! Finds out whether a limit on channels has more room than it had.

use std::sync::Arc;

use tokio::time::Instant;

use super::Link;
use crate::{Error, util::lock};

impl Link {
    /// Starts a probe, if one is due. The broker closes a connection that asks for one channel too
    /// many, so a spare one asks.
    pub(super) fn look_for_room(&self) {
        let Some(wanted) = lock(&self.ceilings).begin_probe(Instant::now()) else { return };
        let (spare, ceilings) = (Self::new(&self.connector, "probe"), Arc::clone(&self.ceilings));
        tokio::spawn(self.closed().run_until_cancelled_owned(async move {
            match spare.take_channels(wanted).await {
                Ok(granted) => lock(&ceilings).end_probe(granted, Instant::now()),
                Err(error) => lock(&ceilings).fail_probe(error, Instant::now()),
            }
        }));
    }

    /// Opens up to `wanted` channels, closes the link, and gives their number.
    async fn take_channels(self, wanted: usize) -> Result<usize, Error> {
        let connection = self.connection().await?;
        let mut channels = Vec::new();
        while channels.len() < wanted
            && let Ok(channel) = connection.channel(1).await
        {
            channels.push(channel);
        }
        self.close().await;
        Ok(channels.len())
    }
}
