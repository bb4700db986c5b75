//! Keeps a client registered as an owner: from its first write, through lost sessions, and as a new owner after it is
//! fenced.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::lanes::{LANE_NODES, Owner};
use super::registration::{reassert, register};
use super::safe_period::SafePeriod;
use crate::base::{Error, Result};
use crate::context::{Context, LOOK_ANYWAY};
use crate::schema::{ConsumerRecord, OwnerId, OwnerRecord, QueueId};
use crate::store::{Freshness, Session, Target};

/// Handlers are stopped this long before anyone else may start them.
const STOP_MARGIN: Duration = Duration::from_millis(250);
/// The longest pause before an owner checks its own nodes again, as after a break in the connection.
const LONGEST_PAUSE: Duration = Duration::from_millis(750);
/// How many queues with no [`QueueRef`] the owner's record may list. Keeping them listed means that polling queues in turn
/// does not rewrite the record each time.
const MAX_IDLE_QUEUES: usize = 256;

/// A client's registration as an owner: its current owner, if it has one, and that owner's safe period.
pub(crate) struct Presence {
    pub(super) ctx: Arc<Context>,
    /// An id that stays the same for this client through all its owners.
    pub client: OwnerId,
    /// The total length of the paths of the client's [ephemeral nodes](super::ephemeral::EphemeralNode).
    pub(super) ephemeral_bytes: AtomicUsize,
    state: watch::Sender<PresenceState>,
}

#[derive(Default)]
struct PresenceState {
    is_wanted: bool,
    is_leaving: bool,
    /// How many [`QueueRef`]s each queue has.
    queue_refs: BTreeMap<QueueId, usize>,
    registrations: BTreeMap<u64, ConsumerRecord>,
    registrations_ever: u64,
    owner: Option<Arc<Owner>>,
    /// The queues that the stored record is sure to list.
    recorded: BTreeSet<QueueId>,
    /// The session that holds the owner's ephemeral node.
    epoch: Option<u64>,
    safe_period: Option<Arc<SafePeriod>>,
    /// Why registering was refused.
    refusal: Option<Error>,
}

/// An owner that may claim, with the safe period that its claims will rely on.
#[derive(Clone)]
pub(crate) struct ActiveOwner {
    pub owner: Arc<Owner>,
    pub safe_period: Arc<SafePeriod>,
}

/// A reference that keeps a queue in the owner's record, so that recovery looks for locks in that queue. Whatever has a
/// lock in the queue, or may take one, holds such a reference.
pub(crate) struct QueueRef {
    presence: Arc<Presence>,
    queue: QueueId,
}

/// A guard that keeps a [`ConsumerRecord`] in the owner's record.
pub(crate) struct ConsumerRegistration {
    presence: Arc<Presence>,
    pub registration: ConsumerRecord,
}

