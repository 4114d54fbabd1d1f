//! A container's settings, and the combinations that cannot work.

use std::{ops::RangeInclusive, time::Duration};

use serde::Deserialize;

use crate::{
    Error,
    error::ensure,
    lenient,
    listener::AckMode,
    message::{DEFAULT_INFLATE_LIMIT, Destination, MAX_NAME},
    protocol::{DEFAULT_LIMIT, KeyFn, Rules},
    retry::{CircuitBreaker, RateLimit, RetryPolicy},
    topology::Queue,
};

/// RabbitMQ allows a connection 2,047 channels.
const MAX_CONSUMERS: usize = 1000;
/// Leaves room for a dash and a number.
const MAX_TAG: usize = MAX_NAME - 11;

/// Everything about a container that is not code. Any serde format can load it; pass it to
/// [`ContainerBuilder::settings`](crate::ContainerBuilder::settings).
///
/// ```
/// # use rabbit_listener::ContainerSettings;
/// let settings: ContainerSettings = toml::from_str(r#"
///     queues = ["orders"]
///     consumers = "2-8"
///     call_timeout = "30s"
///     retry.delayed = ["5s", "1m", "10m"]
/// "#)?;
/// # Ok::<(), toml::de::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ContainerSettings {
    /// Names the container in its health and its connection. The default is its first queue's name.
    #[serde(deserialize_with = "lenient::optional")]
    pub name: Option<String>,
    /// Queues to consume and never declare, besides those given to the builder.
    #[serde(deserialize_with = "lenient::list")]
    pub queues: Vec<String>,
    /// The workers for each queue, each with a channel. A range grows while the workers are busy
    /// and messages wait, and shrinks when they are idle. The default is 1.
    #[serde(deserialize_with = "lenient::one")]
    pub consumers: RangeInclusive<usize>,
    /// The listener calls at once in each worker, or in all partitions together. The default, 1,
    /// keeps the queue's order.
    #[serde(deserialize_with = "lenient::one")]
    pub in_flight: usize,
    /// The deliveries that each worker may hold. By default that follows the listener's speed:
    /// about a second of work, up to 250 or four times what can run at once, or to 4,000 if concurrent calls
    /// have to wait for the network. For each partition it is
    /// 2,048 divided by their number, within 32 to 250.
    #[serde(deserialize_with = "lenient::optional")]
    pub prefetch: Option<u16>,
    /// The bytes of received messages that the container keeps in memory. Bodies beyond that wait
    /// in temporary files. The default is 64 MiB.
    #[serde(deserialize_with = "lenient::size")]
    pub byte_budget: usize,
    /// When a delivery is acked.
    #[serde(deserialize_with = "lenient::one")]
    pub ack_mode: AckMode,
    /// What follows a failure.
    pub retry: RetryPolicy,
    /// Holds a queue's calls, and parks few of its messages, while every call fails. Unless it is
    /// set, there is a default one, if the retry policy has retries. [`CircuitBreaker::off`], or
    /// `false` in a file, turns it off.
    #[serde(deserialize_with = "lenient::switch_or_table")]
    pub circuit_breaker: Option<CircuitBreaker>,
    /// Limits how often calls start, for all of the container's queues together, in this process.
    /// The default is no limit.
    #[serde(deserialize_with = "lenient::optional")]
    pub rate_limit: Option<RateLimit>,
    /// A call that takes longer is aborted, and counts as a retryable failure. The default is no
    /// limit. A `blocking` function cannot be aborted, so its timeout counts once it returns.
    #[serde(deserialize_with = "lenient::optional")]
    pub call_timeout: Option<Duration>,
    /// The most deliveries in a call to a batch listener. The default is 100.
    #[serde(deserialize_with = "lenient::one")]
    pub batch_size: usize,
    /// How long after its first delivery a batch is called, full or not. The default is 100 ms.
    #[serde(deserialize_with = "lenient::one")]
    pub batch_wait: Duration,
    /// Where replies go when the request names no `reply_to`. Without it, such a request is parked.
    #[serde(deserialize_with = "lenient::optional")]
    pub reply_to: Option<Destination>,
    /// Lets expedited deliveries overtake normal ones in a worker's buffer, where the broker cannot
    /// reach. Every fifth call still goes to a normal one. Off by default.
    #[serde(deserialize_with = "lenient::one")]
    pub expedite: bool,
    /// Keeps other consumers off a classic queue. A second exclusive container starts, and stands
    /// by.
    #[serde(deserialize_with = "lenient::one")]
    pub exclusive: bool,
    /// The broker favours consumers with a higher priority. The default is 0.
    #[serde(deserialize_with = "lenient::one")]
    pub consumer_priority: i32,
    /// Starts each consumer's tag, which ends with a dash and a number. The default is
    /// `rabbit-listener`.
    #[serde(deserialize_with = "lenient::one")]
    pub consumer_tag: String,
    /// How long running calls get to finish after a stop, or after their channel is lost. The
    /// default is 25 s. Closing the connection can take up to 2 s more.
    #[serde(deserialize_with = "lenient::one")]
    pub stop_timeout: Duration,
    /// Makes a stop handle the buffered deliveries too, so that none is redelivered. Calls are then
    /// not [told of the stop](crate::Delivery::is_cancelled), and a single active consumer's
    /// standby starts while they run. Off by default.
    #[serde(deserialize_with = "lenient::one")]
    pub finish_buffered: bool,
    /// How long workers must be spare before the pool shrinks, and a queue silent before it is
    /// reported [idle](crate::Event::Idle). The default is 10 s.
    #[serde(deserialize_with = "lenient::one")]
    pub idle_time: Duration,
    /// The delivery limit that a policy gives the container's quorum queues, since a client cannot
    /// read a policy. At the default, RabbitMQ's 20, a queue's own `x-delivery-limit` holds.
    #[serde(deserialize_with = "lenient::one")]
    pub assumed_delivery_limit: u32,
    /// A body that decompresses to more bytes than this is parked, and a queue whose workers hold
    /// this much decompressed waits before it unpacks more. The default is 64 MiB.
    #[serde(deserialize_with = "lenient::size")]
    pub max_decompressed_size: usize,
}

