//! What the broker holds right now. The management API lags by seconds, so these listings ask
//! the broker's own processes.

use serde_json::Value;

use super::{Rabbit, client::CONNECTION_NAME};

/// A client's connection.
#[derive(Clone, Debug)]
pub struct ConnectionInfo {
    /// The name that the client gave it, or nothing.
    pub name: String,
    /// Who logged in.
    pub user: String,
    /// `running`, `blocking`, `blocked` and so on.
    pub state: String,
    /// The agreed heartbeat, in seconds.
    pub heartbeat: u64,
    /// How many channels it has open.
    pub channels: u64,
    /// What the client said about itself.
    pub client_properties: Value,
}

/// A client's channel.
#[derive(Clone, Debug)]
pub struct ChannelInfo {
    /// The name of its connection.
    pub connection: String,
    /// Its number on that connection.
    pub number: u64,
    /// How many consumers it has.
    pub consumers: u64,
    /// How many of its deliveries are not settled.
    pub unacked: u64,
    /// The prefetch that its next consumer will get.
    pub prefetch: u64,
    /// Whether publisher confirms are on.
    pub confirms: bool,
}

/// A subscription to a queue.
#[derive(Clone, Debug)]
pub struct ConsumerInfo {
    /// Its queue.
    pub queue: String,
    /// Its tag.
    pub tag: String,
    /// Its prefetch; 0 is unlimited.
    pub prefetch: u64,
    /// Its `x-priority`, or 0.
    pub priority: i64,
    /// False while it waits behind a single active consumer.
    pub active: bool,
    /// Its arguments.
    pub arguments: Value,
}

/// How a queue was declared.
#[derive(Clone, Debug)]
pub struct QueueInfo {
    /// Its name.
    pub name: String,
    /// `classic`, `quorum` or `stream`.
    pub kind: String,
    /// Whether it survives a restart.
    pub durable: bool,
    /// Whether it belongs to one connection.
    pub exclusive: bool,
    /// Whether it goes with its last consumer.
    pub auto_delete: bool,
    /// Its arguments.
    pub arguments: Value,
}

/// Defines `Json`, which turns an AMQP table into a map.
const JSON: &str = "
    Field = fun F(table, T) -> maps:from_list([{K, F(Type, V)} || {K, Type, V} <- T]);
                F(array, A) -> [F(Type, V) || {Type, V} <- A];
                F(_, V) -> V end,
    Json = fun(T) -> Field(table, T) end";

impl Rabbit {
    /// The connections to this virtual host, apart from the harness's own.
    pub async fn list_connections(&self) -> Vec<ConnectionInfo> {
        let rows = self.over_connections("[maps:remove(pid, C) || C <- Connections]").await;
        let info = |row: &Value| ConnectionInfo {
            name: text(&row["name"]),
            user: text(&row["user"]),
            state: text(&row["state"]),
            heartbeat: number(&row["timeout"]),
            channels: number(&row["channels"]),
            client_properties: row["client_properties"].clone(),
        };
        rows.iter().map(info).collect()
    }

