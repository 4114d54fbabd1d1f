//! One replica of a service. Each has an inbox, an outbox and a relay, with default settings.
//!
//! ```text
//! HTTP ─▶ orders ─▶ payments ─▶ shipping ─▶ orders, which cancels the order's timeout
//! ```

mod http;
mod steps;

use std::{fs::File, io, path::PathBuf, process, thread};

use clap::{Args, ValueEnum};
use futures::FutureExt;
use rabbit_listener::{
    Broker, ContainerGroup, ListenerContainer, Queue, idempotency::Inbox, outbox::Outbox,
    shutdown_signal,
};
use sqlx::postgres::PgPoolOptions;

use self::steps::Sender;

/// What a replica prints once it serves, followed by a space and its URL if it has one.
pub const READY: &str = "ready";
const IN_FLIGHT: usize = 16;
/// Enough for the calls, the requests and the relay.
const CONNECTIONS: u32 = 40;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, ValueEnum)]
pub enum Service {
    Orders,
    Payments,
    Shipping,
}

impl Service {
    pub const ALL: [Self; 3] = [Self::Orders, Self::Payments, Self::Shipping];

    /// Also that of its queue and its database.
    pub fn name(self) -> &'static str {
        match self {
            Self::Orders => "orders",
            Self::Payments => "payments",
            Self::Shipping => "shipping",
        }
    }
}

#[derive(Args)]
pub struct Launch {
    service: Service,
    amqp_url: String,
    database_url: String,
    log: PathBuf,
}

pub async fn serve(launch: Launch, direct: bool) -> anyhow::Result<()> {
    let Launch { service, amqp_url, database_url, log } = launch;
    let log = File::options().create(true).append(true).open(log)?;
    tracing_subscriber::fmt().with_ansi(false).with_writer(log).init();
    // Its input closes however the run ends.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });

    let broker = Broker::connect(amqp_url).await?;
    let pool = PgPoolOptions::new().max_connections(CONNECTIONS).connect(&database_url).await?;
    let (inbox, outbox) = (Inbox::new(service.name(), pool.clone()), Outbox::new(pool.clone()));
    inbox.set_up().await?;
    outbox.set_up().await?;
    let sender = Sender { outbox: outbox.clone(), direct: direct.then(|| broker.publisher()) };

    let builder = ListenerContainer::builder(&broker)
        .queue(Queue::quorum(service.name()).single_active_consumer())
        .order_by(|delivery| delivery.key().map(str::to_owned))
        .in_flight(IN_FLIGHT)
        .state(sender.clone());
    let builder = match service {
        Service::Orders => builder.handler(inbox.handler(steps::complete)),
        Service::Payments => builder.handler(inbox.handler(steps::pay)),
        Service::Shipping => builder.handler(inbox.handler(steps::ship)),
    };
    let group = ContainerGroup::start([builder]).await?;
    let group = group.with_relay(outbox.relay(&broker).start().await?);

    // The first poll installs the handler.
    let stop = shutdown_signal().shared();
    stop.clone().now_or_never();
    match service {
        Service::Orders => println!("{READY} {}", http::listen(pool, sender).await?),
        Service::Payments | Service::Shipping => println!("{READY}"),
    }
    group.run_until(stop).await?;
    broker.close().await;
    Ok(())
}
