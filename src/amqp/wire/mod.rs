//! The socket, and the frames that we read and write ourselves.

mod arena;
mod body;
pub(super) mod budget;
pub(super) mod ceilings;
pub(super) mod dial;
mod fault;
pub(super) mod frames;
pub(super) mod guard;
pub(super) mod inbox;
pub(super) mod io_thread;
pub(super) mod limit;
mod roster;
pub(super) mod socket;
pub(super) mod spill;
mod stand_in;
pub(super) mod tls;
mod write_buffer;
