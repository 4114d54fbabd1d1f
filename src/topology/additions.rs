//! The arguments that we add to a quorum queue when we create it. They are a stored format.

use super::queue::DELIVERY_LIMIT;
use crate::message::Headers;

/// A delivery limit that no message reaches. With no limit at all, a quorum queue would put
/// returned messages at its back.
pub(crate) const UNREACHABLE_LIMIT: u32 = i32::MAX as u32;

/// Brokers before 4.3 store it unread, so it takes effect when they are upgraded.
pub(super) const DISCONNECTED_TIMEOUT: &str = "x-consumer-disconnected-timeout";

/// The values that a queue has for those arguments. The default is to have neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Additions([Option<i64>; 2]);

impl Additions {
    pub(super) const NAMES: [&str; 2] = [DELIVERY_LIMIT, DISCONNECTED_TIMEOUT];
    pub(super) const OURS: Self = Self([Some(UNREACHABLE_LIMIT as i64), Some(1000)]);

    pub(super) fn of(arguments: &Headers) -> Self {
        Self(Self::NAMES.map(|name| arguments.get_int(name)))
    }

    /// `arguments`, with these where it has no value of its own.
    pub(super) fn added_to(self, arguments: &Headers) -> Headers {
        let additions = Self::NAMES.into_iter().zip(self.0);
        let missing = additions.filter(|(name, _)| arguments.get(name).is_none());
        let mut all = arguments.clone();
        all.extend(missing.filter_map(|(name, value)| Some((name, value?))));
        all
    }
}
