//! Checking a child's parents before the child is published: that the queue issued their ids, and whether any has
//! been lost already.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::base::{Error, Result};
use crate::catalog::queues;
use crate::context::Context;
use crate::counts::QueueCounts;
use crate::log::{buckets, open_bucket};
use crate::lookup::{Tombstones, locate, logs_of};
use crate::message::parents::Losses;
use crate::message::tombstone::Loss;
use crate::message::{Label, MessageId};
use crate::schema::layout::{Log, Place};
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Path};

/// Each may be a read of an index node.
const IDS_AT_ONCE: usize = 2048;
/// Bounds on looking for what a mistyped id may have meant. People type a few ids, and programs do not mistype.
const MOST_BUCKETS_SEARCHED: usize = 32;
const MOST_IDS_SEARCHED: usize = 16;

/// What is known of the parents of some children.
pub(crate) struct ParentCheck {
    tombstones: Tombstones,
    /// The parents that were looked for, and are not in the queue.
    absent: BTreeSet<Uid>,
    /// Ids that the queue did not issue.
    strangers: HashSet<MessageId>,
}

impl ParentCheck {
    pub(crate) async fn of(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<Self> {
        let store = &*ctx.store;
        // The latest, because another client may have published a parent a moment ago.
        let tombstones = Tombstones::read(store, queue, ids, Freshness::Latest).await?;
        let open = open_buckets(ctx, queue, ids).await?;
        let checks_out = |id: MessageId| {
            id.was_issued_by(queue) && open.get(&id.origin.log).is_some_and(|&open| id.origin.bucket <= open)
        };
        let (mut doubtful, mut strangers) = (Vec::new(), HashSet::new());
        for &id in ids {
            if checks_out(id) {
                // In a log that has had only one bucket, the check covers the whole id.
                doubtful.extend((open[&id.origin.log] > 0 || tombstones.forgotten_loss_of(id).is_some()).then_some(id));
            } else if !id.uid.was_issued_by(queue) {
                doubtful.push(id);
            } else if locate(store, queue, id).await?.is_none() {
                // The uid is one of this queue's, so the log or the bucket is mistyped.
                strangers.insert(id);
            }
        }
        let mut absent = Vec::new();
        for ids in doubtful.chunks(IDS_AT_ONCE) {
            absent.extend(
                ids.iter().zip(logs_of(store, queue, ids).await?).filter_map(|(&id, log)| log.is_none().then_some(id)),
            );
        }
        let unproven = absent.iter().copied().filter(|&id| tombstones.loss_of(id).is_none());
        let (checked, unchecked): (Vec<_>, _) = unproven.partition(|&id| checks_out(id));
        strangers.extend(in_other_buckets(ctx, queue, &checked).await?);
        strangers.extend(strangers_among(ctx, queue, unchecked).await?);
        Ok(Self { tombstones, absent: absent.iter().map(|id| id.uid).collect(), strangers })
    }

    pub(crate) fn losses_of(&self, parents: &[MessageId]) -> Result<Losses> {
        if let Some(id) = parents.iter().find(|id| self.strangers.contains(id)) {
            return Err(Error::invalid(format_args!(
                "it cannot wait for {id}, which is not an id of this queue; is that mistyped, or from another queue?"
            )));
        }
        Ok(self.known_losses_of(parents))
    }

    /// For an imported child, whose parents were elsewhere. One that has not come along is a `loss`.
    pub(crate) fn losses_on_import(&self, parents: &[MessageId], loss: Loss, queue: QueueId) -> Losses {
        let is_missing =
            |id: &&MessageId| self.strangers.contains(id) || self.absent.contains(&id.uid) && !id.was_issued_by(queue);
        let mut losses = self.known_losses_of(parents);
        parents.iter().find(is_missing).into_iter().for_each(|&id| losses.note(id, loss));
        losses
    }

    fn known_losses_of(&self, parents: &[MessageId]) -> Losses {
        let mut losses = self.tombstones.add_to(Losses::default(), parents);
        for &id in parents.iter().filter(|id| self.absent.contains(&id.uid)) {
            self.tombstones.forgotten_loss_of(id).into_iter().for_each(|loss| losses.note(id, loss));
        }
        losses
    }
}

/// For each log that the ids name and the queue has.
async fn open_buckets(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<BTreeMap<Log, u64>> {
    let logs = BTreeSet::from_iter(ids.iter().map(|id| id.origin.log));
    let paths: Vec<Path> = logs.iter().map(|&log| queue.log(log)).collect();
    let heads = paths.iter().zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?);
    let open =
        heads.map(|(path, head)| head.map(|head| codec::or_report(open_bucket(path, &head)).unwrap_or(u64::MAX)));
    Ok(logs.into_iter().zip(open).filter_map(|(log, open)| Some((log, open?))).collect())
}

/// Those of `ids` whose message is in a bucket whose number is one digit from the one that they name.
async fn in_other_buckets(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<Vec<MessageId>> {
    let (named, mut near) = (BTreeSet::from_iter(ids.iter().map(|id| id.origin)), Vec::new());
    for log in BTreeSet::from_iter(named.iter().map(|place| place.log)) {
        let is_near =
            |bucket: &u64| named.iter().any(|place| place.log == log && differ_in_one_digit(place.bucket, *bucket));
        near.extend(
            buckets(&*ctx.store, queue, log).await?.into_iter().filter(is_near).map(|bucket| Place { log, bucket }),
        );
    }
    let (wanted, mut found) = (BTreeMap::from_iter(ids.iter().map(|id| (id.uid, *id))), Vec::new());
    for place in near.into_iter().take(MOST_BUCKETS_SEARCHED) {
        let listing = ctx.store.list(&queue.bucket(place).messages, Freshness::Monotonic).await?;
        let natives = listing.iter().filter_map(|child| Label::parse(&child.name)).filter(|label| label.moves == 0);
        found.extend(natives.filter_map(|label| wanted.get(&label.uid)).filter(|id| id.origin != place));
    }
    Ok(found)
}

/// By one that is changed, added or left out.
fn differ_in_one_digit(a: u64, b: u64) -> bool {
    let (short, long) = (a.min(b).to_string(), a.max(b).to_string());
    let without = |number: &str, place: usize| format!("{}{}", &number[..place], &number[place + 1..]);
    let is_difference =
        |place| without(&long, place) == if short.len() == long.len() { without(&short, place) } else { short.clone() };
    a != b && (0..long.len()).any(is_difference)
}

/// Whether the queue has a message whose uid is one digit from that of `id`. In an unchecked run such neighbours are natural,
/// and a later one shows that `id` was issued.
async fn is_typo_of_a_message(ctx: &Context, queue: QueueId, id: MessageId) -> Result<bool> {
    let near = Vec::from_iter(id.uid.near_misses().map(|uid| MessageId { uid, ..id }));
    let logs = logs_of(&*ctx.store, queue, &near).await?;
    let present = Vec::from_iter(near.iter().zip(logs).filter_map(|(near, log)| log.map(|_| near.uid)));
    Ok(!present.is_empty() && !present.iter().any(|uid| uid.unchecked_run() == id.uid.unchecked_run() && *uid > id.uid))
}

/// `ids` fail the queue's check and are not in it. They may be of messages that have completed, if they have the check of a
/// queue whose export it has imported, or if it has had messages with no check. Then only an id that is plainly wrong is refused.
async fn strangers_among(ctx: &Context, queue: QueueId, mut ids: Vec<MessageId>) -> Result<Vec<MessageId>> {
    if ids.is_empty() {
        return Ok(ids);
    }
    let listing = ctx.store.list(&queue.totals(), Freshness::Monotonic).await?;
    let sources = Vec::from_iter(listing.iter().filter_map(|child| QueueId::parse_import_source(&child.name)));
    ids.retain(|id| !sources.iter().any(|&source| id.was_issued_by(source)));
    if ids.is_empty()
        || QueueCounts::take(ctx, queue).await?.is_none_or(|queue_counts| !queue_counts.tally.has_unchecked_ids())
    {
        return Ok(ids);
    }
    let others = queues::all(ctx).await?;
    let mut runs = BTreeMap::<_, BTreeSet<Uid>>::new();
    ids.iter().for_each(|id| _ = runs.entry(id.uid.unchecked_run()).or_default().insert(id.uid));
    let mut strangers = Vec::new();
    // In a long run of unchecked ids, some would look wrong by chance.
    for (index, &id) in ids.iter().filter(|id| runs[&id.uid.unchecked_run()].len() == 1).enumerate() {
        if sources.iter().chain([&queue]).any(|&issuer| id.is_mistyped_from(issuer))
            || others.iter().any(|&(_, other)| id.was_issued_by(other))
            || index < MOST_IDS_SEARCHED && is_typo_of_a_message(ctx, queue, id).await?
        {
            strangers.push(id);
        }
    }
    Ok(strangers)
}
