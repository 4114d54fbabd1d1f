//! Frames to and from bytes.

use amq_protocol::frame::{AMQPFrame, WriteContext, gen_frame, parse_frame};
use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::constants::{FRAME_HEARTBEAT, FRAME_METHOD};
use anyhow::{Result, anyhow};

pub const PROTOCOL_HEADER_SIZE: usize = 8;
/// RabbitMQ's default.
pub const FRAME_MAX: usize = 128 * 1024;
/// The type, the channel and the size.
pub const FRAME_HEADER_SIZE: usize = 7;
/// The header and the end marker.
pub const FRAME_OVERHEAD: usize = FRAME_HEADER_SIZE + 1;

/// The first frame of `input`, if all of it has arrived.
pub fn first_frame(input: &[u8]) -> Option<&[u8]> {
    let size = u32::from_be_bytes(*input.get(3..)?.first_chunk()?);
    input.get(..size as usize + FRAME_OVERHEAD)
}

/// `None` for content, which is never needed and would cost as much to parse as it did to write.
pub fn decode(frame: &[u8]) -> Result<Option<AMQPFrame>> {
    if ![FRAME_METHOD, FRAME_HEARTBEAT].contains(&frame[0]) {
        return Ok(None);
    }
    let (_, frame) = parse_frame(frame).map_err(|error| anyhow!("bad frame: {error:?}"))?;
    Ok(Some(frame))
}

pub fn encode(frame: &AMQPFrame, output: &mut Vec<u8>) {
    let encoded = gen_frame(frame)(WriteContext::from(Vec::new()));
    output.extend(encoded.expect("the peer's frames are valid").write);
}

pub fn encode_method(channel: u16, method: AMQPClass, output: &mut Vec<u8>) {
    encode(&AMQPFrame::Method(channel, method), output);
}
