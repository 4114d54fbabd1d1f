//! Real servers for tests, and the means to arrange, disturb and audit them.
//!
//! | to get | use |
//! |---|---|
//! | an empty virtual host | [`Rabbit::shared`] |
//! | a broker to restart, kill or alarm | [`Rabbit::exclusive`] |
//! | other broker settings | [`Rabbit::private`] |
//! | TLS, client certificates, OAuth 2 | [`SecureRabbit`] |
//! | several nodes | [`Cluster`] |
//! | a network to cut, stall or watch | [`Proxy`] |
//! | messages that lapin cannot send or read | [`RawClient`] |
//! | databases | [`Redis`], [`Postgres`] |
//! | worker processes | [`Child`] |
//!
//! Every server is started by `scripts/servers` and ends with this process. Nothing here uses the
//! library under test, so what it reports is independent evidence. Methods panic when they fail.

mod background;
mod certificates;
mod child;
mod cluster;
mod databases;
mod node;
mod proxy;
mod rabbit;
mod raw;
mod script;
mod secure;
mod wait;
mod wire;

pub use certificates::{Certificates, Identity};
pub use child::Child;
pub use cluster::Cluster;
pub use databases::{Postgres, Redis};
pub use lapin;
pub use node::{Node, NodeConfig};
pub use proxy::{Direction, Fields, Frame, Proxy, Trigger, refused_url};
pub use rabbit::{
    ChannelInfo, ConnectionInfo, ConsumerInfo, DeadConsumer, Permissions, QueueInfo, Rabbit, User,
    table,
};
pub use raw::{FRAME_MAX, RawClient, RawMessage, RawProperties, RawTable};
pub use secure::SecureRabbit;
pub use serde_json::json;
pub use wait::{PATIENCE, eventually, eventually_within, throughout, within};
