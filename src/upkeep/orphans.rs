//! Watches the owners: waits out the grace of those that have lost their session, and then recovers their messages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Setbacks;
use super::recovery::{Locks, dissolve};
use crate::codec;
use crate::context::{Context, LOOK_ANYWAY};
use crate::error::Result;
use crate::layout;
use crate::owner::{GraceTimer, OwnerRecord, Seat, read_records};
use crate::store::{Child, Freshness, Path, Store, Target, Version};
use crate::token::OwnerId;

/// How long a recovery may pause before another observer takes it over.
const TAKE_OVER_AFTER: Duration = Duration::from_secs(1);
const RECORDS_AT_ONCE: usize = 256;

/// The seats of all owners that are alive, in an order that every observer agrees on.
pub(crate) type Roster = Arc<Vec<(OwnerId, Seat)>>;

/// An owner at one revision of its record. A record that changes is a new suspect, or none.
type SuspectKey = (OwnerId, u64);

/// An owner that had a record and no ephemeral node in one snapshot.
struct Suspect {
    owner: OwnerId,
    record: OwnerRecord,
    version: Version,
}

/// Observes for as long as it is held. The consumers of one client share one.
pub(crate) struct Observer {
    /// `None` until the first look.
    pub roster: watch::Receiver<Option<Roster>>,
    _task: AbortOnDropHandle<Option<()>>,
}

impl Observer {
    pub(crate) fn start(ctx: Arc<Context>, stop: CancellationToken) -> Self {
        let (sender, roster) = watch::channel(None);
        let task =
            Task { ctx, timer: GraceTimer::new(), suspects: BTreeMap::new(), alive: BTreeMap::new(), roster: sender };
        Self { roster, _task: AbortOnDropHandle::new(tokio::spawn(stop.run_until_cancelled_owned(task.run()))) }
    }
}

/// Recovery for consumers that do not live as long as a grace: stamps each suspect, and recovers those that an
/// earlier look stamped long enough ago.
pub(crate) async fn recover_stamped(ctx: &Context) -> Result<()> {
    for suspect in look(&*ctx.store).await?.1 {
        suspect.recover_if_stamped(ctx).await?;
    }
    Ok(())
}

