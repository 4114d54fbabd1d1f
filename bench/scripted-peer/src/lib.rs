//! Just enough of an AMQP 0-9-1 server to make the client the limit.
//!
//! It replays the messages of one job, honours each consumer's prefetch, checks acks, and confirms
//! publishes without keeping them. It routes nothing and redelivers nothing.

mod channel;
mod ledger;
mod replay;
mod session;
pub mod wire;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use contest::Job;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use ledger::Ledger;
pub use ledger::Tally;
use session::Session;

const READ_SIZE: usize = 256 * 1024;

/// A listening peer. Dropping it closes every socket.
#[derive(Debug)]
pub struct ScriptedPeer {
    address: SocketAddr,
    ledger: Arc<Mutex<Ledger>>,
    fault: Arc<SetOnce<String>>,
    _accepting: JoinSet<()>,
}

impl ScriptedPeer {
    /// Listens on a free loopback port, with the job's messages waiting in its queues.
    pub async fn start(job: &Job) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let ledger = Arc::new(Mutex::new(Ledger::new(job)));
        let fault = Arc::new(SetOnce::new());
        let mut accepting = JoinSet::new();
        accepting.spawn(accept(listener, ledger.clone(), fault.clone()));
        Ok(Self { address, ledger, fault, _accepting: accepting })
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@{}/%2f", self.address)
    }

    pub fn tally(&self) -> Tally {
        Ledger::lock(&self.ledger).tally
    }

    /// Resolves when a client does what a broker would refuse, or what the script does not cover.
    /// That client's connection is dropped.
    pub async fn fault(&self) -> &str {
        self.fault.wait().await
    }
}

async fn accept(listener: TcpListener, ledger: Arc<Mutex<Ledger>>, fault: Arc<SetOnce<String>>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        let (ledger, fault) = (ledger.clone(), fault.clone());
        connections.spawn(async move {
            // A client may hang up as rudely as it likes; what it left unacked shows in the tally.
            if let Err(error) = serve(socket, &ledger).await
                && !error.is::<std::io::Error>()
            {
                // Only the first fault is of interest.
                _ = fault.set(error.to_string());
            }
        });
    }
}

async fn serve(mut socket: TcpStream, ledger: &Mutex<Ledger>) -> Result<()> {
    socket.set_nodelay(true)?;
    let (mut reader, mut writer) = socket.split();
    reader.read_exact(&mut [0; wire::PROTOCOL_HEADER_SIZE]).await?;
    let (mut input, mut output, mut written) = (Vec::with_capacity(READ_SIZE), Vec::new(), 0);
    let mut session = Session::greet(&mut output);
    loop {
        // Reading goes on during a write, or two full socket buffers would wait for each other.
        tokio::select! {
            biased;
            count = writer.write(&output[written..]), if !output.is_empty() => written += count?,
            count = reader.read_buf(&mut input) => if count? == 0 { return Ok(()) },
        }
        let mut ledger = Ledger::lock(ledger);
        let used = session.receive(&input, &mut ledger, &mut output)?;
        input.drain(..used);
        if written == output.len() {
            output.clear();
            written = 0;
        }
        session.send(&mut ledger, &mut output);
    }
}
