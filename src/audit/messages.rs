//! Recounts a queue by reading every message's header, and compares the stored counts with the recount.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::auditor::Auditor;
use super::strays::Parts;
use crate::base::Result;
use crate::counts::{QueueCounts, add_to_totals};
use crate::log::open_bucket;
use crate::message::{Address, KeyHash, Label, MessageRecord, Pointer, Row, Stored, Tally, TallyRecord, WaitListId};
use crate::schema::layout::{Log, Place, parse_bucket};
use crate::schema::{Digest, QueueId, Uid, codec};
use crate::store::{Freshness, Path};

/// What one pass over all of a queue's messages has found.
pub(super) struct Recount {
    /// The stored counts when the pass began.
    before: QueueCounts,
    found: Tally,
    pub uids: BTreeSet<Uid>,
    /// The wait lists that are waiting for a message which the pass has seen.
    pub awaited: BTreeSet<WaitListId>,
    /// `false` if the queue has unknown nodes that may be messages of a newer version.
    pub is_whole: bool,
    has_unreadable: bool,
}

impl Auditor<'_> {
    async fn queue_counts(&self, queue: QueueId) -> Result<Option<QueueCounts>> {
        self.ctx.retry_transient(|| QueueCounts::take_with_care(self.ctx, queue)).await
    }

    pub(super) async fn recount(
        &mut self,
        queue: QueueId,
        parts: &Parts,
        wait_lists: &BTreeSet<WaitListId>,
    ) -> Result<Option<Recount>> {
        let Some(before) = self.queue_counts(queue).await? else { return Ok(None) };
        let (known, mut found, mut uids, mut bodiless) =
            (self.foreign.len(), Tally::default(), BTreeSet::new(), Vec::new());
        let mut awaited = BTreeSet::new();
        let logs = self.names(&queue.dir(), QueueId::parse_child).await?;
        for log in logs.into_iter().flatten() {
            let dir = queue.log(log);
            if self.read(std::slice::from_ref(&dir)).await?[0]
                .as_ref()
                .is_some_and(|head| open_bucket(&dir, head).is_err())
            {
                self.unreadable.push(dir.clone());
            }
            for bucket in self.names(&dir, parse_bucket).await? {
                let bucket = Arc::new(queue.bucket(Place { log, bucket }));
                let addresses = self.names(&bucket.messages, |name| Address::new(&bucket, name)).await?;
                uids.extend(addresses.iter().map(|address| address.label.uid));
                let turns = self.count_messages(log, &addresses, &mut found).await?;
                let parents = addresses
                    .iter()
                    .filter(|_| log != Log::Completed)
                    .map(|address| WaitListId::Parent(address.label.uid));
                awaited.extend(parents.chain(turns).filter(|wait_list| wait_lists.contains(wait_list)));
                bodiless.extend(
                    addresses
                        .into_iter()
                        .filter(|address| address.label.has_body && !parts.bodies.contains(&address.label.uid)),
                );
                if log.is_ready() {
                    let locks =
                        self.ctx.retry_transient(|| self.ctx.store.list(&bucket.locks, Freshness::Monotonic)).await?;
                    found.add(Row::Locks, locks.iter().filter_map(|lock| Label::parse(&lock.name)).count() as i64);
                }
            }
        }
        let mut is_whole = true;
        for unknown in &self.foreign[known..] {
            is_whole &= unknown.split().1.get(..16).and_then(Uid::parse).is_none();
            is_whole &=
                self.ctx.retry_transient(|| self.ctx.store.list(unknown, Freshness::Monotonic)).await?.is_empty();
        }
        found.add(Row::LastingDigests, self.count_lasting_digests(queue).await?);
        if codec::decode::<TallyRecord>(&queue.totals(), &before.totals).is_err() {
            self.unreadable.push(queue.totals());
        }
        self.check_bodies(&bodiless).await?;
        Ok(Some(Recount { before, found, uids, awaited, is_whole, has_unreadable: !self.unreadable.is_empty() }))
    }

    /// The counts as a repair would leave them.
    pub(crate) async fn true_tally(&mut self, queue: QueueId) -> Result<Option<Tally>> {
        let parts = self.list_parts(queue).await?;
        let Some(recount) = self.recount(queue, &parts, &BTreeSet::new()).await? else { return Ok(None) };
        let Some(mut after) = self.queue_counts(queue).await? else { return Ok(None) };
        after.tally += recount.compare(&after).0;
        Ok(Some(after.tally))
    }

    /// Adds the messages to `found`, and returns the wait lists in which they have the turn.
    async fn count_messages(&mut self, log: Log, addresses: &[Address], found: &mut Tally) -> Result<Vec<WaitListId>> {
        let mut turns = Vec::new();
        let paths: Vec<Path> = addresses.iter().map(|address| address.path.clone()).collect();
        for (address, node) in addresses.iter().zip(self.read(&paths).await?) {
            match node.map(|node| Stored::decode(address.clone(), &node)) {
                Some(Ok(Stored { record, .. })) => {
                    found.count_messages(log, 1, &record);
                    turns.extend(record.turn.and(record.key).map(|key| WaitListId::Key(KeyHash::of(&key))));
                }
                Some(Err(_)) => {
                    found.count_messages(log, 1, &MessageRecord::default());
                    self.unreadable.push(address.path.clone());
                }
                None => {}
            }
        }
        Ok(turns)
    }

    async fn count_lasting_digests(&mut self, queue: QueueId) -> Result<i64> {
        let mut count = 0;
        for shard in self.shards(&queue.digests()).await? {
            let paths = self.names(&shard, |name| Digest::parse(name).map(|_| shard.join(name))).await?;
            for (path, node) in paths.iter().zip(self.read(&paths).await?) {
                match node.map(|node| Pointer::decode(path, &node)) {
                    Some(Ok((_, digest))) => count += i64::from(digest.expires_at_ms.is_some()),
                    Some(Err(_)) => self.unreadable.push(path.clone()),
                    None => {}
                }
            }
        }
        Ok(count)
    }

    /// Reports the messages whose body is gone. `addresses` had no body when the bodies were listed, but may only be
    /// newer than that listing, so each is read again together with its body.
    async fn check_bodies(&mut self, addresses: &[Address]) -> Result<()> {
        let mut lost = Vec::new();
        for piece in Address::pieces(addresses) {
            let paths: Vec<Path> =
                piece.iter().flat_map(|address| [Some(address.path.clone()), address.body()]).flatten().collect();
            let nodes = self.ctx.retry_transient(|| self.ctx.store.read_all(&paths, Freshness::Monotonic)).await?;
            for (address, pair) in piece.iter().zip(nodes.chunks(2)) {
                if let [Some(node), None] = pair {
                    lost.extend(Stored::decode(address.clone(), node).map(|message| message.id()));
                }
            }
        }
        self.add_finding_for_paths(
            "payloads",
            "messages whose payload is gone",
            &lost,
            "delete them by these ids, and publish them again",
            false,
        );
        Ok(())
    }

    pub(super) async fn check_counts(&mut self, queue: QueueId, recount: &Recount) -> Result<()> {
        const TRIES: usize = 8;
        for tries_left in (0..TRIES).rev() {
            let Some(after) = self.queue_counts(queue).await? else { break };
            let (correction, faults) = recount.compare(&after);
            if faults.is_empty() {
                // Only the overhead can be wrong here. After a conflict, it is left for the next repair.
                if !correction.is_empty() {
                    self.is_repaired_by(&[add_to_totals(queue.totals(), &after.totals, correction)?]).await?;
                }
                break;
            }
            // The correction is conditional on the totals as they were read, so two concurrent repairs do not both add
            // it.
            let is_repaired = self.is_repaired_by(&[add_to_totals(queue.totals(), &after.totals, correction)?]).await?;
            if is_repaired || !self.repairs || tries_left == 0 {
                self.add_finding(
                    "counts",
                    format!("the counts disagree with a recount ({})", faults.join("; ")),
                    "any missing messages were deleted outside coordq, and are lost; a repair corrects the counts",
                    is_repaired,
                );
                break;
            }
        }
        Ok(())
    }
}