    /// The channels of those connections.
    pub async fn list_channels(&self) -> Vec<ChannelInfo> {
        let query = "
            Items = [connection, number, consumer_count, messages_unacknowledged, prefetch_count,
                     confirm],
            [maps:from_list([{name, Name} | Rest])
             || Channel <- rabbit_channel:list(),
                [{connection, Owner} | Rest] <- [catch rabbit_channel:info(Channel, Items)],
                #{pid := Pid, name := Name} <- Connections, Pid =:= Owner]";
        let info = |row: &Value| ChannelInfo {
            connection: text(&row["name"]),
            number: number(&row["number"]),
            consumers: number(&row["consumer_count"]),
            unacked: number(&row["messages_unacknowledged"]),
            prefetch: number(&row["prefetch_count"]),
            confirms: row["confirm"] == true,
        };
        self.over_connections(query).await.iter().map(info).collect()
    }

    /// How many deliveries those channels have not settled, over all queues.
    pub async fn unacked(&self) -> u64 {
        self.list_channels().await.iter().map(|channel| channel.unacked).sum()
    }

    /// Has the broker close those connections, as an operator would, and returns their number.
    pub async fn close_connections(&self) -> usize {
        let query = r#"
            [begin catch rabbit_networking:close_connection(Pid, "closed by a test"), ok end
             || #{pid := Pid} <- Connections]"#;
        self.over_connections(query).await.len()
    }

    /// The consumers of every queue in this virtual host.
    pub async fn list_consumers(&self) -> Vec<ConsumerInfo> {
        let query = "
            [#{queue => element(4, Queue), tag => Tag, prefetch => Prefetch, active => Active,
               arguments => Json(Arguments)}
             || Row <- rabbit_amqqueue:consumers_all(VHost),
                #{queue_name := Queue, consumer_tag := Tag, prefetch_count := Prefetch,
                  active := Active, arguments := Arguments} <- [maps:from_list(Row)]]";
        let info = |row: &Value| ConsumerInfo {
            queue: text(&row["queue"]),
            tag: text(&row["tag"]),
            prefetch: number(&row["prefetch"]),
            priority: row["arguments"]["x-priority"].as_i64().unwrap_or(0),
            active: row["active"] == true,
            arguments: row["arguments"].clone(),
        };
        self.rows(query).await.iter().map(info).collect()
    }

    /// The queues of this virtual host, by name.
    pub async fn list_queues(&self) -> Vec<QueueInfo> {
        let query = "
            [#{name => element(4, amqqueue:get_name(Q)), type => amqqueue:get_type(Q),
               durable => amqqueue:is_durable(Q), auto_delete => amqqueue:is_auto_delete(Q),
               exclusive => is_pid(amqqueue:get_exclusive_owner(Q)),
               arguments => Json(amqqueue:get_arguments(Q))}
             || Q <- rabbit_amqqueue:list(VHost)]";
        let info = |row: &Value| QueueInfo {
            name: text(&row["name"]),
            kind: text(&row["type"]).replace("rabbit_", "").replace("_queue", ""),
            durable: row["durable"] == true,
            exclusive: row["exclusive"] == true,
            auto_delete: row["auto_delete"] == true,
            arguments: row["arguments"].clone(),
        };
        let mut queues: Vec<_> = self.rows(query).await.iter().map(info).collect();
        queues.sort_by(|a, b| a.name.cmp(&b.name));
        queues
    }

    /// How one queue was declared, if it exists.
    pub async fn queue(&self, name: &str) -> Option<QueueInfo> {
        self.list_queues().await.into_iter().find(|queue| queue.name == name)
    }

    /// Runs a query in which `Connections` is a list of maps. One that closes meanwhile fails to
    /// match and so drops out.
    async fn over_connections(&self, query: &str) -> Vec<Value> {
        self.rows(&format!(
            r#"Wanted = [vhost, client_properties, pid, user, state, timeout, channels],
            Connections =
                [maps:from_list([{{name, Given}}, {{client_properties, Json(Table)}} | Info])
                 || Reader <- rabbit_networking:connections(),
                    [{{vhost, Host}}, {{client_properties, Table}} | Info]
                        <- [catch rabbit_reader:info(Reader, Wanted)],
                    Host =:= VHost,
                    Given <- [maps:get(<<"connection_name">>, Json(Table), <<>>)],
                    Given =/= <<"{CONNECTION_NAME}">>],
            {query}"#
        ))
        .await
    }

    async fn rows(&self, query: &str) -> Vec<Value> {
        match self.eval(&format!("{JSON}, {query}")).await {
            Value::Array(rows) => rows,
            other => panic!("not a list: {other}"),
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("not text: {value}")).to_owned()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("not a count: {value}"))
}
