//! The signals that ask a service to stop.

/// Resolves at SIGINT (Ctrl-C) or, on Unix, SIGTERM. Pass it to
/// [`run_until`](crate::ListenerContainer::run_until).
///
/// From its first poll on, those signals no longer end the process by themselves.
pub async fn shutdown_signal() {
    #[cfg(unix)]
    let terminate = async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate()).ok()?.recv().await
    };
    #[cfg(not(unix))]
    let terminate = std::future::ready(None::<()>);

    tokio::select! {
        Ok(()) = tokio::signal::ctrl_c() => {}
        Some(()) = terminate => {}
        // With no handler installed, the signals still end the process.
        else => std::future::pending().await,
    }
}
