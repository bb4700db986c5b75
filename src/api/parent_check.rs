//! Checking a child's parents before the child is published: that the queue issued their ids, and whether any has
//! been lost already.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::catalog;
use crate::codec;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::layout::Log;
use crate::log::open_bucket;
use crate::lookup::{locate, logs_of};
use crate::message::MessageId;
use crate::message::parents::Losses;
use crate::message::tombstone::Loss;
use crate::owner::Census;
use crate::store::{Freshness, Path};
use crate::token::{Generation, Uid};
use crate::tombstones::Tombstones;

/// Each may be a read of an index node.
const IDS_AT_ONCE: usize = 2048;

/// What is known of the parents of some children.
pub(super) struct ParentCheck {
    tombstones: Tombstones,
    /// The parents that were looked for, and are not in the queue.
    absent: BTreeSet<Uid>,
    /// Ids that the queue did not issue.
    strangers: HashSet<MessageId>,
}

impl ParentCheck {
    /// An id that checks out needs no looking for, so the usual cost is two small reads however many there are.
    pub(super) async fn of(ctx: &Context, queue: Generation, ids: &[MessageId]) -> Result<Self> {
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
                doubtful.extend(tombstones.forgotten_loss_of(id).map(|_| id));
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
        let is_unproven = |id: &MessageId| !checks_out(*id) && tombstones.loss_of(*id).is_none();
        strangers.extend(strangers_among(ctx, queue, absent.iter().copied().filter(is_unproven).collect()).await?);
        Ok(Self { tombstones, absent: absent.iter().map(|id| id.uid).collect(), strangers })
    }

    pub(super) fn losses_of(&self, parents: &[MessageId]) -> Result<Losses> {
        if let Some(id) = parents.iter().find(|id| self.strangers.contains(id)) {
            return Err(Error::invalid(format_args!(
                "it cannot wait for {id}, which is not an id of this queue; is that mistyped, or from another queue?"
            )));
        }
        Ok(self.known_losses_of(parents))
    }

    /// For an imported child, whose parents were elsewhere. One that has not come along may never have run.
    pub(super) fn losses_on_import(&self, queue: Generation, parents: &[MessageId]) -> Losses {
        let is_missing =
            |id: &&MessageId| self.strangers.contains(id) || self.absent.contains(&id.uid) && !id.was_issued_by(queue);
        let mut losses = self.known_losses_of(parents);
        parents.iter().find(is_missing).into_iter().for_each(|&id| losses.note(id, Loss::Message));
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
async fn open_buckets(ctx: &Context, queue: Generation, ids: &[MessageId]) -> Result<BTreeMap<Log, u64>> {
    let logs = BTreeSet::from_iter(ids.iter().map(|id| id.origin.log));
    let paths: Vec<Path> = logs.iter().map(|&log| queue.log(log)).collect();
    let heads = paths.iter().zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?);
    let open =
        heads.map(|(path, head)| head.map(|head| codec::or_report(open_bucket(path, &head)).unwrap_or(u64::MAX)));
    Ok(logs.into_iter().zip(open).filter_map(|(log, open)| Some((log, open?))).collect())
}

/// `ids` fail their check and are not in the queue. If the queue has had imported messages, or messages from a release whose
/// ids have no check, they may be of those and have completed. Then only an id that is plainly wrong is refused.
async fn strangers_among(ctx: &Context, queue: Generation, ids: Vec<MessageId>) -> Result<Vec<MessageId>> {
    if ids.is_empty() || Census::take(&*ctx.store, queue).await?.is_none_or(|census| !census.tally.has_unchecked_ids())
    {
        return Ok(ids);
    }
    let others = catalog::all(ctx).await?;
    let mut runs = BTreeMap::<_, BTreeSet<Uid>>::new();
    ids.iter().for_each(|id| _ = runs.entry(id.uid.unchecked_run()).or_default().insert(id.uid));
    // In a long run of unchecked ids, some would look wrong by chance.
    let is_plainly_wrong = |id: &MessageId| {
        runs[&id.uid.unchecked_run()].len() == 1
            && (id.is_mistyped_from(queue) || others.iter().any(|&(_, other)| id.was_issued_by(other)))
    };
    Ok(ids.iter().copied().filter(is_plainly_wrong).collect())
}
