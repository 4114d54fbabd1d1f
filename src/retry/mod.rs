//! What happens to a delivery that failed: the policy, delay queues and parking, and the limits
//! that keep calls from failing.

mod breaker;
pub(crate) mod copy;
mod policy;
pub(crate) mod queues;
mod rate_limit;

pub use self::{
    breaker::CircuitBreaker,
    policy::{Exhausted, RetryPolicy},
    rate_limit::RateLimit,
};
pub(crate) use self::{
    breaker::{Attempt, Breaker, Left, Verdict},
    policy::{Decision, OTHER_PLACES, Progress, Situation},
    rate_limit::Turn,
};
