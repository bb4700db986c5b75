//! Reading counts: a queue's totals plus its share in every open lane, in one snapshot.
//!
//! A lane that has counts is listed in `open`, so the cost of counting does not grow with the number of clients. Owners
//! of releases that do not keep that list are missing from `indexed`, and all their lanes are read.

use std::collections::{BTreeMap, BTreeSet};

use super::lane_counts::LaneCounts;
use crate::base::Result;
use crate::context::Context;
use crate::message::{Tally, TallyRecord};
use crate::schema::{OwnerId, OwnerRecord, QueueControl, QueueId, codec, layout, read_records};
use crate::store::{Child, Freshness, Node, Path, fitting_one_request};

/// A lane that opens during a count spoils the count. After this many tries, a count that misses such lanes is accepted.
const TRIES: usize = 4;
/// With more open lanes than this, a spoilt count is not usually worth repeating.
const MANY_LANES: usize = 128;

/// A queue's counts, with its control and its totals node from the same snapshot.
pub(crate) struct QueueCounts {
    pub tally: Tally,
    pub control: QueueControl,
    pub totals: Node,
    /// `false` if some lane was missed, or could not be read.
    pub is_exact: bool,
    /// Whether messages were cleared without being counted, which a repair must allow for.
    pub is_unsealed: bool,
    /// How many clients may be publishing at once.
    pub writers: usize,
    /// How many consumers of live clients are registered on the queue.
    pub consumers: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Thoroughness {
    /// Lists no owners if the `crowd` node exists.
    Usual,
    /// Lists the owners however many there are.
    Utmost,
}

/// The nodes that were asked for, and the sum of all lanes' counts at the same instant.
struct CountsSnapshot {
    nodes: Vec<Option<Node>>,
    lanes: LaneCounts,
    is_exact: bool,
    writers: usize,
    /// The unindexed owners that are alive.
    unindexed: Vec<OwnerRecord>,
}

impl QueueCounts {
    /// `None` means that the queue was destroyed.
    pub(crate) async fn take(ctx: &Context, queue: QueueId) -> Result<Option<Self>> {
        Self::take_with(ctx, queue, Thoroughness::Usual).await
    }

    /// Takes a count that a repair can rely on, by listing the owners however many there are.
    pub(crate) async fn take_with_care(ctx: &Context, queue: QueueId) -> Result<Option<Self>> {
        Self::take_with(ctx, queue, Thoroughness::Utmost).await
    }

