//! The copy of a failed message that is parked or delayed. Its headers are a stored format.

use std::time::SystemTime;

use bytes::Bytes;

use super::{Progress, queues::delay_queue_prefix};
use crate::{
    Error, ErrorKind,
    amqp::{FRAME_HEADROOM, check_header_size},
    message::{
        Destination, HeaderValue, Headers, Message,
        carried::{ATTEMPTS, DEATH, DELAYS, FAILED_QUEUE},
        wire::Cursor,
    },
    util::cut,
};

// Spring AMQP's names.
pub(crate) const ERROR: &str = "x-exception-message";
pub(crate) const ORIGINAL_EXCHANGE: &str = "x-original-exchange";
pub(crate) const ORIGINAL_KEY: &str = "x-original-routingKey";

pub(crate) const FAILED_AT: &str = "x-failed-at";
/// The consumer group, if it failed in a partition.
pub(crate) const FAILED_GROUP: &str = "x-failed-group";
/// The body starts with a field table of the other headers.
const PACKED: &str = "x-headers-in-body";

/// What stays in the frame when the other headers go into the body.
const OURS: [&str; 8] = [
    ERROR,
    ATTEMPTS,
    ORIGINAL_EXCHANGE,
    ORIGINAL_KEY,
    FAILED_QUEUE,
    FAILED_GROUP,
    FAILED_AT,
    DELAYS,
];

/// Error text is cut down to this before headers are moved into the body.
const SHORT_ERROR: usize = 256;

/// Where and why a message failed.
pub(crate) struct Report<'a> {
    pub(crate) queue: &'a str,
    pub(crate) origin: &'a Destination,
    pub(crate) error: &'a str,
    pub(crate) progress: Progress,
}

/// The copy of `message` to park or delay. It may still need to be [fitted](fit) to a frame.
pub(crate) fn of(mut message: Message, report: &Report<'_>) -> Message {
    let delay_queues = delay_queue_prefix(report.queue);
    if let Some(HeaderValue::Array(mut deaths)) = message.headers.get(DEATH).cloned() {
        // Our own delays are not the message's history.
        deaths.retain(|death| {
            !death
                .as_table()
                .and_then(|death| death.get_str("queue"))
                .is_some_and(|queue| queue.starts_with(&delay_queues))
        });
        message.headers.remove(DEATH);
        message.headers.extend((!deaths.is_empty()).then_some((DEATH, deaths)));
    }
    message.disarm();

    let headers = &mut message.headers;
    mark_origin(headers, report.queue, report.origin);
    headers.insert(FAILED_AT, SystemTime::now());
    headers.insert(ATTEMPTS, i64::from(report.progress.attempts));
    headers.insert(ERROR, report.error);
    headers.remove(DELAYS);
    headers.extend(
        (report.progress.delays > 0).then_some((DELAYS, i64::from(report.progress.delays))),
    );
    message
}

/// The copy that takes a message's place in its queue, with no count of returns.
pub(crate) fn renewal(mut message: Message) -> Message {
    // It is all that says where and why a dead-lettered message failed.
    let deaths = message.headers.remove(DEATH);
    message.disarm();
    message.headers.extend(deaths.map(|deaths| (DEATH, deaths)));
    message
}

/// Lets the listener of `queue` see `origin` as the message's destination.
pub(crate) fn mark_origin(headers: &mut Headers, queue: &str, origin: &Destination) {
    headers.insert(FAILED_QUEUE, queue);
    headers.insert(ORIGINAL_EXCHANGE, HeaderValue::string(origin.exchange.as_bytes()));
    headers.insert(ORIGINAL_KEY, HeaderValue::string(origin.routing_key.as_bytes()));
}

/// Makes the headers fit in a frame: by cutting the error text, or else by moving the others into
/// the body.
pub(crate) fn fit(mut copy: Message, frame_max: usize) -> Result<Message, Error> {
    let fits = |copy: &Message| {
        Ok::<_, Error>(
            check_header_size(copy.encode_properties()?.len() + FRAME_HEADROOM, frame_max).is_ok(),
        )
    };
    if fits(&copy)? {
        return Ok(copy);
    }
    if let Some(error) = copy.headers.get_str(ERROR).map(|error| cut(error, SHORT_ERROR).to_owned())
    {
        copy.headers.insert(ERROR, error);
    }
    if fits(&copy)? {
        return Ok(copy);
    }
    let mut kept: Headers =
        OURS.into_iter().filter_map(|name| Some((name, copy.headers.remove(name)?))).collect();
    kept.insert(PACKED, true);
    let mut body = Vec::new();
    copy.headers.encode(&mut body)?;
    body.extend_from_slice(&copy.body);
    Ok(Message { headers: kept, body: body.into(), ..copy })
}

