//! The shutdown of `work`, `poll` and `subscribe`, which ends on time whatever the store and the commands do.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::output::exit::{Code, Exit, Result};
use crate::process::signal::shutdown_signal;

/// Signals this close together are one request to stop. For example, `timeout` signals its child and then the child's group.
pub const SAME_REQUEST: Duration = Duration::from_millis(50);
/// How long after the timeout the process still waits for the store. With [`LAST_LOG_LINES`] added, the process exits
/// within 2 s of the timeout.
const LAST_WRITES: Duration = Duration::from_millis(1700);
const LAST_LOG_LINES: Duration = Duration::from_millis(100);
/// The part of [`LAST_WRITES`] that commands get between SIGTERM and SIGKILL.
pub const DEFAULT_KILL_AFTER: Duration = Duration::from_secs(1);

/// The stages of a shutdown. Each token is cancelled when its stage is reached, and clones share the tokens.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// No more messages are started.
    pub begun: CancellationToken,
    /// The timeout has passed, and commands that still run are ended.
    pub timed_out: CancellationToken,
    /// A second signal has come, and commands that still run are ended at once.
    pub forced: CancellationToken,
    /// Nothing waits for the store any longer.
    pub overdue: CancellationToken,
}

/// The time limits of a shutdown.
#[derive(Default)]
pub struct Limits {
    /// How long running commands get to finish.
    pub timeout: Duration,
    /// The time between SIGTERM and SIGKILL, if the user has set it. The shutdown may take this much longer.
    pub kill_after: Option<Duration>,
}

impl Limits {
    /// The time from the beginning of a shutdown until the process must exit.
    pub fn longest_shutdown(&self) -> Duration {
        self.timeout.saturating_add(self.after_timeout()).saturating_add(LAST_LOG_LINES)
    }

    fn after_timeout(&self) -> Duration {
        LAST_WRITES.saturating_add(self.kill_after.unwrap_or_default())
    }
}

impl Shutdown {
    /// Spawns a task that begins the shutdown on a signal, and advances its stages as time passes.
    pub fn listen(&self, limits: Limits) {
        let shutdown = self.clone();
        let mut stages = Box::pin(async move { tokio::join!(shutdown.follow_signals(), shutdown.keep_time(limits)) });
        // The first poll installs the signal handlers, which must happen now and not when the task is first scheduled.
        (&mut stages).now_or_never();
        tokio::spawn(stages);
    }

    /// Runs `work` until it ends or the shutdown is overdue.
    pub async fn bound<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.overdue.cancelled() => Err(Exit::new(
                Code::OutcomeUnknown,
                "the store did not answer before the shutdown had to end; the last messages may run again",
            )),
        }
    }

    /// Completes when the process must exit, even if some of its log is unwritten.
    pub async fn must_exit(&self) {
        self.overdue.cancelled().await;
        sleep(LAST_LOG_LINES).await;
    }

    async fn follow_signals(&self) {
        shutdown_signal().await;
        self.begun.cancel();
        sleep(SAME_REQUEST).await;
        // SIGHUP does not count as a second signal: systemd can send it after SIGTERM, and a closing terminal can send
        // it twice.
        coordq::shutdown_signal().await;
        self.forced.cancel();
        sleep(LAST_WRITES).await;
        self.overdue.cancel();
    }

    async fn keep_time(&self, limits: Limits) {
        self.begun.cancelled().await;
        sleep(limits.timeout).await;
        self.timed_out.cancel();
        sleep(limits.after_timeout()).await;
        self.overdue.cancel();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_process_must_exit_within_two_seconds_of_the_timeout() {
        let (shutdown, timeout, since) = (Shutdown::default(), Duration::from_secs(25), tokio::time::Instant::now());
        shutdown.begun.cancel();
        tokio::join!(shutdown.keep_time(Limits { timeout, kill_after: None }), shutdown.must_exit());
        assert!(since.elapsed() > timeout + DEFAULT_KILL_AFTER, "killed commands leave time to release their messages");
        assert!(since.elapsed() < timeout + Duration::from_secs(2));
    }
}
