//! Waits in which a hang is a result for the report, where the harness's waits would panic.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// Whatever takes this long has hung.
const HUNG: Duration = Duration::from_secs(90);

/// For a condition that asks the broker or the file system.
pub async fn until(complaint: &str, condition: impl AsyncFnMut() -> bool) -> Result<(), String> {
    poll(Duration::from_millis(200), complaint, condition).await
}

/// For a condition that costs nothing, or that soon passes.
pub async fn as_soon_as(
    complaint: &str,
    mut condition: impl FnMut() -> bool,
) -> Result<(), String> {
    poll(Duration::from_millis(10), complaint, async || condition()).await
}

async fn poll(
    pause: Duration,
    complaint: &str,
    mut condition: impl AsyncFnMut() -> bool,
) -> Result<(), String> {
    let poll = async {
        while !condition().await {
            sleep(pause).await;
        }
    };
    timeout(HUNG, poll).await.map_err(|_| format!("{complaint} after {HUNG:?}"))
}
