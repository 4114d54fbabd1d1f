//! The queues that a check covers, and what each is for. That is read from their names.

use std::{collections::BTreeMap, time::Duration};

use rabbit_listener::cli_support as library;

use super::{
    pattern::literal,
    snapshot::{Queue, QueueType, Snapshot},
};

/// A listener can ask for any wait, and so make a delay queue at any time. This stands for them.
const SAMPLE_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A container consumes it. `group` is its consumer group, if it is a partition.
    Consumed {
        parking: String,
        group: Option<String>,
    },
    Parking,
    /// It takes another queue's dead letters.
    DeadLetters,
    Delay {
        owner: String,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Subject {
    pub(super) queue: Queue,
    pub(super) role: Role,
    /// A container makes it at first need, and has not yet.
    pub(super) planned: bool,
}

/// By name.
pub(super) type Subjects = BTreeMap<String, Subject>;

pub(super) struct Directory<'a> {
    queues: BTreeMap<&'a str, &'a Queue>,
}

impl<'a> Directory<'a> {
    pub(super) fn new(snapshot: &'a Snapshot) -> Self {
        Self { queues: snapshot.queues.iter().map(|queue| (&*queue.name, queue)).collect() }
    }

    /// Every queue that is meant to keep messages.
    pub(super) fn all(&self) -> Subjects {
        let lasting = self.queues.values().copied().filter(|queue| {
            queue.kind != QueueType::Other && !queue.exclusive && !self.is_bookkeeping(queue)
        });
        self.with_companions(lasting, None)
    }

    /// A queue, or the partitions of a group.
    pub(super) fn named(&self, name: &str, park_in: Option<&str>) -> Result<Subjects, String> {
        let queues: Vec<_> = match self.queues.get(name) {
            Some(queue) if queue.kind == QueueType::Other => {
                return Err(format!("{name:?} is neither a classic nor a quorum queue"));
            }
            Some(queue) => vec![*queue],
            None => self.starting_with(name).filter(|it| self.group(it) == Some(name)).collect(),
        };
        if queues.is_empty() {
            return Err(format!("there is no queue or group of partitions {name:?}"));
        }
        if park_in == Some(name) {
            return Err("a queue cannot be its own parking queue".to_owned());
        }
        Ok(self.with_companions(queues, park_in))
    }

    pub(super) fn dead_letters(&self, name: &str) -> Option<Subject> {
        let queue = self.queues.get(name).filter(|queue| queue.kind != QueueType::Other)?;
        let role = match self.role(queue, None) {
            Role::Consumed { .. } => Role::DeadLetters,
            role => role,
        };
        Some(Subject { queue: (*queue).clone(), role, planned: false })
    }

    fn with_companions(
        &self,
        queues: impl IntoIterator<Item = &'a Queue>,
        park_in: Option<&str>,
    ) -> Subjects {
        let mut subjects = Subjects::new();
        let mut add = |queue: Queue, role| {
            let planned = !self.queues.contains_key(&*queue.name);
            if queue.kind != QueueType::Other {
                subjects.insert(queue.name.clone(), Subject { queue, role, planned });
            }
        };
        for queue in queues {
            let role = self.role(queue, park_in);
            if let Role::Consumed { parking, group } = &role {
                let planned = || Queue::planned(&library::parking_queue(parking));
                let existing = self.queues.get(&**parking);
                add(existing.map_or_else(planned, |&it| it.clone()), Role::Parking);

                let mut delays: Vec<_> = self.delay_queues(&queue.name).cloned().collect();
                // Partitions refuse delayed retries.
                if delays.is_empty() && group.is_none() {
                    let mut any = Queue::planned(&library::delay_queue(&queue.name, SAMPLE_WAIT));
                    // Whatever a policy allows, some wait is longer.
                    any.arguments.remove("x-message-ttl");
                    delays.push(any);
                }
                for delay in delays {
                    add(delay, Role::Delay { owner: queue.name.clone() });
                }
            }
            add(queue.clone(), role);
        }
        subjects
    }

    fn role(&self, queue: &Queue, park_in: Option<&str>) -> Role {
        if let Some(owner) = delay_owner(queue) {
            return Role::Delay { owner: owner.to_owned() };
        }
        if queue.name.ends_with(&library::parking_queue_name("")) {
            return Role::Parking;
        }
        let group = self.group(queue);
        let own = || library::parking_queue_name(group.unwrap_or(&queue.name));
        Role::Consumed {
            parking: park_in.map_or_else(own, Into::into),
            group: group.map(Into::into),
        }
    }

    pub(super) fn delay_queues(&self, owner: &str) -> impl Iterator<Item = &'a Queue> {
        let prefix = library::delay_queue_prefix(owner);
        self.starting_with(prefix).filter(move |queue| delay_owner(queue) == Some(owner))
    }

    fn starting_with(&self, prefix: impl AsRef<str>) -> impl Iterator<Item = &'a Queue> {
        use std::ops::Bound::{Included, Unbounded};
        let from = self.queues.range::<str, _>((Included(prefix.as_ref()), Unbounded));
        from.map(|(_, &queue)| queue).take_while(move |it| it.name.starts_with(prefix.as_ref()))
    }

    /// Partitions are single-active quorum queues, numbered from 0, with no parking queue each.
    fn group<'q>(&self, queue: &'q Queue) -> Option<&'q str> {
        let single = |queue: &Queue| {
            queue.kind == QueueType::Quorum
                && queue.arguments.get("x-single-active-consumer") == Some(&true.into())
        };
        let (group, number) = queue.name.rsplit_once(['.', '-'])?;
        let first = self.queues.get(&*format!("{}0", &queue.name[..=group.len()]))?;
        let parks_alone = self.queues.contains_key(&*library::parking_queue_name(&queue.name));
        (number.parse::<u16>().is_ok() && single(queue) && single(first) && !parks_alone)
            .then_some(group)
    }

    /// Marks and the record of a count of partitions are no messages of the user's.
    fn is_bookkeeping(&self, queue: &Queue) -> bool {
        let (marks, argument) = (library::mark_queue(""), |key| queue.arguments.get(key));
        let expiry = library::arguments(&marks).get_int::<i64>("x-expires");
        let is_marks = queue.name.contains(marks.name())
            && argument("x-expires").and_then(|it| it.as_i64()) == expiry;
        let is_count = queue.name.ends_with(&library::count_queue_name(""))
            && queue.kind == QueueType::Quorum
            && argument("x-max-length").is_some();
        is_marks || is_count
    }
}

/// The queue that a delay queue returns its messages to.
fn delay_owner(queue: &Queue) -> Option<&str> {
    let owner = queue.arguments.get("x-dead-letter-routing-key")?.as_str()?;
    let wait = Duration::from_millis(queue.arguments.get("x-message-ttl")?.as_u64()?);
    (queue.kind == QueueType::Quorum && library::delay_queue(owner, wait).name() == queue.name)
        .then_some(owner)
}

/// Matches every delay queue that `owner` has or may get.
pub(super) fn delay_pattern(owner: &str) -> String {
    literal(&library::delay_queue_prefix(owner)) + "[0-9]+m?s"
}
