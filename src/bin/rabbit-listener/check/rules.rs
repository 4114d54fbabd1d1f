//! The risks of one queue, and the change that ends each.

use rabbit_listener::cli_support::UNREACHABLE_LIMIT;
use serde_json::Value;

use super::{
    cure::Change,
    finding::{Finding, Harm, Risk},
    routing::Routes,
    setup::{
        AT_LEAST_ONCE, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DEAD_LETTER_STRATEGY, DELIVERY_LIMIT,
        DROP_HEAD, OVERFLOW, REJECT_PUBLISH, Setting, Setup, Source,
    },
    snapshot::Version,
    subjects::Role,
};

const MESSAGE_TTL: &str = "message-ttl";
const EXPIRES: &str = "expires";
const CAPS: [&str; 2] = ["max-length", "max-length-bytes"];
const RETRY_TYPE: &str = "delayed-retry-type";
const DISCONNECTED_TIMEOUT: &str = "consumer-disconnected-timeout";
/// In milliseconds: RabbitMQ's default, the most that is no stall, and what our own queues have.
const DEFAULT_DISCONNECTED: i64 = 60_000;
const LONGEST_DISCONNECTED: i64 = 10_000;
const OUR_DISCONNECTED: i64 = 1000;

/// What to tell the user, and the changes that do it, if any can.
type Cure = (String, Vec<Change>);
type Found = Option<(Risk, Harm, String, Cure)>;

struct Rules<'a> {
    setup: &'a Setup<'a>,
    role: &'a Role,
    routes: &'a Routes<'a>,
    /// Whether its dead letters reach a queue, or `None` if it has no exchange for them.
    delivers: Option<bool>,
}

pub(super) fn examine<'a>(
    setup: &'a Setup<'a>,
    role: &'a Role,
    routes: &'a Routes<'a>,
) -> Vec<(Finding, Vec<Change>)> {
    let delivers = routes.dead_letter_queues(setup).map(|queues| !queues.is_empty());
    let rules = Rules { setup, role, routes, delivers };
    let found = [
        rules.transient(),
        rules.expires(),
        rules.dead_letter_route(),
        rules.delivery_limit(),
        rules.message_ttl(),
        rules.max_length(CAPS[0]),
        rules.max_length(CAPS[1]),
        rules.overflow(),
        rules.no_delivery_limit(),
        rules.delayed_retry(),
        rules.disconnected_timeout(),
    ];
    let finding = |(risk, harm, cause, (cure, changes))| {
        (Finding::new(&setup.queue.name, risk, harm, cause, cure), changes)
    };
    found.into_iter().flatten().map(finding).collect()
}

