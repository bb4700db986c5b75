//! Bundles: publishes to one or more queues that commit in one transaction. Topics, transactions and moving in use them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use futures::future::try_join_all;
use tokio::time::Instant;

use super::admission::{self, Admission, IfUnsealed, Need, Room, Rooms};
use super::equals::{Contest, contest};
use super::receipt::Receipt;
use super::vetting::{needs_vetting, vet};
use crate::base::{Error, ErrorKind, MutexExt, Result};
use crate::catalog::bindings::MAX_BUNDLED_QUEUES;
use crate::catalog::queues;
use crate::commit::{Rejection, WriteOutcome, WriteRequest};
use crate::context::Context;
use crate::engine::Engine;
use crate::maintenance::{FollowUp, QueueContext};
use crate::message::transition::{self, Supersedes};
use crate::message::{Change, Draft, MessageId};
use crate::schema::{Name, QueueControl, QueueId, Serials};
use crate::store::{Op, Path};

/// Plans and commits bundles, and keeps a client's room in each queue from one bundle to the next.
#[derive(Default)]
pub(crate) struct Bundler {
    rooms: Mutex<Rooms>,
    serials: Mutex<Serials>,
}

/// The changes for one attempt at some publishes.
#[derive(Default)]
pub(crate) struct Bundle {
    changes: Vec<Change>,
    pending: PendingReceipts,
    /// The digests that the bundle names so far, each with the fate that a further equal message would have.
    digests: BTreeMap<Path, Fate>,
    /// The shards whose versions the bundle changes so far.
    shards: BTreeSet<Path>,
}

/// What is needed to turn the outcome of a bundle into receipts.
#[derive(Default)]
pub(crate) struct PendingReceipts {
    /// One fate for each publish.
    fates: Vec<Fate>,
    /// How many new messages each queue gets.
    counts: BTreeMap<Name, u64>,
    follow_ups: Vec<FollowUp>,
}

/// What becomes of one publish if the bundle commits. The bucket in a new message's id is not known until the commit.
#[derive(Clone, Copy)]
enum Fate {
    New(QueueId, MessageId),
    /// An equal message that comes earlier in the same bundle is stored instead.
    DuplicateOfNew(QueueId, MessageId),
    DuplicateOf(MessageId),
}

impl Bundler {
    /// Plans one attempt at `publishes`. `freed` is a digest that the same transaction gives up, so an equal message can
    /// take it.
    pub(crate) async fn plan(
        &self,
        engine: &Engine,
        publishes: &[(Name, Draft)],
        freed: Option<&Path>,
    ) -> Result<Bundle> {
        let ctx = &*engine.ctx;
        let queues = self.find_queues(ctx, publishes).await?;
        let publishes = vetted(ctx, publishes, &queues).await?;
        let contests =
            publishes.iter().map(|(name, draft)| contest_digest(engine.queue_ctx(queues[name]), draft, freed));
        let contests = try_join_all(contests).await?;
        let mut control = BTreeMap::new();
        for (name, need) in needs(ctx, &publishes, &contests).await? {
            let taken = self.take_room(ctx, name, queues[name], need).await;
            control.insert(name, taken.map_err(|error| error.during(format_args!("cannot publish to {name:?}")))?);
        }
        let mut bundle = Bundle::default();
        for ((name, draft), contest) in publishes.iter().zip(contests) {
            let publish = |old: Option<&Supersedes>| {
                let serial = self.serials.locked().next(&*ctx.env);
                let (change, id) = transition::publish(queues[name], draft, serial, ctx.env.now_ms(), old);
                (change.under(&control[name]), id)
            };
            let fate = bundle.push(queues[name], draft, contest, publish)?;
            *bundle.pending.counts.entry(name.clone()).or_default() += u64::from(matches!(fate, Fate::New(..)));
            bundle.pending.fates.push(fate);
        }
        Ok(bundle)
    }

