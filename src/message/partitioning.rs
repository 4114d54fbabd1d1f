//! Which partition a message goes to. The hashes and the routing keys are a stored format.

use xxhash_rust::xxh3::xxh3_64;

use super::Message;
use crate::{Error, error::ensure};

/// A replica can need three channels for each, and RabbitMQ allows a connection 2,047.
const MOST_PARTITIONS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Partitioning {
    pub(crate) scheme: Scheme,
    pub(crate) count: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scheme {
    Ours,
    SpringCloudStream,
}

impl Partitioning {
    pub(crate) fn check_count(count: usize) -> Result<(), Error> {
        ensure!(
            (1..=MOST_PARTITIONS).contains(&count),
            InvalidInput,
            "there can be 1 to {MOST_PARTITIONS} partitions, not {count}"
        );
        Ok(())
    }

    /// With no key it goes by the id, so that a message which is sent again follows its first copy.
    pub(super) fn partition_of(self, message: &Message) -> Option<usize> {
        let key = message.key_bytes().or(message.id().map(str::as_bytes)).unwrap_or_default();
        let hash = match self.scheme {
            Scheme::Ours => xxh3_64(key),
            // Spring takes the one hash that has no absolute value for 0.
            Scheme::SpringCloudStream => java_hash(key).checked_abs().unwrap_or(0) as u64,
        };
        Self::check_count(self.count.into()).ok().map(|()| (hash % u64::from(self.count)) as usize)
    }

    /// Ours names the count, so that a sender with another count reaches no queue at all.
    pub(crate) fn routing_key(self, exchange: &str, partition: usize) -> String {
        match self.scheme {
            Scheme::Ours => format!("{partition}-of-{}", self.count),
            Scheme::SpringCloudStream => format!("{exchange}-{partition}"),
        }
    }

    /// The count in a routing key of ours.
    pub(crate) fn count_in(routing_key: &str) -> Option<u16> {
        let (partition, count) = routing_key.split_once("-of-")?;
        count.parse().ok().filter(|&count| partition.parse().is_ok_and(|it: u16| it < count))
    }
}

/// `String.hashCode`.
fn java_hash(key: &[u8]) -> i32 {
    let text = String::from_utf8_lossy(key);
    text.encode_utf16().fold(0, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn keys_have_the_documented_partitions() {
        for (key, ours, springs) in
            [("customer-7", 8, 8), ("", 10, 0), ("Zoë 🐇", 9, 4), ("polygenelubricants", 0, 0)]
        {
            let of = |scheme| {
                Partitioning { scheme, count: 12 }.partition_of(&Message::default().with_key(key))
            };
            let both = (of(Scheme::Ours), of(Scheme::SpringCloudStream));
            assert_eq!(both, (Some(ours), Some(springs)), "{key}");
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_routing_key_gives_its_count_back(count in 1..=512_u16, key: String) {
            let partitioning = Partitioning { scheme: Scheme::Ours, count };
            let partition = partitioning.partition_of(&Message::default().with_key(&key)).unwrap();
            let routing_key = partitioning.routing_key("x", partition);
            prop_assert_eq!(Partitioning::count_in(&routing_key), Some(count));
            prop_assert_eq!(Partitioning::count_in(&format!("x{key}")), None);
        }
    }
}