/// The owners that are alive, with their revisions, and the suspects.
async fn look(store: &(dyn Store + 'static)) -> Result<(BTreeMap<OwnerId, u64>, Vec<Suspect>)> {
    let living = |listing: &[Child]| -> BTreeMap<OwnerId, u64> {
        codec::parse_names(&layout::alive(), listing, OwnerId::parse_alive).into_iter().collect()
    };
    let ([], [owners, alive]) = store.view([], [layout::owners(), layout::alive()], Freshness::Monotonic).await?;
    let alive = living(&alive);
    let absent =
        codec::parse_names(&layout::owners(), &owners, OwnerId::parse).into_iter().filter(|id| !alive.contains_key(id));
    // More would overflow the timer at every look, and then none would ever be recovered.
    let absent: Vec<OwnerId> = absent.take(GraceTimer::<SuspectKey>::CAPACITY).collect();
    let mut suspects = Vec::new();
    for owners in absent.chunks(RECORDS_AT_ONCE) {
        let paths: Vec<Path> = owners.iter().map(|owner| owner.record()).collect();
        // In one snapshot: the version that recovery will depend on must be one at which the owner was absent.
        let snapshot = store.snapshot(&paths, &[layout::alive()], Freshness::Monotonic).await?;
        let returned = living(&snapshot.dirs.concat());
        for ((&owner, path), node) in owners.iter().zip(&paths).zip(snapshot.nodes) {
            let Some(node) = node.filter(|_| !returned.contains_key(&owner)) else { continue };
            let record = codec::or_report(codec::decode(path, &node)).filter(|record: &OwnerRecord| !record.is_husk());
            suspects.extend(record.map(|record| Suspect { owner, record, version: node.version }));
        }
    }
    Ok((alive, suspects))
}

impl Suspect {
    fn key(&self) -> SuspectKey {
        (self.owner, self.record.revision)
    }

    fn wait(&self) -> Duration {
        if self.record.is_fenced { TAKE_OVER_AFTER } else { self.record.grace() }
    }

    async fn stamp(&self, store: &(dyn Store + 'static)) -> Result<bool> {
        if self.record.is_fenced || self.record.grace().is_zero() {
            return Ok(true);
        }
        store.stamp(&self.owner.stamp(self.record.revision), self.record.grace()).await
    }

    async fn recover_if_stamped(&self, ctx: &Context) -> Result<()> {
        if !self.stamp(&*ctx.store).await? {
            return Ok(());
        }
        tracing::debug!(owner = %self.owner, "an owner's stamp is older than its grace");
        self.recover(ctx).await
    }

    async fn recover(&self, ctx: &Context) -> Result<()> {
        let OwnerRecord { name, host, pid, .. } = &self.record;
        match dissolve(&*ctx.store, self.owner, Some(self.version), Locks::Crashed).await? {
            None => tracing::debug!(owner = %self.owner, "a recovery was overtaken"),
            Some(0) => tracing::info!(owner = %self.owner, ?name, ?host, pid, "removed an owner that is gone"),
            Some(messages) => {
                ctx.meters.recovered.increment(messages as u64);
                tracing::warn!(owner = %self.owner, ?name, ?host, pid, messages, "recovered the messages of a dead owner");
            }
        }
        Ok(())
    }
}

struct Task {
    ctx: Arc<Context>,
    timer: GraceTimer<SuspectKey>,
    suspects: BTreeMap<SuspectKey, Suspect>,
    alive: BTreeMap<OwnerId, OwnerRecord>,
    roster: watch::Sender<Option<Roster>>,
}

impl Task {
    async fn run(mut self) {
        // Stamps count only at the start. After an outage they would deny everyone the time to return.
        if let Err(error) = recover_stamped(&self.ctx).await {
            tracing::debug!(%error, "could not look for stamped owners");
        }
        let (mut link, ctx) = (self.link(), self.ctx.clone());
        let mut setbacks = Setbacks::new(&ctx, "look for dead workers", None);
        loop {
            let observed = self.observe(&mut link).await;
            if observed.is_err() && self.roster.borrow().is_none() {
                self.roster.send_replace(Some(Roster::default()));
            }
            setbacks.note(observed).await;
        }
    }

    fn link(&self) -> u64 {
        self.ctx.store.session().borrow().link
    }

    /// Looks, acts on what is due, and waits for the next reason to look.
    async fn observe(&mut self, link: &mut u64) -> Result<()> {
        let store = self.ctx.store.clone();
        let changed = store.watch(Target::Children(layout::alive())).await?;
        let (alive, suspects) = look(&*store).await?;
        self.update_roster(alive).await?;

        // What kept this client from the store may have kept the suspects from it too.
        let has_reconnected = std::mem::replace(link, self.link()) != *link;
        let earlier = std::mem::replace(&mut self.suspects, suspects.into_iter().map(|s| (s.key(), s)).collect());
        for key in earlier.keys().filter(|key| has_reconnected || !self.suspects.contains_key(key)) {
            self.timer.forget(key);
        }
        for (&key, suspect) in &self.suspects {
            if self.timer.is_waiting(key, suspect.wait(), Instant::now()) && !earlier.contains_key(&key) {
                tracing::debug!(owner = %suspect.owner, grace = ?suspect.wait(), "an owner has lost its session");
                suspect.stamp(&*store).await?;
            }
        }
        let over = self.timer.take_over(Instant::now());
        for suspect in over.iter().filter_map(|key| self.suspects.get(key)) {
            if let Err(error) = suspect.recover(&self.ctx).await {
                tracing::warn!(%error, owner = %suspect.owner, "could not recover an owner; trying again");
                self.timer.is_waiting(suspect.key(), TAKE_OVER_AFTER, Instant::now());
            }
        }
        if over.is_empty() {
            let wait = self.timer.time_to_next(Instant::now()).map_or(LOOK_ANYWAY, |next| next.min(LOOK_ANYWAY));
            let _ = timeout(wait, changed).await;
        }
        Ok(())
    }

    /// An ephemeral node's name has its record's revision, so only records that changed are read.
    async fn update_roster(&mut self, alive: BTreeMap<OwnerId, u64>) -> Result<()> {
        self.alive.retain(|owner, record| alive.get(owner).is_some_and(|&revision| revision <= record.revision));
        let unread: BTreeSet<OwnerId> = alive.into_keys().filter(|owner| !self.alive.contains_key(owner)).collect();
        self.alive.extend(read_records(&*self.ctx.store, &Vec::from_iter(unread)).await?);
        let seats =
            self.alive.iter().flat_map(|(&owner, record)| record.seats.iter().map(move |seat| (owner, seat.clone())));
        let seats = Some(Arc::new(seats.collect()));
        self.roster.send_if_modified(|roster| std::mem::replace(roster, seats.clone()) != seats);
        Ok(())
    }
}
