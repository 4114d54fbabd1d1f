//! Several messages in one body, as Spring AMQP's `BatchingRabbitTemplate` sends them.

use bytes::{Buf, Bytes};

use super::Message;
use crate::{Error, error::ensure};

const FORMAT: &str = "springBatchFormat";
const SIZE: &str = "amqp_batchSize";

/// A fragment's position in its batch. Fragments share a message id, and this tells them apart.
pub(crate) const FRAGMENT: &str = "x-batch-fragment";

/// Each fragment becomes a message with a copy of the properties, so a small body could otherwise
/// claim a great deal of memory.
const MAX_FRAGMENTS: usize = 65_536;
const MAX_COPIED_PROPERTIES: usize = 64 << 20;

impl Message {
    /// Whether it could be compressed, or a batch.
    pub(crate) fn may_expand(&self) -> bool {
        self.content_encoding.is_some() || self.headers.get(FORMAT).is_some()
    }

    /// The messages in this one, or `None` if it is not a batch.
    pub(crate) fn fragments(&self) -> Result<Option<Vec<Self>>, Error> {
        if self.headers.get_str(FORMAT) != Some("lengthHeader4") {
            return Ok(None);
        }
        let bodies = split(self.body.clone())?;
        let mut template = self.clone();
        template.headers.remove(FORMAT);
        template.headers.remove(SIZE);
        let copied = template.encode_properties()?.len().saturating_mul(bodies.len());
        ensure!(
            copied <= MAX_COPIED_PROPERTIES,
            TooLarge,
            "the headers of the batch's {} fragments add up to more than {MAX_COPIED_PROPERTIES} bytes",
            bodies.len()
        );
        let fragment =
            |(index, body)| template.clone().with_body(body).with_header(FRAGMENT, index);
        Ok(Some((0_i32..).zip(bodies).map(fragment).collect()))
    }
}

fn split(mut rest: Bytes) -> Result<Vec<Bytes>, Error> {
    let mut bodies = Vec::new();
    loop {
        let index = bodies.len();
        ensure!(
            index < MAX_FRAGMENTS,
            TooLarge,
            "the batch has more than {MAX_FRAGMENTS} fragments"
        );
        let length = rest.try_get_u32().map_or(usize::MAX, |length| length as usize);
        ensure!(
            length <= rest.len(),
            Decode,
            "the batch is badly framed: fragment {index} runs past its end"
        );
        bodies.push(rest.split_to(length));
        if rest.is_empty() {
            return Ok(bodies);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn frame(bodies: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let framed = |body: &[u8]| [&(body.len() as u32).to_be_bytes(), body].concat();
        bodies.iter().flat_map(|body| framed(body.as_ref())).collect()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn framed_bodies_split_back(bodies in vec(vec(any::<u8>(), 0..9), 1..9)) {
            prop_assert_eq!(split(frame(&bodies).into()).unwrap(), bodies);
        }

        #[test]
        fn whatever_splits_accounts_for_every_byte(bytes in vec(0_u8..2, 0..16)) {
            if let Ok(bodies) = split(bytes.clone().into()) {
                prop_assert_eq!(frame(&bodies), bytes);
            }
        }
    }

    #[test]
    fn too_many_fragments_are_refused() {
        let error = split(vec![0; 4 * (MAX_FRAGMENTS + 1)].into()).unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::TooLarge);
    }
}
