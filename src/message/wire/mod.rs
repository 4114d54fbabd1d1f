//! Properties and headers in AMQP 0-9-1's encoding.
//!
//! lapin's parser ends the connection over text that is not UTF-8 and over deep nesting, both of
//! which the broker delivers. This one accepts them, and writes back what it read.

mod cursor;
mod properties;
mod table;

pub(crate) use self::cursor::{Cursor, put_short};

#[cfg(test)]
mod tests;
