//! The import journal, which finds the messages that an import must not store again: messages that are in the queue, and
//! messages that an unfinished import has stored.
//!
//! Each transaction of an import writes a journal entry that lists its messages, and changes the journal's directory on
//! condition of the directory's version. So two imports that run at once see each other's work.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::base::{BoundedCache, Result};
use crate::commit::sizing;
use crate::context::Context;
use crate::message::{Change, Label, MessageId};
use crate::schema::layout::Place;
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Op, Path};

const ENTRIES_AT_ONCE: usize = 100;
const MAX_CACHED_BUCKETS: usize = 128;

#[derive(Clone, PartialEq, prost::Message)]
struct JournalEntry {
    #[prost(bytes = "vec", tag = "1")]
    uids: Vec<u8>,
}

/// One import's view of a queue's journal.
pub(super) struct Journal {
    pub queue: QueueId,
    /// The exported queues that this import's lines have come from.
    sources: BTreeSet<QueueId>,
    /// The messages that the journal entries of those sources list.
    listed: BTreeSet<Uid>,
    /// The name of the latest entry that this import knows of. The directory's node holds this name unless another import
    /// has written since.
    latest: Option<Bytes>,
    /// For each bucket, the messages that were published there and had not left when it was listed. Such messages have no
    /// index nodes.
    unmoved: BoundedCache<Place, Vec<Uid>>,
}

/// The condition that nothing has been imported since a [`Journal::recall`].
pub(super) struct JournalGuard {
    source: QueueId,
    version: crate::store::Version,
}

impl Journal {
    pub(super) fn new(queue: QueueId) -> Self {
        Self {
            queue,
            sources: BTreeSet::new(),
            listed: BTreeSet::new(),
            latest: None,
            unmoved: BoundedCache::new(MAX_CACHED_BUCKETS),
        }
    }

    /// Returns the messages among `ids` that must not be stored again, and the condition under which that answer stays
    /// true.
    pub(super) async fn recall(
        &mut self,
        ctx: &Context,
        source: QueueId,
        ids: &[MessageId],
    ) -> Result<(BTreeSet<Uid>, JournalGuard)> {
        let (store, dir) = (&ctx.store, self.queue.imports());
        let mut known = BTreeSet::new();
        // The buckets are read before the index nodes, so that a message which moves meanwhile is seen in one or the
        // other.
        for id in ids {
            known.extend(self.unmoved_in(ctx, id.origin).await?.binary_search(&id.uid).ok().map(|_| id.uid));
        }
        let paths: Vec<Path> = ids.iter().map(|id| self.queue.index(id.uid)).chain([dir.clone()]).collect();
        let mut nodes = ctx.retry_transient(|| store.read_all(&paths, Freshness::Monotonic)).await?;
        let Some(node) = nodes.pop().flatten() else {
            let create = [Op::exists(self.queue.wake()), Op::create_dir(dir.clone())];
            ctx.retry_transient(|| store.try_commit(&create)).await?;
            ctx.retry_transient(|| store.read(&dir, Freshness::Monotonic))
                .await?
                .ok_or_else(|| codec::unreadable(&dir, "it is missing and cannot be created"))?;
            return Box::pin(self.recall(ctx, source, ids)).await;
        };
        if self.sources.insert(source) || self.latest.as_ref() != Some(&node.data) {
            self.latest = None;
            self.listed = ctx.retry_transient(|| self.read_entries(ctx)).await?;
            self.latest = Some(node.data);
        }
        known.extend(
            ids.iter()
                .zip(nodes)
                .filter(|(id, index)| index.is_some() || self.listed.contains(&id.uid))
                .map(|(id, _)| id.uid),
        );
        Ok((known, JournalGuard { source, version: node.version }))
    }

    /// Whether the journal lists this message, as of the last [`recall`](Self::recall).
    pub(super) fn has(&self, uid: Uid) -> bool {
        self.listed.contains(&uid)
    }

    /// How many messages the journal lists.
    pub(super) fn count(&self) -> u64 {
        self.listed.len() as u64
    }

    /// Adds to `change` a journal entry which says that the change stores `uids`. Returns the entry's name.
    pub(super) fn add_entry(
        &self,
        ctx: &Context,
        JournalGuard { source, version }: JournalGuard,
        uids: &[Uid],
        change: &mut Change,
    ) -> Bytes {
        let (dir, name) = (self.queue.imports(), format!("{source}-{}", Uid::random(&*ctx.env)));
        let uids = Uid::pack(uids.iter().copied());
        change.extend([Op::WriteOwned {
            path: dir.join(&name),
            data: codec::encode(&JournalEntry { uids }),
            is_new: true,
        }]);
        let name = Bytes::from(name);
        change.extend([Op::Update { path: dir, data: name.clone(), version: Some(version) }]);
        name
    }

    /// Records that the change with the journal entry called `entry` has committed.
    pub(super) fn confirm(&mut self, entry: Bytes, uids: &[Uid]) {
        self.latest = Some(entry);
        self.listed.extend(uids);
    }

    /// Deletes the journal entries of this import's sources.
    pub(super) async fn forget(&self, ctx: &Context) -> Result<()> {
        for entries in self.entry_paths(ctx).await?.chunks(sizing::deletes_at_once(&*ctx.store)) {
            ctx.store
                .try_commit(&Vec::from_iter(entries.iter().map(|path| Op::DeleteOwned { path: path.clone() })))
                .await?;
        }
        Ok(())
    }

    async fn unmoved_in(&mut self, ctx: &Context, place: Place) -> Result<&[Uid]> {
        if !self.unmoved.contains_key(&place) {
            let dir = self.queue.bucket(place).messages;
            let listing = ctx.retry_transient(|| ctx.store.list(&dir, Freshness::Monotonic)).await?;
            let labels = listing.iter().filter_map(|child| Label::parse(&child.name)).filter(|label| label.moves == 0);
            self.unmoved.insert(place, BTreeSet::from_iter(labels.map(|label| label.uid)).into_iter().collect());
        }
        Ok(&self.unmoved[&place])
    }

    async fn entry_paths(&self, ctx: &Context) -> Result<Vec<Path>> {
        let dir = self.queue.imports();
        let is_ours =
            |name: &str| name.split('-').next().and_then(QueueId::parse).is_some_and(|s| self.sources.contains(&s));
        let listing = ctx.store.list(&dir, Freshness::Monotonic).await?;
        Ok(listing.iter().filter(|child| is_ours(&child.name)).map(|child| dir.join(&child.name)).collect())
    }

    async fn read_entries(&self, ctx: &Context) -> Result<BTreeSet<Uid>> {
        let mut listed = BTreeSet::new();
        for paths in self.entry_paths(ctx).await?.chunks(ENTRIES_AT_ONCE) {
            for (path, node) in paths.iter().zip(ctx.store.read_all(paths, Freshness::Monotonic).await?) {
                let Some(node) = node else { continue };
                listed.extend(Uid::unpack(&codec::decode::<JournalEntry>(path, &node)?.uids));
            }
        }
        Ok(listed)
    }
}