impl Presence {
    pub(crate) fn new(ctx: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            client: OwnerId::random(&*ctx.env),
            ctx,
            ephemeral_bytes: AtomicUsize::new(0),
            state: watch::Sender::default(),
        })
    }

    /// The owner, if one is registered just now.
    pub(crate) fn current(&self) -> Option<Arc<Owner>> {
        self.state.borrow().owner.clone().filter(|owner| !owner.is_fenced())
    }

    /// Returns the owner, and registers one first if there is none.
    pub(crate) async fn owner(&self) -> Result<Arc<Owner>> {
        self.until(|state| state.owner.clone().filter(|owner| !owner.is_fenced() && !state.is_leaving)).await
    }

    pub(crate) fn queue_ref(self: &Arc<Self>, queue: QueueId) -> QueueRef {
        self.state.send_modify(|state| *state.queue_refs.entry(queue).or_default() += 1);
        QueueRef { presence: self.clone(), queue }
    }

    pub(crate) fn registration(self: &Arc<Self>, queue: QueueId, kinds: Vec<u32>) -> ConsumerRegistration {
        let mut registration = ConsumerRecord { queue: queue.0, number: 0, kinds };
        self.state.send_modify(|state| {
            state.registrations_ever += 1;
            registration.number = state.registrations_ever;
            state.registrations.insert(registration.number, registration.clone());
        });
        ConsumerRegistration { presence: self.clone(), registration }
    }

    /// Completes once an owner is registered, but does not cause a registration. Returns `false` if the client leaves
    /// first.
    pub(crate) async fn is_registered(&self) -> bool {
        self.wait_for(|state| state.owner.is_some()).await
    }

    /// Whether this client still has the consumer with this number. The registration nodes in the store lag behind the
    /// answer.
    pub(crate) fn has_consumer(&self, number: u64) -> bool {
        self.state.borrow().registrations.contains_key(&number)
    }

    async fn until<T>(&self, ready: impl Fn(&PresenceState) -> Option<T>) -> Result<T> {
        if let Some(found) = ready(&self.state.borrow()) {
            return Ok(found);
        }
        let mut changes = self.state.subscribe();
        self.state.send_modify(|state| state.refusal = None);
        loop {
            let mut outcome = None;
            self.state.send_if_modified(|state| {
                let refusal = state.refusal.clone().or_else(|| state.is_leaving.then(Error::closed));
                outcome = ready(state).map(Ok).or(refusal.map(Err));
                outcome.is_none() && !std::mem::replace(&mut state.is_wanted, true)
            });
            match outcome {
                Some(outcome) => return outcome,
                None => drop(changes.changed().await),
            }
        }
    }

    /// Runs until [`leave`](Self::leave) is called. Cancelling `abort` stops the lanes at once, whatever they are doing.
    pub(crate) async fn run(&self, abort: &CancellationToken) {
        let owners = async {
            while self.wait_for(|state| state.is_wanted).await {
                match self.register(abort).await {
                    Ok((owner, record)) => self.serve(&owner, record).await,
                    Err(error) => {
                        self.state.send_modify(|state| (state.refusal, state.is_wanted) = (Some(error), false))
                    }
                }
            }
        };
        tokio::select! {
            biased;
            () = owners => {}
            () = self.keep_safe_period() => {}
            () = self.heed_rollbacks() => {}
        }
    }

    /// Ends the safe period and makes [`run`](Self::run) return.
    pub(crate) fn leave(&self) {
        self.state.send_modify(|state| {
            state.is_leaving = true;
            state.end_safe_period();
        });
    }

    /// Waits for the lanes to finish. Returns the owner to remove, and whether it may still hold locks.
    pub(crate) async fn drain(&self) -> Option<(OwnerId, bool)> {
        let owner = self.state.borrow().owner.clone()?;
        Some((owner.id, owner.drain().await))
    }

    /// Waits until `condition` holds. Returns `false` if the client is leaving.
    async fn wait_for(&self, condition: impl Fn(&PresenceState) -> bool) -> bool {
        let mut changes = self.state.subscribe();
        changes.wait_for(|state| state.is_leaving || condition(state)).await.is_ok_and(|state| !state.is_leaving)
    }

    /// Builds the record to store next. A queue that it leaves out stops counting as recorded at once, before the record
    /// is written.
    fn next_record(&self) -> OwnerRecord {
        let mut record = OwnerRecord {
            name: self.ctx.name.clone(),
            host: self.ctx.host.clone(),
            pid: std::process::id(),
            grace_ms: self.ctx.config.orphan_grace.as_millis() as u32,
            lane_count: LANE_NODES as u32,
            ..OwnerRecord::default()
        };
        self.state.send_modify(|state| {
            if state.recorded.len() > state.queue_refs.len() + MAX_IDLE_QUEUES {
                state.recorded.retain(|queue| state.queue_refs.contains_key(queue));
            }
            let queues: BTreeSet<_> = state.recorded.iter().chain(state.queue_refs.keys()).collect();
            record.queues = queues.into_iter().map(|queue| queue.0).collect();
            record.registrations = state.registrations.values().cloned().collect();
        });
        record
    }

    fn stored(&self, owner: &Arc<Owner>, record: &OwnerRecord, epoch: u64) {
        self.state.send_modify(|state| {
            state.owner = Some(owner.clone());
            state.recorded = record.queues.iter().copied().map(QueueId).collect();
            state.epoch = Some(epoch);
        });
    }

    pub(super) fn epoch(&self) -> u64 {
        self.ctx.store.session().borrow().epoch
    }

    async fn register(&self, abort: &CancellationToken) -> Result<(Arc<Owner>, OwnerRecord)> {
        let mut backoff = self.ctx.env.backoff();
        loop {
            let (epoch, id, record) = (self.epoch(), OwnerId::random(&*self.ctx.env), self.next_record());
            while self.epoch() == epoch {
                match register(&*self.ctx.store, id, &record).await {
                    Ok(versions) => {
                        tracing::debug!(owner = %id, "registered");
                        let owner = Arc::new(Owner::start(&self.ctx, id, &versions, abort));
                        self.stored(&owner, &record, epoch);
                        return Ok((owner, record));
                    }
                    Err(error) if error.is_transient() => backoff.wait().await,
                    Err(error) => return Err(error),
                }
            }
        }
    }

    /// Keeps the record and the ephemeral node up to date until the owner is fenced or the client leaves.
    async fn serve(&self, owner: &Arc<Owner>, mut record: OwnerRecord) {
        while !owner.is_fenced() {
            let is_outdated = |state: &PresenceState| {
                !state.registrations.values().eq(&record.registrations)
                    || state.queue_refs.keys().any(|q| !state.recorded.contains(q))
            };
            let (held_in, mut session) = (self.state.borrow().epoch, self.ctx.store.session());
            tokio::select! {
                biased;
                is_staying = self.wait_for(is_outdated) => if !is_staying { return },
                () = owner.fenced.cancelled() => break,
                _ = session.wait_for(|session| Some(session.epoch) != held_in) => {}
                () = self.disturbed(owner, record.revision) => {}
            }
            let mut backoff = self.ctx.env.backoff();
            while !owner.is_fenced() {
                let (epoch, next) = (self.epoch(), self.next_record());
                let reasserted = async {
                    match owner.rollback_detector.finds_rollback(&*self.ctx.store, owner.id, record.revision).await? {
                        true => Ok(None),
                        false => reassert(&*self.ctx.store, owner.id, &next).await,
                    }
                };
                match reasserted.await {
                    Ok(Some(revision)) => {
                        if Some(epoch) != held_in {
                            tracing::info!(owner = %owner.id, "reconnected within the orphan grace; this client keeps its claims");
                        }
                        record = OwnerRecord { revision, ..next };
                        self.stored(owner, &record, epoch);
                        break;
                    }
                    Ok(None) => owner.fenced.cancel(),
                    Err(_) => backoff.wait().await,
                }
            }
        }
        if owner.rollback_detector.has_found_rollback() {
            warn_of_rollback();
        } else {
            tracing::warn!(
                owner = %owner.id,
                "this client was given up for dead, or the store was restored from a backup; it has lost its claims, and starts afresh"
            );
        }
        self.start_afresh().await;
    }

    /// Gives up the owner and its session. After a rollback, the store may have ephemeral nodes of this session that the
    /// client removed long ago. Ending the session removes them, and whatever they kept alive is then recovered as after a
    /// crash.
    async fn start_afresh(&self) {
        self.state.send_modify(|state| {
            state.end_safe_period();
            state.recorded.clear();
            (state.owner, state.epoch, state.is_wanted) = (None, None, !state.registrations.is_empty());
        });
        sleep(STOP_MARGIN).await;
        let (epoch, mut session) = (self.epoch(), self.ctx.store.session());
        self.ctx.store.replace_session();
        tokio::select! {
            biased;
            _ = session.wait_for(|session| session.epoch != epoch) => {}
            _ = self.wait_for(|_| false) => {}
        }
    }

    /// Gives up the owner whenever the store's session reports a rollback.
    async fn heed_rollbacks(&self) {
        let (mut session, mut heeded) = (self.ctx.store.session(), 0);
        while let Ok(rollbacks) = session.wait_for(|session| session.rollbacks > heeded).await.map(|s| s.rollbacks) {
            heeded = rollbacks;
            match self.current() {
                Some(owner) => {
                    owner.rollback_detector.note_rollback();
                    owner.fenced.cancel();
                }
                None => warn_of_rollback(),
            }
        }
        std::future::pending().await
    }

    /// Completes when the owner's ephemeral node is gone, or the store has been rolled back. Either can happen while the
    /// session seems alive: etcd can revoke a lease and go on renewing it, and a backup holds sessions too.
    async fn disturbed(&self, owner: &Owner, revision: u64) {
        let (store, path) = (&*self.ctx.store, owner.id.alive(revision));
        // The pause comes first, so that a client that lives for one command is gone before this check costs it anything.
        let pause = (self.ctx.config.session_timeout / 8).min(LONGEST_PAUSE);
        loop {
            sleep(pause).await;
            // A client that only publishes has no claims to lose, and there may be thousands of such clients. So it sets
            // no watch, and checks seldom.
            let (news, patience) = if self.state.borrow().recorded.is_empty() {
                let link = store.session().borrow().link;
                (Session::link_changed(store.session(), link).boxed(), 8 * LOOK_ANYWAY)
            } else {
                let Ok(watch) = store.watch(Target::Node(path.clone())).await else { continue };
                (watch.map(drop).boxed(), LOOK_ANYWAY)
            };
            let (alive, rollback) = (
                store.read(&path, Freshness::Monotonic),
                owner.rollback_detector.finds_rollback(store, owner.id, revision),
            );
            match tokio::try_join!(biased; alive, rollback) {
                Ok((None, _) | (_, true)) => return,
                Ok(_) => drop(tokio::time::timeout(patience, news).await),
                Err(_) => {}
            }
        }
    }

    /// Extends the safe period with each proof that the ephemeral node's session is alive, and ends the period on time if
    /// no proof comes.
    async fn keep_safe_period(&self) {
        let (mut session, mut changes) = (self.ctx.store.session(), self.state.subscribe());
        loop {
            let (epoch, alive_until) = {
                let session = session.borrow_and_update();
                (session.epoch, session.alive_until)
            };
            let margin = STOP_MARGIN.min(self.ctx.config.session_timeout / 4);
            let safe_until = alive_until.map(|until| until + self.ctx.config.orphan_grace - margin);
            self.state
                .send_if_modified(|state| state.renew_safe_period(safe_until.filter(|_| state.epoch == Some(epoch))));
            let expiry = changes.borrow_and_update().safe_period.as_ref().map(|safe_period| safe_period.until());
            tokio::select! {
                biased;
                () = sleep_until(expiry.unwrap_or_else(Instant::now)), if expiry.is_some() => {}
                Ok(()) = session.changed() => {}
                _ = changes.changed() => {}
            }
        }
    }
}

