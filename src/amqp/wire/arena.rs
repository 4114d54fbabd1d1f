//! Room for small bodies and header tables, which then take one allocation for several.

use bytes::{Bytes, BytesMut};

/// The most that is kept from being freed by one small body that a listener holds on to.
const BLOCK: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Arena(BytesMut);

impl Arena {
    pub(super) fn keep(&mut self, bytes: &[u8]) -> Bytes {
        if bytes.is_empty() || bytes.len() > BLOCK / 8 {
            return Bytes::copy_from_slice(bytes);
        }
        if self.0.capacity() < bytes.len() {
            self.0 = BytesMut::with_capacity(BLOCK);
        }
        self.0.extend_from_slice(bytes);
        self.0.split().freeze()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn what_is_kept_stays_as_it_was(parts in vec(vec(any::<u8>(), 0..600), 0..30)) {
            let mut arena = Arena::default();
            let kept = Vec::from_iter(parts.iter().map(|part| arena.keep(part)));
            prop_assert_eq!(kept, parts);
            prop_assert!(arena.0.capacity() <= BLOCK);
        }
    }
}