    /// Finds the id of each queue, and creates the queues that do not exist.
    async fn find_queues<'a>(
        &self,
        ctx: &Context,
        publishes: &'a [(Name, Draft)],
    ) -> Result<BTreeMap<&'a Name, QueueId>> {
        let names = BTreeSet::from_iter(publishes.iter().map(|(name, _)| name));
        if names.len() > MAX_BUNDLED_QUEUES {
            let cause = format!("one transaction publishes to at most {MAX_BUNDLED_QUEUES} queues");
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        let queues = try_join_all(names.iter().map(|name| self.find_queue(ctx, name))).await?;
        Ok(names.into_iter().zip(queues).collect())
    }

    async fn find_queue(&self, ctx: &Context, name: &Name) -> Result<QueueId> {
        if let Some(room) = self.rooms.locked().get(name) {
            return Ok(room.queue);
        }
        ctx.retry_transient(|| queues::find_or_create(ctx, name)).await
    }

    /// Takes `need` from the queue's room, counting the queue if necessary. Returns the control under which the room was
    /// taken.
    async fn take_room(&self, ctx: &Context, name: &Name, queue: QueueId, need: Need) -> Result<QueueControl> {
        let take = |room: &mut Room| {
            (room.queue == queue && room.fits(need, Instant::now())).then(|| {
                room.take(need);
                room.control.clone()
            })
        };
        if let Some(control) = self.rooms.locked().get_mut(name).and_then(take) {
            return Ok(control);
        }
        // If the queue is gone, any control will do, because the lane rejects the bundle.
        let Admission::Granted(mut room) =
            admission::admit(ctx, queue, need, Need::default(), IfUnsealed::Repair(name)).await?
        else {
            return Ok(QueueControl::default());
        };
        let control = take(&mut room).unwrap_or_default();
        self.rooms.locked().insert(name.clone(), *room);
        Ok(control)
    }

    /// Whether all these queues are cached, so that planning a bundle for them would create no queue.
    pub(super) fn knows_all(&self, queues: &[Name]) -> bool {
        let rooms = self.rooms.locked();
        queues.iter().all(|queue| rooms.contains_key(queue))
    }

    /// Turns a bundle's outcome into receipts. Returns `None` if nothing was written and the bundle is worth planning
    /// again.
    pub(crate) fn conclude(
        &self,
        engine: &Engine,
        pending: PendingReceipts,
        outcome: WriteOutcome,
    ) -> Result<Option<Vec<Receipt>>> {
        pending.follow_ups.iter().for_each(|follow_up| engine.chores.follow_up(follow_up));
        let buckets = match outcome {
            Ok(applied) => applied.buckets,
            Err(Rejection::Failed(error)) => return Err(error),
            Err(Rejection::QueueGone | Rejection::Outdated) => {
                self.rooms.locked().clear();
                return Ok(None);
            }
            Err(Rejection::Conflict { .. } | Rejection::Fenced) => return Ok(None),
        };
        pending.counts.iter().for_each(|(name, &count)| engine.ctx.meters.of(name).published.increment(count));
        let receipt = |fate| match fate {
            Fate::New(queue, id) => Receipt::stored(buckets.complete_id(queue, id)),
            Fate::DuplicateOfNew(queue, id) => Receipt::duplicate_of(buckets.complete_id(queue, id)),
            Fate::DuplicateOf(id) => Receipt::duplicate_of(id),
        };
        Ok(Some(pending.fates.into_iter().map(receipt).collect()))
    }

    /// Makes one attempt, with `ops` in the same transaction.
    pub(crate) async fn commit(&self, engine: &Engine, bundle: Bundle, ops: Vec<Op>) -> Result<Option<Vec<Receipt>>> {
        let (request, pending) = bundle.into_request(ops);
        let outcome = engine.owner().await?.publish(request, None).answer(&engine.ctx).await;
        self.conclude(engine, pending, outcome)
    }
}

async fn contest_digest(queue_ctx: QueueContext<'_>, draft: &Draft, freed: Option<&Path>) -> Result<Contest> {
    let digest = draft.digest().map(|digest| queue_ctx.queue.digest(digest));
    let Some(path) = digest.filter(|path| Some(path) != freed) else { return Ok(Contest::Free) };
    queue_ctx.ctx.retry_transient(|| contest(queue_ctx, &path, draft.options.replaces)).await
}

