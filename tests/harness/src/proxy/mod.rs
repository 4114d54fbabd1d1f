//! A loopback proxy that cuts, stalls and watches AMQP connections.

mod frame;
mod relay;
mod state;

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, LazyLock, Mutex, MutexGuard},
};

use tokio::{net::TcpSocket, task::JoinHandle};

use self::state::{Action, Admission, Flow, Rule, State};
pub use self::{
    frame::{Direction, Fields, Frame},
    state::Trigger,
};
use crate::{background::runtime, wire};

/// Stands between clients and a broker. Dropping it cuts every connection.
///
/// It runs on the harness's own thread, whatever the test's runtime is doing. Connections are
/// numbered from 0 in the order of arrival, refused ones included. Methods are named as in
/// `basic.ack` or `queue.declare-ok`.
#[derive(Debug)]
pub struct Proxy {
    url: String,
    broker: SocketAddr,
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Starts a proxy for a URL whose host is `127.0.0.1` with a port.
    pub fn start(url: &str) -> Self {
        let broker = url
            .split(['/', '@', '?'])
            .find_map(|part| part.parse::<SocketAddr>().ok())
            .filter(|address| address.ip().is_loopback())
            .expect("a URL with a loopback address and a port");
        let _context = runtime().enter();
        let listener = bound_socket().listen(1024).expect("listen on loopback");
        let address = listener.local_addr().expect("a bound address");
        let state = Arc::<Mutex<State>>::default();
        let task = runtime().spawn(relay::accept(listener, broker, state.clone()));
        Self { url: url.to_owned(), broker, address, state, task }
    }

    /// The URL that it was started with, leading through the proxy.
    pub fn url(&self) -> String {
        self.reroute(&self.url)
    }

    /// Another URL of the same broker, such as a user's, leading through the proxy.
    pub fn reroute(&self, url: &str) -> String {
        let broker = self.broker.to_string();
        assert!(url.contains(&broker), "this proxy leads to {broker}");
        url.replace(&broker, &self.address.to_string())
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every open connection, with no AMQP goodbye. New ones are not affected.
    pub fn cut(&self) {
        self.set_all(Flow::Cut);
    }

    /// Closes one connection.
    pub fn cut_connection(&self, connection: usize) {
        self.state().links[connection].set(Flow::Cut);
    }

    /// Makes every open connection half-open: nothing passes, not even a close. New ones are not
    /// affected.
    pub fn stall(&self) {
        self.set_all(Flow::Stalled);
    }

    /// Stalls one connection.
    pub fn stall_connection(&self, connection: usize) {
        self.state().links[connection].set(Flow::Stalled);
    }

    /// Lets stalled and silenced connections go on where they stopped.
    pub fn resume(&self) {
        self.set_all(Flow::Running);
    }

    /// Closes new connections as they arrive. For `ECONNREFUSED`, see [`refused_url`].
    pub fn refuse_new(&self) {
        self.state().admission = Admission::Refuse;
    }

    /// Accepts new connections and says nothing on them.
    pub fn silence_new(&self) {
        self.state().admission = Admission::Silence;
    }

    /// Forwards new connections again.
    pub fn accept_new(&self) {
        self.state().admission = Admission::Forward;
    }

    /// Once: cuts the next connection whose client sends `method`, which the broker never gets.
    pub fn cut_before(&self, method: &str) -> Trigger {
        self.once(Direction::ToBroker, method, Action::CutBefore)
    }

    /// Once: lets the broker have the next `method` (a publish with its body) and cuts that
    /// connection before any answer.
    pub fn cut_after(&self, method: &str) -> Trigger {
        self.once(Direction::ToBroker, method, Action::CutAfter)
    }

    /// Once: cuts the next connection on which the broker sends `method`, which the client never
    /// gets.
    pub fn cut_before_receiving(&self, method: &str) -> Trigger {
        self.once(Direction::ToClient, method, Action::CutBefore)
    }

    /// Once: stalls the next connection whose client sends `method`, holding that frame back.
    pub fn stall_before(&self, method: &str) -> Trigger {
        self.once(Direction::ToBroker, method, Action::StallBefore)
    }

    /// Once: stalls the next connection on which the broker sends `method`, holding that frame
    /// back.
    pub fn stall_before_receiving(&self, method: &str) -> Trigger {
        self.once(Direction::ToClient, method, Action::StallBefore)
    }

    /// Starts or stops discarding the broker's publisher confirms, acks and nacks alike.
    pub fn drop_confirms(&self, drop: bool) {
        self.state().drop_confirms = drop;
    }

    /// How many connections neither the client nor the proxy has closed.
    pub fn open_connections(&self) -> usize {
        self.state().links.iter().filter(|link| link.open).count()
    }

    /// How many connections have ever arrived.
    pub fn total_connections(&self) -> usize {
        self.state().links.len()
    }

    /// Every method frame that was forwarded, in order.
    pub fn frames(&self) -> Vec<Frame> {
        self.state().frames.clone()
    }

    /// The forwarded frames of one method that clients sent.
    pub fn sent(&self, method: &str) -> Vec<Frame> {
        self.select(Direction::ToBroker, method)
    }

    /// The forwarded frames of one method that clients received.
    pub fn received(&self, method: &str) -> Vec<Frame> {
        self.select(Direction::ToClient, method)
    }

    /// Forgets the frames so far.
    pub fn clear_frames(&self) {
        self.state().frames.clear();
    }

    /// Turns the record of frames, which grows without limit, off or on again.
    pub fn record(&self, on: bool) {
        self.state().unrecorded = !on;
    }

    fn select(&self, direction: Direction, method: &str) -> Vec<Frame> {
        wire::method_id(method);
        let wanted = |frame: &&Frame| frame.direction == direction && frame.method == method;
        self.state().frames.iter().filter(wanted).cloned().collect()
    }

    fn once(&self, direction: Direction, method: &str, action: Action) -> Trigger {
        wire::method_id(method);
        let trigger = Trigger::new(method);
        self.state().rules.push(Rule { direction, action, trigger: trigger.clone() });
        trigger
    }

    fn set_all(&self, flow: Flow) {
        self.state().links.iter_mut().for_each(|link| link.set(flow));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// An AMQP URL at which nothing listens. This process holds the port, so nothing else can.
pub fn refused_url() -> String {
    static SOCKET: LazyLock<TcpSocket> = LazyLock::new(bound_socket);
    format!("amqp://guest:guest@{}", SOCKET.local_addr().expect("a bound address"))
}

fn bound_socket() -> TcpSocket {
    let socket = TcpSocket::new_v4().expect("create a socket");
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).expect("bind a loopback port");
    socket
}
