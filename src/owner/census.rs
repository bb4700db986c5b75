//! Reading counts: a queue's totals plus its share in every open lane, in one snapshot.
//!
//! A lane that has counts is listed in `open`, so a census does not grow with the number of clients. Owners of releases
//! without that list are those that are not `indexed`, and all their lanes are read.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::Ledger;
use super::record::{OwnerRecord, read_records};
use crate::codec;
use crate::context::Context;
use crate::error::Result;
use crate::layout;
use crate::message::{Tally, TallyRecord};
use crate::rules::Rules;
use crate::store::{Child, Freshness, Node, Path, fitting_one_request};
use crate::token::{Generation, OwnerId};

/// Lanes that open during a count spoil it. After this many tries, one that is off by their work will do.
const TRIES: usize = 4;
const MANY_LANES: usize = 128;

pub(crate) struct Census {
    pub tally: Tally,
    pub rules: Rules,
    pub totals: Node,
    /// `false` if some lane was missed, or could not be read.
    pub is_exact: bool,
    /// Whether messages were cleared without being counted, which a repair must allow for.
    pub is_unsealed: bool,
    /// How many clients may be publishing at once.
    pub writers: usize,
    /// The seats of clients that are alive.
    pub consumers: usize,
}

/// Some nodes, and the sum of all lanes at the same instant.
struct Reading {
    nodes: Vec<Option<Node>>,
    lanes: Ledger,
    is_exact: bool,
    owners: usize,
    open_lanes: usize,
    /// The unindexed owners that are alive.
    unindexed: Vec<OwnerRecord>,
}

impl Census {
    /// `None` means that the queue was destroyed.
    pub(crate) async fn take(ctx: &Context, queue: Generation) -> Result<Option<Self>> {
        Self::take_listing(ctx, queue, ctx.crowd.owners).await
    }

    /// For a count that a repair will go by. It lists the owners however many there are.
    pub(crate) async fn take_with_care(ctx: &Context, queue: Generation) -> Result<Option<Self>> {
        Self::take_listing(ctx, queue, usize::MAX).await
    }

    async fn take_listing(ctx: &Context, queue: Generation, most_listed: usize) -> Result<Option<Self>> {
        let paths = [queue.settings(), queue.totals(), queue.seal()];
        let (reading, [seats]) =
            tokio::try_join!(biased; Reading::of(ctx, &paths, most_listed), ctx.store.counts([queue.seats()]))?;
        let [Some(settings), Some(totals), seal] = &reading.nodes[..] else { return Ok(None) };
        let stored = codec::or_report(codec::decode::<TallyRecord>(&paths[1], totals));
        let is_exact = reading.is_exact && stored.is_some();
        let mut tally = Tally::from(stored.unwrap_or_default());
        tally += reading.lanes.get(queue);
        let unindexed_seats = reading.unindexed.iter().flat_map(|record| &record.seats);
        Ok(Some(Self {
            tally,
            rules: Rules::decode(queue, settings)?,
            totals: totals.clone(),
            is_exact,
            is_unsealed: seal.is_none(),
            writers: reading.owners.min(ctx.crowd.owners).max(reading.open_lanes).max(1),
            consumers: seats + unindexed_seats.filter(|seat| seat.queue == queue.0).count(),
        }))
    }
}

/// The counts of every queue. Those of one that is being destroyed are as they last were.
pub(super) async fn all_tallies(ctx: &Context) -> Result<BTreeMap<Generation, Tally>> {
    let listing = ctx.store.list(&layout::generations(), Freshness::Monotonic).await?;
    let queues = Vec::from_iter(listing.iter().filter_map(|child| Generation::parse(&child.name)));
    let paths = Vec::from_iter(queues.iter().map(|queue| queue.totals()));
    let Reading { nodes, lanes, .. } = Reading::of(ctx, &paths, ctx.crowd.owners).await?;
    let tally_of = |(queue, node): (Generation, Option<Node>)| {
        let stored = codec::or_report(codec::decode::<TallyRecord>(&queue.totals(), &node?));
        let mut tally = Tally::from(stored.unwrap_or_default());
        tally += lanes.get(queue);
        Some((queue, tally))
    };
    Ok(queues.into_iter().zip(nodes).filter_map(tally_of).collect())
}

impl Reading {
    async fn of(ctx: &Context, nodes: &[Path], most_listed: usize) -> Result<Self> {
        let (store, dirs) = (&*ctx.store, [layout::open_lanes(), layout::owners(), layout::indexed_owners()]);
        let (open, [owners, indexed]) = tokio::try_join!(
            biased;
            store.list(&dirs[0], Freshness::Monotonic),
            store.counts([dirs[1].clone(), dirs[2].clone()])
        )?;
        // An earlier release leaves the mark of an owner that it recovers, so equal numbers are trusted only where the
        // names would be too many to list.
        let dirs = if owners == indexed && owners > most_listed { &dirs[..1] } else { &dirs[..] };
        let mut listings = vec![open];
        if owners != indexed {
            listings.extend(store.snapshot(&[], &dirs[1..], Freshness::Monotonic).await?.dirs);
        }
        let (mut known, mut tries) = (Counted::default(), 0);
        known.add(&listings);
        loop {
            let records = read_records(store, &Vec::from_iter(known.unindexed.iter().copied())).await?;
            let lanes = records.iter().flat_map(|(owner, record)| record.lanes(*owner));
            let lanes = Vec::from_iter(BTreeSet::from_iter(lanes.chain(known.lanes.iter().cloned())));
            let alive = records.iter().map(|(owner, record)| owner.alive(record.revision));
            let paths = Vec::from_iter(nodes.iter().chain(&lanes).cloned().chain(alive));
            let (first, rest) = paths.split_at(fitting_one_request(&paths));
            let (mut snapshot, rest_found) = tokio::try_join!(
                biased;
                store.snapshot(first, dirs, Freshness::Monotonic),
                store.read_all(rest, Freshness::Monotonic)
            )?;
            let has_missed = known.add(&snapshot.dirs);
            tries += 1;
            // Where so many write at once, the next try would be spoilt too.
            if has_missed && tries < TRIES && rest.is_empty() && snapshot.dirs[0].len() <= most_listed.max(MANY_LANES) {
                continue;
            }

            snapshot.nodes.extend(rest_found);
            let mut found = snapshot.nodes.into_iter();
            let nodes = found.by_ref().take(nodes.len()).collect();
            let is_read = |owner: &OwnerId| records.iter().any(|(read, _)| read == owner);
            let mut is_exact = !has_missed && rest.is_empty() && unindexed_in(&snapshot.dirs).iter().all(is_read);
            let mut sum = Ledger::default();
            for (path, lane) in lanes.iter().zip(found.by_ref()).filter_map(|(path, lane)| Some((path, lane?))) {
                let ledger = codec::or_report(Ledger::decode(path, &lane));
                is_exact &= ledger.is_some();
                ledger.iter().for_each(|(_, ledger)| sum.merge(ledger));
            }
            let unindexed = records.into_iter().zip(found).filter_map(|((_, record), alive)| alive.map(|_| record));
            let open_lanes = snapshot.dirs[0].len();
            return Ok(Self { nodes, lanes: sum, is_exact, owners, open_lanes, unindexed: unindexed.collect() });
        }
    }
}

/// Whose counts are read.
#[derive(Default)]
struct Counted {
    lanes: BTreeSet<Path>,
    unindexed: BTreeSet<OwnerId>,
}

impl Counted {
    /// Takes in a listing of the open lanes, and perhaps those of the owners and the indexed. Returns whether any is new.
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
