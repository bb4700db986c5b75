//! The signals that ask the command to stop: SIGTERM, SIGINT (Ctrl-C) and SIGHUP.

use std::sync::LazyLock;

/// Whether the process was started with SIGHUP ignored, as by `nohup`. It is read before a handler replaces that setting.
static IGNORES_HANGUP: LazyLock<bool> = LazyLock::new(ignores_hangup);

/// Completes on any of the signals. Once this future has been polled, the signals do not end the process by themselves.
pub async fn shutdown_signal() {
    tokio::select! {
        biased;
        () = coordq::shutdown_signal() => {}
        () = hangup(), if !*IGNORES_HANGUP => {}
    }
}

async fn hangup() {
    #[cfg(unix)]
    if let Ok(mut hangups) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())
        && hangups.recv().await.is_some()
    {
        return;
    }
    std::future::pending().await
}

/// Reads the ignored signals from /proc, because calling `sigaction` would need `unsafe`.
fn ignores_hangup() -> bool {
    const HANGUP_BIT: u128 = 1;
    let status = std::fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let ignored = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.map_or_else(child_survives_hangup, |ignored| ignored & HANGUP_BIT != 0)
}

/// The fallback for systems without /proc. It works because a child inherits the signals that its parent ignores.
fn child_survives_hangup() -> bool {
    std::process::Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).status().is_ok_and(|status| status.success())
}
