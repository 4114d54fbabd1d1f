//! One RabbitMQ node: its addresses, its life cycle, and the ways to ask it things.

use std::{ffi::OsStr, fs, net::SocketAddr, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use crate::{background::blocking, eventually, script::Script};

/// Settings for a node, on top of those that `scripts/servers` gives every node.
#[derive(Clone, Debug, Default)]
pub struct NodeConfig {
    settings: String,
    plugins: String,
    files: Vec<(String, String)>,
}

impl NodeConfig {
    /// No extra settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a line to `rabbitmq.conf`.
    pub fn set(mut self, key: &str, value: impl std::fmt::Display) -> Self {
        self.settings += &format!("{key} = {value}\n");
        self
    }

    /// Enables a plugin.
    pub fn plugin(mut self, name: &str) -> Self {
        self.plugins += &format!("{name}\n");
        self
    }

    /// Adds `advanced.config`, or a file that a setting names as `@EXTRA@/name`.
    pub fn file(mut self, name: &str, contents: &str) -> Self {
        self.files.push((name.to_owned(), contents.to_owned()));
        self
    }

    pub(crate) fn launch(self, nodes: usize) -> Result<Arc<Script>, String> {
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
        let lists =
            [("rabbitmq.conf".to_owned(), self.settings), ("plugins".to_owned(), self.plugins)];
        for (name, contents) in lists.into_iter().chain(self.files) {
            fs::write(folder.path().join(name), contents).map_err(|error| error.to_string())?;
        }
        let nodes = nodes.to_string();
        let env =
            [("RABBITMQ_EXTRA", folder.path().as_os_str()), ("RABBITMQ_NODES", OsStr::new(&nodes))];
        Script::launch("rabbitmq", &env)
    }
}

/// A RabbitMQ node. It keeps its data and its ports across restarts.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) script: Arc<Script>,
    index: String,
    address: SocketAddr,
    management_url: String,
}

impl Node {
    pub(crate) fn all(script: &Arc<Script>) -> Vec<Self> {
        let list = |name| script.announced(name).expect("an announced URL").split(',');
        list("AMQP_URL")
            .zip(list("MANAGEMENT_URL"))
            .enumerate()
            .map(|(index, (url, management_url))| {
                let (_, address) = url.split_once('@').expect("a URL with credentials");
                Self {
                    script: script.clone(),
                    index: index.to_string(),
                    address: address.parse().expect("an address and a port"),
                    management_url: management_url.to_owned(),
                }
            })
            .collect()
    }

    /// Where it listens for AMQP.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The root of its management interface. The login is `guest`, `guest`.
    pub fn management_url(&self) -> &str {
        &self.management_url
    }

    /// Shuts it down cleanly and waits until it is gone.
    pub async fn stop(&self) {
        self.script.command(&["stop", &self.index]).await;
    }

    /// Ends it with SIGKILL.
    pub async fn kill(&self) {
        self.script.command(&["kill", &self.index]).await;
    }

    /// Starts it, unless it is running, and waits until it serves.
    pub async fn start(&self) {
        self.script.command(&["start", &self.index]).await;
    }

    /// Stops it cleanly and starts it again.
    pub async fn restart(&self) {
        self.stop().await;
        self.start().await;
    }

    /// Raises or clears a memory alarm, and waits until that is in force.
    pub async fn memory_alarm(&self, raised: bool) {
        let watermark = if raised { "0.0000001" } else { "0.6" };
        self.eval(&format!("vm_memory_monitor:set_vm_memory_high_watermark({watermark})")).await;
        let alarmed =
            "lists:keymember({resource_limit, memory, node()}, 1, rabbit_alarm:get_alarms())";
        eventually("the memory alarm to change", || async { self.eval(alarmed).await == raised })
            .await;
    }

    /// Runs `rabbitmqctl` and returns its output. Each call costs about a second of CPU.
    pub async fn ctl(&self, arguments: &[&str]) -> String {
        self.script.command(&[&["ctl", &self.index], arguments].concat()).await
    }

    /// Evaluates an Erlang expression, without its full stop, inside the node. Its value must be
    /// made of maps, lists, binaries, atoms and numbers.
    pub async fn eval(&self, expression: &str) -> Value {
        // Base64 keeps the answer clear of whatever encoding the tools in between assume.
        let program = format!(
            r#"io:format("~nvalue ~s~n",
                [base64:encode(iolist_to_binary(rabbit_json:encode(begin {expression} end)))])."#
        );
        let output = self.script.command(&["eval", &self.index, &program]).await;
        output
            .lines()
            .find_map(|line| STANDARD.decode(line.strip_prefix("value ")?).ok())
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_else(|| panic!("`{expression}` failed: {output}"))
    }

    /// Calls the management API, as in `api("GET", "overview", Value::Null)`. Its statistics lag
    /// by seconds.
    pub async fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let (node, method, path) = (self.clone(), method.to_owned(), path.to_owned());
        blocking(move || node.api_blocking(&method, &path, &body)).await
    }

    pub(crate) fn api_blocking(
        &self,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<Value, String> {
        let call = || -> Result<_, Box<dyn std::error::Error>> {
            let agent = ureq::Agent::config_builder()
                .proxy(None)
                .http_status_as_error(false)
                .timeout_global(Some(Duration::from_secs(60)))
                .build()
                .new_agent();
            let request = ureq::http::Request::builder()
                .method(method)
                .uri(format!("{}/api/{path}", self.management_url))
                .header("authorization", format!("Basic {}", STANDARD.encode("guest:guest")))
                .header("content-type", "application/json")
                .body(if body.is_null() { String::new() } else { body.to_string() })?;
            let mut response = agent.run(request)?;
            let text = response.body_mut().read_to_string()?;
            if !response.status().is_success() {
                return Err(format!("{}: {text}", response.status()).into());
            }
            Ok(serde_json::from_str(&text).unwrap_or(Value::Null))
        };
        call().map_err(|error| format!("{method} /api/{path} failed: {error}"))
    }
}