fn warn_of_rollback() {
    tracing::warn!(
        "the store has been rolled back, as by a restore from a backup; this client stops its handlers and starts afresh"
    );
}

impl PresenceState {
    /// Returns whether a safe period began or ended.
    fn renew_safe_period(&mut self, proved: Option<Instant>) -> bool {
        let has_lapsed = self.safe_period.as_ref().is_some_and(|safe_period| !safe_period.holds());
        if has_lapsed {
            if !self.queue_refs.is_empty() {
                tracing::warn!("out of touch with the store for too long; stopping the handlers");
            }
            self.end_safe_period();
        }
        match (&self.safe_period, proved) {
            (Some(safe_period), Some(until)) => safe_period.set_until(until),
            (None, Some(until)) if until > Instant::now() && !self.is_leaving => {
                self.safe_period = Some(Arc::new(SafePeriod::new(until)));
                return true;
            }
            _ => {}
        }
        has_lapsed
    }

    fn end_safe_period(&mut self) {
        if let Some(safe_period) = self.safe_period.take() {
            safe_period.end();
        }
    }
}

impl QueueRef {
    /// Waits until the owner's record lists the queue, and the owner's session is known to be alive.
    pub(crate) async fn active_owner(&self) -> Result<ActiveOwner> {
        let ready = |state: &PresenceState| {
            let owner =
                state.owner.as_ref().filter(|owner| !owner.is_fenced() && state.recorded.contains(&self.queue))?;
            Some(ActiveOwner {
                owner: owner.clone(),
                safe_period: state.safe_period.clone().filter(|safe_period| safe_period.holds())?,
            })
        };
        self.presence.until(ready).await
    }
}

impl Drop for QueueRef {
    fn drop(&mut self) {
        self.presence.state.send_if_modified(|state| {
            state.queue_refs.entry(self.queue).and_modify(|count| *count -= 1);
            state.queue_refs.retain(|_, count| *count > 0);
            false
        });
    }
}

impl Drop for ConsumerRegistration {
    fn drop(&mut self) {
        self.presence.state.send_modify(|state| drop(state.registrations.remove(&self.registration.number)));
    }
}
