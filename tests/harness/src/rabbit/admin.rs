//! Users, limits and policies.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Rabbit;

/// Regular expressions for the names that a user may configure, write to and read from.
#[derive(Clone, Copy, Debug)]
pub struct Permissions<'a> {
    /// Declaring and deleting.
    pub configure: &'a str,
    /// Publishing. The default exchange is named `amq.default`.
    pub write: &'a str,
    /// Consuming.
    pub read: &'a str,
}

impl Permissions<'static> {
    /// Everything. Narrow it as in `Permissions { configure: "^$", ..Permissions::ALL }`.
    pub const ALL: Self = Self { configure: ".*", write: ".*", read: ".*" };
}

/// A login for one virtual host.
#[derive(Clone, Debug)]
pub struct User {
    /// The name on the broker.
    pub name: String,
    /// The password, not escaped.
    pub password: String,
    /// The virtual host's URL with this login.
    pub url: String,
}

impl Rabbit {
    /// Adds a user, or restores a deleted one. Users are global to a broker, so its name there
    /// is `name` behind that of the virtual host; the other methods take `name` as given here.
    pub async fn add_user(&self, name: &str, password: &str, permissions: Permissions<'_>) -> User {
        let user = self.set_password(name, password).await;
        self.set_permissions(name, permissions).await;
        user
    }

    /// Changes a password. Open connections stay open.
    pub async fn set_password(&self, name: &str, password: &str) -> User {
        let name = self.user_name(name);
        let login = escape(&name);
        self.api("PUT", &format!("users/{login}"), json!({ "password": password, "tags": "" }))
            .await;
        let url = format!("amqp://{login}:{}@{}/{}", escape(password), self.address(), self.vhost);
        User { name, password: password.to_owned(), url }
    }

    /// Replaces a user's permissions. An open channel may go on doing what it has already done.
    pub async fn set_permissions(&self, name: &str, permissions: Permissions<'_>) {
        let Permissions { configure, write, read } = permissions;
        let path = format!("permissions/{}/{}", self.vhost, escape(&self.user_name(name)));
        self.api("PUT", &path, json!({ "configure": configure, "write": write, "read": read }))
            .await;
    }

    /// Deletes a user, which also closes its connections.
    pub async fn delete_user(&self, name: &str) {
        self.api("DELETE", &format!("users/{}", escape(&self.user_name(name))), Value::Null).await;
    }

    /// Sets a user's `max-channels` or `max-connections`. A negative value lifts the limit.
    pub async fn limit_user(&self, name: &str, limit: &str, value: i32) {
        let path = format!("user-limits/{}/{limit}", escape(&self.user_name(name)));
        self.api("PUT", &path, json!({ "value": value })).await;
    }

    /// Sets the virtual host's `max-connections` or `max-queues`. A negative value lifts the limit.
    pub async fn limit_vhost(&self, limit: &str, value: i32) {
        let path = format!("vhost-limits/{}/{limit}", self.vhost);
        self.api("PUT", &path, json!({ "value": value })).await;
    }

    /// Sets a policy on the queues that match, as in
    /// `set_policy("full", "^orders$", json!({ "max-length": 1 }))`.
    pub async fn set_policy(&self, name: &str, pattern: &str, definition: Value) {
        let policy = json!({ "pattern": pattern, "definition": definition, "apply-to": "queues" });
        self.api("PUT", &format!("policies/{}/{}", self.vhost, escape(name)), policy).await;
    }

    /// Removes a policy.
    pub async fn clear_policy(&self, name: &str) {
        self.api("DELETE", &format!("policies/{}/{}", self.vhost, escape(name)), Value::Null).await;
    }

    fn user_name(&self, name: &str) -> String {
        format!("{}-{name}", self.vhost)
    }

    async fn api(&self, method: &str, path: &str, body: Value) {
        self.live_node().await.api(method, path, body).await;
    }
}

fn escape(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
    utf8_percent_encode(text, RESERVED).to_string()
}
