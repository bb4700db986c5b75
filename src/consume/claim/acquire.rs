//! Takes the locks of some messages in one transaction, reads the messages, and sorts out which of them to deliver.

use std::sync::Arc;

use tokio::time::Instant;

use super::grant::{ClaimCounter, ClaimValidity, Grant};
use super::handle::ClaimGuard;
use crate::base::{ErrorKind, MutexExt, Result};
use crate::commit::{Applied, Rejection, WriteRequest};
use crate::consume::gate::Permit;
use crate::consume::source::Source;
use crate::message::transition::{self, Verdict};
use crate::message::{Address, LockRecord, Stored};
use crate::owner::ActiveOwner;
use crate::schema::QueueControl;
use crate::store::{Freshness, Node, Path};

/// Reading within the claim's transaction saves a round trip, but on etcd it holds up all other writes meanwhile.
const READ_WITH_CLAIM_BYTES: usize = 64 * 1024;

/// One attempt at claiming some messages of one bucket.
pub(crate) struct ClaimAttempt {
    pub source: Arc<Source>,
    pub counter: Arc<dyn ClaimCounter>,
    pub active_owner: ActiveOwner,
    pub control: Arc<QueueControl>,
    /// Needed if the queue has a `max_running` or a `rate`.
    pub permit: Option<Permit>,
    pub addresses: Vec<Address>,
    /// Whether the consumer is waiting for all these messages, so that none of them is a prefetch.
    pub are_awaited: bool,
}

/// The result of a [`ClaimAttempt`].
#[derive(Default)]
pub(crate) struct Acquired {
    pub claims: Vec<ClaimGuard>,
    /// Whether the listing was out of date, so that the bucket must be listed again.
    pub is_stale: bool,
}

impl ClaimAttempt {
    /// Locks the messages and then reads them. Reading after locking proves that the messages are still there.
    pub(crate) async fn run(mut self) -> Result<Acquired> {
        self.leave_out_running_equals().await?;
        if self.addresses.is_empty() {
            return Ok(Acquired::default());
        }
        let paths = Vec::from_iter(
            self.addresses.iter().flat_map(|address| [Some(address.path.clone()), address.body()]).flatten(),
        );
        let Some((grant, read)) = self.lock(&paths).await? else {
            return Ok(Acquired { claims: Vec::new(), is_stale: true });
        };
        let nodes = self.read(&grant, &paths, read).await?;
        let (locked, acquired) = (self.addresses.len(), sort_out(&grant, std::mem::take(&mut self.addresses), nodes));
        if let Some(permit) = self.permit.take().filter(|_| acquired.claims.len() < locked) {
            let _ = permit.refund(self.source.store(), grant.token, acquired.claims.len()).await;
        }
        self.count_attempt(acquired.is_stale);
        Ok(acquired)
    }

    /// Leaves out each message whose run lock an equal message holds. The end of the equal's run touches `wake`, so the
    /// feed finds the message again then.
    async fn leave_out_running_equals(&mut self) -> Result<()> {
        let run_locks: Vec<Path> = self.addresses.iter().filter_map(Address::run_lock).collect();
        let mut taken = self.source.store().read_all(&run_locks, Freshness::Monotonic).await?.into_iter();
        self.addresses.retain(|address| address.label.exclusive.is_none() || taken.next().flatten().is_none());
        Ok(())
    }

    /// Creates the locks. If the messages are small, the same request reads `paths`. Returns `None` if the store refused
    /// the locks.
    async fn lock(&self, paths: &[Path]) -> Result<Option<(Arc<Grant>, Option<Vec<Option<Node>>>)>> {
        let (Self { source, active_owner, control, addresses, .. }, ctx) = (self, &self.source.engine.ctx);
        let lock = LockRecord {
            owner: active_owner.owner.id.0,
            claimed_at_ms: ctx.env.now_ms(),
            is_waiting_if_suspect: true,
            is_awaited: self.are_awaited,
            ..LockRecord::default()
        };
        let mut change = transition::claim(source.queue(), addresses, &lock).under(control);
        change.extend(self.permit.as_ref().map(|permit| permit.op(addresses.len())));
        let is_small = addresses.iter().map(|address| address.label.weight()).sum::<usize>() <= READ_WITH_CLAIM_BYTES;
        let request = WriteRequest::from(change).then_reading(if is_small { paths.to_vec() } else { Vec::new() });

        // This starts before the claim is sent, so that any proof of life that no quorum has seen is older than the
        // claim's commit.
        let _quorum_proofs = ctx.store.require_quorum_proofs();
        let Applied { commit: token, read, .. } = match active_owner.owner.claim(request).outcome().await {
            Ok(applied) => applied,
            Err(rejection) => return self.refused(rejection).map(|()| None),
        };
        self.counter.locked(addresses.len());
        let validity = Arc::new(ClaimValidity {
            since: Instant::now(),
            safe_period: active_owner.safe_period.clone(),
            destroyed: source.gone.clone(),
            control_cache: Some(source.control_cache.clone()),
        });
        let (source, counter, owner, control) =
            (source.clone(), self.counter.clone(), active_owner.owner.clone(), control.clone());
        Ok(Some((Arc::new(Grant { source, counter, owner, validity, control, token, lock, _quorum_proofs }), read)))
    }

