//! `Job` and `Delivery`: a claimed message, as the user's code sees it.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::{Map, Value};

use crate::api::payload::{FromPayload, IntoResult};
use crate::base::env::time_from_ms;
use crate::base::{Error, ErrorKind, MutexExt, Result, panic_text};
use crate::consume::{Claim, ClaimGuard};
use crate::message::transition::Verdict;
use crate::message::{MessageId, MessageRecord, State, fields};

/// Progress is stored in the message's lock, and recovery reads many locks at once, so it must be small.
const MAX_PROGRESS_BYTES: usize = 1024;

/// A claimed message, as passed to a handler. The worker settles the message according to what the handler returns.
pub struct Job<T> {
    pub(crate) payload: T,
    pub(crate) claim: Arc<Claim>,
}

/// A claimed message that the caller settles. It has all the accessors of a [`Job`].
///
/// The message stays claimed for as long as the delivery is held and the client is healthy. Dropping the delivery counts as
/// a [`fail`](Self::fail), so an early return cannot leave the message stuck.
///
/// Calling a method that settles, such as [`ack`](Self::ack), sends the request at once, and the request continues even if
/// the future is dropped. Await the future to know that the settle happened. Concurrent settles share transactions.
///
/// A settle can fail with:
/// - `ClaimLost`, `QueueDestroyed` or `Closed`, if it changed nothing.
/// - `Cancelled`, if the message was cancelled and is dead instead.
/// - `OutcomeUnknown`, if the store did not answer in time. The client then keeps trying.
#[must_use = "a delivery that is dropped has failed"]
pub struct Delivery<T> {
    job: Job<T>,
    guard: ClaimGuard,
}

impl<T: FromPayload> Job<T> {
    /// Returns `None`, and makes the message dead, if the payload is not a `T`.
    pub(crate) fn decode(claim: ClaimGuard) -> Option<(Self, ClaimGuard)> {
        let decoded = catch_unwind(AssertUnwindSafe(|| T::decode(claim.payload.clone())));
        let cause = match decoded {
            Ok(Ok(payload)) => return Some((Self { payload, claim: claim.share() }, claim)),
            Ok(Err(error)) => error.to_string(),
            Err(panic) => format!("decoding it panicked: {}", panic_text(&*panic)),
        };
        let reason = format!("its payload does not decode as {}: {cause}", std::any::type_name::<T>());
        claim.settle_unused(Verdict::Bury { reason });
        None
    }
}

impl<T: FromPayload> Delivery<T> {
    pub(super) fn decode(guard: ClaimGuard) -> Option<Self> {
        let (job, mut guard) = Job::decode(guard)?;
        guard.is_delivered = true;
        Some(Self { job, guard })
    }
}

impl<T> Delivery<T> {
    /// Completes the message.
    pub fn ack(self) -> impl Future<Output = Result<()>> + Send + use<T> {
        self.settle("ack", Verdict::Complete { result: None })
    }

    /// Completes the message with a result of at most 512 KiB, which is kept for
    /// [`Queue::outcome`](crate::Queue::outcome). If the result cannot be stored, the message is dead with that error,
    /// which is also returned.
    pub fn ack_with<R: IntoResult>(self, result: R) -> impl Future<Output = Result<()>> + Send + use<T, R> {
        let (verdict, refusal) = completion(result);
        let settled = self.settle("ack", verdict);
        async { settled.await.and(refusal) }
    }

    /// Spends an attempt and records the error. The message is retried after a back-off, or dead if no attempt is left.
    pub fn fail<E: fmt::Display>(self, error: E) -> impl Future<Output = Result<()>> + Send + use<T, E> {
        self.settle("fail", Verdict::Fail { error: error.to_string(), backoff: None })
    }

    /// Makes the message dead at once, with the error.
    pub fn reject<E: fmt::Display>(self, error: E) -> impl Future<Output = Result<()>> + Send + use<T, E> {
        self.settle("reject", Verdict::Reject { error: error.to_string() })
    }

    /// Schedules the message for later, with no attempt spent.
    pub fn snooze(self, delay: Duration) -> impl Future<Output = Result<()>> + Send + use<T> {
        self.settle("snooze", Verdict::Snooze { delay })
    }

    /// Makes the message ready again at once, unchanged and at its old position in the queue. No attempt is spent, and
    /// fields merged during this delivery are not stored.
    pub fn release(self) -> impl Future<Output = Result<()>> + Send + use<T> {
        self.settle("release", Verdict::Release)
    }

    fn settle(self, verb: &'static str, verdict: Verdict) -> impl Future<Output = Result<()>> + Send + use<T> {
        let (id, settled) = (self.id(), self.guard.settle(verdict));
        async move { settled.await.map_err(|error| error.during(format_args!("cannot {verb} {id}"))) }
    }
}

/// The verdict that completes a message with `result`. If the result cannot be stored, the verdict makes the message dead
/// instead, and the error is returned too. A result is never silently dropped, and running the message again would not make
/// the result storable.
pub(crate) fn completion(result: impl IntoResult) -> (Verdict, Result<()>) {
    match result.encode_result().map_err(|error| error.during("cannot store the result")) {
        Ok(result) => (Verdict::Complete { result }, Ok(())),
        Err(error) => (Verdict::Reject { error: error.to_string() }, Err(error)),
    }
}

impl<T> std::ops::Deref for Delivery<T> {
    type Target = Job<T>;

    fn deref(&self) -> &Job<T> {
        &self.job
    }
}

