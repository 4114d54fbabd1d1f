//! The processes under test. Only they use the library.

mod control;
mod listener;
mod partitioned;
mod publisher;
mod replica;
mod sampling;
mod sending;

use std::{fs::File, path::PathBuf};

use clap::{Args, Subcommand};
use rabbit_listener::{Broker, BrokerSettings};

use self::control::Instructions;
pub use self::{
    control::{Instruction, Notice},
    replica::CONTAINER,
};
use crate::{
    Options,
    journal::{Journal, ProcessId, Series},
};

#[derive(Subcommand)]
pub enum Program {
    #[command(hide = true)]
    Publisher(Post),
    #[command(hide = true)]
    Replica(Post),
}

#[derive(Args)]
pub struct Post {
    name: String,
    id: ProcessId,
    urls: String,
    folder: PathBuf,
}

impl Program {
    pub async fn run(self, options: Options) {
        let (Self::Publisher(post) | Self::Replica(post)) = &self;
        let instructions = Instructions::listen();
        let log = post.folder.join(format!("log.{}.{}", post.name, post.id));
        let log = File::create(log).expect("create a log");
        tracing_subscriber::fmt().with_ansi(false).with_writer(log).init();

        let mut settings = BrokerSettings::from(&post.urls);
        settings.connection_name = Some(post.name.clone());
        let broker = Broker::connect(settings).await.expect("connect");
        let peaks = || post.journal(Series::peaks());
        tokio::spawn(sampling::keep_sampling(post.journal(Series::samples()), peaks()));
        match &self {
            Self::Publisher(post) => publisher::run(&broker, post, options, instructions).await,
            Self::Replica(post) if options.partitions => {
                partitioned::run(&broker, post, options).await;
            }
            Self::Replica(post) => replica::run(&broker, post, options, instructions).await,
        }
        broker.close().await;
        sampling::note_peak(&peaks());
    }
}

impl Post {
    fn journal(&self, series: Series) -> Journal {
        series.by(&self.name).open(&self.folder, Some(self.id))
    }
}
