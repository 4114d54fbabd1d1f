//! What happens to a delivery that failed: the policy, delay queues and parking.

mod breaker;
pub(crate) mod copy;
mod policy;
pub(crate) mod queues;

pub use self::{
    breaker::CircuitBreaker,
    policy::{Exhausted, RetryPolicy},
};
pub(crate) use self::{
    breaker::{Breaker, Verdict},
    policy::{Decision, Progress, Situation},
};
