//! Help for testing programs that use coordq.
//!
//! On `memory://`, time follows Tokio's clock. With that paused, a retry that is due in an hour takes no time:
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> coordq::Result<()> {
//! use std::time::Duration;
//!
//! // In a #[tokio::test(start_paused = true)].
//! let client = coordq::Client::connect("memory://").await?;
//! let queue = client.raw_queue("q")?;
//! queue.publish("flaky").await?;
//!
//! let handler = |job: coordq::Job<_>| async move { if job.attempt() < 3 { Err("not yet".into()) } else { Ok(()) } };
//! let log = client.worker().handle(&queue, handler).backoff(Duration::from_secs(3600)).run_until_empty().await?;
//! assert_eq!((log.processed, log.failed), (3, 2));
//! # Ok(()) }
//! ```

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use crate::api::{Client, Job};
use crate::base::env::{Env, System};
use crate::base::{Error, ErrorKind, Result};
use crate::consume::{Claim, ClaimValidity};
use crate::message::{Address, Label, MessageRecord, Stored, fields};
use crate::owner::SafePeriod;
use crate::schema::layout::{Log, Place};
use crate::schema::{Name, QueueId, Uid};
use crate::store::memory::Memory;

/// Builds a [`Job`] with no queue behind it, for calling a handler directly.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
/// use coordq::{Failure, Job, testing::JobBuilder};
///
/// async fn double(job: Job<u32>) -> Result<u32, Failure> {
///     job.merge(&serde_json::json!({ "attempt": job.attempt() }))?;
///     Ok(job.payload() * 2)
/// }
///
/// let job = JobBuilder::new(21).attempt(2).build()?;
/// assert_eq!(double(job.clone()).await.unwrap(), 42);
/// assert_eq!(job.fields()["attempt"], 2);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct JobBuilder<T> {
    payload: T,
    record: MessageRecord,
    fields: Result<String>,
    is_lost: bool,
}

impl<T> JobBuilder<T> {
    /// Starts building the first attempt at a message of the queue `test`.
    pub fn new(payload: T) -> Self {
        let record = MessageRecord { published_at_ms: System.now_ms(), ..MessageRecord::default() };
        Self { payload, record, fields: Ok(String::new()), is_lost: false }
    }

    /// Sets [`Job::title`].
    pub fn title(mut self, title: &str) -> Self {
        self.record.title = Some(title.to_owned());
        self
    }

    /// Sets [`Job::kind`].
    pub fn kind(mut self, kind: &str) -> Self {
        self.record.kind = Some(kind.to_owned());
        self
    }

    /// Sets [`Job::key`].
    pub fn key(mut self, key: &str) -> Self {
        self.record.key = Some(key.to_owned());
        self
    }

    /// Adds to [`Job::headers`].
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.record.headers.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Sets [`Job::attempt`], which counts from 1.
    pub fn attempt(mut self, attempt: u32) -> Self {
        self.record.attempts = attempt.saturating_sub(1);
        self
    }

    /// Merges into [`Job::fields`].
    pub fn fields(mut self, fields: &impl Serialize) -> Self {
        self.fields = self.fields.and_then(|stored| fields::merge(&stored, fields::to_object(fields)?));
        self
    }

    /// Makes [`Job::lost`] complete at once.
    pub fn lost(self) -> Self {
        Self { is_lost: true, ..self }
    }

    /// Builds the job.
    ///
    /// # Errors
    /// As for [`Job::merge`], if the fields could not be merged.
    pub fn build(self) -> Result<Job<T>> {
        let bucket = Arc::new(QueueId(0).bucket(Place { log: Log::any_ready(), bucket: 0 }));
        let address = Address::labelled(&bucket, "", Label::new(Uid::random(&System)));
        let message = Stored {
            address,
            record: MessageRecord { fields: self.fields?, ..self.record },
            version: Default::default(),
        };
        let safe_period = Arc::new(SafePeriod::new(Instant::now() + Duration::from_secs(1 << 30)));
        let validity = Arc::new(ClaimValidity {
            since: Instant::now(),
            safe_period,
            destroyed: Default::default(),
            control_cache: None,
        });
        if self.is_lost {
            validity.destroyed.cancel();
        }
        let claim = Claim::without_lock(
            message,
            Name::new("queue name", "test")?,
            crate::Settings::default().max_attempts,
            validity,
        );
        Ok(Job { payload: self.payload, claim: Arc::new(claim) })
    }
}

/// Ends the session of a client on `memory://`, and keeps the client disconnected until [`reconnect`]. Unless the client is
/// reconnected within its orphan grace, it loses its claims as a dead worker does. To see this from another client, connect
/// both to the same `memory://name`.
///
/// # Errors
/// `Unsupported` on any other store.
pub fn expire_session(client: &Client) -> Result<()> {
    let memory = memory(client)?;
    memory.disconnect(Error::unavailable("the test has expired the session"));
    memory.expire();
    Ok(())
}

/// Gives a new session to a client whose last session was [expired](expire_session).
///
/// # Errors
/// `Unsupported` on any other store than `memory://`.
pub fn reconnect(client: &Client) -> Result<()> {
    memory(client).map(Memory::reconnect)
}

fn memory(client: &Client) -> Result<&Memory> {
    client.engine.ensure_open()?;
    let memory = client.engine.ctx.store.as_memory();
    memory.ok_or_else(|| Error::new(ErrorKind::Unsupported, "only a session on memory:// can be ended on demand"))
}
