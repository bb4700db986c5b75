//! Taking locks, and giving them up. A lock that is dropped is released, so none is ever forgotten.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::source::Source;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Change, Slot, Stored, transition};
use crate::name::Name;
use crate::owner::{Applied, Outcome, Rejection, Standing, Term};
use crate::store::{Freshness, Node, Path};
use crate::sync::Lock as _;

/// Reading within the claim saves a round trip, but on etcd it holds up all other writes meanwhile.
const READ_WITH_CLAIM_BYTES: usize = 64 * 1024;

/// A message that this client has locked and read.
pub(crate) struct Claim {
    pub message: Stored,
    pub payload: Bytes,
    pub token: u64,
    lock: Lock,
}

struct Lock {
    source: Arc<Source>,
    standing: Standing,
    /// `None` once it has been settled.
    slot: Option<Slot>,
    handed_out: Option<Instant>,
}

/// A settle that is on its way. It goes on whether or not this is kept.
pub(crate) struct Settling {
    outcome: oneshot::Receiver<Outcome>,
    source: Arc<Source>,
}

/// What came of a try at claiming.
pub(super) struct Haul {
    pub claims: Vec<Claim>,
    /// The listing was out of date, so the bucket must be read again.
    pub is_stale: bool,
}

/// Locks `slots`, and then reads them, which proves that they are still there.
pub(super) async fn claim(source: Arc<Source>, standing: Standing, slots: Vec<Slot>) -> Result<Haul> {
    let paths: Vec<Path> = slots.iter().flat_map(|slot| [Some(slot.path.clone()), slot.body()]).flatten().collect();
    let mut change = transition::claim(source.queue(), &slots, standing.owner.id);
    if slots.iter().map(|slot| slot.label.weight()).sum::<usize>() <= READ_WITH_CLAIM_BYTES {
        change.then_read.clone_from(&paths);
    }
    let Applied { commit: token, read, .. } = match standing.owner.claim(change).outcome().await {
        Ok(applied) => applied,
        Err(Rejection::QueueGone) => return Err(source.destroyed()),
        // Only a fenced owner is left in doubt, and recovery releases whatever it locked.
        Err(Rejection::Failed(error)) if error.kind() != ErrorKind::OutcomeUnknown => return Err(error),
        Err(rejection) => {
            source.inbox.count_claim(matches!(rejection, Rejection::Conflict { .. }));
            return Ok(Haul { claims: Vec::new(), is_stale: true });
        }
    };
    source.inbox.locked(slots.len());
    let lock = |slot: &Slot| Lock {
        source: source.clone(),
        standing: standing.clone(),
        slot: Some(slot.clone()),
        handed_out: None,
    };
    let locks: Vec<Lock> = slots.iter().map(lock).collect();
    let mut nodes = match read.filter(|nodes| nodes.len() == paths.len()) {
        Some(nodes) => nodes.into_iter(),
        None => {
            source.engine.ctx.patiently(|| source.store().read_all(&paths, Freshness::Monotonic)).await?.into_iter()
        }
    };

    let mut haul = Haul { claims: Vec::with_capacity(slots.len()), is_stale: false };
    for (slot, mut lock) in slots.into_iter().zip(locks) {
        let node = nodes.next().flatten();
        let body = slot.label.body_kib.and_then(|_| nodes.next().flatten());
        let Some(node) = node else {
            haul.is_stale = true;
            lock.settle(transition::unlock(&slot), None);
            continue;
        };
        match decode(slot, &node, body) {
            Ok((message, payload)) if source.takes_kind(message.record.kind.as_deref()) => {
                haul.claims.push(Claim { message, payload, token, lock });
            }
            Ok(_) => lock.set_aside(),
            Err(error) => {
                tracing::warn!(queue = ?source.selection.name, %error, "leaving a message alone");
                lock.set_aside();
            }
        }
    }
    source.inbox.count_claim(haul.is_stale);
    Ok(haul)
}

fn decode(slot: Slot, node: &Node, body: Option<Node>) -> Result<(Stored, Bytes)> {
    let message = Stored::decode(slot, node)?;
    let payload = message.payload(body)?;
    Ok((message, payload))
}

impl Claim {
    pub(crate) fn queue(&self) -> &Name {
        &self.lock.source.selection.name
    }

    pub(crate) fn term(&self) -> &Arc<Term> {
        &self.lock.standing.term
    }

    pub(crate) fn ack(mut self) -> Settling {
        self.lock.settle_and_tell(transition::ack(&self.message))
    }

    pub(crate) fn release(mut self) -> Settling {
        self.lock.settle_and_tell(transition::release(&self.message.slot))
    }

    /// Releases a message that this consumer cannot use, and keeps it from taking that one again.
    pub(crate) fn set_aside(self) {
        self.lock.set_aside();
    }

    /// `None` if the claim has come into doubt while it waited. It is then released.
    pub(super) fn hand_out(mut self) -> Option<Self> {
        if self.term().holds() {
            self.lock.handed_out = Some(Instant::now());
            return Some(self);
        }
        self.lock.source.inbox.returned(Instant::now(), false);
        None
    }

    pub(super) fn weight(&self) -> usize {
        self.message.slot.label.weight()
    }

    pub(super) fn is_from(&self, source: &Arc<Source>) -> bool {
        Arc::ptr_eq(&self.lock.source, source)
    }
}

impl Lock {
    fn set_aside(mut self) {
        self.source.selection.set_aside.locked().extend(self.slot.as_ref().map(|slot| slot.label.uid));
        if let Some(since) = self.handed_out.take() {
            self.source.inbox.returned(since, false);
        }
    }

    fn settle_and_tell(&mut self, change: Change) -> Settling {
        let (sender, outcome) = oneshot::channel();
        self.settle(change, Some(sender));
        Settling { outcome, source: self.source.clone() }
    }

    fn settle(&mut self, change: Change, tell: Option<oneshot::Sender<Outcome>>) {
        let Some(Slot { bucket, .. }) = self.slot.take() else { return };
        if let Some(since) = self.handed_out.take() {
            self.source.inbox.returned(since, true);
        }
        let (source, is_release) = (self.source.clone(), change.wakes);
        self.standing.owner.settle(change, move |outcome| {
            if is_release {
                source.note_release()
            } else {
                source.engine.trimmer.note(&bucket)
            }
            source.inbox.unlocked();
            tell.map(|sender| sender.send(outcome));
        });
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(slot) = &self.slot {
            self.settle(transition::release(slot), None);
        }
    }
}

impl Settling {
    /// Waits for the store's answer, up to the request timeout.
    pub(crate) async fn confirmed(self) -> Result<()> {
        let Engine { ctx, closing, .. } = &*self.source.engine;
        let outcome = match ctx.in_time(self.outcome).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Rejection::unknown(Error::closed())),
            Err(timed_out) => Err(Rejection::unknown(format_args!("{timed_out}; the client keeps trying"))),
        };
        outcome.map(drop).map_err(|rejection| match rejection {
            Rejection::Fenced if closing.is_cancelled() => Error::closed(),
            Rejection::Fenced | Rejection::Conflict { .. } => Error::new(
                ErrorKind::ClaimLost,
                "the claim was lost: this client was out of touch for longer than its orphan grace",
            ),
            Rejection::QueueGone => self.source.destroyed(),
            Rejection::Failed(error) => error,
        })
    }

    /// Waits for the store's answer, whatever it is and however long it takes.
    pub(super) async fn finished(self) {
        let _ = self.outcome.await;
    }
}
