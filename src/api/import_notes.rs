//! Which messages an import must not store again: those in the queue, and those that an unfinished import has stored.
//!
//! Each transaction of an import leaves a note of its messages, and changes the notes' directory on condition of its
//! version. So two imports at once see each other's work.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::codec;
use crate::context::Context;
use crate::error::Result;
use crate::layout::Place;
use crate::message::{Change, Label, MessageId};
use crate::store::{Freshness, Load, Op, Path};
use crate::token::{Generation, Uid};

const NOTES_AT_ONCE: usize = 100;
const MAX_CACHED: usize = 100_000;

#[derive(Clone, PartialEq, prost::Message)]
struct Note {
    #[prost(bytes = "vec", tag = "1")]
    uids: Vec<u8>,
}

pub(super) struct Notes {
    pub queue: Generation,
    sources: BTreeSet<Generation>,
    /// The messages in their notes.
    noted: BTreeSet<Uid>,
    /// What the directory holds if nobody else has written since: the name of the latest note.
    latest: Option<Bytes>,
    /// The messages that were published to each bucket and had not left it. They have no index nodes.
    natives: BTreeMap<Place, Vec<Uid>>,
}

/// The condition that nothing has been imported since a [`Notes::recall`].
pub(super) struct Guard {
    source: Generation,
    version: crate::store::Version,
}

impl Notes {
    /// A note, with room for the record of a run and for the steps that a lane adds.
    pub(super) const LOAD: Load = Load { steps: 20, conditions: 20, bytes: 80 * 1024, appended_dirs: 1 };

    pub(super) fn new(queue: Generation) -> Self {
        Self { queue, sources: BTreeSet::new(), noted: BTreeSet::new(), latest: None, natives: BTreeMap::new() }
    }

    /// Those of `ids` that are not to be stored.
    pub(super) async fn recall(
        &mut self,
        ctx: &Context,
        source: Generation,
        ids: &[MessageId],
    ) -> Result<(BTreeSet<Uid>, Guard)> {
        let (store, dir) = (&ctx.store, self.queue.imports());
        let mut known = BTreeSet::new();
        // Before the index nodes, so that a message which moves meanwhile is seen in one or the other.
        for id in ids {
            known.extend(self.natives_of(ctx, id.origin).await?.binary_search(&id.uid).ok().map(|_| id.uid));
        }
        let paths: Vec<Path> = ids.iter().map(|id| self.queue.index(id.uid)).chain([dir.clone()]).collect();
        let mut nodes = ctx.patiently(|| store.read_all(&paths, Freshness::Monotonic)).await?;
        let Some(node) = nodes.pop().flatten() else {
            let create = [Op::exists(self.queue.wake()), Op::create_dir(dir.clone())];
            ctx.patiently(|| store.try_commit(&create)).await?;
            ctx.patiently(|| store.read(&dir, Freshness::Monotonic))
                .await?
                .ok_or_else(|| codec::unreadable(&dir, "it cannot be made"))?;
            return Box::pin(self.recall(ctx, source, ids)).await;
        };
        if self.sources.insert(source) || self.latest.as_ref() != Some(&node.data) {
            self.latest = None;
            self.noted = ctx.patiently(|| self.read_notes(ctx)).await?;
            self.latest = Some(node.data);
        }
        known.extend(
            ids.iter()
                .zip(nodes)
                .filter(|(id, index)| index.is_some() || self.noted.contains(&id.uid))
                .map(|(id, _)| id.uid),
        );
        Ok((known, Guard { source, version: node.version }))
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
        Guard { source, version }: Guard,
        uids: &[Uid],
        change: &mut Change,
    ) -> Bytes {
        let (dir, name) = (self.queue.imports(), format!("{source}-{}", Uid::random(&*ctx.env)));
        let uids = Uid::pack(uids.iter().copied());
        change.ops.push(Op::WriteOwned { path: dir.join(&name), data: codec::encode(&Note { uids }), is_new: true });
        let name = Bytes::from(name);
        change.ops.push(Op::Update { path: dir, data: name.clone(), version: Some(version) });
        name
    }

    /// The change with that note has committed.
    pub(super) fn confirm(&mut self, note: Bytes, uids: &[Uid]) {
        self.latest = Some(note);
        self.noted.extend(uids);
    }

    pub(super) async fn forget(&self, ctx: &Context) -> Result<()> {
        for notes in self.notes(ctx).await?.chunks(10 * NOTES_AT_ONCE) {
            ctx.store
                .try_commit(&Vec::from_iter(notes.iter().map(|path| Op::DeleteOwned { path: path.clone() })))
                .await?;
        }
        Ok(())
    }

    async fn natives_of(&mut self, ctx: &Context, place: Place) -> Result<&[Uid]> {
        if !self.natives.contains_key(&place) {
            if self.natives.values().map(|uids| uids.len() + 1).sum::<usize>() > MAX_CACHED {
                self.natives.clear();
            }
            let dir = self.queue.bucket(place).messages;
            let listing = ctx.patiently(|| ctx.store.list(&dir, Freshness::Monotonic)).await?;
            let labels = listing.iter().filter_map(|child| Label::parse(&child.name)).filter(|label| label.moves == 0);
            self.natives.insert(place, BTreeSet::from_iter(labels.map(|label| label.uid)).into_iter().collect());
        }
        Ok(&self.natives[&place])
    }

    async fn notes(&self, ctx: &Context) -> Result<Vec<Path>> {
        let dir = self.queue.imports();
        let is_ours =
            |name: &str| name.split('-').next().and_then(Generation::parse).is_some_and(|s| self.sources.contains(&s));
        let listing = ctx.store.list(&dir, Freshness::Monotonic).await?;
        Ok(listing.iter().filter(|child| is_ours(&child.name)).map(|child| dir.join(&child.name)).collect())
    }

    async fn read_notes(&self, ctx: &Context) -> Result<BTreeSet<Uid>> {
        let mut noted = BTreeSet::new();
        for paths in self.notes(ctx).await?.chunks(NOTES_AT_ONCE) {
            for (path, node) in paths.iter().zip(ctx.store.read_all(paths, Freshness::Monotonic).await?) {
                let Some(node) = node else { continue };
                noted.extend(Uid::unpack(&codec::decode::<Note>(path, &node)?.uids));
            }
        }
        Ok(noted)
    }
}
