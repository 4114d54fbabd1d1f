//! What the run tells a program on its standard input, and what the program says back.

use std::{convert::Infallible, io, process, thread, time::Duration};

use futures::FutureExt;
use rabbit_listener::shutdown_signal;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::traffic::Fate;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Instruction {
    Pause,
    Resume,
    /// Sets the number of consumers on the shared queue.
    Scale(usize),
    /// Sets the least time that a successful call takes.
    SlowDown(Duration),
    /// Has the publisher give this fate to a key's next messages.
    Send {
        key: u64,
        fate: Fate,
        count: usize,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The program is at work, and will stop gracefully at SIGTERM.
    Ready,
    Obeyed,
    BeganSlowCall,
    HandledLargeBody,
}

impl Notice {
    pub fn give(self) {
        println!("{}", serde_json::to_string(&self).expect("plain data"));
    }
}

/// Gives [`Notice::Ready`]. The result ends at SIGTERM.
pub fn ready_until_stopped() -> impl Future<Output = ()> + Clone {
    // The first poll installs the handler.
    let stop = shutdown_signal().shared();
    stop.clone().now_or_never();
    Notice::Ready.give();
    stop
}

pub struct Instructions(mpsc::UnboundedReceiver<Instruction>);

impl Instructions {
    pub fn listen() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        thread::spawn(move || {
            for line in io::stdin().lines().map_while(Result::ok) {
                let _ = sender.send(serde_json::from_str(&line).expect("an instruction"));
            }
            // The run holds the other end, so this process cannot outlive it.
            process::exit(1);
        });
        Self(receiver)
    }

    /// Carries out each in turn.
    pub async fn obey(mut self, carry_out: impl AsyncFn(Instruction)) -> Infallible {
        loop {
            carry_out(self.0.recv().await.expect("the reader lasts as long as the process")).await;
            Notice::Obeyed.give();
        }
    }
}
