//! Tests a listener with no broker: how each message ends, and what the listener sends.
//!
//! ```
//! use rabbit_listener::{Failure, Message, Publisher, testing::{self, Fate, TestContainer}};
//!
//! async fn charge(publisher: Publisher, card: String) -> Result<(), Failure> {
//!     if card != "visa" {
//!         return Err(Failure::retry("the bank did not answer"));
//!     }
//!     publisher.send("receipts", Message::text("paid")).await?;
//!     Ok(())
//! }
//!
//! #[tokio::main] // or #[tokio::test]
//! async fn main() -> Result<(), rabbit_listener::Error> {
//!     let container = TestContainer::new(testing::builder().handler(charge))?;
//!
//!     let report = container.deliver(Message::text("amex")).await;
//!     assert_eq!((report.fate, report.attempts), (Fate::Parked, 4));
//!
//!     container.deliver(Message::text("visa")).await;
//!     assert_eq!(container.take_sent()[0].message.to_text()?, "paid");
//!     Ok(())
//! }
//! ```

mod broker;
mod container;
mod delivery;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod outbox;
mod run;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use self::outbox::{pending, take_due};
pub use self::{
    broker::{Sent, TestBroker, builder},
    container::{Fate, Report, TestContainer},
    delivery::{DeliveryBuilder, delivery},
};