impl<T> Job<T> {
    fn record(&self) -> &MessageRecord {
        &self.claim.message.record
    }

    /// The payload that was published.
    pub fn payload(&self) -> &T {
        &self.payload
    }

    /// Consumes the job and returns its payload.
    pub fn into_payload(self) -> T {
        self.payload
    }

    /// The message's id, as given in the publisher's receipt.
    pub fn id(&self) -> MessageId {
        self.claim.message.id()
    }

    /// The name of the message's queue.
    pub fn queue(&self) -> &str {
        self.claim.queue.as_str()
    }

    /// The title that makes the message unique, if it has one.
    pub fn title(&self) -> Option<&str> {
        self.record().title.as_deref()
    }

    /// The message's kind, if it has one.
    pub fn kind(&self) -> Option<&str> {
        self.record().kind.as_deref()
    }

    /// The message's ordering key, if it has one.
    pub fn key(&self) -> Option<&str> {
        self.record().key.as_deref()
    }

    /// The message's priority, from 0 to 9.
    pub fn priority(&self) -> u8 {
        self.record().priority().level()
    }

    /// The headers that the message was published with.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        &self.record().headers
    }

    /// When the message was published, by the publisher's clock.
    pub fn published_at(&self) -> SystemTime {
        time_from_ms(self.record().published_at_ms)
    }

    /// The number of this attempt, starting at 1. Only a failure spends an attempt.
    pub fn attempt(&self) -> u32 {
        self.record().attempts.saturating_add(1)
    }

    /// The number of attempts allowed. When the attempt with this number, or a later one, fails, the message is dead.
    pub fn max_attempts(&self) -> u32 {
        self.claim.max_attempts
    }

    /// How many times a consumer has died while holding the message, whether or not the message had started.
    pub fn crashes(&self) -> u32 {
        self.record().crashes
    }

    /// The fields that were merged into the message by this run, by earlier runs and by operators.
    pub fn fields(&self) -> Map<String, Value> {
        fields::parse(self.claim.fields.locked().as_deref().unwrap_or(&self.record().fields))
    }

    /// Merges the members of a JSON object into the message's fields. They are stored with the settle, whether that is
    /// a success or a failure, and a completed message that has fields is kept.
    ///
    /// # Errors
    /// `InvalidArgument` if `fields` is not an object, and `TooLarge` if the merged fields would exceed 16 KiB.
    pub fn merge(&self, fields: &impl Serialize) -> Result<()> {
        let (fields, mut merged) = (fields::to_object(fields)?, self.claim.fields.locked());
        *merged = Some(fields::merge(merged.as_deref().unwrap_or(&self.record().fields), fields)?);
        Ok(())
    }

    /// The fencing token, which is higher for each claim of this message. Send the token with writes to other systems, and
    /// have them refuse a token that is lower than one they have seen for the same message. This stops a frozen worker from
    /// undoing its successor's work.
    pub fn token(&self) -> u64 {
        self.claim.token
    }

    /// Completes when the claim is lost or in doubt, which is before anyone else may start the message, or when the message
    /// is [cancelled](crate::Queue::cancel). Work on the message should then stop. Dropping the future has no effect.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + use<T> {
        let claim = self.claim.clone();
        async move { claim.halted().await }
    }

    /// Completes when the store has answered the settle of this run, with the state that the message went to:
    /// [`State::Ready`] after a release. A worker settles after its handler has returned, so a handler must pass this
    /// future to another task rather than await it. Dropping the future has no effect.
    ///
    /// # Errors
    /// The same as for settling a [`Delivery`], except that this future waits through any outage. `Unsupported` for a job
    /// from [`JobBuilder`](crate::testing::JobBuilder).
    pub fn settled(&self) -> impl Future<Output = Result<State>> + Send + use<T> {
        let claim = self.claim.clone();
        async move {
            if claim.validity.control_cache.is_none() {
                return Err(Error::new(ErrorKind::Unsupported, "a job that a test has built is never settled"));
            }
            claim.settled.wait().await.clone().map(|log| State::of(log, false))
        }
    }

    /// Whether [`lost`](Self::lost) has completed because the message was cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.claim.is_cancelled()
    }

    /// Reports the job's progress as any JSON of up to 1 KiB, shown in
    /// [`MessageInfo::progress`](crate::MessageInfo::progress). The call does not wait and can be made as often as you like:
    /// the latest value is written up to four times a second.
    ///
    /// # Errors
    /// `Encode` or `TooLarge`.
    pub fn report(&self, progress: &impl Serialize) -> Result<()> {
        let json =
            serde_json::to_string(progress).map_err(|cause| Error::new(ErrorKind::Encode, &cause).caused_by(cause))?;
        if json.len() > MAX_PROGRESS_BYTES {
            return Err(Error::new(ErrorKind::TooLarge, "a progress report must be at most 1 KiB of JSON"));
        }
        self.claim.report(json);
        Ok(())
    }
}

/// A clone refers to the same run, so fields merged through either copy are stored.
impl<T: Clone> Clone for Job<T> {
    fn clone(&self) -> Self {
        Self { payload: self.payload.clone(), claim: self.claim.clone() }
    }
}

impl<T: fmt::Debug> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut job = f.debug_struct("Job");
        job.field("queue", &self.queue()).field("id", &self.id()).field("attempt", &self.attempt());
        job.field("payload", &self.payload).finish_non_exhaustive()
    }
}

impl<T: fmt::Debug> fmt::Debug for Delivery<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delivery").field(&self.job).finish()
    }
}
