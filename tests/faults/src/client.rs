//! Confirmed sends with plain lapin and no proxy in the way, which may fail without a panic.

use std::error::Error;

use harness::{
    PATIENCE,
    lapin::{BasicProperties, Channel, Confirmation, Connection, options::BasicPublishOptions},
};
use tokio::time::timeout;

pub type Failure = Box<dyn Error + Send + Sync>;

pub struct Client {
    channel: Channel,
    _connection: Connection,
}

impl Client {
    pub async fn connect(url: &str) -> Result<Self, Failure> {
        let connection = timeout(PATIENCE, Connection::connect(url, Default::default())).await??;
        let channel = timeout(PATIENCE, connection.create_channel()).await??;
        timeout(PATIENCE, channel.confirm_select(Default::default())).await??;
        Ok(Self { channel, _connection: connection })
    }

    /// Returns whether the queue took the message.
    pub async fn send(&self, queue: &str, body: &[u8]) -> Result<bool, Failure> {
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let send = async {
            let persistent = BasicProperties::default().with_delivery_mode(2);
            self.channel
                .basic_publish("".into(), queue.into(), options, body, persistent)
                .await?
                .await
        };
        Ok(matches!(timeout(PATIENCE, send).await??, Confirmation::Ack(None)))
    }
}
