//! A runtime that outlives every test, for work that must not stop when a test's own runtime is
//! blocked or gone.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub(crate) fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("harness")
            .enable_all()
            .build()
            .expect("start the harness runtime")
    });
    &RUNTIME
}

/// Runs blocking work. Its error becomes a panic in the caller, where the test's output shows it.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> T {
    let outcome = runtime().spawn_blocking(work).await;
    outcome.expect("blocking work ends").unwrap_or_else(|error| panic!("{error}"))
}
