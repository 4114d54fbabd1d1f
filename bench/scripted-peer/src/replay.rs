//! A delivery encoded once, and copied with a new tag, stamp and key for each message.

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, basic};
use contest::Job;
use contest::payload::{self, KEY_DIGITS, KEY_PREFIX, STAMP_DIGITS};

use crate::wire;

/// Values that occur nowhere else in a delivery, so that a search finds their places.
const TAG_MARK: u64 = 0xf1f2_f3f4_f5f6_f7f8;
const STAMP_MARK: u64 = 9_876_543_210_123_456;

#[derive(Debug)]
pub struct Replay {
    frames: Vec<u8>,
    tag_at: usize,
    stamps_at: Vec<usize>,
    key_at: Option<usize>,
}

impl Replay {
    pub fn new(job: &Job, channel: u16, consume: &basic::Consume) -> Self {
        let deliver = basic::Deliver {
            consumer_tag: consume.consumer_tag.clone(),
            delivery_tag: TAG_MARK,
            routing_key: consume.queue.clone(),
            ..Default::default()
        };
        let body = payload::body(job, STAMP_MARK);
        let header = AMQPContentHeader {
            class_id: deliver.get_amqp_class_id(),
            body_size: body.len() as u64,
            properties: payload::properties(job, STAMP_MARK),
        };
        let mut frames = Vec::new();
        let method = AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver));
        wire::encode_method(channel, method, &mut frames);
        wire::encode(&AMQPFrame::Header(channel, header), &mut frames);
        for part in body.chunks(wire::FRAME_MAX - wire::FRAME_OVERHEAD) {
            wire::encode(&AMQPFrame::Body(channel, part.to_vec()), &mut frames);
        }
        let places = |mark: &[u8]| -> Vec<usize> {
            (0..frames.len()).filter(|&at| frames[at..].starts_with(mark)).collect()
        };
        Self {
            tag_at: places(&TAG_MARK.to_be_bytes())[0],
            stamps_at: places(STAMP_MARK.to_string().as_bytes()),
            key_at: places(KEY_PREFIX.as_bytes()).pop().map(|at| at + KEY_PREFIX.len()),
            frames,
        }
    }

    pub fn write(&self, tag: u64, stamp: u64, output: &mut Vec<u8>) {
        let start = output.len();
        output.extend_from_slice(&self.frames);
        let copy = &mut output[start..];
        copy[self.tag_at..][..size_of::<u64>()].copy_from_slice(&tag.to_be_bytes());
        for &at in &self.stamps_at {
            write_digits(stamp, &mut copy[at..][..STAMP_DIGITS]);
        }
        if let Some(at) = self.key_at {
            write_digits(payload::key_of(stamp), &mut copy[at..][..KEY_DIGITS]);
        }
    }
}

fn write_digits(mut number: u64, digits: &mut [u8]) {
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
}
