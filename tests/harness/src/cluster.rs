//! Several RabbitMQ nodes on loopback.

use std::{ops::Deref, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{
    Node, NodeConfig, Rabbit,
    background::blocking,
    eventually_within,
    rabbit::{Tenure, guest_url},
};

/// A cluster of its own, which ends on drop. It never runs in Docker.
///
/// It dereferences to a [`Rabbit`] whose client and listings use whichever node is up.
#[derive(Debug)]
pub struct Cluster(Rabbit);

impl Cluster {
    /// Boots `size` nodes and waits until they have found one another.
    pub async fn start(size: usize) -> Self {
        let script = blocking(move || NodeConfig::new().launch(size)).await;
        let first = &Node::all(&script)[0];
        eventually_within(Duration::from_secs(120), "the cluster to form", || async {
            first.eval("length(rabbit_nodes:list_serving())").await == size
        })
        .await;
        Self(Rabbit::create(&script, Tenure::Private).await)
    }

    /// The virtual host's URL on each node.
    pub fn urls(&self) -> Vec<String> {
        self.nodes().iter().map(|node| guest_url(node.address(), self.vhost())).collect()
    }

    /// The nodes, in the order of [`urls`](Self::urls).
    pub fn nodes(&self) -> &[Node] {
        self.0.nodes()
    }

    /// One node, to stop, kill, start or alarm.
    pub fn node(&self, index: usize) -> &Node {
        &self.nodes()[index]
    }

    /// Starts every node that is down, together. One alone may not boot without a majority.
    pub async fn start_all(&self) {
        let indexes: Vec<_> = (0..self.nodes().len()).map(|index| index.to_string()).collect();
        let mut words = vec!["start"];
        words.extend(indexes.iter().map(String::as_str));
        self.node(0).script.command(&words).await;
    }

    /// The index of the node that leads a quorum queue, or `None` while it has no leader.
    pub async fn leader(&self, queue: &str) -> Option<usize> {
        let query = format!(
            r#"Name = rabbit_misc:r(VHost, queue, base64:decode("{}")),
            {{ok, Queue}} = rabbit_amqqueue:lookup(Name),
            case ra:members({{element(1, amqqueue:get_pid(Queue)), node()}}, 2000) of
                {{ok, _, {{_, Leader}}}} -> Leader;
                _ -> null
            end"#,
            STANDARD.encode(queue)
        );
        let leader = self.eval(&query).await;
        leader.as_str()?.strip_prefix("rabbit")?.strip_suffix("@localhost")?.parse().ok()
    }
}

impl Deref for Cluster {
    type Target = Rabbit;

    fn deref(&self) -> &Rabbit {
        &self.0
    }
}
