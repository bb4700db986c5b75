//! Distinguishes a command that really failed from a command that was ended by a shutdown.
//!
//! A signal to all of a service's processes can reach a command before it reaches the worker, and a command that traps
//! the signal can exit with any code. So a failure counts only if no shutdown begins shortly after it.

use std::process::ExitStatus;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::process::shutdown::Shutdown;

const WAIT_AFTER_FAILURE: Duration = Duration::from_millis(250);
const WAIT_AFTER_SHUTDOWN_SIGNAL: Duration = Duration::from_secs(1);
/// Failures this close together are a streak.
const STREAK: Duration = Duration::from_secs(1);
/// SIGHUP, SIGINT and SIGTERM, which have these numbers on every Unix.
const SHUTDOWN_SIGNALS: [i32; 3] = [1, 2, 15];

/// The judge of whether a command's failure is due to a shutdown.
#[derive(Default)]
pub struct Blame {
    last_failure: Mutex<Option<Instant>>,
}

impl Blame {
    /// Waits briefly after a failure, and returns whether a shutdown has begun. `status` is `None` if the command's
    /// supervisor failed to start, which a signal can also cause.
    pub async fn is_on_shutdown(&self, shutdown: &Shutdown, status: Option<ExitStatus>, ran_for: Duration) -> bool {
        let last_failure = || self.last_failure.lock().unwrap_or_else(PoisonError::into_inner);
        let wait = match *last_failure() {
            _ if status.is_some_and(shows_shutdown_signal) => WAIT_AFTER_SHUTDOWN_SIGNAL,
            // During a streak the wait is shorter, because full waits would limit a slot to four failures a second.
            Some(at) if at.elapsed() < STREAK => WAIT_AFTER_FAILURE.min(ran_for),
            _ => WAIT_AFTER_FAILURE,
        };
        let has_begun = tokio::time::timeout(wait, shutdown.begun.cancelled()).await.is_ok();
        *last_failure() = Some(Instant::now());
        has_begun
    }
}

/// Shells and many runtimes exit with 128 plus the number of the signal.
fn shows_shutdown_signal(status: ExitStatus) -> bool {
    let signal = status.code().and_then(|code| code.checked_sub(128));
    #[cfg(unix)]
    let signal = signal.or(std::os::unix::process::ExitStatusExt::signal(&status));
    signal.is_some_and(|signal| SHUTDOWN_SIGNALS.contains(&signal))
}