    async fn take_with(ctx: &Context, queue: QueueId, thoroughness: Thoroughness) -> Result<Option<Self>> {
        let paths = [queue.settings(), queue.totals(), queue.seal()];
        let (reading, [registrations]) = tokio::try_join!(
            biased;
            CountsSnapshot::of(ctx, &paths, thoroughness),
            ctx.store.counts([queue.registrations()])
        )?;
        let [Some(settings), Some(totals), seal] = &reading.nodes[..] else { return Ok(None) };
        let stored = codec::or_report(codec::decode::<TallyRecord>(&paths[1], totals));
        let is_exact = reading.is_exact && stored.is_some();
        let mut tally = Tally::from(stored.unwrap_or_default());
        tally += reading.lanes.get(queue);
        let unindexed_consumers = reading.unindexed.iter().flat_map(|record| &record.registrations);
        Ok(Some(Self {
            tally,
            control: QueueControl::decode(queue, settings)?,
            totals: totals.clone(),
            is_exact,
            is_unsealed: seal.is_none(),
            writers: reading.writers,
            consumers: registrations + unindexed_consumers.filter(|registration| registration.queue == queue.0).count(),
        }))
    }
}

/// The counts of every queue. A queue that is being destroyed keeps its last counts until its totals are removed.
pub(super) async fn all_tallies(ctx: &Context) -> Result<BTreeMap<QueueId, Tally>> {
    let listing = ctx.store.list(&layout::queue_ids(), Freshness::Monotonic).await?;
    let queues = Vec::from_iter(listing.iter().filter_map(|child| QueueId::parse(&child.name)));
    let paths = Vec::from_iter(queues.iter().map(|queue| queue.totals()));
    let CountsSnapshot { nodes, lanes, .. } = CountsSnapshot::of(ctx, &paths, Thoroughness::Usual).await?;
    let tally_of = |(queue, node): (QueueId, Option<Node>)| {
        let stored = codec::or_report(codec::decode::<TallyRecord>(&queue.totals(), &node?));
        let mut tally = Tally::from(stored.unwrap_or_default());
        tally += lanes.get(queue);
        Some((queue, tally))
    };
    Ok(queues.into_iter().zip(nodes).filter_map(tally_of).collect())
}

impl CountsSnapshot {
    async fn of(ctx: &Context, nodes: &[Path], thoroughness: Thoroughness) -> Result<Self> {
        let (store, dirs) = (&*ctx.store, [layout::open_lanes(), layout::owners(), layout::indexed_owners()]);
        let list_open = || store.view([dirs[0].clone(), layout::crowd()], [dirs[0].clone()], Freshness::Monotonic);
        let ([mut open_dir, crowd], [mut open]) = list_open().await?;
        // In a crowd, the `open` node itself shows whether a lane has opened, which on etcd costs less than a second
        // listing.
        let dirs = if crowd.is_some() && thoroughness == Thoroughness::Usual { &[] } else { &dirs[..] };
        let (mut known, mut tries) = (CountedOwners::default(), 0);
        known.add(std::slice::from_ref(&open));
        loop {
            let records = read_records(store, &Vec::from_iter(known.unindexed.iter().copied())).await?;
            let lanes = records.iter().flat_map(|(owner, record)| record.lanes(*owner));
            let lanes = Vec::from_iter(BTreeSet::from_iter(lanes.chain(known.lanes.iter().cloned())));
            let alive = records.iter().map(|(owner, record)| owner.alive(record.revision));
            let paths = [layout::open_lanes()].into_iter().chain(nodes.iter().chain(&lanes).cloned()).chain(alive);
            let paths = Vec::from_iter(paths);
            let (first, rest) = paths.split_at(fitting_one_request(&paths));
            let (mut snapshot, rest_found) = tokio::try_join!(
                biased;
                store.snapshot(first, dirs, Freshness::Monotonic),
                store.read_all(rest, Freshness::Monotonic)
            )?;
            let commit_of = |node: &Option<Node>| node.as_ref().map(|node| node.commit);
            let has_missed = if dirs.is_empty() {
                commit_of(&snapshot.nodes[0]) != commit_of(&open_dir)
            } else {
                known.add(&snapshot.dirs)
            };
            tries += 1;
            // When very many clients write at once, the next try would be spoilt too. But a first try may have missed
            // every unindexed owner, and is then always repeated.
            let is_worth_repeating =
                rest.is_empty() && (open.len() <= MANY_LANES || thoroughness == Thoroughness::Utmost);
            if has_missed && tries < TRIES && (is_worth_repeating || tries == 1 && !known.unindexed.is_empty()) {
                if dirs.is_empty() {
                    ([open_dir, _], [open]) = list_open().await?;
                    known.add(std::slice::from_ref(&open));
                }
                continue;
            }

            snapshot.nodes.extend(rest_found);
            let mut found = snapshot.nodes.into_iter().skip(1);
            let nodes = found.by_ref().take(nodes.len()).collect();
            let read = BTreeSet::from_iter(records.iter().map(|&(owner, _)| owner));
            let are_all_read = unindexed_in(&snapshot.dirs).iter().all(|owner| read.contains(owner));
            let (mut is_exact, mut sum) = (!has_missed && rest.is_empty() && are_all_read, LaneCounts::default());
            for (path, lane) in lanes.iter().zip(found.by_ref()).filter_map(|(path, lane)| Some((path, lane?))) {
                let lane_counts = codec::or_report(LaneCounts::decode(path, &lane));
                is_exact &= lane_counts.is_some();
                lane_counts.iter().for_each(|(_, lane_counts)| sum.merge(lane_counts));
            }
            let unindexed = records.into_iter().zip(found).filter_map(|((_, record), alive)| alive.map(|_| record));
            let owners = snapshot.dirs.get(1).map_or(usize::MAX, Vec::len);
            let writers = owners.min(ctx.crowd.owners).max(open.len()).max(1);
            return Ok(Self { nodes, lanes: sum, is_exact, writers, unindexed: unindexed.collect() });
        }
    }
}

/// The lanes to read: the open lanes, and all lanes of the unindexed owners.
#[derive(Default)]
struct CountedOwners {
    lanes: BTreeSet<Path>,
    unindexed: BTreeSet<OwnerId>,
}

impl CountedOwners {
    /// Adds what `listings` show: the listing of `open`, optionally followed by those of `owners` and `indexed`. Returns
    /// whether any lane or owner is new.
    fn add(&mut self, listings: &[Vec<Child>]) -> bool {
        let before = self.lanes.len() + self.unindexed.len();
        let marks = listings[0].iter().filter(|mark| OwnerId::parse_alive(&mark.name).is_some());
        self.lanes.extend(marks.map(|mark| layout::lanes().join(&mark.name)));
        self.unindexed.extend(unindexed_in(listings));
        self.lanes.len() + self.unindexed.len() > before
    }
}

fn unindexed_in(listings: &[Vec<Child>]) -> Vec<OwnerId> {
    let [_, owners, indexed] = listings else { return Vec::new() };
    let indexed = BTreeSet::from_iter(indexed.iter().map(|mark| &mark.name));
    owners
        .iter()
        .filter(|owner| !indexed.contains(&owner.name))
        .filter_map(|owner| OwnerId::parse(&owner.name))
        .collect()
}
