//! What a container's settings mean, and which cannot work, when it consumes partitions.

use super::ContainerSettings;
use crate::{
    AckMode, Error,
    error::ensure,
    protocol::{Key, KeyFn, Rules},
    topology::Partitions,
};

pub(super) const ONLY_PARTITIONS: &str =
    "a container that has partitions consumes nothing else; use a container for each";
/// By default a group holds about this many deliveries, over all its replicas.
const GROUP_PREFETCH: usize = 2048;

impl ContainerSettings {
    /// The rules for the worker of each partition. `in_flight` also limits them all together.
    pub(crate) fn partition_rules(
        &self,
        partitions: &Partitions,
        batched: bool,
        key: Option<KeyFn>,
    ) -> Result<Rules, Error> {
        for (conflicts, setting) in [
            (!self.retry.delayed.is_empty(), "`retry.delayed`"),
            (self.expedite, "`expedite`"),
            (self.exclusive, "`exclusive`"),
            (self.consumer_priority != 0, "`consumer_priority`"),
            // With these, the broker would start the next replica while a call is still running.
            (self.finish_buffered, "`finish_buffered`"),
            (self.ack_mode == AckMode::OnReceipt, "the on-receipt `ack_mode`"),
        ] {
            ensure!(!conflicts, InvalidSettings, "partitions cannot keep order with {setting}");
        }
        let mut rules = self.rules(batched, key);
        if rules.key.is_none() && partitions.source.is_some() && !batched {
            rules.key = Some(Box::new(|delivery| delivery.key_bytes().map(Key::of)));
        }
        // It follows no other setting, since a deploy that narrowed it could break the order.
        let usual = (GROUP_PREFETCH / partitions.queues.len()).clamp(32, 250);
        if self.prefetch.is_none() {
            rules.batch = rules.batch.map(|(size, wait)| (size.min(usual), wait));
        }
        let prefetch = self.prefetch.unwrap_or(usual as u16);
        let at_once = if rules.key.is_some() { usize::from(prefetch).max(1) } else { 1 };
        let in_flight = self.in_flight.min(at_once);
        Ok(Rules { in_flight, prefetch: Some(prefetch), partitioned: true, ..rules })
    }
}