impl Default for ContainerSettings {
    fn default() -> Self {
        Self {
            name: None,
            queues: Vec::new(),
            consumers: 1..=1,
            in_flight: 1,
            prefetch: None,
            byte_budget: 64 << 20,
            ack_mode: AckMode::Auto,
            retry: RetryPolicy::default(),
            circuit_breaker: None,
            rate_limit: None,
            call_timeout: None,
            batch_size: 100,
            batch_wait: Duration::from_millis(100),
            reply_to: None,
            expedite: false,
            exclusive: false,
            consumer_priority: 0,
            consumer_tag: env!("CARGO_PKG_NAME").to_owned(),
            stop_timeout: Duration::from_secs(25),
            finish_buffered: false,
            idle_time: Duration::from_secs(10),
            assumed_delivery_limit: DEFAULT_LIMIT,
            max_decompressed_size: DEFAULT_INFLATE_LIMIT,
        }
    }
}

/// A number of workers, or a range of them: `4` or `2..=8`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumers(pub(crate) RangeInclusive<usize>);

impl From<usize> for Consumers {
    fn from(count: usize) -> Self {
        Self(count..=count)
    }
}

impl From<RangeInclusive<usize>> for Consumers {
    fn from(range: RangeInclusive<usize>) -> Self {
        Self(range)
    }
}

macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        ensure!($condition, InvalidSettings, $($text)+)
    };
}

impl ContainerSettings {
    pub(crate) fn rules(&self, batched: bool, key: Option<KeyFn>) -> Rules {
        // Probes call a message again, which a policy with no retries may be there to rule out.
        let retries = self.retry.has_retries();
        let breaker = self.circuit_breaker.unwrap_or_else(|| retries.into());
        Rules {
            in_flight: self.in_flight,
            prefetch: self.prefetch,
            ack_mode: self.ack_mode,
            retry: self.retry.clone(),
            circuit_breaker: Some(breaker).filter(|&breaker| breaker != CircuitBreaker::off()),
            rate_limit: self.rate_limit.clone(),
            reply_to: self.reply_to.clone(),
            expedite: self.expedite,
            exclusive: self.exclusive,
            assumed_delivery_limit: self.assumed_delivery_limit,
            max_decompressed_size: self.max_decompressed_size,
            batch: batched.then_some((self.batch_size, self.batch_wait)),
            users_key: key.is_some(),
            key,
            partitioned: false,
            pooled: (*self.consumers.end() > 1).into(),
            jitter: 0.1,
        }
    }

