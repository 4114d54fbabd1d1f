//! The two services of a test: ours, which consumes `rust`, and Spring's, which consumes `spring`.

use std::time::Duration;

use harness::{Child, PATIENCE, Rabbit, within};
use rabbit_listener::{
    Broker, BrokerSettings, ContainerBuilder, Delivery, Destination, ListenerContainer, Message,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::{Mutex, OnceCell, mpsc},
};

use crate::java;

/// The counterpart of the Java records `Order` and `Refund`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Order {
    pub(crate) id: u32,
    pub(crate) item: String,
}

pub(crate) fn order(id: u32) -> Order {
    Order { id, item: "crème brûlée".to_owned() }
}

/// One virtual host, with both libraries connected to it.
pub(crate) struct Peers {
    pub(crate) rabbit: Rabbit,
    pub(crate) broker: Broker,
    session: Mutex<BufReader<TcpStream>>,
}

impl Peers {
    pub(crate) async fn new() -> Self {
        let (rabbit, port) = tokio::join!(Rabbit::shared(), java_port());
        rabbit.declare_classic("rust").await;
        rabbit.declare_classic("spring").await;
        let mut settings = BrokerSettings::from(rabbit.url());
        settings.connect_timeout = PATIENCE;
        let broker = Broker::connect(settings).await.unwrap();
        let mut session = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        session.write_all(format!("{}\n", rabbit.url()).as_bytes()).await.unwrap();
        Self { rabbit, broker, session: Mutex::new(BufReader::new(session)) }
    }

    /// Runs a command of `Session.java`, and panics with the stack trace if it throws.
    pub(crate) async fn spring(&self, command: &str, arguments: Value) -> Value {
        let answer = self.try_spring(command, arguments).await;
        answer.unwrap_or_else(|trace| panic!("Spring failed to {command}: {trace}"))
    }

    pub(crate) async fn try_spring(
        &self,
        command: &str,
        arguments: Value,
    ) -> Result<Value, String> {
        let (mut session, mut answer) = (self.session.lock().await, String::new());
        session.write_all(format!("{}\n", json!([command, arguments])).as_bytes()).await.unwrap();
        within(PATIENCE + Duration::from_secs(30), session.read_line(&mut answer)).await.unwrap();
        serde_json::from_str(&answer).expect("the Java side answers")
    }

    /// Has Spring send one payload to `rust`, with these options of `Client.java`.
    pub(crate) async fn spring_sends(&self, payload: impl Serialize, options: Value) {
        self.spring("send", with(options, json!({"to": "rust", "payloads": [payload]}))).await;
    }

    /// Sends `message` to Spring, and returns what Spring made of it.
    pub(crate) async fn spring_reads(&self, message: Message, options: Value) -> Value {
        self.broker.publisher().send(Destination::queue("spring"), message).await.unwrap();
        self.spring("receive", with(options, json!({"from": "spring"}))).await
    }

    /// Sends a request to the service that Spring runs.
    pub(crate) async fn ask_spring(&self, request: Message) -> Message {
        self.broker.publisher().request(Destination::queue("spring"), request).await.unwrap()
    }

    /// A container on `rust`.
    pub(crate) fn builder(&self) -> ContainerBuilder {
        ListenerContainer::builder(&self.broker).queue("rust")
    }

    /// Starts a container on `queue` that hands its deliveries to the test.
    pub(crate) async fn inbox(&self, queue: &str) -> Inbox {
        Inbox::of(ListenerContainer::builder(&self.broker).queue(queue)).await
    }
}

pub(crate) struct Inbox {
    deliveries: mpsc::UnboundedReceiver<Delivery>,
    _container: ListenerContainer,
}

impl Inbox {
    pub(crate) async fn of(builder: ContainerBuilder) -> Self {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let forward = move |delivery: Delivery| std::future::ready(sender.send(delivery));
        Self { deliveries, _container: builder.handler(forward).start().await.unwrap() }
    }

    pub(crate) async fn next(&mut self) -> Delivery {
        within(PATIENCE, self.deliveries.recv()).await.unwrap()
    }
}

/// The entries of both objects.
pub(crate) fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// Starts the one JVM that all tests share.
async fn java_port() -> u16 {
    static JAVA: OnceCell<(Child, u16)> = OnceCell::const_new();
    let start = async || {
        let mut java = Child::spawn(&mut java::command(".", "interop.Main", "spring"));
        let port = java.line().await.expect("the Java side starts").parse().unwrap();
        (java, port)
    };
    JAVA.get_or_init(start).await.1
}