impl Rules<'_> {
    fn transient(&self) -> Found {
        let queue = self.setup.queue;
        let end = match (queue.exclusive, queue.auto_delete, queue.durable) {
            (true, ..) => "exclusive, so it goes with its connection",
            (_, true, _) => "auto-delete, so it goes with its last consumer",
            (.., false) => "not durable, so it goes when its node restarts",
            _ => return None,
        };
        let cause = format!("It is {end}, and its messages too.");
        Some((Risk::Transient, Harm::Lose, cause, redeclare("as a `Queue::quorum`")))
    }

    fn expires(&self) -> Found {
        let expiry = self.setup.describe(EXPIRES, self.setup.lowest(EXPIRES)?);
        let cause = format!(
            "It has {expiry}. After that many milliseconds with no consumer, the broker deletes it \
             with its messages."
        );
        let cure = match self.setup.argument(EXPIRES) {
            Some(_) => redeclare("without x-expires"),
            None => without(EXPIRES),
        };
        Some((Risk::Expires, Harm::Lose, cause, cure))
    }

    /// Elsewhere a route matters only once something sends a message down it.
    fn dead_letter_route(&self) -> Found {
        let used = matches!(self.role, Role::Consumed { .. } | Role::Delay { .. });
        let exchange = self.setup.argument_first(DEAD_LETTER_EXCHANGE)?;
        if !used || self.delivers == Some(true) {
            return None;
        }
        let key = self.setup.argument_first(DEAD_LETTER_KEY).map(|key| key.value);
        let fault = match key {
            _ if self.routes.exchange(exchange.value).is_none() => "does not exist".to_owned(),
            Some(key) => format!("routes the key {key:?} to no other queue"),
            None => "routes its messages' keys to no other queue".to_owned(),
        };
        let strategy = self.setup.argument_first(DEAD_LETTER_STRATEGY);
        let held = self.setup.is_quorum()
            && strategy.is_some_and(|strategy| strategy.value == AT_LEAST_ONCE)
            && self.setup.overflow().value == REJECT_PUBLISH;
        let (harm, fate) = if held { (Harm::Stall, "holds") } else { (Harm::Lose, "deletes") };
        let cause = format!(
            "It has {}. That exchange {fault}, so the broker {fate} what it dead-letters.",
            self.setup.describe(DEAD_LETTER_EXCHANGE, exchange)
        );
        let cure = self.to_parking().unwrap_or_else(|| {
            (format!("Declare the queue {:?}.", key.unwrap_or_default()), Vec::new())
        });
        Some((Risk::DeadLetterRoute, harm, cause, cure))
    }

    fn delivery_limit(&self) -> Found {
        let reachable = |limit: i64| (0..UNREACHABLE_LIMIT).contains(&limit);
        let limit = self.setup.delivery_limit().filter(|limit| reachable(limit.value))?;
        // Nothing consumes a delay queue.
        if self.dead_letters() || matches!(self.role, Role::Delay { .. }) {
            return None;
        }
        let cause = format!(
            "It has {}, and {}. A message that is returned more often is deleted, and each lost \
             connection counts.",
            self.setup.describe(DELIVERY_LIMIT, limit),
            self.no_dead_letters()
        );
        let fixed = self.setup.argument(DELIVERY_LIMIT).is_some_and(reachable);
        let cure = if fixed { self.despite_argument(DELIVERY_LIMIT) } else { self.out_of_reach() };
        Some((Risk::DeliveryLimit, Harm::Lose, cause, cure))
    }

    fn no_delivery_limit(&self) -> Found {
        let limit = self.setup.delivery_limit().filter(|it| it.value < 0 && self.is_consumed())?;
        if self.setup.version >= Version(4, 3) {
            return None;
        }
        let cause = format!(
            "By {}, it has no delivery limit. Before RabbitMQ 4.3, a message that is handed back \
             to such a queue goes behind all others.",
            self.setup.origin(limit.source)
        );
        Some((Risk::NoDeliveryLimit, Harm::Reorder, cause, self.out_of_reach()))
    }

    fn message_ttl(&self) -> Found {
        let ttl = self.setup.lowest(MESSAGE_TTL)?;
        let has = self.setup.describe(MESSAGE_TTL, ttl);
        if let Role::Delay { .. } = self.role {
            let cause = format!("It has {has}. A retry that is to wait longer comes early.");
            let found = (Risk::MessageTtl, Harm::Hurry, cause, without(MESSAGE_TTL));
            return (ttl.source != Source::Argument).then_some(found);
        }
        let fixed = self.setup.argument(MESSAGE_TTL).is_some();
        let (fate, cure) = match (self.dead_letters(), fixed) {
            (true, _) if self.imposed_on_parking(MESSAGE_TTL) => ("moved", without(MESSAGE_TTL)),
            (true, _) => return None,
            (false, true) => ("deleted", self.despite_argument(MESSAGE_TTL)),
            (false, false) => ("deleted", without(MESSAGE_TTL)),
        };
        let cause = format!("It has {has}. A message that waits that many milliseconds is {fate}.");
        Some((Risk::MessageTtl, Harm::Lose, cause, cure))
    }

    fn max_length(&self, key: &'static str) -> Found {
        let has = self.setup.describe(key, self.setup.lowest(key)?);
        let overflow = self.setup.overflow();
        let drops = overflow.value == DROP_HEAD;
        let meant = *self.role == Role::Parking
            && drops
            && self.dead_letters()
            && !self.imposed_on_parking(key);
        if matches!(self.role, Role::Parking | Role::Delay { .. }) && !meant {
            let (harm, effect) = match (drops, self.role) {
                (false, _) => (Harm::Stall, "it refuses failed messages, and their queue stalls"),
                (true, Role::Delay { .. }) => (Harm::Hurry, "its oldest messages return early"),
                (true, _) => (Harm::Lose, "it drops its oldest messages"),
            };
            let cure = match self.setup.argument(key) {
                Some(_) => redeclare(&format!("without x-{key}")),
                None => without(key),
            };
            return Some((
                Risk::MaxLength,
                harm,
                format!("It has {has}. When full, {effect}."),
                cure,
            ));
        }
        // A send that is refused fails, so its sender still has the message.
        if !drops || self.dead_letters() {
            return None;
        }
        let cause = format!(
            "It has {has}, and {}. When full, it deletes its oldest messages.",
            self.no_dead_letters()
        );
        let cure = if overflow.source == Source::Argument && !self.setup.is_quorum() {
            self.despite_argument(OVERFLOW)
        } else {
            let text = "Keep the limit, and have the full queue refuse new messages.";
            (text.to_owned(), self.set(OVERFLOW, REJECT_PUBLISH))
        };
        Some((Risk::MaxLength, Harm::Lose, cause, cure))
    }

    fn overflow(&self) -> Found {
        let overflow = self.setup.overflow();
        if !matches!(self.role, Role::Delay { .. }) || overflow.value == REJECT_PUBLISH {
            return None;
        }
        let cause = format!(
            "It has {}. That makes its dead-lettering at most once, so a retry is deleted if its \
             queue cannot take it just then.",
            self.setup.describe(OVERFLOW, overflow)
        );
        let text = "Have it keep each retry until its queue has taken it.".to_owned();
        Some((Risk::Overflow, Harm::Lose, cause, (text, self.set(OVERFLOW, REJECT_PUBLISH))))
    }

    fn delayed_retry(&self) -> Found {
        let kind = self.setup.policy_first(RETRY_TYPE).filter(|kind| kind.value != "disabled")?;
        self.setup.lowest("delayed-retry-min").filter(|min| min.value > 0 && self.is_on_4_3())?;
        let cause = format!(
            "It has {}. The broker holds returned messages back, and later ones overtake them.",
            self.setup.describe(RETRY_TYPE, kind)
        );
        let text = "Turn it off. A `RetryPolicy` waits without it.".to_owned();
        Some((Risk::DelayedRetry, Harm::Reorder, cause, (text, self.set(RETRY_TYPE, "disabled"))))
    }

    fn disconnected_timeout(&self) -> Found {
        let default = Setting { value: DEFAULT_DISCONNECTED, source: Source::Default };
        let timeout = self.setup.lowest(DISCONNECTED_TIMEOUT).unwrap_or(default);
        if !self.is_on_4_3() || timeout.value <= LONGEST_DISCONNECTED {
            return None;
        }
        let cause = format!(
            "It has {}. When a consumer's node dies, its messages are held for that many \
             milliseconds, and later ones can overtake them.",
            self.setup.describe(DISCONNECTED_TIMEOUT, timeout)
        );
        let text = "Shorten it to a second.".to_owned();
        let cure = (text, self.set(DISCONNECTED_TIMEOUT, OUR_DISCONNECTED));
        Some((Risk::DisconnectedTimeout, Harm::Stall, cause, cure))
    }

    fn is_consumed(&self) -> bool {
        matches!(self.role, Role::Consumed { .. })
    }

    /// Whether it is a consumed quorum queue with the features of RabbitMQ 4.3.
    fn is_on_4_3(&self) -> bool {
        self.is_consumed() && self.setup.is_quorum() && self.setup.version >= Version(4, 3)
    }

    /// Whether what it drops is kept. A consumed queue's broken route is a finding of its own.
    fn dead_letters(&self) -> bool {
        self.delivers.is_some_and(|delivers| delivers || self.is_consumed())
    }

    fn no_dead_letters(&self) -> &'static str {
        match self.delivers {
            Some(_) => "its dead letters reach no other queue",
            None => "no dead-letter exchange",
        }
    }

    /// Parked messages are to stay, unless whoever declared the queue has other plans for them.
    fn imposed_on_parking(&self, key: &str) -> bool {
        *self.role == Role::Parking && self.setup.argument(key).is_none()
    }

    /// An operator policy that has the key would win.
    fn set(&self, key: &'static str, value: impl Into<Value>) -> Vec<Change> {
        let value = value.into();
        let overruled = self.setup.get(Source::Operator, key).is_some_and(|it| *it != value);
        let lift = overruled.then_some(Change::Lift(key));
        lift.into_iter().chain([Change::Set(key, value)]).collect()
    }

    fn out_of_reach(&self) -> Cure {
        let mut text = "Give it a limit that is never reached.".to_owned();
        if self.is_consumed() {
            text += &format!(
                " Then set its containers' assumed_delivery_limit to {UNREACHABLE_LIMIT}."
            );
        }
        (text, self.set(DELIVERY_LIMIT, UNREACHABLE_LIMIT))
    }

    fn despite_argument(&self, key: &str) -> Cure {
        match self.to_parking() {
            Some((text, changes)) => (format!("No policy can lift x-{key}. {text}"), changes),
            None => redeclare(&format!("without x-{key}")),
        }
    }

    /// Has its dead letters reach its parking queue, by whatever its arguments leave open.
    fn to_parking(&self) -> Option<Cure> {
        let Role::Consumed { parking, .. } = self.role else { return None };
        let argument = |key| self.setup.get(Source::Argument, key).and_then(Value::as_str);
        let (exchange, key) = (argument(DEAD_LETTER_EXCHANGE), argument(DEAD_LETTER_KEY));
        let mut text = format!("Dead-letter to {parking:?}, where `parked` finds the messages.");
        let mut changes = Vec::new();
        if !self.routes.has_queue(parking) {
            changes.push(Change::DeclareParking(parking.clone()));
        }
        if key.is_none() {
            changes.push(Change::Set(DEAD_LETTER_KEY, parking.as_str().into()));
        }
        let key = key.unwrap_or(parking);
        match exchange {
            None | Some("") if key != parking => return None,
            None => changes.push(Change::Set(DEAD_LETTER_EXCHANGE, "".into())),
            Some("") => {}
            Some(exchange) => {
                text += &format!(" It gets all that {exchange:?} routes by the key {key:?}.");
                if self.routes.exchange(exchange).is_none() {
                    text += " If an application declares that exchange with another type than \
                             direct, let it do so first.";
                    changes.push(Change::DeclareExchange(exchange.to_owned()));
                }
                let [exchange, key, queue] = [exchange, key, parking].map(str::to_owned);
                changes.push(Change::Bind { exchange, key, queue });
            }
        }
        Some((text, changes))
    }
}

fn without(key: &'static str) -> Cure {
    (format!("Exempt it from {key}."), vec![Change::Remove(key)])
}

fn redeclare(how: &str) -> Cure {
    let text = format!(
        "No policy can change that. Stop its senders, empty it, delete it, and declare it {how}."
    );
    (text, Vec::new())
}