    pub(crate) fn check(&self, rules: &Rules) -> Result<(), Error> {
        self.check_consumers(&self.consumers, rules)?;
        let (batched, keyed) = (rules.batch.is_some(), rules.key.is_some());
        require!(self.in_flight > 0, "`in_flight` must be at least 1");
        require!(self.byte_budget > 0, "`byte_budget` must be above zero");
        require!(self.batch_size > 0, "`batch_size` must be at least 1");
        require!(
            self.call_timeout != Some(Duration::ZERO),
            "`call_timeout` must be above zero; leave it out for no limit"
        );
        require!(!self.idle_time.is_zero(), "`idle_time` must be above zero");
        require!(
            self.consumer_tag.len() <= MAX_TAG && !self.consumer_tag.contains('\0'),
            "`consumer_tag` can have up to {MAX_TAG} bytes, and no NUL"
        );
        let at_once = rules.in_flight.saturating_mul(rules.call_size());
        let what = if batched { "`in_flight` times `batch_size`" } else { "`in_flight`" };
        match self.prefetch {
            Some(prefetch) => require!(
                at_once <= prefetch.into(),
                "`prefetch` is {prefetch}, but {what} needs {at_once}"
            ),
            None => require!(
                at_once <= u16::MAX.into(),
                "{what} is {at_once}, and no prefetch can exceed 65535"
            ),
        }
        self.circuit_breaker.iter().try_for_each(CircuitBreaker::check)?;
        self.rate_limit.iter().try_for_each(RateLimit::check)?;
        self.reply_to.iter().try_for_each(Destination::check)?;

        let usual = Self::default();
        require!(
            batched || (self.batch_size, self.batch_wait) == (usual.batch_size, usual.batch_wait),
            "`batch_size` and `batch_wait` need a batch listener; use `batch_handler`"
        );
        let delays = !self.retry.delayed.is_empty();
        require!(
            !(batched && self.ack_mode == AckMode::Manual),
            "a batch listener cannot use the manual `ack_mode`; return an outcome for each item"
        );
        require!(
            !(delays && self.ack_mode == AckMode::OnReceipt),
            "`retry.delayed` would call twice, which the on-receipt `ack_mode` rules out"
        );
        for (breaks_order, setting) in [
            (delays, "`retry.delayed`"),
            (self.expedite, "`expedite`"),
            (batched, "a batch listener"),
        ] {
            require!(!(keyed && breaks_order), "`order_by` cannot keep order with {setting}");
        }
        Ok(())
    }

    pub(crate) fn check_consumers(
        &self,
        consumers: &RangeInclusive<usize>,
        rules: &Rules,
    ) -> Result<(), Error> {
        let (min, max) = (*consumers.start(), *consumers.end());
        require!(
            1 <= min && min <= max && max <= MAX_CONSUMERS,
            "`consumers` must run upwards within 1 to {MAX_CONSUMERS}, not from {min} to {max}"
        );
        require!(
            max == 1 || !rules.partitioned,
            "a partition has one of `consumers`; raise `in_flight` instead"
        );
        require!(max == 1 || !self.exclusive, "`exclusive` allows only one of `consumers`");
        require!(
            max == 1 || rules.key.is_none(),
            "`order_by` cannot keep order across several `consumers`; raise `in_flight` instead"
        );
        Ok(())
    }

    pub(crate) fn check_queue(&self, queue: &Queue, others: &[Queue]) -> Result<(), Error> {
        let name = queue.name();
        queue.check()?;
        require!(others.iter().all(|other| other.name() != name), "queue {name:?} is listed twice");
        require!(
            !(self.exclusive && queue.is_quorum()),
            "quorum queue {name:?} would ignore `exclusive`; give it a single active consumer instead"
        );
        self.retry.check(queue)
    }
}