impl Recount {
    /// The correction that must be added to the counts, and a description of each difference.
    fn compare(&self, after: &QueueCounts) -> (Tally, Vec<String>) {
        let Self { before, found, has_unreadable, .. } = self;
        let (mut correction, mut faults) = (Tally::default(), Vec::new());
        for row in Row::all().filter(|&row| {
            before.is_exact
                && after.is_exact
                && !(*has_unreadable && matches!(row, Row::LastingDigests | Row::BlockedKeys))
        }) {
            let off = before.tally.correction(&after.tally, found, row, !has_unreadable);
            let name = match row {
                Row::Log(Log::Ready(_)) => "ready and running",
                Row::Log(log) => log.state(),
                Row::Locks => "running",
                Row::BlockedKeys => "blocked keys",
                Row::LastingDigests => "unique for a period",
            };
            match off.count(row) {
                _ if off.is_empty() => {}
                0 => faults.push(format!("{name}: the bytes differ")),
                _ => faults.push(format!("{name}: {} counted, {} found", after.tally.count(row), found.count(row))),
            }
            correction += off;
        }
        // A wrong overhead is not reported, since an earlier release leaves it wrong whenever it works on the queue.
        if before.is_exact && after.is_exact && before.tally == after.tally && !has_unreadable {
            correction += after.tally.overhead_correction(found);
        }
        (correction, faults)
    }
}
