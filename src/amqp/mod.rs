//! The transport: `wire` owns the socket, and `control` is all that names lapin.
//!
//! lapin runs the conversation: the handshake, channels, declarations, `basic.qos`, `basic.consume`
//! and heartbeats. It does so through a pipe, because the transport guard owns the socket. The
//! guard takes deliveries, returns and confirms out of the stream before lapin sees them, and acks
//! and publishes join the stream behind it. So no message can fail lapin's parser, no message
//! crosses to lapin's thread, and dropping the socket ends any wait. lapin's tasks run on a thread of
//! the connection's own, which also takes over the socket if a listener holds up its task.

mod control;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(fuzzing)]
pub(crate) use self::wire::guard::split_stream;
#[cfg(feature = "cli")]
pub(crate) use self::wire::tls::config_builder;
pub(crate) use self::{
    control::{
        channel::{Channel, ConsumeOptions},
        connection::{Connection, Login, Tuning},
    },
    wire::{
        budget::{Budget, Charge},
        ceilings::Ceilings,
        dial::Endpoint,
        frames::{FRAME_HEADROOM, Frames, check_header_size},
        guard::{ChannelEvent, Envelope, Inbound},
        inbox::Inbox,
        limit::Limit,
        socket::OnBlocked,
        spill::Spilled,
        tls::{Pem, TlsConnector, client_config},
    },
};
