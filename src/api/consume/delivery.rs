//! A message in a consumer's hands.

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

/// It is in the lock, which recovery reads with many others.
const MAX_PROGRESS_BYTES: usize = 1024;

/// A claimed message, as a handler gets it. The worker settles it by what the handler returns.
pub struct Job<T> {
    pub(crate) payload: T,
    pub(crate) claim: Arc<Claim>,
}

/// A claimed message that the caller settles. It has all the accessors of a [`Job`].
///
/// It stays claimed for as long as it is held and the client is healthy. Dropping it is a [`fail`](Self::fail), so an
/// early return cannot wedge the queue.
///
/// Each settle is sent by the call itself, and goes on if its future is dropped; await that to know that it happened.
/// Settles that overlap share transactions. They fail with `ClaimLost`, `QueueDestroyed` or `Closed` if they changed
/// nothing, with `Cancelled` if the message is dead by a cancel instead, and with `OutcomeUnknown` if the store did not answer in time; the client then keeps trying.
#[must_use = "a delivery that is dropped has failed"]
pub struct Delivery<T> {
    job: Job<T>,
    guard: ClaimGuard,
}

impl<T: FromPayload> Job<T> {
    /// `None` if the payload is not a `T`. The message is then dead.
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

    /// Makes the message ready again at once, in its old place and as it was: no attempt is spent, and fields that
    /// were merged are not stored.
    pub fn release(self) -> impl Future<Output = Result<()>> + Send + use<T> {
        self.settle("release", Verdict::Release)
    }

    fn settle(self, verb: &'static str, verdict: Verdict) -> impl Future<Output = Result<()>> + Send + use<T> {
        let (id, settled) = (self.id(), self.guard.settle(verdict));
        async move { settled.await.map_err(|error| error.during(format_args!("cannot {verb} {id}"))) }
    }
}

/// A result is never silently dropped, and running the message again would not make it storable.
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

    /// What was published.
    pub fn payload(&self) -> &T {
        &self.payload
    }

    /// Takes what was published.
    pub fn into_payload(self) -> T {
        self.payload
    }

    /// The id that the publisher's receipt gave.
    pub fn id(&self) -> MessageId {
        self.claim.message.id()
    }

    /// The name of the message's queue.
    pub fn queue(&self) -> &str {
        self.claim.queue.as_str()
    }

    /// The title that makes it unique, if it has one.
    pub fn title(&self) -> Option<&str> {
        self.record().title.as_deref()
    }

    /// Its kind, if it has one.
    pub fn kind(&self) -> Option<&str> {
        self.record().kind.as_deref()
    }

    /// The key that orders it, if it has one.
    pub fn key(&self) -> Option<&str> {
        self.record().key.as_deref()
    }

    /// From 0 to 9.
    pub fn priority(&self) -> u8 {
        self.record().priority().level()
    }

    /// The headers that it was published with.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        &self.record().headers
    }

    /// When it was published, by the publisher's clock.
    pub fn published_at(&self) -> SystemTime {
        time_from_ms(self.record().published_at_ms)
    }

    /// Which attempt this is, from 1. Only a failure spends one.
    pub fn attempt(&self) -> u32 {
        self.record().attempts.saturating_add(1)
    }

    /// If this attempt or a later one fails, the message is dead.
    pub fn max_attempts(&self) -> u32 {
        self.claim.max_attempts
    }

    /// How many times a consumer has died while holding it, whether or not it had started.
    pub fn crashes(&self) -> u32 {
        self.record().crashes
    }

    /// The fields that were merged into it: by this run, by earlier ones, and by operators.
    pub fn fields(&self) -> Map<String, Value> {
        fields::parse(self.claim.fields.locked().as_deref().unwrap_or(&self.record().fields))
    }

    /// Merges the members of a JSON object into the message's fields. They are stored with the settle, whether that is
    /// a success or a failure, and a completed message that has fields is kept.
    ///
    /// # Errors
    /// `InvalidArgument` if it is not an object, and `TooLarge` if the fields would come to more than 16 KiB.
    pub fn merge(&self, fields: &impl Serialize) -> Result<()> {
        let (fields, mut merged) = (fields::to_object(fields)?, self.claim.fields.locked());
        *merged = Some(fields::merge(merged.as_deref().unwrap_or(&self.record().fields), fields)?);
        Ok(())
    }

    /// The fencing token, which is higher for each claim of this message. Send it with writes to other systems, and
    /// have them refuse a token that is lower than one they have seen for the same message. That stops a frozen worker from
    /// undoing its successor's work.
    pub fn token(&self) -> u64 {
        self.claim.token
    }

    /// Completes when the claim is lost or in doubt, which is before anyone else may start the message, or when the
    /// message is [cancelled](crate::Queue::cancel). Work on it should then stop. Dropping the future has no effect.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + use<T> {
        let claim = self.claim.clone();
        async move { claim.halted().await }
    }

    /// Completes when the store has answered the settle of this run, with the state that the message went to:
    /// [`State::Ready`] after a release. A worker settles after its handler has returned, so a handler must pass this
    /// future to another task rather than await it. Dropping the future has no effect.
    ///
    /// # Errors
    /// As for the settles of a [`Delivery`], but it waits through any outage. `Unsupported` for a job that a test has built.
    pub fn settled(&self) -> impl Future<Output = Result<State>> + Send + use<T> {
        let claim = self.claim.clone();
        async move {
            if claim.validity.control_cache.is_none() {
                return Err(Error::new(ErrorKind::Unsupported, "a job that a test has built is never settled"));
            }
            claim.settled.wait().await.clone().map(|log| State::of(log, false))
        }
    }

    /// Whether a cancel is why [`lost`](Self::lost) has completed.
    pub fn is_cancelled(&self) -> bool {
        self.claim.is_cancelled()
    }

    /// Says how far it has come, as any JSON of up to 1 KiB, for [`MessageInfo::progress`](crate::MessageInfo::progress).
    /// It does not wait and can be called as often as you like: the latest is written up to four times a second.
    ///
    /// # Errors
    /// `Encode` or `TooLarge`.
    pub fn report(&self, progress: &impl Serialize) -> Result<()> {
        let json =
            serde_json::to_string(progress).map_err(|cause| Error::new(ErrorKind::Encode, &cause).caused_by(cause))?;
        if json.len() > MAX_PROGRESS_BYTES {
            return Err(Error::new(ErrorKind::TooLarge, "a report of progress is at most 1 KiB"));
        }
        self.claim.report(json);
        Ok(())
    }
}

/// A clone stands for the same run: fields merged through either are stored.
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
