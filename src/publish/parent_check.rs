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

/// How many ids are looked up at once. Each id may need a read of an index node.
const IDS_AT_ONCE: usize = 2048;
/// Bounds on the search for what a mistyped id may have meant. People type only a few ids, and programs do not mistype.
const MOST_BUCKETS_SEARCHED: usize = 32;
const MOST_IDS_SEARCHED: usize = 16;

/// What is known of the parents of some children.
pub(crate) struct ParentCheck {
    tombstones: Tombstones,
    /// The parents that were looked for, and are not in the queue.
    absent: BTreeSet<Uid>,
    /// Ids that the queue did not issue.
    not_issued: HashSet<MessageId>,
}

impl ParentCheck {
    pub(crate) async fn of(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<Self> {
        let store = &*ctx.store;
        // This reads the latest state, because another client may have published a parent a moment ago.
        let tombstones = Tombstones::read(store, queue, ids, Freshness::Latest).await?;
        let open = open_buckets(ctx, queue, ids).await?;
        let checks_out = |id: MessageId| {
            id.was_issued_by(queue) && open.get(&id.origin.log).is_some_and(|&open| id.origin.bucket <= open)
        };
        let (mut doubtful, mut not_issued) = (Vec::new(), HashSet::new());
        for &id in ids {
            if checks_out(id) {
                // If the log has had only one bucket, the bucket cannot be mistyped, so the id's check covers the whole
                // id.
                doubtful.extend((open[&id.origin.log] > 0 || tombstones.forgotten_loss_of(id).is_some()).then_some(id));
            } else if !id.uid.was_issued_by(queue) {
                doubtful.push(id);
            } else if locate(store, queue, id).await?.is_none() {
                // The UID is one of this queue's, so the log or the bucket is mistyped.
                not_issued.insert(id);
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
        not_issued.extend(in_other_buckets(ctx, queue, &checked).await?);
        not_issued.extend(not_issued_among(ctx, queue, unchecked).await?);
        Ok(Self { tombstones, absent: absent.iter().map(|id| id.uid).collect(), not_issued })
    }

    pub(crate) fn losses_of(&self, parents: &[MessageId]) -> Result<Losses> {
        if let Some(id) = parents.iter().find(|id| self.not_issued.contains(id)) {
            return Err(Error::invalid(format_args!(
                "it cannot wait for {id}, which is not an id of this queue; is that mistyped, or from another queue?"
            )));
        }
        Ok(self.known_losses_of(parents))
    }

    /// The losses of an imported child, whose parents were in another queue. A parent that was not imported too counts as
    /// `loss`.
    pub(crate) fn losses_on_import(&self, parents: &[MessageId], loss: Loss, queue: QueueId) -> Losses {
        let is_missing =
            |id: &&MessageId| self.not_issued.contains(id) || self.absent.contains(&id.uid) && !id.was_issued_by(queue);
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

/// The number of the open bucket, for each log that `ids` name and that the queue has.
async fn open_buckets(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<BTreeMap<Log, u64>> {
    let logs = BTreeSet::from_iter(ids.iter().map(|id| id.origin.log));
    let paths: Vec<Path> = logs.iter().map(|&log| queue.log(log)).collect();
    let heads = paths.iter().zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?);
    let open =
        heads.map(|(path, head)| head.map(|head| codec::or_report(open_bucket(path, &head)).unwrap_or(u64::MAX)));
    Ok(logs.into_iter().zip(open).filter_map(|(log, open)| Some((log, open?))).collect())
}

/// Finds the ids with a mistyped bucket: their message is in a bucket whose number is one digit away from the bucket in
/// the id.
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
        let unmoved = listing.iter().filter_map(|child| Label::parse(&child.name)).filter(|label| label.moves == 0);
        found.extend(unmoved.filter_map(|label| wanted.get(&label.uid)).filter(|id| id.origin != place));
    }
    Ok(found)
}

/// Whether changing, adding or removing one digit turns `a` into `b`.
fn differ_in_one_digit(a: u64, b: u64) -> bool {
    let (short, long) = (a.min(b).to_string(), a.max(b).to_string());
    let without = |number: &str, place: usize| format!("{}{}", &number[..place], &number[place + 1..]);
    let is_difference =
        |place| without(&long, place) == if short.len() == long.len() { without(&short, place) } else { short.clone() };
    a != b && (0..long.len()).any(is_difference)
}

/// Whether the queue has a message whose UID is one digit away from the UID in `id`. In a run of unchecked UIDs such
/// neighbours are normal, and a later neighbour from the same run shows that `id` was really issued.
async fn is_typo_of_a_message(ctx: &Context, queue: QueueId, id: MessageId) -> Result<bool> {
    let near = Vec::from_iter(id.uid.near_misses().map(|uid| MessageId { uid, ..id }));
    let logs = logs_of(&*ctx.store, queue, &near).await?;
    let present = Vec::from_iter(near.iter().zip(logs).filter_map(|(near, log)| log.map(|_| near.uid)));
    Ok(!present.is_empty() && !present.iter().any(|uid| uid.unchecked_run() == id.uid.unchecked_run() && *uid > id.uid))
}

/// Picks the ids to refuse among `ids`, which fail the queue's check and name no message in the queue.
///
/// Such an id may still belong to a completed message. It is accepted if it has the check of a queue whose export was
/// imported into this queue. If this queue has had unchecked ids, only an id that is plainly wrong is refused.
async fn not_issued_among(ctx: &Context, queue: QueueId, mut ids: Vec<MessageId>) -> Result<Vec<MessageId>> {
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
    let mut not_issued = Vec::new();
    // In a long run of unchecked ids, some would look wrong by chance.
    for (index, &id) in ids.iter().filter(|id| runs[&id.uid.unchecked_run()].len() == 1).enumerate() {
        if sources.iter().chain([&queue]).any(|&issuer| id.is_mistyped_from(issuer))
            || others.iter().any(|&(_, other)| id.was_issued_by(other))
            || index < MOST_IDS_SEARCHED && is_typo_of_a_message(ctx, queue, id).await?
        {
            not_issued.push(id);
        }
    }
    Ok(not_issued)
}
