use harness::lapin::BasicProperties;
use rabbit_listener::{
    Bytes, Delivery, Failure, FromDelivery, Headers, Json, Message, State, testing,
};
use serde::Deserialize;
use tracing::{Dispatch, subscriber::NoSubscriber};

use super::*;

#[derive(Deserialize)]
struct Order {
    customer: String,
    #[serde(default)]
    lines: Vec<Line>,
}

#[derive(Deserialize)]
struct Line {
    quantity: u32,
}

async fn summary(Json(order): Json<Order>) -> String {
    format!("{} x{}", order.customer, order.lines.iter().map(|line| line.quantity).sum::<u32>())
}

async fn as_order(message: Message) -> Report {
    deliver(testing::builder().handler(summary), asking(message)).await
}

async fn as_text(message: Message) -> Report {
    deliver(testing::builder().handler(async |text: String| text), asking(message)).await
}

fn untyped(body: impl AsRef<[u8]>) -> Message {
    Message::default().with_body(body.as_ref().to_vec())
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[tokio::test]
async fn a_handler_takes_any_mix_of_extractors_in_any_order() {
    #[allow(clippy::too_many_arguments)]
    async fn everything(
        Json(number): Json<u32>,
        text: String,
        bytes: Bytes,
        vector: Vec<u8>,
        State(state): State<&'static str>,
        headers: Headers,
        message: Message,
        delivery: Delivery,
    ) -> String {
        let (tenant, id) = (headers.get_str("tenant").unwrap(), message.id().unwrap());
        format!("{number} {text} {bytes:?} {vector:?} {state} {tenant} {id} {}", delivery.queue())
    }
    let builder = testing::builder().queue("orders").state("shared").handler(everything);
    let message = Message::text("7").with_header("tenant", "acme").with_id("m-1");
    let report = deliver(builder, asking(message)).await;
    assert_eq!(reply_text(report), r#"7 7 b"7" [55] shared acme m-1 orders"#);
}

#[tokio::test]
async fn a_delivery_tells_where_it_came_from() {
    let (rabbit, broker) = with_queue(0..0).await;
    rabbit.bind(QUEUE, "amq.topic", "orders.#").await;
    let seen = Seen::<Delivery>::new();
    let builder = on_queue(&broker).state(seen.clone());
    let _container = builder.handler(crate::support::record).start().await.unwrap();
    rabbit.publish_with("amq.topic", "orders.eu", "hello", BasicProperties::default()).await;

    let delivery = seen.at_least(1).await.remove(0);
    assert_eq!(delivery.destination().exchange_name(), "amq.topic");
    assert_eq!((delivery.queue(), delivery.routing_key()), (QUEUE, "orders.eu"));
    assert_eq!((delivery.attempt(), delivery.redelivered()), (1, false));
    assert_eq!(delivery.body(), b"hello");
}

#[tokio::test]
async fn a_users_own_extractor_reads_the_state_and_can_refuse_the_message() {
    struct Tenant(usize);
    type Tenants = [&'static str; 2];

    impl FromDelivery<Tenants> for Tenant {
        fn from_delivery(delivery: &Delivery, tenants: &Tenants) -> Result<Self, Failure> {
            let name = delivery.headers().get_str("tenant");
            let number = tenants.iter().position(|known| Some(*known) == name);
            number.map(Self).ok_or_else(|| Failure::permanent("unknown tenant"))
        }
    }
    let builder = testing::builder().state(["acme", "zenith"]);
    let builder = builder.handler(async |Tenant(number): Tenant| number.to_string());
    let container = TestContainer::new(builder).unwrap();
    let from = |tenant| asking(Message::default().with_header("tenant", tenant));

    assert_eq!(reply_text(container.deliver(from("zenith")).await), "1");
    assert_parked(&container.deliver(from("other")).await, 1, "unknown tenant");
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_an_extractor_is_an_ordinary_failure() {
    struct Fragile;

    impl FromDelivery for Fragile {
        fn from_delivery(_: &Delivery, (): &()) -> Result<Self, Failure> {
            panic!("out of bounds")
        }
    }
    let builder = testing::builder().handler(async |_: Fragile| ());
    assert_parked(&deliver(builder, Message::default()).await, 4, "panicked: out of bounds");
}

#[tokio::test]
async fn a_result_as_the_argument_lets_the_handler_deal_with_a_bad_body() {
    let handler = async |number: Result<Json<u32>, Failure>| Json(number.map_or(0, |json| json.0));
    let report = deliver(testing::builder().handler(handler), asking(untyped("{"))).await;
    assert_eq!(reply_text(report), "0");
}

#[tokio::test]
async fn json_is_read_as_people_send_it() {
    let json = r#"{"customer":"Zoë","lines":[{"quantity":2}],"extra":null}"#;
    let latin1: Vec<u8> = json.chars().map(|letter| letter as u8).collect();
    let forms = [
        untyped(json),
        untyped(json).with_content_type(""),
        untyped(json).with_content_type("application/json; charset=utf-8"),
        untyped(json).with_content_type(r#"Application/JSON ; Charset="UTF-8""#),
        untyped(json).with_content_type("application/json;charset=utf8;"),
        untyped(json).with_content_type("application/vnd.shop.order+json"),
        untyped(json).with_content_type("text/plain"),
        untyped(json).with_content_type("application/octet-stream").with_content_encoding("binary"),
        untyped(format!("\u{feff}{json}")),
        untyped(format!("  {json}\r\n")),
        untyped(utf16(&format!("\u{feff}{json}"))),
        untyped(latin1).with_content_type("application/json; charset=ISO-8859-1"),
    ];
    for form in forms {
        let label = format!("{form:?}");
        assert_eq!(reply_text(as_order(form).await), "Zoë x2", "{label}");
    }
}

#[tokio::test]
async fn json_of_the_wrong_shape_is_parked_at_once_and_the_error_names_the_field() {
    let cases = [
        (r#"{"customer":"a","lines":[{"quantity":1},{"quantity":"two"}]}"#, "`lines[1].quantity`"),
        (r#"{"lines":[]}"#, "missing field `customer`"),
        (r#"{"customer":null}"#, "`customer`"),
        (r#"{"customer":"a"} {}"#, "trailing characters"),
    ];
    for (body, error) in cases {
        assert_parked(&as_order(untyped(body)).await, 1, error);
    }
}

#[tokio::test]
async fn text_is_read_in_its_declared_charset() {
    let typed = |body: &[u8], parameters| {
        untyped(body).with_content_type(format!("text/plain{parameters}"))
    };
    let forms = [
        (untyped("café"), "café"),
        (untyped(""), ""),
        (untyped("\u{feff}café"), "café"),
        (typed(b"caf\xe9", "; charset=iso-8859-1"), "café"),
        (typed(b"caf\xe9", "; charset=iso-8859-1;"), "café"),
        (typed(b"caf\xe9", "").with_content_encoding("ISO-8859-1"), "café"),
        (typed(b"\x80 5", ";format=flowed;charset=windows-1252"), "€ 5"),
        (typed(b"\x93\xfa\x96\x7b", "; charset=Shift_JIS"), "日本"),
        (typed(&utf16("café"), "; charset=UTF-16LE"), "café"),
    ];
    for (form, text) in forms {
        let label = format!("{form:?}");
        assert_eq!(reply_text(as_text(form).await), text, "{label}");
    }
}

#[tokio::test]
async fn text_that_does_not_fit_its_charset_is_parked_rather_than_garbled() {
    assert_parked(&as_text(untyped(b"caf\xe9")).await, 1, "not valid UTF-8");
    let unknown = untyped("a").with_content_type("text/plain; charset=klingon");
    assert_parked(&as_text(unknown).await, 1, "klingon");
}

#[tokio::test]
async fn undecodable_messages_are_logged_and_parked_with_their_bytes_and_never_come_again() {
    // With a single dispatcher, tracing lets whichever thread logs first turn a call site off.
    let _second = Dispatch::new(NoSubscriber::new());
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);

    let (rabbit, _broker) = with_queue(0..0).await;
    let bad = ["", "{\"broken", "[1]"];
    rabbit.publish_many(QUEUE, bad.into_iter().chain(["7"])).await;
    let (proxy, probe) = (rabbit.proxy(), Probe::new());
    let container = probe.start(on_queue(&crate::support::connect(proxy.url()).await)).await;

    assert_eq!(probe.done.at_least(1).await, [7]);
    until_counts(&rabbit, 0, 0).await;
    container.stop().await;
    let mut parked = rabbit.drain_text(PARKED).await;
    parked.sort();
    assert_eq!(parked, ["", "[1]", "{\"broken"]);
    assert_eq!(proxy.received("basic.deliver").len(), 4);
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.contains("not the expected JSON"), "{log}");
}

#[tokio::test]
async fn a_closure_can_capture_what_it_needs() {
    let greeting = String::from("hello");
    let builder =
        testing::builder().handler(async move |name: String| format!("{greeting} {name}"));
    assert_eq!(reply_text(deliver(builder, asking(Message::text("Zoë"))).await), "hello Zoë");
}
