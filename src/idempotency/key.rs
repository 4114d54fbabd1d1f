//! What makes two deliveries the same.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use crate::{
    Delivery, Failure,
    message::{FRAGMENT, Text},
};

type KeyFn = dyn Fn(&Delivery, &[u8]) -> Option<Bytes> + Send + Sync;

/// Finds the keys of one named consumer.
#[derive(Clone)]
pub(super) struct Keys {
    /// The name, after its length, so that no name and key can be read as another pair.
    scope: String,
    custom: Option<Arc<KeyFn>>,
    pub(super) allow_missing: bool,
}

impl Keys {
    pub(super) fn new(consumer: &str) -> Self {
        let scope = format!("{}:{consumer}:", consumer.len());
        Self { scope, custom: None, allow_missing: false }
    }

    pub(super) fn set_function<K: AsRef<[u8]>>(
        &mut self,
        key: impl Fn(&Delivery) -> Option<K> + Send + Sync + 'static,
    ) {
        self.custom =
            Some(Arc::new(move |delivery, scope| join(scope, "key:", key(delivery)?.as_ref())));
    }

    /// `None` is a delivery that has no key and may go through unchecked.
    pub(super) fn of(&self, delivery: &Delivery) -> Result<Option<Bytes>, Failure> {
        let scope = self.scope.as_bytes();
        let (key, lack) = match &self.custom {
            Some(custom) => (custom(delivery, scope), "the key function gave no key"),
            None => (by_id(delivery, scope), "the message has no id"),
        };
        if key.is_none() && !self.allow_missing {
            return Err(Failure::permanent(format!(
                "{lack}, so a duplicate could not be recognised; `allow_missing_key()` lets such messages through"
            )));
        }
        Ok(key)
    }
}

fn by_id(delivery: &Delivery, scope: &[u8]) -> Option<Bytes> {
    let id = delivery.id.as_ref().map(Text::as_bytes)?;
    match delivery.headers().get_int::<i64>(FRAGMENT) {
        Some(index) => join(scope, &format!("fragment:{index}:"), id),
        None => join(scope, "id:", id),
    }
}

fn join(scope: &[u8], kind: &str, key: &[u8]) -> Option<Bytes> {
    (!key.is_empty()).then(|| [scope, kind.as_bytes(), key].concat().into())
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys")
            .field("scope", &self.scope)
            .field("allow_missing", &self.allow_missing)
            .finish_non_exhaustive()
    }
}