/// Takes the headers that [`fit`] put into the body out again. On an error, `message` is unchanged.
pub(crate) fn unpack(message: &mut Message) -> Result<(), Error> {
    if message.headers.get(PACKED).is_none() {
        return Ok(());
    }
    let mut input = Cursor(&message.body);
    let mut headers = input.long().and_then(Headers::decode).ok_or_else(|| {
        Error::new(
            ErrorKind::Decode,
            format_args!("the body does not start with the headers that `{PACKED}` promises"),
        )
    })?;
    let body: Bytes = message.body.slice_ref(input.0);
    message.headers.remove(PACKED);
    // What was added outside since is newer.
    headers.merge(std::mem::take(&mut message.headers));
    (message.headers, message.body) = (headers, body);
    Ok(())
}

/// Where a copy's original was sent to, if its headers say.
pub(crate) fn origin(headers: &Headers) -> Option<Destination> {
    let text = |name| headers.get(name)?.to_text();
    Some(Destination::received(text(ORIGINAL_EXCHANGE)?, text(ORIGINAL_KEY)?))
        .filter(|origin| origin.check().is_ok())
}

/// What a message that has failed in `queue` before brings back with it. Its counts hold only if it
/// comes from a delay: one that was parked and put back, by any tool, starts afresh.
///
/// A count that cannot be read is zero. The next copy has a proper one, so the retries still end.
pub(crate) fn resume(headers: &Headers, queue: &str) -> Option<(Progress, Option<Destination>)> {
    (headers.get_str(FAILED_QUEUE)? == queue).then(|| {
        let delayed =
            came_from(headers).is_some_and(|it| it.starts_with(&delay_queue_prefix(queue)));
        let count = |name| headers.get_int(name).filter(|_| delayed).unwrap_or(0);
        (Progress { attempts: count(ATTEMPTS), delays: count(DELAYS), retries: 0 }, origin(headers))
    })
}

/// Whether [`unpack`] or [`resume`] could have anything to do.
pub(crate) fn may_be_one(headers: &Headers) -> bool {
    headers.get(PACKED).or_else(|| headers.get(FAILED_QUEUE)).is_some()
}

/// The broker's record of the queues that have dead-lettered a message, latest first.
pub(crate) fn deaths(headers: &Headers) -> impl Iterator<Item = &Headers> {
    let deaths = headers.get(DEATH).and_then(HeaderValue::as_array);
    deaths.into_iter().flatten().filter_map(HeaderValue::as_table)
}

/// The queue that has dead-lettered it last.
pub(crate) fn came_from(headers: &Headers) -> Option<&str> {
    deaths(headers).next()?.get_str("queue")
}

/// How often `queue` has dead-lettered it.
pub(crate) fn laps(headers: &Headers, queue: &str) -> u32 {
    let own = deaths(headers).filter(|death| death.get_str("queue") == Some(queue));
    own.map(|death| death.get_int("count").unwrap_or(1)).fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::DeliveryMode;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_copy_fits_its_frame_and_unpacks_whole(
            padding in 0..12_000_usize,
            error in "[é€a]{0,1300}",
            body in ".{0,9}",
        ) {
            let original = Message::text(body)
                .with_header("padding", "x".repeat(padding))
                .with_header("small", 1_u8);
            let (origin, progress) =
                (Destination::exchange("x", "k"), Progress { attempts: 4, delays: 1, retries: 0 });
            let mut copy = fit(
                of(
                    original.clone(),
                    &Report { queue: "q", origin: &origin, error: &error, progress },
                ),
                8192,
            )
            .unwrap();

            prop_assert!(check_header_size(copy.encode_properties().unwrap().len(), 8192).is_ok());
            let afresh = Some((Progress::default(), Some(origin.clone())));
            prop_assert_eq!(resume(&copy.headers, "q"), afresh);
            let death = HeaderValue::from(Headers::from_iter([("queue", "q.delay.5s")]));
            let delayed = copy.clone().with_header(DEATH, vec![death]);
            prop_assert_eq!(resume(&delayed.headers, "q"), Some((progress, Some(origin))));
            prop_assert_eq!(resume(&copy.headers, "another"), None);
            prop_assert!(error.starts_with(copy.headers.get_str(ERROR).unwrap()));

            unpack(&mut copy).unwrap();
            OURS.iter().for_each(|name| drop(copy.headers.remove(name)));
            prop_assert_eq!(copy, original.with_delivery_mode(DeliveryMode::Persistent));
        }
    }
}
