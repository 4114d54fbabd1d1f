//! How long ago a message was sent.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use uuid::Uuid;

use super::Message;

impl Message {
    /// `None` if it has no timestamp. One from the future is of no age.
    pub(crate) fn age(&self, now: SystemTime) -> Option<Duration> {
        let (seconds, sent) = (self.timestamp?, self.timestamp()?);
        // The timestamp has whole seconds, and an id that was made with it has milliseconds.
        let of_id = self.id().and_then(|id| Uuid::try_parse(id).ok()?.get_timestamp());
        let exact = of_id.map(|time| time.to_unix()).filter(|&(whole, _)| whole == seconds);
        let sent = exact.map_or(sent, |(whole, nanos)| UNIX_EPOCH + Duration::new(whole, nanos));
        Some(now.duration_since(sent).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_of_the_same_second_makes_the_age_exact() {
        let at = |millis| UNIX_EPOCH + Duration::from_millis(millis);
        // Made at 1,700,000,000.900 s.
        let message = Message::default().with_id("018bcfe5-6b84-7000-8000-000000000000");
        let age = |sent| message.clone().with_timestamp(at(sent)).age(at(1_700_000_001_000));
        assert_eq!(message.age(at(0)), None);
        assert_eq!(age(1_700_000_000_000), Some(Duration::from_millis(100)));
        assert_eq!(age(1_699_999_991_000), Some(Duration::from_secs(10)));
        assert_eq!(age(1_800_000_000_000), Some(Duration::ZERO));
    }
}
