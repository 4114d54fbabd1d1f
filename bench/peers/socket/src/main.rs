//! A blocking socket that finds where frames end, and parses nothing: the ceiling for any client.

mod connection;
mod request;

use anyhow::Result;
use connection::{Connection, Frame};
use contest::{Job, Meter, Work};

fn main() -> Result<()> {
    contest::run(async |job, meter| match (job.work, job.variant.as_str()) {
        (Work::Drain, "default") => drain(job, job.prefetch, meter),
        (Work::Drain, _) => drain(job, job.variant_prefetch()?, meter),
        (Work::Request, "confirmed") => request::run(job, meter),
        _ => Err(job.unsupported()),
    })
}

fn drain(job: &Job, prefetch: u16, meter: &Meter) -> Result<()> {
    let mut connection = Connection::open(&job.url)?;
    connection.consume(&job.queue, Some(prefetch))?;
    // Tags count from 1, so the number of messages is the latest one's.
    let mut handled = 0;
    while handled < job.count {
        if connection.next()? == Frame::Message {
            meter.tick();
            handled += 1;
            if handled % u64::from(prefetch / 4) == 0 || handled == job.count {
                connection.ack(handled);
                connection.flush()?;
            }
        }
    }
    connection.close()
}
