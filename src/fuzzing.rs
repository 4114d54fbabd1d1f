//! Entry points for the targets in `fuzz/`. Each panics if its input breaks a promise.

use crate::{
    Broker, Destination, ErrorKind, Headers, Message,
    amqp::{check_header_size, split_stream},
    message::carried,
    message::{MAX_NAME, MAX_TTL, wire::Cursor},
    retry::{Progress, copy},
};

/// The frame guard gives the same result however the stream is cut. The first byte sets the cut.
pub fn frames(input: &[u8]) {
    let Some((&step, stream)) = input.split_first() else { return };
    assert_eq!(split_stream(stream, usize::from(step) + 1), split_stream(stream, usize::MAX));
}

/// What is read as a table or as a property list is written back.
pub fn properties(input: &[u8]) {
    if let Some(table) = Headers::decode(input) {
        let mut with_length = Vec::new();
        table.encode(&mut with_length).unwrap();
        let written = &with_length[4..];
        assert_eq!(written.len(), input.len());
        // Two integer types have a second tag, and any byte but zero is true.
        let same = |(read, written): (&u8, &u8)| {
            read == written || matches!((read, written), (b'U', b's') | (b'L', b'l') | (2.., 1))
        };
        assert!(input.iter().zip(written).all(same));
    }
    let Some(message) = message(input) else { return };
    let _ = message.timestamp();
    if message.ttl.unwrap_or_default() <= MAX_TTL {
        // A time to live of zero is written as none.
        let expected = Message { ttl: message.ttl(), ..message.clone() };
        assert_eq!(over_the_wire(&message), expected);
    }
}

/// Decompression keeps to its limit, fragments account for the whole body, and no charset panics.
pub fn batch(input: &[u8]) {
    const LIMIT: usize = 16 << 10;
    let Some(message) = message(input) else { return };
    let Ok(inflated) = message.inflated(LIMIT) else { return };
    assert!(inflated.as_ref().is_none_or(|inflated| inflated.body.len() <= LIMIT));
    let whole = inflated.unwrap_or(message);
    let Ok(fragments) = whole.fragments() else { return };
    if let Some(fragments) = &fragments {
        let framed =
            |part: &Message| [&(part.body.len() as u32).to_be_bytes(), part.body()].concat();
        assert_eq!(fragments.iter().flat_map(framed).collect::<Vec<_>>(), whole.body());
    }
    // Fragments share their properties, so a few stand for all.
    for part in fragments.unwrap_or_else(|| vec![whole]).iter().take(4) {
        assert!(matches!(part.fragments(), Ok(None)));
        let _ = part.to_json::<serde_json::Value>();
    }
}

/// Any message has a copy that fits the smallest frame and unpacks whole. The first two bytes add
/// padding and error text, so that a short input can fill a frame.
pub fn copy(input: &[u8]) {
    const FRAME_MAX: usize = 4096;
    let [padding, error, rest @ ..] = input else { return };
    let Some(mut original) = message(rest) else { return };
    let _ = copy::unpack(&mut original);
    let (progress, origin) = copy::resume(&original.headers, "q").unwrap_or_default();
    let progress = Progress { attempts: progress.attempts.saturating_add(1), ..progress };
    let origin = origin.unwrap_or_else(|| Destination::queue("q"));
    let error = "€".repeat(usize::from(*error) * 4);
    original.headers.insert("padding", "x".repeat(usize::from(*padding) * 16));

    let report = copy::Report { queue: "q", origin: &origin, error: &error, progress };
    let mut expected = copy::of(original.clone(), &report);
    assert_eq!(expected.body, original.body);
    let sent = copy::fit(expected.clone(), FRAME_MAX).unwrap();
    check_header_size(sent.encode_properties().unwrap().len(), FRAME_MAX).unwrap();

    let mut received = over_the_wire(&sent);
    assert!(received.ttl.is_none() && received.user_id.is_none());
    assert!(["CC", "BCC", "x-death"].iter().all(|name| received.headers.get(name).is_none()));
    assert_eq!(copy::resume(&received.headers, "q"), Some((progress, Some(origin.clone()))));
    // A copy of what would not unpack does not unpack either.
    let _ = copy::unpack(&mut received);
    assert!(error.starts_with(received.headers.get_str(copy::ERROR).unwrap()));
    // Packing moves the report's headers to the end.
    let bare = copy::of(Message::default(), &report);
    for name in bare.headers.iter().map(|(name, _)| name).chain([carried::DELAYS]) {
        received.headers.remove(name);
        expected.headers.remove(name);
    }
    assert_eq!(received, expected);
}

/// Each reading of a reply address can be sent to, and the usual one is written back as itself.
pub fn reply_address(input: &[u8]) {
    let address = &input[..input.len().min(MAX_NAME)];
    let (usual, readings) = (Destination::from_address(address), Destination::readings_of(address));
    assert!(readings.contains(&usual));
    assert!(readings.iter().all(|reading| reading.check().is_ok()));
    assert_eq!(Destination::from_address(usual.to_address().as_bytes()), usual);
}

/// No list of URLs panics, and no error shows a password. Nothing is dialled. The input's first
/// line goes in the middle of a password, and the rest behind it.
pub fn url(input: &[u8]) {
    const HEAD: &str = "qzhead";
    const TAIL: &str = "qztail";
    let text = String::from_utf8_lossy(input);
    let _ = Broker::unconnected(text.as_ref().into());

    let (middle, rest) = text.split_once('\n').unwrap_or((&text, "host"));
    let decoded = percent_encoding::percent_decode_str(&text).decode_utf8_lossy();
    if decoded.replace(['\t', '\n', '\r'], "").contains("qz") {
        return;
    }
    match Broker::unconnected(format!("amqp://user:{HEAD}{middle}{TAIL}@{rest}").into()) {
        Ok(broker) => assert!(!format!("{:?}", broker.0.admin.connector).contains(HEAD)),
        Err(error) => {
            let shown = format!("{error} {error:?}");
            assert!(!shown.contains(HEAD) && !shown.contains(TAIL), "{shown}");
            assert!(matches!(
                error.kind(),
                ErrorKind::InvalidUrl | ErrorKind::InvalidInput | ErrorKind::InvalidSettings
            ));
        }
    }
}

/// A property list, and then the body.
fn message(input: &[u8]) -> Option<Message> {
    let mut input = Cursor(input);
    Some(Message::decode_properties(&mut input)?.with_body(input.0.to_vec()))
}

fn over_the_wire(sent: &Message) -> Message {
    message(&[&sent.encode_properties().unwrap(), sent.body()].concat()).unwrap()
}
