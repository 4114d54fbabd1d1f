//! A test's own virtual host, and the broker behind it.

mod admin;
mod client;
mod inspect;
mod messages;
mod topology;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};

pub(crate) use self::client::CONNECTION_NAME;
use self::client::Client;
pub use self::{
    admin::{Permissions, User},
    inspect::{ChannelInfo, ConnectionInfo, ConsumerInfo, QueueInfo},
    messages::DeadConsumer,
    topology::table,
};
use crate::{
    Node, NodeConfig, Proxy, RawClient,
    background::{blocking, runtime},
    script::{Script, Shared},
};

/// A fresh virtual host on a real broker, with a client of its own to arrange and audit it.
#[derive(Debug)]
pub struct Rabbit {
    nodes: Vec<Node>,
    vhost: String,
    tenure: Tenure,
    // Two connections, because the broker stops reading from one that publishes during an alarm.
    auditor: Client,
    publisher: Client,
}

#[derive(Debug)]
pub(crate) enum Tenure {
    Shared,
    /// Holds the name of the virtual host that the next holder must delete.
    Exclusive(MutexGuard<'static, Option<String>>),
    Private,
}

impl Rabbit {
    /// A virtual host on the broker that all well-behaved tests share. It is deleted on drop.
    pub async fn shared() -> Self {
        static BROKER: Shared = Shared::new();
        let script = BROKER.get(|| NodeConfig::new().launch(1)).await;
        Self::create(&script, Tenure::Shared).await
    }

    /// A virtual host on a second broker, which this test may stop, kill or alarm. Such tests
    /// take turns, so one test cannot hold two.
    pub async fn exclusive() -> Self {
        static BROKER: Shared = Shared::new();
        static TURN: Mutex<Option<String>> = Mutex::const_new(None);
        let mut turn = TURN.lock().await;
        let script = BROKER.get(|| NodeConfig::new().launch(1)).await;

        // Tidying up before a turn, not after it, also covers a test that panicked.
        if let Some(previous) = turn.clone() {
            let node = &Node::all(&script)[0];
            node.start().await;
            node.memory_alarm(false).await;
            *turn = None;
            node.api("DELETE", &format!("vhosts/{previous}"), Value::Null).await;
        }
        Self::create(&script, Tenure::Exclusive(turn)).await
    }

    /// A virtual host on a broker of its own, which takes seconds to boot and ends on drop.
    pub async fn private(config: NodeConfig) -> Self {
        Self::create(&blocking(|| config.launch(1)).await, Tenure::Private).await
    }

    pub(crate) async fn create(script: &Arc<Script>, mut tenure: Tenure) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let vhost = format!("test-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let nodes = Node::all(script);
        // The broker gives the creator of a virtual host every permission on it.
        nodes[0].api("PUT", &format!("vhosts/{vhost}"), json!({})).await;
        if let Tenure::Exclusive(turn) = &mut tenure {
            **turn = Some(vhost.clone());
        }
        let urls: Vec<_> = nodes.iter().map(|node| guest_url(node.address(), &vhost)).collect();
        Self {
            nodes,
            vhost,
            tenure,
            auditor: Client::new(urls.clone()),
            publisher: Client::new(urls),
        }
    }

    /// `amqp://guest:guest@127.0.0.1:<port>/<vhost>`.
    pub fn url(&self) -> String {
        guest_url(self.address(), &self.vhost)
    }

    /// Where the broker listens for AMQP.
    pub fn address(&self) -> SocketAddr {
        self.nodes[0].address()
    }

    /// The name of the virtual host. It needs no escaping.
    pub fn vhost(&self) -> &str {
        &self.vhost
    }

    /// The node, to ask it what no method here does. Do not disturb a shared one.
    pub fn node(&self) -> &Node {
        &self.nodes[0]
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// A new proxy in front of this virtual host.
    pub fn proxy(&self) -> Proxy {
        Proxy::start(&self.url())
    }

    /// A new connection that sends and receives bytes as they are.
    pub async fn raw(&self) -> RawClient {
        RawClient::connect(self.address(), &self.vhost).await
    }

    /// The broker's version, which compares as in `version >= (4, 0, 0)`.
    pub async fn version(&self) -> (u32, u32, u32) {
        let version = self.eval("list_to_binary(rabbit_misc:version())").await;
        let text = version.as_str().unwrap_or_default();
        let mut parts = text.split(['.', '-', '+']).map_while(|part| part.parse().ok());
        let mut next = || parts.next().unwrap_or_else(|| panic!("an odd version: {version}"));
        (next(), next(), next())
    }

    /// Shuts the broker down cleanly. Panics on a shared broker, as do the four methods below.
    pub async fn stop(&self) {
        self.own_node().stop().await;
    }

    /// Ends the broker with SIGKILL.
    pub async fn kill(&self) {
        self.own_node().kill().await;
    }

    /// Starts the broker again on the same data and ports, and waits until it serves.
    pub async fn start(&self) {
        self.own_node().start().await;
    }

    /// Stops the broker cleanly and starts it again.
    pub async fn restart(&self) {
        self.own_node().restart().await;
    }

    /// Raises or clears a memory alarm, which blocks every connection that publishes.
    pub async fn memory_alarm(&self, raised: bool) {
        self.own_node().memory_alarm(raised).await;
    }

    fn own_node(&self) -> &Node {
        let shared = matches!(self.tenure, Tenure::Shared);
        assert!(!shared, "other tests use this broker; disturb `Rabbit::exclusive()` instead");
        self.node()
    }

    /// The first node that is up. If none is, the first, so that the caller fails with a reason.
    pub(crate) async fn live_node(&self) -> &Node {
        if self.nodes.len() > 1 {
            for node in &self.nodes {
                if tokio::net::TcpStream::connect(node.address()).await.is_ok() {
                    return node;
                }
            }
        }
        self.node()
    }

    /// Evaluates Erlang in which `VHost` is this virtual host.
    pub(crate) async fn eval(&self, expression: &str) -> Value {
        let program = format!(r#"VHost = <<"{}">>, {expression}"#, self.vhost);
        self.live_node().await.eval(&program).await
    }
}

impl Drop for Rabbit {
    fn drop(&mut self) {
        // Idle quorum queues and leftover messages would slow the tests that follow.
        if matches!(self.tenure, Tenure::Shared) {
            let (node, path) = (self.node().clone(), format!("vhosts/{}", self.vhost));
            runtime().spawn_blocking(move || node.api_blocking("DELETE", &path, &Value::Null));
        }
    }
}

pub(crate) fn guest_url(address: SocketAddr, vhost: &str) -> String {
    format!("amqp://guest:guest@{address}/{vhost}")
}
