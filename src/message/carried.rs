//! What a received message carried in, and must not act again when it is sent on.

use super::{DeliveryMode, HeaderValue, Headers, Message, millis};

/// How often a quorum queue has had a delivery returned.
pub(crate) const DELIVERY_COUNT: &str = "x-delivery-count";
pub(crate) const ACQUIRED_COUNT: &str = "x-acquired-count";
pub(crate) const DEATH: &str = "x-death";
pub(crate) const FAILED_QUEUE: &str = "x-failed-queue";
/// Spring AMQP's name.
pub(crate) const ATTEMPTS: &str = "retry-count";
pub(crate) const DELAYS: &str = "x-delayed-retries";

/// The headers that a broker or a container acts on. A forward loses them all. In a copy, those
/// with a second name move to it, which is a stored format.
const ACTIVE: [(&str, Option<&str>); 15] = [
    ("CC", Some("x-original-cc")),
    ("BCC", Some("x-original-bcc")),
    ("x-delay", Some("x-original-delay")),
    (DEATH, Some("x-original-death")),
    (DELIVERY_COUNT, Some("x-original-delivery-count")),
    (ACQUIRED_COUNT, Some("x-original-acquired-count")),
    // Without `x-death`, these would tell of a death in the next queue that never happened.
    ("x-first-death-exchange", None),
    ("x-first-death-queue", None),
    ("x-first-death-reason", None),
    ("x-last-death-exchange", None),
    ("x-last-death-queue", None),
    ("x-last-death-reason", None),
    // With these, a container resumes the retries of an earlier journey.
    (FAILED_QUEUE, None),
    (ATTEMPTS, None),
    (DELAYS, None),
];
const ORIGINAL_USER: &str = "x-original-user-id";
const ORIGINAL_EXPIRATION: &str = "x-original-expiration";

/// Which of the [`ACTIVE`] headers, or of the properties below, the caller has not set since the
/// message arrived. Receiving sets every bit, so it looks at no header.
#[derive(Clone, Copy, Default)]
pub(crate) struct Carried(u32);

impl Carried {
    pub(super) const ALL: Self = Self(u32::MAX);
    pub(super) const USER_ID: Self = Self(1 << ACTIVE.len());
    pub(super) const TTL: Self = Self(2 << ACTIVE.len());

    fn header(name: &[u8]) -> Self {
        let index = ACTIVE.iter().position(|(active, _)| active.as_bytes() == name);
        Self(index.map_or(0, |index| 1 << index))
    }

    fn has(self, part: Self) -> bool {
        self.0 & part.0 != 0
    }

    /// The caller has set `part`.
    pub(super) fn claim(&mut self, part: Self) {
        self.0 &= !part.0;
    }

    pub(super) fn claim_header(&mut self, name: &[u8]) {
        if self.has(Self::ALL) {
            self.claim(Self::header(name));
        }
    }
}

// A received message equals one that was built with the same content.
impl PartialEq for Carried {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Headers {
    // The marks are in the table, so they follow it when it is put into another message.
    fn shed_carried(&mut self) {
        let carried = std::mem::take(&mut self.carried);
        if carried.has(Carried::ALL) {
            self.entries_mut().retain(|(name, _)| !carried.has(Carried::header(name.as_bytes())));
        }
    }
}

impl Message {
    /// Counts all that it holds as carried in.
    pub(crate) fn mark_received(&mut self) {
        (self.carried, self.headers.carried) = (Carried::ALL, Carried::ALL);
    }

    /// Counts all that it holds as set by the caller.
    pub(super) fn mark_own(&mut self) {
        (self.carried, self.headers.carried) = Default::default();
    }

    /// Removes what it carried in that would act again.
    pub(super) fn shed_carried(&mut self) {
        let carried = std::mem::take(&mut self.carried);
        self.user_id.take_if(|_| carried.has(Carried::USER_ID));
        self.ttl.take_if(|_| carried.has(Carried::TTL));
        self.headers.shed_carried();
    }

    /// Makes it safe to send as a copy: persistent, and with nothing in it that could route it
    /// elsewhere, expire it or have it refused. The first value that was put aside stays.
    pub(crate) fn disarm(&mut self) {
        let user = self.user_id.take().map(|user| HeaderValue::string(user.as_bytes()));
        let expiration = self.ttl.take().map(|ttl| millis(ttl).to_string().into());
        let mut aside: Vec<_> = (ACTIVE.iter())
            .filter_map(|&(name, inert)| Some((inert?, self.headers.remove(name))))
            .chain([(ORIGINAL_USER, user), (ORIGINAL_EXPIRATION, expiration)])
            .filter_map(|(inert, value)| Some((inert, value?)))
            .collect();
        aside.retain(|(inert, _)| self.headers.get(inert).is_none());
        self.headers.extend(aside);
        self.delivery_mode = Some(DeliveryMode::Persistent);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::{prelude::*, sample::subsequence};

    use super::*;
    use crate::message::{stored, wire::Cursor};

    const SECOND: Duration = Duration::from_secs(1);

    fn names() -> impl Strategy<Value = Vec<&'static str>> {
        let all: Vec<_> = ACTIVE.iter().map(|(name, _)| *name).chain(["tenant", "cc"]).collect();
        subsequence(all.clone(), 0..=all.len())
    }

    fn received(names: &[&str]) -> Message {
        let mut sent = Message::default().with_user_id("theirs").with_ttl(SECOND);
        sent.headers.extend(names.iter().map(|name| (*name, "theirs")));
        Message::decode_properties(&mut Cursor(&sent.encode_properties().unwrap())).unwrap()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn only_what_the_caller_set_stays_active(
            came in names(),
            set in names(),
            value in "ours|theirs",
            (user, ttl) in any::<(bool, bool)>(),
        ) {
            let mut message = received(&came);
            message.headers.extend(set.iter().map(|name| (*name, &value)));
            message = if user { message.with_user_id(&value) } else { message };
            message = if ttl { message.with_ttl(SECOND) } else { message };
            let mut reopened = stored::decode(&stored::encode(&message).unwrap()).unwrap();
            message.shed_carried();
            reopened.shed_carried();

            prop_assert_eq!(&reopened, &message);
            prop_assert_eq!(message.user_id(), user.then_some(&*value));
            prop_assert_eq!(message.ttl(), ttl.then_some(SECOND));
            for name in came.iter().chain(&set) {
                let inert = ["tenant", "cc"].contains(name).then_some("theirs");
                let expected = if set.contains(name) { Some(&*value) } else { inert };
                prop_assert_eq!(message.headers.get_str(name), expected);
            }
        }
    }

    #[test]
    fn a_copy_has_the_stored_names_and_keeps_the_first_value_put_aside() {
        let mut copy = received(&ACTIVE.map(|(name, _)| name)).with_header("x-original-cc", "old");
        copy.disarm();
        let moved = ["bcc", "delay", "death", "delivery-count", "acquired-count", "user-id"];
        let mut expected: Headers = ACTIVE[6..].iter().map(|(name, _)| (*name, "theirs")).collect();
        expected.insert("x-original-cc", "old");
        expected.extend(moved.map(|name| (format!("x-original-{name}"), "theirs")));
        expected.insert("x-original-expiration", "1000");
        assert_eq!(copy.headers, expected);
        assert_eq!((copy.user_id(), copy.ttl()), (None, None));
        assert_eq!(copy.delivery_mode(), Some(DeliveryMode::Persistent));
    }
}
