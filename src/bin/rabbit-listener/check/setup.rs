//! How the broker merges a queue's arguments, its policy and its operator policy.

use serde_json::Value;

use super::snapshot::{Policy, Queue, QueueType, Table, Version};

pub(super) const DELIVERY_LIMIT: &str = "delivery-limit";
pub(super) const OVERFLOW: &str = "overflow";
pub(super) const DROP_HEAD: &str = "drop-head";
pub(super) const REJECT_PUBLISH: &str = "reject-publish";
pub(super) const DEAD_LETTER_EXCHANGE: &str = "dead-letter-exchange";
pub(super) const DEAD_LETTER_KEY: &str = "dead-letter-routing-key";
pub(super) const DEAD_LETTER_STRATEGY: &str = "dead-letter-strategy";
pub(super) const AT_LEAST_ONCE: &str = "at-least-once";

/// The limit of a quorum queue that sets none, from RabbitMQ 4.0.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Argument,
    Policy,
    Operator,
    Default,
}

/// A value in force. Of equal ones it is the argument, which no policy can take away.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting<T> {
    pub(super) value: T,
    pub(super) source: Source,
}

#[derive(Clone, Debug)]
pub(super) struct Setup<'a> {
    pub(super) queue: &'a Queue,
    pub(super) version: Version,
    pub(super) policy: Layer<'a>,
    pub(super) operator: Layer<'a>,
}

/// The policy that applies, and its definition, which a cure edits.
#[derive(Clone, Debug)]
pub(super) struct Layer<'a> {
    pub(super) base: Option<&'a Policy>,
    pub(super) definition: Table,
}

impl<'a> From<Option<&'a Policy>> for Layer<'a> {
    fn from(base: Option<&'a Policy>) -> Self {
        Self { base, definition: base.map(|base| base.definition.clone()).unwrap_or_default() }
    }
}

impl Setup<'_> {
    pub(super) fn is_quorum(&self) -> bool {
        self.queue.kind == QueueType::Quorum
    }

    pub(super) fn get(&self, source: Source, key: &str) -> Option<&Value> {
        match source {
            Source::Argument => self.queue.arguments.get(&format!("x-{key}")),
            Source::Policy => self.policy.definition.get(key),
            Source::Operator => self.operator.definition.get(key),
            Source::Default => None,
        }
    }

    pub(super) fn argument(&self, key: &str) -> Option<i64> {
        self.get(Source::Argument, key)?.as_i64()
    }

    fn numbers(&self, key: &str) -> impl Iterator<Item = Setting<i64>> {
        [Source::Argument, Source::Policy, Source::Operator].into_iter().filter_map(move |source| {
            Some(Setting { value: self.get(source, key)?.as_i64()?, source })
        })
    }

    /// For lengths and times, the lowest wins.
    pub(super) fn lowest(&self, key: &str) -> Option<Setting<i64>> {
        self.numbers(key).min_by_key(|setting| setting.value)
    }

    fn first(&self, sources: &[Source], key: &str) -> Option<Setting<&str>> {
        let text = |&source| Some(Setting { value: self.get(source, key)?.as_str()?, source });
        sources.iter().find_map(text)
    }

    /// For dead-lettering, the argument wins.
    pub(super) fn argument_first(&self, key: &str) -> Option<Setting<&str>> {
        self.first(&[Source::Argument, Source::Policy], key)
    }

    pub(super) fn policy_first(&self, key: &str) -> Option<Setting<&str>> {
        self.first(&[Source::Operator, Source::Policy, Source::Argument], key)
    }

    /// A negative one is no limit.
    pub(super) fn delivery_limit(&self) -> Option<Setting<i64>> {
        if !self.is_quorum() {
            return None;
        }
        let default = if self.version < Version(4, 0) { -1 } else { DEFAULT_DELIVERY_LIMIT };
        let set = self.numbers(DELIVERY_LIMIT).min_by_key(|it| (it.value < 0, it.value));
        set.or(Some(Setting { value: default, source: Source::Default }))
    }

    pub(super) fn overflow(&self) -> Setting<&str> {
        let default = Setting { value: DROP_HEAD, source: Source::Default };
        if !self.is_quorum() {
            let sources = [Source::Argument, Source::Operator, Source::Policy];
            return self.first(&sources, OVERFLOW).unwrap_or(default);
        }
        match self.policy_first(OVERFLOW) {
            Some(set) if set.value == REJECT_PUBLISH => set,
            // A quorum queue takes `reject-publish-dlx` for this too.
            Some(set) => Setting { value: DROP_HEAD, ..set },
            None => default,
        }
    }

    /// As in `policy "all"`.
    pub(super) fn origin(&self, source: Source) -> String {
        let name = |layer: &Layer<'_>| layer.base.map(|it| it.name.clone()).unwrap_or_default();
        match source {
            Source::Argument => "the queue's arguments".to_owned(),
            Source::Policy => format!("policy {:?}", name(&self.policy)),
            Source::Operator => format!("operator policy {:?}", name(&self.operator)),
            Source::Default => "RabbitMQ's default".to_owned(),
        }
    }

    /// As in `max-length 5, from policy "all"`.
    pub(super) fn describe(&self, key: &str, setting: Setting<impl std::fmt::Debug>) -> String {
        format!("{key} {:?}, from {}", setting.value, self.origin(setting.source))
    }
}
