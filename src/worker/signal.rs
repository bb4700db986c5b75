//! The signals by which a process is asked to stop.

/// Completes on Ctrl-C or, on Unix, SIGTERM. Once the future has been polled, those signals do not end the process by
/// themselves, even if the future is dropped.
pub async fn shutdown_signal() {
    #[cfg(unix)]
    let terminate = async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate()).ok()?.recv().await
    };
    #[cfg(not(unix))]
    let terminate = std::future::ready(None);
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => {}
        Some(()) = terminate => {}
        else => std::future::pending().await,
    }
}
