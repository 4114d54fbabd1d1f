//! The processes under test. Only they use the library.

mod publisher;
mod worker;

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    process, thread,
    time::Duration,
};

use clap::{Args, Subcommand};
use rabbit_listener::{Broker, BrokerSettings};

pub use self::worker::{CONTAINER, SLOW_CALL};
use crate::{
    Options,
    journal::{Journal, Sample, Series},
};

/// What a program prints when it is at work.
pub const READY: &str = "ready";

#[derive(Subcommand)]
pub enum Program {
    #[command(hide = true)]
    Publisher(Post),
    #[command(hide = true)]
    Worker(Post),
}

#[derive(Args)]
pub struct Post {
    name: String,
    urls: String,
    folder: PathBuf,
}

impl Program {
    pub async fn run(self, options: Options) {
        let (Self::Publisher(post) | Self::Worker(post)) = &self;
        // The run holds the other end, so this process cannot outlive it.
        thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(1);
        });
        let log = post.folder.join(format!("log.{}.{}", post.name, process::id()));
        let log = File::create(log).expect("create a log");
        tracing_subscriber::fmt().with_ansi(false).with_writer(log).init();

        let mut settings = BrokerSettings::from(&post.urls);
        settings.connection_name = Some(post.name.clone());
        let broker = Broker::connect(settings).await.expect("connect");
        tokio::spawn(keep_sampling(post.journal(Series::samples())));
        match &self {
            Self::Publisher(post) => publisher::run(&broker, post, options).await,
            Self::Worker(post) => worker::run(&broker, post, options).await,
        }
        broker.close().await;
    }
}

impl Post {
    fn journal(&self, series: Series) -> Journal {
        series.by(&self.name).open(&self.folder)
    }
}

async fn keep_sampling(journal: Journal) {
    loop {
        journal.write(&sample().expect("read /proc/self"));
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

fn sample() -> Option<Sample> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let field = |name: &str| status.split_once(name)?.1.split_whitespace().next()?.parse().ok();
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let descriptors = fs::read_dir("/proc/self/fd").ok()?.count();
    Some([field("VmRSS:")?, tasks as u64, field("Threads:")?, descriptors as u64])
}
