//! Which messages an import must not store again: those in the queue, and those that an unfinished import has stored.
//!
//! Each transaction of an import leaves a note of its messages, and changes the notes' directory on condition of its
//! version. So two imports at once see each other's work.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::base::{BoundedCache, Result};
use crate::commit::sizing;
use crate::context::Context;
use crate::message::{Change, Label, MessageId};
use crate::schema::layout::Place;
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Op, Path};

const NOTES_AT_ONCE: usize = 100;
const MAX_CACHED_BUCKETS: usize = 128;

#[derive(Clone, PartialEq, prost::Message)]
struct JournalEntry {
    #[prost(bytes = "vec", tag = "1")]
    uids: Vec<u8>,
}

pub(super) struct Journal {
    pub queue: QueueId,
    sources: BTreeSet<QueueId>,
    /// The messages in their notes.
    noted: BTreeSet<Uid>,
    /// What the directory holds if nobody else has written since: the name of the latest note.
    latest: Option<Bytes>,
    /// The messages that were published to each bucket and had not left it. They have no index nodes.
    natives: BoundedCache<Place, Vec<Uid>>,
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
            noted: BTreeSet::new(),
            latest: None,
            natives: BoundedCache::new(MAX_CACHED_BUCKETS),
        }
    }

    /// Those of `ids` that are not to be stored.
    pub(super) async fn recall(
        &mut self,
        ctx: &Context,
        source: QueueId,
        ids: &[MessageId],
    ) -> Result<(BTreeSet<Uid>, JournalGuard)> {
        let (store, dir) = (&ctx.store, self.queue.imports());
        let mut known = BTreeSet::new();
        // Before the index nodes, so that a message which moves meanwhile is seen in one or the other.
        for id in ids {
            known.extend(self.natives_of(ctx, id.origin).await?.binary_search(&id.uid).ok().map(|_| id.uid));
        }
        let paths: Vec<Path> = ids.iter().map(|id| self.queue.index(id.uid)).chain([dir.clone()]).collect();
        let mut nodes = ctx.retry_transient(|| store.read_all(&paths, Freshness::Monotonic)).await?;
        let Some(node) = nodes.pop().flatten() else {
            let create = [Op::exists(self.queue.wake()), Op::create_dir(dir.clone())];
            ctx.retry_transient(|| store.try_commit(&create)).await?;
            ctx.retry_transient(|| store.read(&dir, Freshness::Monotonic))
                .await?
                .ok_or_else(|| codec::unreadable(&dir, "it cannot be made"))?;
            return Box::pin(self.recall(ctx, source, ids)).await;
        };
        if self.sources.insert(source) || self.latest.as_ref() != Some(&node.data) {
            self.latest = None;
            self.noted = ctx.retry_transient(|| self.read_notes(ctx)).await?;
            self.latest = Some(node.data);
        }
        known.extend(
            ids.iter()
                .zip(nodes)
                .filter(|(id, index)| index.is_some() || self.noted.contains(&id.uid))
                .map(|(id, _)| id.uid),
        );
        Ok((known, JournalGuard { source, version: node.version }))
    }

    /// Whether the notes name this message, as of the last [`recall`](Self::recall).
    pub(super) fn has(&self, uid: Uid) -> bool {
        self.noted.contains(&uid)
    }

    /// How many messages they name.
    pub(super) fn count(&self) -> u64 {
        self.noted.len() as u64
    }

    /// Adds to `change` a note that it stores `uids`, and returns its name.
    pub(super) fn note(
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

    /// The change with that note has committed.
    pub(super) fn confirm(&mut self, note: Bytes, uids: &[Uid]) {
        self.latest = Some(note);
        self.noted.extend(uids);
    }

    pub(super) async fn forget(&self, ctx: &Context) -> Result<()> {
        for notes in self.notes(ctx).await?.chunks(sizing::deletes_at_once(&*ctx.store)) {
            ctx.store
                .try_commit(&Vec::from_iter(notes.iter().map(|path| Op::DeleteOwned { path: path.clone() })))
                .await?;
        }
        Ok(())
    }

    async fn natives_of(&mut self, ctx: &Context, place: Place) -> Result<&[Uid]> {
        if !self.natives.contains_key(&place) {
            let dir = self.queue.bucket(place).messages;
            let listing = ctx.retry_transient(|| ctx.store.list(&dir, Freshness::Monotonic)).await?;
            let labels = listing.iter().filter_map(|child| Label::parse(&child.name)).filter(|label| label.moves == 0);
            self.natives.insert(place, BTreeSet::from_iter(labels.map(|label| label.uid)).into_iter().collect());
        }
        Ok(&self.natives[&place])
    }

    async fn notes(&self, ctx: &Context) -> Result<Vec<Path>> {
        let dir = self.queue.imports();
        let is_ours =
            |name: &str| name.split('-').next().and_then(QueueId::parse).is_some_and(|s| self.sources.contains(&s));
        let listing = ctx.store.list(&dir, Freshness::Monotonic).await?;
        Ok(listing.iter().filter(|child| is_ours(&child.name)).map(|child| dir.join(&child.name)).collect())
    }

    async fn read_notes(&self, ctx: &Context) -> Result<BTreeSet<Uid>> {
        let mut noted = BTreeSet::new();
        for paths in self.notes(ctx).await?.chunks(NOTES_AT_ONCE) {
            for (path, node) in paths.iter().zip(ctx.store.read_all(paths, Freshness::Monotonic).await?) {
                let Some(node) = node else { continue };
                noted.extend(Uid::unpack(&codec::decode::<JournalEntry>(path, &node)?.uids));
            }
        }
        Ok(noted)
    }
}