    /// Handles a rejected claim. Fails if another attempt would not help.
    fn refused(&self, rejection: Rejection) -> Result<()> {
        let has_lost_race = matches!(rejection, Rejection::Conflict { .. });
        match rejection {
            Rejection::QueueGone => return Err(self.source.destroyed()),
            // Only a fenced owner is left in doubt, and recovery releases whatever that owner locked.
            Rejection::Failed(error) if error.kind() != ErrorKind::OutcomeUnknown => return Err(error),
            Rejection::Conflict { .. } => tracing::trace!("lost a race for locks"),
            Rejection::Outdated => self.source.ask_for_restart(),
            Rejection::Failed(_) | Rejection::Fenced => {}
        }
        if self.addresses.iter().any(|address| address.label.exclusive.is_some()) {
            self.source.ask_for_restart();
        }
        self.count_attempt(has_lost_race);
        Ok(())
    }

    /// Reads `paths`, unless the claim's transaction has already `read` them. Releases the locks if the read fails.
    async fn read(
        &self,
        grant: &Arc<Grant>,
        paths: &[Path],
        read: Option<Vec<Option<Node>>>,
    ) -> Result<Vec<Option<Node>>> {
        if let Some(nodes) = read.filter(|nodes| nodes.len() == paths.len()) {
            return Ok(nodes);
        }
        let ctx = &self.source.engine.ctx;
        let nodes = ctx.retry_transient(|| ctx.store.read_all(paths, Freshness::Monotonic)).await;
        nodes.inspect_err(|_| {
            self.addresses.iter().for_each(|address| grant.give_back(address.clone(), transition::release))
        })
    }

    fn count_attempt(&self, has_lost_race: bool) {
        self.counter.attempted(has_lost_race);
        self.source.meters.lost_races.increment(has_lost_race.into());
    }
}

/// Turns locked messages into claims, and gives back the other locks. `nodes` has each message's own node, followed by its
/// body if it has one.
fn sort_out(grant: &Arc<Grant>, addresses: Vec<Address>, nodes: Vec<Option<Node>>) -> Acquired {
    let (mut acquired, mut nodes) =
        (Acquired { claims: Vec::with_capacity(addresses.len()), is_stale: false }, nodes.into_iter());
    for address in addresses {
        let node = nodes.next().flatten();
        let body = address.label.has_body.then(|| nodes.next().flatten()).flatten();
        match node {
            Some(node) => acquired.claims.extend(to_deliver(grant, address, &node, body)),
            None => {
                tracing::trace!("claimed a message that was gone");
                acquired.is_stale = true;
                grant.give_back(address, transition::unlock);
            }
        }
    }
    acquired
}

/// Makes the claim on a message. Returns `None`, and gives the lock up, if this consumer must not run the message.
fn to_deliver(grant: &Arc<Grant>, address: Address, node: &Node, body: Option<Node>) -> Option<ClaimGuard> {
    let selection = &grant.source.selection;
    match Stored::decode(address.clone(), node).and_then(|message| Ok((message.payload(body)?, message))) {
        Ok((payload, message)) if grant.control.cancel_of(address.name()).is_some() => {
            tracing::trace!("claimed a message that was cancelled");
            // The cancel overrides the verdict, and so makes the message dead.
            ClaimGuard::new(grant, message, payload).settle_unused(Verdict::Release);
            return None;
        }
        Ok((payload, message)) if selection.kinds.take(message.record.kind.as_deref()) => {
            let guard = ClaimGuard::new(grant, message, payload);
            let Some(verdict) = why_dead(&guard.message, grant) else { return Some(guard) };
            guard.settle_unused(verdict);
            return None;
        }
        Ok(_) => {}
        Err(error) => tracing::warn!(queue = ?selection.name, %error, "cannot read a message; leaving it in the queue"),
    }
    // The message stays for a consumer that can read it, or that takes its kind.
    selection.set_aside.locked().insert(address.label.uid);
    grant.give_back(address, transition::release);
    None
}

fn why_dead(message: &Stored, grant: &Grant) -> Option<Verdict> {
    if message.has_crashed_too_often(grant.control.settings.max_crashes) {
        let reason = match message.record.crashes_running {
            1 => "its consumer crashed while running it".to_owned(),
            crashes => format!("its consumer crashed {crashes} times while running it"),
        };
        return Some(Verdict::Bury { reason });
    }
    message.record.has_expired(grant.lock.claimed_at_ms).then_some(Verdict::Expire)
}
