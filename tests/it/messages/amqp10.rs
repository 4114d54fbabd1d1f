//! Messages from a sender that speaks AMQP 1.0.

use harness::{PATIENCE, Rabbit, within};
use rabbit_listener::Queue;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::bodies::reason_for_parking;
use crate::support::{builder, setup};

const NULL: &[u8] = &[0x40];
const FALSE: &[u8] = &[0x42];
const ZERO: &[u8] = &[0x43];
const HUNDRED: &[u8] = &[0x52, 100];

/// A value with a length: `0xA0` is binary, `0xA1` a string and `0xA3` a symbol.
fn sized(code: u8, text: &str) -> Vec<u8> {
    let head = match u8::try_from(text.len()) {
        Ok(length) => vec![code, length],
        Err(_) => [&[code + 0x10][..], &(text.len() as u32).to_be_bytes()].concat(),
    };
    [&head, text.as_bytes()].concat()
}

fn string(text: &str) -> Vec<u8> {
    sized(0xA1, text)
}

fn list(items: &[&[u8]]) -> Vec<u8> {
    let bytes = items.concat();
    [vec![0xC0, u8::try_from(bytes.len() + 1).unwrap(), items.len() as u8], bytes].concat()
}

fn described(code: u8, value: &[u8]) -> Vec<u8> {
    [&[0, 0x53, code], value].concat()
}

/// Starts a layer of the protocol: 3 is SASL, and 0 is AMQP.
async fn greet(socket: &mut TcpStream, layer: u8) {
    socket.write_all(&[b'A', b'M', b'Q', b'P', layer, 1, 0, 0]).await.unwrap();
    socket.read_u64().await.unwrap();
}

/// Sends a frame, and reads until one with the descriptor `answer` comes.
async fn call(socket: &mut TcpStream, kind: u8, body: &[u8], answer: u8) {
    let size = (body.len() as u32 + 8).to_be_bytes();
    socket.write_all(&[&size, &[2, kind, 0, 0], body].concat()).await.unwrap();
    loop {
        let mut frame = vec![0; socket.read_u32().await.unwrap() as usize - 4];
        socket.read_exact(&mut frame).await.unwrap();
        if frame[4..].starts_with(&described(answer, &[])) {
            return;
        }
    }
}

/// Sends a value section to the queue `q`.
async fn send(rabbit: &Rabbit, value: &[u8], reply_to: &str) {
    let frame = |code, fields: &[&[u8]]| described(code, &list(fields));
    let login = frame(0x41, &[&sized(0xA3, "PLAIN"), &sized(0xA0, "\0guest\0guest")]);
    let open = frame(0x10, &[&string("test"), &string(&format!("vhost:{}", rabbit.vhost()))]);
    let begin = frame(0x11, &[NULL, ZERO, HUNDRED, HUNDRED]);
    let (source, target) = (frame(0x28, &[NULL]), frame(0x29, &[&string("/queues/q")]));
    let attach = frame(
        0x12,
        &[&string("link"), ZERO, FALSE, NULL, NULL, &source, &target, NULL, NULL, ZERO],
    );
    let transfer = [
        frame(0x14, &[ZERO, ZERO, &sized(0xA0, "tag"), ZERO, FALSE]),
        frame(0x73, &[NULL, NULL, NULL, NULL, &string(reply_to)]),
        described(0x77, value),
    ];
    within(PATIENCE, async {
        let socket = &mut TcpStream::connect(rabbit.address()).await.unwrap();
        greet(socket, 3).await;
        call(socket, 1, &login, 0x44).await;
        greet(socket, 0).await;
        // The answers are open, begin, flow, disposition and close.
        for (body, answer) in [
            (open, 0x10),
            (begin, 0x11),
            (attach, 0x13),
            (transfer.concat(), 0x15),
            (frame(0x18, &[NULL]), 0x18),
        ] {
            call(socket, 0, &body, answer).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_string_is_read_and_answered_and_a_list_is_refused_as_what_it_is() {
    let (rabbit, broker) = setup().await;
    // Older brokers need a plugin for this protocol.
    if rabbit.version().await < (4, 0, 0) {
        return;
    }
    for queue in ["q.dlq", "my/answers"] {
        rabbit.declare_classic(queue).await;
    }
    rabbit.bind("my/answers", "amq.direct", "a b").await;
    let container = builder(&broker).queue(Queue::classic("q")).handler(async |text: String| text);
    let _container = container.start().await.unwrap();

    for (code, text, reply_to) in [
        (0xA1, "café", "/queues/my%2Fanswers"),
        (0xA1, &"x".repeat(300), "/exchanges/amq.direct/a%20b"),
        (0xA0, "bytes", "/queues/my%2Fanswers"),
    ] {
        send(&rabbit, &sized(code, text), reply_to).await;
        assert_eq!(rabbit.receive("my/answers").await.data, text.as_bytes());
    }
    send(&rabbit, &list(&[ZERO]), "/queues/my%2Fanswers").await;
    let reason = reason_for_parking(&rabbit).await;
    assert!(reason.contains("AMQP 1.0"), "{reason}");
}
