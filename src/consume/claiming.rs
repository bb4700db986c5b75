//! Taking the locks of some messages, and sorting out which of those to deliver.

use std::sync::Arc;

use tokio::time::Instant;

use super::claim::Claim;
use super::gate::Pass;
use super::lock::{Grant, HeldLock, Intent, Parting};
use super::source::Source;
use super::task::Tenure;
use crate::error::{ErrorKind, Result};
use crate::message::transition::{self, Verdict};
use crate::message::{self, Slot, Stored};
use crate::owner::{Applied, Rejection, Standing};
use crate::rules::Rules;
use crate::store::{Freshness, Path};

/// Reading within the claim saves a round trip, but on etcd it holds up all other writes meanwhile.
const READ_WITH_CLAIM_BYTES: usize = 64 * 1024;

/// What came of a try at claiming.
#[derive(Default)]
pub(super) struct Haul {
    pub claims: Vec<Claim>,
    /// The listing was out of date, so the bucket must be read again.
    pub is_stale: bool,
}

/// Locks `slots`, and then reads them, which proves that they are still there. They `are_awaited` if none is claimed ahead.
pub(super) async fn claim(
    source: Arc<Source>,
    standing: Standing,
    rules: Arc<Rules>,
    pass: Option<Pass>,
    slots: Vec<Slot>,
    are_awaited: bool,
) -> Result<Haul> {
    let ctx = &source.engine.ctx;
    let slots = without_running_equals(&source, slots).await?;
    if slots.is_empty() {
        return Ok(Haul::default());
    }
    let lock = message::Lock {
        owner: standing.owner.id.0,
        claimed_at_ms: ctx.env.now_ms(),
        is_waiting_if_suspect: true,
        is_awaited: are_awaited,
        ..message::Lock::default()
    };
    let paths: Vec<Path> = slots.iter().flat_map(|slot| [Some(slot.path.clone()), slot.body()]).flatten().collect();
    let mut change = transition::claim(source.queue(), &slots, &lock);
    change.settings = Some(rules.version);
    change.ops.extend(pass.as_ref().map(|pass| pass.op(slots.len())));
    if slots.iter().map(|slot| slot.label.weight()).sum::<usize>() <= READ_WITH_CLAIM_BYTES {
        change.then_read.clone_from(&paths);
    }
    // From before the claim is sent, so that any weaker proof of life is older than its commit.
    let _insistence = ctx.store.insist_on_quorum();
    let Applied { commit: token, read, .. } = match standing.owner.claim(change).outcome().await {
        Ok(applied) => applied,
        Err(Rejection::QueueGone) => return Err(source.destroyed()),
        // Only a fenced owner is left in doubt, and recovery releases whatever it locked.
        Err(Rejection::Failed(error)) if error.kind() != ErrorKind::OutcomeUnknown => return Err(error),
        Err(rejection) => {
            if matches!(rejection, Rejection::Conflict { .. }) {
                tracing::trace!("lost a race for locks");
            }
            source.count_claim(matches!(rejection, Rejection::Conflict { .. }));
            if matches!(rejection, Rejection::Outdated) || slots.iter().any(|slot| slot.label.exclusive.is_some()) {
                source.ask_for_restart();
            }
            return Ok(Haul { claims: Vec::new(), is_stale: true });
        }
    };
    source.inbox.locked(slots.len());
    let tenure = Arc::new(Tenure {
        since: Instant::now(),
        term: standing.term.clone(),
        destroyed: source.gone.clone(),
        rulebook: Some(source.rulebook.clone()),
    });
    let grant = Arc::new(Grant { source: source.clone(), standing, tenure, rules, token, lock, _insistence });
    let locks: Vec<HeldLock> = slots.iter().map(|slot| HeldLock::new(&grant, slot.clone())).collect();
    let mut nodes = match read.filter(|nodes| nodes.len() == paths.len()) {
        Some(nodes) => nodes.into_iter(),
        None => ctx.patiently(|| source.store().read_all(&paths, Freshness::Monotonic)).await?.into_iter(),
    };

    let claimed = slots.len();
    let mut haul = Haul { claims: Vec::with_capacity(slots.len()), is_stale: false };
    for (slot, mut lock) in slots.into_iter().zip(locks) {
        let node = nodes.next().flatten();
        let body = slot.label.has_body.then(|| nodes.next().flatten()).flatten();
        let Some(node) = node else {
            tracing::trace!("claimed a message that was gone");
            haul.is_stale = true;
            lock.give_up(None, Parting::by(Intent::GiveBack));
            continue;
        };
        match Stored::decode(slot, &node).and_then(|message| Ok((message.payload(body)?, message))) {
            // Giving it up is what makes it dead.
            Ok((payload, message)) if grant.rules.cancel_of(message.slot.name()).is_some() => {
                tracing::trace!("claimed a message that was cancelled");
                drop(Claim::new(lock, message, payload));
            }
            Ok((payload, message)) if source.selection.kinds.take(message.record.kind.as_deref()) => {
                if let Some(verdict) = why_dead(&message, &grant) {
                    Claim::new(lock, message, payload).bury(verdict);
                    continue;
                }
                haul.claims.push(Claim::new(lock, message, payload));
            }
            Ok(_) => lock.set_aside(),
            Err(error) => {
                tracing::warn!(queue = ?source.selection.name, %error, "leaving a message alone");
                lock.set_aside();
            }
        }
    }
    if let Some(pass) = pass.filter(|_| haul.claims.len() < claimed) {
        let _ = pass.refund(source.store(), token, haul.claims.len()).await;
    }
    source.count_claim(haul.is_stale);
    Ok(haul)
}

/// The others wait for the `wake` that comes with the end of each run.
async fn without_running_equals(source: &Source, mut slots: Vec<Slot>) -> Result<Vec<Slot>> {
    let run_locks: Vec<Path> = slots.iter().filter_map(Slot::run_lock).collect();
    let mut taken = source.store().read_all(&run_locks, Freshness::Monotonic).await?.into_iter();
    slots.retain(|slot| slot.label.exclusive.is_none() || taken.next().flatten().is_none());
    Ok(slots)
}

fn why_dead(message: &Stored, grant: &Grant) -> Option<Verdict> {
    if message.has_crashed_too_often(grant.rules.settings.max_crashes) {
        let reason = match message.record.crashes_running {
            1 => "its consumer crashed while running it".to_owned(),
            crashes => format!("its consumer crashed {crashes} times while running it"),
        };
        return Some(Verdict::Bury { reason });
    }
    message.record.has_expired(grant.lock.claimed_at_ms).then_some(Verdict::Expire)
}