/// The room that the publishes need in each queue. This also takes their share of the store's space. A duplicate needs
/// neither room nor space.
async fn needs<'a>(
    ctx: &Context,
    publishes: &'a [(Name, Draft)],
    contests: &[Contest],
) -> Result<BTreeMap<&'a Name, Need>> {
    let mut needs = BTreeMap::<&Name, Need>::new();
    for ((name, draft), contest) in publishes.iter().zip(contests) {
        let need = match contest {
            Contest::Duplicate(_) => continue,
            Contest::Won(old) => Need::of(draft).in_place_of(old),
            Contest::Free => Need::of(draft),
        };
        *needs.entry(name).or_default() += need;
        ctx.retry_transient(|| ctx.take_space_to_publish(draft.bytes())).await?;
    }
    Ok(needs)
}

async fn vetted(
    ctx: &Context,
    publishes: &[(Name, Draft)],
    queues: &BTreeMap<&Name, QueueId>,
) -> Result<Vec<(Name, Draft)>> {
    let mut publishes = publishes.to_vec();
    for (&name, &queue) in queues {
        let own = publishes.iter_mut().filter(|(to, draft)| to == name && needs_vetting(draft, true));
        let own: Vec<&mut Draft> = own.map(|(_, draft)| draft).collect();
        let drafts: Vec<&Draft> = own.iter().map(|draft| &**draft).collect();
        let vetted = ctx.retry_transient(|| vet(ctx, queue, &drafts)).await?;
        for (draft, vetted) in own.into_iter().zip(vetted) {
            *draft = vetted.map_err(|error| error.during(format_args!("cannot publish to {name:?}")))?;
        }
    }
    Ok(publishes)
}

impl Bundle {
    /// Adds one publish. `publish` builds the change, and is not called for a duplicate.
    fn push(
        &mut self,
        queue: QueueId,
        draft: &Draft,
        contest: Contest,
        publish: impl FnOnce(Option<&Supersedes>) -> (Change, MessageId),
    ) -> Result<Fate> {
        let digest = draft.digest().map(|digest| queue.digest(digest));
        let old = match (digest.as_ref().and_then(|digest| self.digests.get(digest)), contest) {
            (Some(_), _) if draft.options.replaces => {
                return Err(Error::invalid("a message cannot replace another message of the same transaction"));
            }
            (Some(&fate), _) => return Ok(fate),
            (None, Contest::Duplicate(equal)) => {
                // If the equal message starts or ends first, this message is needed after all. So the bundle checks that
                // the digest still exists.
                self.changes.push(Change::of_ops(queue, digest.clone().map(Op::exists)));
                self.digests.extend(digest.map(|digest| (digest, Fate::DuplicateOf(equal))));
                return Ok(Fate::DuplicateOf(equal));
            }
            (None, Contest::Won(old)) => Some(old),
            (None, Contest::Free) => None,
        };
        let (mut change, id) = publish(old.as_deref());
        if let Some(digest) = digest {
            // Taking over a digest changes its shard, and a transaction may name a node only once.
            if old.is_some() && !self.shards.insert(digest.parent()) {
                change.remove_op(&digest.parent());
            }
            self.digests.insert(digest, Fate::DuplicateOfNew(queue, id));
        }
        self.pending.follow_ups.push(FollowUp::of(&change));
        self.changes.push(change);
        Ok(Fate::New(queue, id))
    }

    pub(crate) fn has_duplicates(&self) -> bool {
        self.pending.fates.iter().any(|fate| !matches!(fate, Fate::New(..)))
    }

    /// Adds the ack of a message. Fails if the ack and a publish were planned under different versions of a queue's
    /// settings.
    pub(crate) fn add_ack(&mut self, mut ack: Change) -> Result<(), Rejection> {
        if !self.changes.iter().all(|publish| publish.agrees_with(&ack)) {
            return Err(Rejection::Outdated);
        }
        // A digest that the ack gives up goes straight to an equal message that is published in the same transaction.
        self.changes.iter_mut().for_each(|publish| publish.take_over_nodes_from(&mut ack));
        self.changes.push(ack);
        Ok(())
    }

    /// `ops` are steps that are in no queue.
    pub(crate) fn into_request(self, ops: Vec<Op>) -> (WriteRequest, PendingReceipts) {
        // The store may refuse a write to a user's key, which must not fail other requests.
        let has_users_keys = ops.iter().any(|op| op.path().outside_key().is_some());
        let request = WriteRequest::new(ops, self.changes);
        (if has_users_keys { request.alone() } else { request }, self.pending)
    }
}
