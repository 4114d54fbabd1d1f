//! Sends and requests.

use anyhow::{Result, ensure};
use contest::{Job, Meter, payload};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rabbit_listener::{Broker, Bytes, DeliveryMode, Destination, ListenerContainer, Message};

pub async fn send(broker: &Broker, job: &Job, meter: &Meter) -> Result<()> {
    let publisher = &broker.publisher().with_destination(Destination::queue(&job.queue));
    let body = Bytes::from(payload::body(job, 0));
    let messages = (0..job.count).map(move |_| Message::bytes(body.clone()));
    match job.variant.as_str() {
        "default" => {
            let send =
                |message| async move { publisher.send(None, message).await.map(|_| meter.tick()) };
            stream::iter(messages).map(Ok).try_for_each_concurrent(job.concurrency, send).await?;
        }
        "send-all" => {
            // The results come all at once, so the clock starts before the first send.
            meter.tick();
            let results = publisher.send_all(None, messages).await;
            ensure!(results.iter().all(Result::is_ok), "a send failed");
            results[1..].iter().for_each(|_| meter.tick());
        }
        _ => return Err(job.unsupported()),
    }
    Ok(())
}

pub async fn request(broker: &Broker, job: &'static Job, meter: &'static Meter) -> Result<()> {
    let echo =
        ListenerContainer::builder(broker).queue(&job.queue).handler(async |body: Bytes| body);
    let _echo = echo.start().await?;
    let publisher = broker.publisher().with_destination(Destination::queue(&job.queue));
    let transient = job.variant == "transient";
    let publisher =
        if transient { publisher.with_delivery_mode(DeliveryMode::Transient) } else { publisher };
    let callers = (0..job.concurrency).map(|caller| {
        let publisher = publisher.clone();
        tokio::spawn(async move {
            for stamp in (caller as u64..job.count).step_by(job.concurrency) {
                let body = Bytes::from(payload::body(job, stamp));
                let reply = publisher.request(None, Message::bytes(body.clone())).await?;
                ensure!(reply.body() == body, "a caller got another's reply");
                meter.tick();
            }
            Ok(())
        })
    });
    try_join_all(callers).await?.into_iter().collect()
}
