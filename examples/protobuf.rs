//! An extractor of your own, for Protocol Buffers.
//!
//! Run it with `scripts/servers -- cargo run --example protobuf`, or set `AMQP_URL`.

use futures::StreamExt;
use prost::Message as _;
use rabbit_listener::{
    Broker, Delivery, Event, Failure, FromDelivery, ListenerContainer, Message, Queue,
};

struct Protobuf<T>(T);

impl<S, T: prost::Message + Default> FromDelivery<S> for Protobuf<T> {
    fn from_delivery(delivery: &Delivery, _: &S) -> Result<Self, Failure> {
        // No retry can mend a body, so it is parked at once.
        T::decode(delivery.body()).map(Self).map_err(Failure::permanent)
    }
}

#[derive(prost::Message)]
struct Parcel {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(string, tag = "2")]
    city: String,
}

async fn dispatch(Protobuf(parcel): Protobuf<Parcel>) {
    println!("parcel {} goes to {}", parcel.id, parcel.city);
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let mut events = broker.events();
    let _container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("parcels"))
        .handler(dispatch)
        .start()
        .await?;

    let publisher = broker.publisher().with_destination("parcels");
    let parcel = Parcel { id: 7, city: "Lisbon".into() }.encode_to_vec();
    publisher.send(None, Message::bytes(parcel).with_content_type("application/protobuf")).await?;
    publisher.send(None, Message::text("not a parcel")).await?;

    while let Some(event) = events.next().await {
        if let Event::Parked { error, .. } = event {
            println!("parked: {error}");
            break;
        }
    }
    broker.close().await; // It stops the container first.
    Ok(())
}
