//! The line that `coordq work` logs for each message, and its final counts. Both report only what the store has
//! confirmed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use coordq::{ErrorKind, Job, Raw, State};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::process::shutdown::Shutdown;

/// How long a stopped worker waits for the store to confirm the remaining outcomes.
const LAST_ANSWERS: Duration = Duration::from_secs(2);
const CANCELLED: &str = "it was cancelled";

/// A tracker that logs and counts the outcome of each message that a worker runs.
#[derive(Default)]
pub struct Outcomes {
    counts: Arc<Counts>,
    unwritten_lines: TaskTracker,
    given_up: CancellationToken,
}

#[derive(Default)]
struct Counts {
    completed: AtomicU64,
    failed: AtomicU64,
    released: AtomicU64,
    unconfirmed: AtomicU64,
}

/// A sender for the error of a run, or for `None` if the run succeeded. A run that is halted drops the sender.
pub type RunEnd = oneshot::Sender<Option<String>>;

impl Outcomes {
    /// Logs the message's line once its run has ended and the store has answered.
    pub fn follow(&self, job: &Job<Raw>, shutdown: &Shutdown) -> RunEnd {
        let (run_end, error) = oneshot::channel();
        let (job, settled, since) = (job.clone(), job.settled(), Instant::now());
        let (counts, given_up, shutdown) = (self.counts.clone(), self.given_up.clone(), shutdown.clone());
        self.unwritten_lines.spawn(async move {
            let error = error.await.unwrap_or_else(|_| Some(why_halted(&job, &shutdown).into()));
            let took = since.elapsed();
            let answer = tokio::select! {
                biased;
                answer = settled => Some(answer),
                () = given_up.cancelled() => None,
            };
            let (outcome, error) = counts.add(answer, error);
            log_line(&job, outcome, error.as_deref(), took);
        });
        run_end
    }

    /// Logs the last lines, and then the counts.
    pub async fn finish(&self, shutdown: &Shutdown) {
        self.unwritten_lines.close();
        let answered = tokio::time::timeout(LAST_ANSWERS, self.unwritten_lines.wait());
        shutdown.overdue.run_until_cancelled(answered).await;
        self.given_up.cancel();
        self.unwritten_lines.wait().await;
        let Counts { completed, failed, released, unconfirmed } = &*self.counts;
        let [completed, failed, released, unconfirmed] =
            [completed, failed, released, unconfirmed].map(|count| count.load(Relaxed));
        tracing::info!(completed, failed, released, unconfirmed = (unconfirmed > 0).then_some(unconfirmed), "stopped");
    }
}

impl Counts {
    /// Counts the store's answer, or the lack of one, and returns the outcome and the error to log.
    fn add(&self, answer: Option<coordq::Result<State>>, error: Option<String>) -> (&'static str, Option<String>) {
        let unconfirmed = |cause: String| {
            let errors = Vec::from_iter(error.iter().cloned().chain([cause]));
            (&self.unconfirmed, "unconfirmed", Some(errors.join("; ")))
        };
        let (count, outcome, error) = match answer {
            Some(Ok(State::Completed)) => (&self.completed, "completed", None),
            Some(Ok(State::Dead)) => (&self.failed, "dead", error),
            Some(Ok(State::Ready)) => (&self.released, "released", error),
            Some(Ok(_)) => (&self.failed, "retrying", error),
            Some(Err(cause)) if cause.kind() == ErrorKind::Cancelled => (&self.failed, "dead", Some(CANCELLED.into())),
            Some(Err(cause)) => unconfirmed(cause.to_string()),
            None => unconfirmed("the store did not answer".into()),
        };
        count.fetch_add(1, Relaxed);
        (outcome, error)
    }
}

fn why_halted(job: &Job<Raw>, shutdown: &Shutdown) -> &'static str {
    if job.is_cancelled() {
        CANCELLED
    } else if shutdown.forced.is_cancelled() {
        "a second signal came"
    } else if shutdown.overdue.is_cancelled() {
        "the worker is stopping"
    } else {
        "its claim is in doubt"
    }
}

fn log_line(job: &Job<Raw>, outcome: &str, error: Option<&str>, took: Duration) {
    let (queue, id, kind, title, attempt) = (job.queue(), job.id(), job.kind(), job.title(), job.attempt());
    let (max_attempts, took_ms) = (job.max_attempts(), took.as_millis() as u64);
    match error {
        None => tracing::info!(queue, %id, kind, title, attempt, took_ms, "{outcome}"),
        Some(error) => tracing::warn!(queue, %id, kind, title, attempt, max_attempts, took_ms, error, "{outcome}"),
    }
}
