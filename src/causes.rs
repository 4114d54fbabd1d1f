//! Walks, prints and searches the chain of causes of any error.

use std::{cell::Cell, error::Error as StdError, io, sync::Arc};

pub(crate) type AnyError = dyn StdError + 'static;
type Shared = Arc<dyn StdError + Send + Sync>;

/// A chain can be a circle.
const MAX_DEPTH: usize = 32;

/// The error, and then its causes.
pub(crate) fn chain(error: &AnyError) -> impl Iterator<Item = &AnyError> {
    std::iter::successors(Some(error), |&error| next(error)).take(MAX_DEPTH)
}

/// The `source` of an `io::Error` or an `Arc` skips the error that it holds.
fn next(error: &AnyError) -> Option<&AnyError> {
    let held = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    match held.or_else(|| error.downcast_ref::<Shared>().map(Arc::as_ref)) {
        Some(held) => Some(held),
        None => error.source(),
    }
}

pub(crate) fn find<E: StdError + 'static>(error: &AnyError) -> Option<&E> {
    chain(error).find_map(|error| error.downcast_ref())
}

/// The error and its causes in one line, each of them once.
pub(crate) fn describe(error: &AnyError) -> String {
    let mut text = error.to_string();
    for cause in chain(error).skip(1).map(ToString::to_string) {
        // Many errors already quote their cause.
        if !text.contains(&cause) {
            text.extend([": ", &cause]);
        }
    }
    text
}

#[derive(Default)]
enum Search {
    #[default]
    Off,
    On,
    Found(Shared),
}

thread_local! {
    static SEARCH: Cell<Search> = const { Cell::new(Search::Off) };
}

/// A copy of the outermost error in the chain whose `source` method calls [`announce`].
///
/// `#[error(transparent)]`, and the box that `anyhow` makes, hide an error's type from a downcast,
/// but they do pass on the call to `source`. This stands in for the unstable `Error::provide`. An
/// extra link in the chain would do too, but every report would print it.
pub(crate) fn announced(error: &AnyError) -> Option<Shared> {
    SEARCH.try_with(|search| search.set(Search::On)).ok()?;
    chain(error).for_each(drop);
    match SEARCH.take() {
        Search::Found(error) => Some(error),
        Search::On | Search::Off => None,
    }
}

/// Has no effect outside [`announced`].
pub(crate) fn announce(error: &(impl StdError + Clone + Send + Sync + 'static)) {
    let _ = SEARCH.try_with(|search| {
        search.set(match search.take() {
            Search::On => Search::Found(Arc::new(error.clone())),
            other => other,
        });
    });
}
