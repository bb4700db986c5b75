//! Looking up [tombstones](crate::message::tombstone).

use std::collections::{BTreeMap, BTreeSet};

use crate::base::Result;
use crate::context::Context;
use crate::message::MessageId;
use crate::message::parents::Losses;
use crate::message::tombstone::{Horizon, ListedTombstones, Loss, Tombstone, TombstoneGroup};
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Op, Path, Store};

const NODES_AT_ONCE: usize = 64;

/// The tombstones of a queue that may concern a given set of messages, as they were read.
pub(crate) struct Tombstones {
    queue: QueueId,
    nodes: Vec<(ListedTombstones, Vec<Uid>)>,
    found: BTreeMap<Uid, Loss>,
    /// The groups that have an unreadable node. Such a node may name any message of its group.
    unreadable: BTreeSet<TombstoneGroup>,
    /// `None` if the horizon cannot be read, or if messages have been removed without tombstones since it was written.
    horizon: Option<Horizon>,
}

impl Tombstones {
    pub(crate) async fn read(
        store: &(dyn Store + 'static),
        queue: QueueId,
        ids: &[MessageId],
        freshness: Freshness,
    ) -> Result<Self> {
        let groups = |&id| [Loss::Message, Loss::Result].map(|loss| Tombstone { id, loss }.group(queue));
        let wanted: BTreeSet<TombstoneGroup> = ids.iter().flat_map(groups).collect();
        loop {
            let ([horizon, seal], [listing]) =
                store.view([queue.horizon(), queue.seal()], [queue.tombstones()], freshness).await?;
            let horizon = horizon
                .map_or(Some(Horizon::default()), |node| codec::or_report(codec::decode(&queue.horizon(), &node)))
                .filter(|_| seal.is_some());
            let mut this =
                Self { queue, nodes: Vec::new(), found: BTreeMap::new(), unreadable: BTreeSet::new(), horizon };
            let listed = listing.iter().filter_map(|child| ListedTombstones::parse(queue, &child.name));
            if this
                .load_unless_merged(store, &Vec::from_iter(listed.filter(|node| wanted.contains(&node.group))))
                .await?
                .is_some()
            {
                return Ok(this);
            }
        }
    }

    /// Returns `None` if a node has been merged into another since it was listed.
    async fn load_unless_merged(
        &mut self,
        store: &(dyn Store + 'static),
        listed: &[ListedTombstones],
    ) -> Result<Option<()>> {
        for listed in listed.chunks(NODES_AT_ONCE) {
            let paths: Vec<Path> = listed.iter().map(|node| node.path.clone()).collect();
            for (listed, node) in listed.iter().zip(store.read_all(&paths, Freshness::Monotonic).await?) {
                let Some(node) = node else { return Ok(None) };
                let Some(uids) = codec::or_report(listed.decode(&node)) else {
                    self.unreadable.insert(listed.group);
                    continue;
                };
                let loss = listed.group.series.loss;
                uids.iter().for_each(|&uid| {
                    _ = self.found.entry(uid).and_modify(|known| *known = loss.min(*known)).or_insert(loss)
                });
                self.nodes.push((listed.clone(), uids));
            }
        }
        Ok(Some(()))
    }

    pub(crate) fn loss_of(&self, id: MessageId) -> Option<Loss> {
        let is_unreadable = |&loss: &Loss| self.unreadable.contains(&Tombstone { id, loss }.group(self.queue));
        self.found.get(&id.uid).copied().or_else(|| [Loss::Message, Loss::Result].into_iter().find(is_unreadable))
    }

    /// The worst loss that this message could have had without a trace, because such tombstones of its bucket have been
    /// forgotten.
    pub(crate) fn forgotten_loss_of(&self, id: MessageId) -> Option<Loss> {
        let is_forgotten = |&loss: &Loss| {
            self.horizon.as_ref().is_none_or(|horizon| horizon.covers(Tombstone { id, loss }.group(self.queue)))
        };
        [Loss::Message, Loss::Result].into_iter().find(is_forgotten)
    }

    /// Adds to `losses`, which a child's list of parents has recorded, the losses that these tombstones show for
    /// `parents`.
    pub(crate) fn add_to(&self, mut losses: Losses, parents: &[MessageId]) -> Losses {
        parents.iter().filter_map(|&id| Some((id, self.loss_of(id)?))).for_each(|(id, loss)| losses.note(id, loss));
        losses
    }

    /// Erases the tombstones of messages that an import has brought back since the tombstones were read. A tombstone that
    /// was written after that read stays, unless its node has been merged with others.
    pub(crate) async fn erase(mut self, ctx: &Context, ids: &[MessageId]) -> Result<()> {
        let mut left = BTreeMap::<Uid, usize>::from_iter(ids.iter().map(|id| (id.uid, 0)));
        self.nodes
            .iter()
            .flat_map(|(_, uids)| uids)
            .for_each(|uid| _ = left.entry(*uid).and_modify(|count| *count += 1));
        while let Some((listed, uids)) = self.nodes.pop() {
            let mut after = left.clone();
            let mut is_erased =
                |uid: &Uid| after.get_mut(uid).filter(|count| **count > 0).map(|count| *count -= 1).is_some();
            let kept: Vec<Uid> = uids.iter().copied().filter(|uid| !is_erased(uid)).collect();
            if kept.len() == uids.len() {
                continue;
            }
            let rewrite = (!kept.is_empty()).then(|| listed.group.write(self.queue, &kept, &*ctx.env));
            let ops = Vec::from_iter(rewrite.into_iter().chain([Op::Delete { path: listed.path, version: None }]));
            if ctx.store.try_commit(&ops).await?.is_committed() {
                left = after;
            } else {
                self = Self::read(&*ctx.store, self.queue, ids, Freshness::Monotonic).await?;
            }
        }
        Ok(())
    }
}
