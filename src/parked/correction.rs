//! Changing a parked message on its way back.

use std::{
    error::Error as StdError,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use futures::Stream;

use super::{Parked, ParkedMessage, Progress};
use crate::{
    Error, ErrorKind, Message,
    error::{BoxError, ensure},
    message::{DEFAULT_INFLATE_LIMIT, KEY},
    util::panic_text,
};

pub(super) type Correction = Arc<dyn Fn(Message) -> Result<Message, BoxError> + Send + Sync>;

impl Parked {
    /// Passes each selected message through `correct` before it is replayed.
    ///
    /// ```no_run
    /// # async fn example(broker: rabbit_listener::Broker) -> Result<(), rabbit_listener::Error> {
    /// let corrected = broker.parked("orders").with_ids(["order-17"]).corrected(|message| {
    ///     let mut order: serde_json::Value = message.to_json()?;
    ///     order["currency"] = "EUR".into();
    ///     Ok(message.with_body(order.to_string()))
    /// });
    /// let replayed = corrected.replay().await?.matched;
    /// # Ok(()) }
    /// ```
    ///
    /// - `correct` gets a compressed body decompressed, and its result is compressed again with
    ///   gzip. A body that cannot be decompressed comes as it is, with no content encoding.
    /// - A result with no id or no key gets the original's. A failed call leaves no record in an
    ///   [idempotency](crate::idempotency) store, so the same id is handled. Give it a new one only
    ///   if a twin with that id has succeeded, and derive that from the old one, so that a replay
    ///   which is repeated is still known as a duplicate.
    /// - Several parked messages can have one id. `correct` is called for each.
    /// - It returns to the queue that it failed in. So a result with a destination of its own is
    ///   refused, as is another key for a message of a partition.
    pub fn corrected(
        self,
        correct: impl Fn(Message) -> Result<Message, Box<dyn StdError + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> Corrected {
        Corrected(Self { correction: Some(Arc::new(correct)), ..self })
    }
}

/// Parked messages, and a correction for them. [`Parked::corrected`] makes one.
///
/// # Errors
/// Besides [those of any scan](Parked#errors), an operation ends with [`ErrorKind::InvalidInput`] at
/// the first correction that fails, panics or is refused. That message and those behind it stay
/// parked, unchanged.
#[derive(Clone, Debug)]
#[must_use]
pub struct Corrected(Parked);

impl Corrected {
    /// The dry run: each message with its correction. The originals stay parked, as in
    /// [`Parked::list`].
    pub fn preview(
        &self,
    ) -> impl Stream<Item = Result<ParkedMessage, Error>> + Send + Unpin + use<> {
        self.0.list()
    }

    /// Sends the corrected messages, as [`Parked::replay`] does. An original is deleted only after
    /// the broker has confirmed its corrected copy.
    pub async fn replay(&self) -> Result<Progress, Error> {
        self.0.replay().await
    }
}

pub(super) fn apply(correct: &Correction, parked: ParkedMessage) -> Result<ParkedMessage, Error> {
    match corrected(correct, &parked) {
        Ok(message) => Ok(parked.with_message(message)),
        Err(error) => Err(match parked.message().id() {
            Some(id) => error.context(format_args!("message {id:?} stays parked")),
            None => error.context("a message with no id stays parked"),
        }),
    }
}

fn corrected(correct: &Correction, parked: &ParkedMessage) -> Result<Message, Error> {
    let original = parked.message();
    let inflated = original.inflated(DEFAULT_INFLATE_LIMIT);
    let (compressed, corrupt) = (matches!(inflated, Ok(Some(_))), inflated.is_err());
    let plain = match inflated {
        Ok(inflated) => inflated.unwrap_or_else(|| original.clone()),
        // The encoding would be wrong for the body that replaces this one.
        Err(_) => Message { content_encoding: None, ..original.clone() },
    };
    let kind = ErrorKind::InvalidInput;
    let mut message = catch_unwind(AssertUnwindSafe(|| correct(plain)))
        .map_err(|panic| Error::caused(kind, "its correction panicked", panic_text(&*panic)))?
        .map_err(|error| Error::caused(kind, "its correction failed", error))?;

    message.id = message.id.or_else(|| original.id.clone());
    if let (None, Some(key)) = (message.headers.get(KEY), original.headers.get(KEY)) {
        message.headers.insert(KEY, key.clone());
    }
    ensure!(
        message.destination.is_none(),
        InvalidInput,
        "its correction names a destination, but a replay goes only to {:?}",
        parked.queue()
    );
    ensure!(
        !parked.is_partitioned() || message.key_bytes() == original.key_bytes(),
        InvalidInput,
        "its correction changes the key, which may belong to another partition than {:?}; send it \
         as a new message, and then purge this one",
        parked.queue()
    );
    if corrupt && message.body == original.body && message.content_encoding.is_none() {
        message.content_encoding.clone_from(&original.content_encoding);
    }
    // A page of decompressed bodies may fit neither in memory nor the broker's limit on size.
    let still_plain = compressed && matches!(message.inflated(DEFAULT_INFLATE_LIMIT), Ok(None));
    Ok(if still_plain { message.gzip() } else { message })
}
