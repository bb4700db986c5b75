//! A message in a consumer's hands.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use super::FromPayload;
use crate::consume::{Claim, Settling};
use crate::env::time_from_ms;
use crate::error::Result;
use crate::message::{MessageId, Record};
use crate::name::{Name, Priority};
use crate::owner::Term;

/// A claimed message, as a handler gets it. The worker settles it by what the handler returns.
pub struct Job<T> {
    payload: T,
    id: MessageId,
    queue: Name,
    priority: Priority,
    record: Record,
    token: u64,
    term: Arc<Term>,
}

/// A claimed message that the caller settles, with [`ack`](Self::ack) or [`release`](Self::release).
/// It has all the accessors of a [`Job`].
///
/// It stays claimed for as long as it is held and the client is healthy. Dropping it releases it.
#[must_use = "a delivery that is dropped is released, and comes again"]
pub struct Delivery<T> {
    job: Job<T>,
    claim: Claim,
}

impl<T: FromPayload> Delivery<T> {
    /// `None` if the payload is not a `T`. The message is then reported, and left for a consumer that can read it.
    pub(crate) fn decode(claim: Claim) -> Option<Self> {
        let (id, queue) = (claim.message.id(), claim.queue().clone());
        match T::decode(claim.payload.clone()) {
            Ok(payload) => {
                let (priority, record) = (claim.message.priority(), claim.message.record.clone());
                let job = Job { payload, id, queue, priority, record, token: claim.token, term: claim.term().clone() };
                Some(Self { job, claim })
            }
            Err(error) => {
                let (error, expected) = (error.to_string(), std::any::type_name::<T>());
                tracing::warn!(?queue, %id, expected, ?error, "leaving alone a message whose payload does not decode");
                claim.set_aside();
                None
            }
        }
    }
}

impl<T> Delivery<T> {
    /// Completes the message. The ack is sent by the call itself, and goes on if the future is dropped; await it to
    /// know that it happened. Acks that overlap share transactions.
    ///
    /// # Errors
    /// `ClaimLost`, `QueueDestroyed` or `Closed` if it changed nothing. `OutcomeUnknown` if the store did not answer
    /// in time; the client then keeps trying.
    pub fn ack(self) -> impl Future<Output = Result<()>> + Send + use<T> {
        confirm("ack", self.job.id, self.claim.ack())
    }

    /// Makes the message ready again at once, in its old place. Otherwise like [`ack`](Self::ack).
    pub fn release(self) -> impl Future<Output = Result<()>> + Send + use<T> {
        confirm("release", self.job.id, self.claim.release())
    }

    pub(crate) fn into_parts(self) -> (Job<T>, Claim) {
        (self.job, self.claim)
    }
}

async fn confirm(verb: &str, id: MessageId, settling: Settling) -> Result<()> {
    settling.confirmed().await.map_err(|error| error.during(format_args!("cannot {verb} {id}")))
}

impl<T> std::ops::Deref for Delivery<T> {
    type Target = Job<T>;

    fn deref(&self) -> &Job<T> {
        &self.job
    }
}

impl<T> Job<T> {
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
        self.id
    }

    /// The name of the message's queue.
    pub fn queue(&self) -> &str {
        self.queue.as_str()
    }

    /// The title that makes it unique, if it has one.
    pub fn title(&self) -> Option<&str> {
        self.record.title.as_deref()
    }

    /// Its kind, if it has one.
    pub fn kind(&self) -> Option<&str> {
        self.record.kind.as_deref()
    }

    /// From 0 to 9.
    pub fn priority(&self) -> u8 {
        self.priority.level()
    }

    /// When it was published, by the publisher's clock.
    pub fn published_at(&self) -> SystemTime {
        time_from_ms(self.record.published_at_ms)
    }

    /// How many times a consumer has died while holding it.
    pub fn crashes(&self) -> u32 {
        self.record.crashes
    }

    /// The fencing token, which is higher for each claim of this message. Send it with writes to other systems, and
    /// have them refuse one lower than they have seen: that stops a frozen worker from undoing its successor's work.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Completes when the claim is lost or in doubt, which is before anyone else may start the message. Work on it
    /// should then stop. Dropping the future has no effect.
    pub fn lost(&self) -> impl Future<Output = ()> + Send + use<T> {
        let term = self.term.clone();
        async move { term.ended().await }
    }
}

impl<T: fmt::Debug> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue, id, token, payload, .. } = self;
        f.debug_struct("Job")
            .field("queue", queue)
            .field("id", id)
            .field("token", token)
            .field("payload", payload)
            .finish()
    }
}

impl<T: fmt::Debug> fmt::Debug for Delivery<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delivery").field(&self.job).finish()
    }
}
