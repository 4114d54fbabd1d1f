//! Request and reply with this crate's guarantees: a request is persistent, mandatory and confirmed,
//! and is acked only once its reply has been confirmed.

use amq_protocol::frame::{AMQPFrame, parse_frame};
use amq_protocol::protocol::{AMQPClass, basic};
use anyhow::{Context, Result, bail};
use contest::{Job, Meter, payload};

use crate::connection::{Connection, Frame, publish};

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub fn run(job: &Job, meter: &Meter) -> Result<()> {
    std::thread::scope(|scope| {
        let echo = scope.spawn(|| echo(job));
        call(job, meter)?;
        echo.join().expect("the echo does not panic")
    })
}

fn call(job: &Job, meter: &Meter) -> Result<()> {
    let mut connection = Connection::open(&job.url)?;
    connection.select_confirms()?;
    connection.consume(REPLY_TO, None)?;
    let properties =
        payload::properties(job, 0).with_reply_to(REPLY_TO.into()).with_correlation_id("1".into());
    let request = publish(&job.queue, true, properties, &payload::body(job, 0));
    let (mut sent, mut replied) = (0, 0);
    while replied < job.count {
        // As in this crate, a reply ends its call, since it shows that the request has arrived.
        while sent < job.count.min(replied + job.concurrency as u64) {
            connection.output.extend(&request);
            sent += 1;
        }
        match connection.next()? {
            Frame::Message => {
                replied += 1;
                meter.tick();
            }
            Frame::Method(method) => _ = confirmed(&method)?,
            Frame::Header | Frame::Other => {}
        }
    }
    connection.close()
}

fn echo(job: &Job) -> Result<()> {
    let mut connection = Connection::open(&job.url)?;
    connection.select_confirms()?;
    connection.consume(&job.queue, Some(job.prefetch))?;
    let (mut reply, mut acked) = (Vec::new(), 0);
    while acked < job.count {
        match connection.next()? {
            // Every request has the same address.
            Frame::Header if reply.is_empty() => reply = reply_to(job, connection.latest())?,
            Frame::Message => connection.output.extend(&reply),
            Frame::Method(method) => {
                // Replies are confirmed in order, and each has the number of its request.
                let tag = confirmed(&method)?;
                if tag >= acked + job.concurrency as u64 || tag == job.count {
                    acked = tag;
                    connection.ack(tag);
                }
            }
            Frame::Header | Frame::Other => {}
        }
    }
    connection.close()
}

fn reply_to(job: &Job, header: &[u8]) -> Result<Vec<u8>> {
    let Ok((_, AMQPFrame::Header(_, header))) = parse_frame(header) else { bail!("bad header") };
    let address = header.properties.reply_to().as_ref().context("no reply address")?;
    let properties = payload::properties(job, 0).with_correlation_id("1".into());
    Ok(publish(address.as_str(), false, properties, &payload::body(job, 0)))
}

fn confirmed(method: &AMQPClass) -> Result<u64> {
    let AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) = method else { bail!("{method:?}") };
    Ok(ack.delivery_tag)
}
