//! A cursor: a feed's position in one ready log, with the messages that it may claim next and the watches that tell it of
//! more.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use tokio::time::Instant;

use super::share::{Peers, Position, SharePolicy};
use crate::base::{MutexExt, Result};
use crate::consume::source::Source;
use crate::log::{BucketPage, Reader};
use crate::message::{Address, Label};
use crate::schema::layout::{Bucket, Log};
use crate::store::{Target, Watch};

pub(super) struct Cursor {
    pub log: Log,
    pub share: SharePolicy,
    reader: Reader,
    /// The bucket of the last page, and when that was read.
    page: Option<(Arc<Bucket>, Instant)>,
    candidates: VecDeque<Candidate>,
    stage: Stage,
    /// From this bucket on, each closed bucket goes whole to one consumer. The current bucket is finished in the way that
    /// it was begun.
    whole_from: Option<u64>,
    /// The watch for appends to the open bucket, with that bucket's number.
    appends: Option<(u64, Watch)>,
    /// The watch on the log's own node, which changes when the open bucket is closed.
    roll: Option<Watch>,
}

/// A listed message that this consumer may claim.
struct Candidate {
    name: String,
    label: Label,
    order: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// There may be more to read.
    Behind,
    /// The last page was the open bucket. The cursor must set its watches and then read again, to be sure that it misses
    /// nothing.
    AtTail,
    /// Nothing is to be done until a watch fires.
    Parked,
}

impl Cursor {
    pub(super) fn new(source: &Source, log: Log) -> Self {
        Self {
            log,
            share: SharePolicy::default(),
            reader: Reader::new(source.queue(), log),
            page: None,
            candidates: VecDeque::new(),
            stage: Stage::Behind,
            whole_from: None,
            appends: None,
            roll: None,
        }
    }

    pub(super) fn has_candidates(&self) -> bool {
        !self.candidates.is_empty()
    }

    pub(super) fn is_parked(&self) -> bool {
        self.stage == Stage::Parked && !self.has_candidates()
    }

    pub(super) fn is_at_tail(&self) -> bool {
        self.stage == Stage::AtTail
    }

    /// The bucket that the candidates are in, and when they were listed.
    pub(super) fn listed(&self) -> Option<(u64, Instant)> {
        self.page.as_ref().filter(|_| self.has_candidates()).map(|(bucket, at)| (bucket.place.bucket, *at))
    }

    pub(super) fn rewind(&mut self, bucket: u64) {
        let bucket = self.listed().map_or(bucket, |(listed, _)| listed.min(bucket));
        self.reader.rewind(bucket);
        self.share.rewound(bucket);
        self.candidates.clear();
        self.stage = Stage::Behind;
    }

    /// Whether a watch has fired.
    pub(super) fn poll_watches(&mut self, source: &Source, peers: &Peers, cx: &mut Context<'_>) -> bool {
        let was_parked = self.is_parked();
        let has_rolled = self.roll.take_if(|watch| watch.poll_unpin(cx).is_ready()).is_some();
        let added = self.appends.as_mut().map_or(Poll::Pending, |(_, watch)| watch.poll_unpin(cx));
        let has_fired = has_rolled || added.is_ready();
        if has_fired && self.stage == Stage::Parked {
            self.stage = Stage::Behind;
        }
        if let Poll::Ready(added) = added {
            self.appends = None;
            // Claiming the messages that the watch event names, before listing the bucket, takes a round trip off the
            // latency.
            if let Some((bucket, _)) = self.page.as_ref().filter(|_| was_parked && !added.is_empty()) {
                self.choose(source, peers, self.reader.preview(bucket, added));
                self.stage = Stage::AtTail;
            }
        }
        has_fired
    }

    /// Reads one page, once the candidates have run out. If `waits` is false, the cursor stops at the end of the log and
    /// sets no watch.
    pub(super) async fn advance(&mut self, source: &Source, peers: &Peers, waits: bool, is_fast: bool) -> Result<()> {
        if self.is_at_tail() && waits {
            self.arm(source).await?;
        }
        let next = self.page.as_ref().map_or(0, |(bucket, _)| bucket.place.bucket + 1);
        self.whole_from = is_fast.then(|| self.whole_from.unwrap_or(next));
        let (share, whole_from) = (&mut self.share, self.whole_from);
        let is_anothers =
            |bucket| whole_distance(whole_from, peers, bucket).is_some_and(|d| !share.admits((bucket, 0), d));
        self.reader.skip_while(source.store(), is_anothers).await?;
        let Some(page) = self.reader.next_page(source.store()).await? else {
            self.stage = Stage::Parked;
            return Ok(());
        };
        let number = page.bucket.place.bucket;
        self.appends.take_if(|(watched, _)| *watched < number);
        let is_armed = self.roll.is_some() && self.appends.as_ref().is_some_and(|(watched, _)| *watched == number);
        self.stage = match page.is_closed {
            true => Stage::Behind,
            false if is_armed || !waits => Stage::Parked,
            false => Stage::AtTail,
        };
        self.choose(source, peers, page);
        Ok(())
    }

    async fn arm(&mut self, source: &Source) -> Result<()> {
        let Some((bucket, _)) = &self.page else { return Ok(()) };
        if self.roll.is_none() {
            self.roll = Some(source.store().watch(Target::Node(source.queue().log(self.log))).await?);
        }
        if self.appends.as_ref().is_none_or(|(watched, _)| *watched != bucket.place.bucket) {
            let watch = source.store().watch(Target::Additions(bucket.messages.clone())).await?;
            self.appends = Some((bucket.place.bucket, watch));
        }
        Ok(())
    }

    fn choose(&mut self, source: &Source, peers: &Peers, page: BucketPage) {
        let number = page.bucket.place.bucket;
        source.note_if_spent(&page);
        let (is_final, mut wants_any) = (page.is_closed && page.is_whole && !page.entries.is_empty(), false);
        // Locks in another consumer's bucket show that it is at work there. A race with that consumer would last to the
        // end of the bucket, so this consumer waits longer.
        let is_begun = page.entries.iter().any(|entry| entry.is_locked);
        let whole = whole_distance(self.whole_from, peers, number).filter(|_| page.is_closed);
        let whole = whole.map(|distance| if distance > 0 && is_begun { distance + peers.count() } else { distance });
        for entry in page.entries {
            let Some(label) = source.wanted(&entry.name) else { continue };
            wants_any = true;
            if !entry.is_locked
                && self.share.admits((number, entry.order), whole.unwrap_or_else(|| peers.distance(&label)))
            {
                self.candidates.push_back(Candidate { name: entry.name, label, order: entry.order });
            }
        }
        if is_final && !wants_any {
            self.reader.ignore(number);
        }
        self.page = Some((page.bucket, Instant::now()));
    }

    /// Takes the first candidates: at most `messages` of them, in at most `runs` runs of neighbouring UIDs, and weighing
    /// at most `bytes` unless the first alone weighs more. A run lock counts as one more run. Of equal messages that need
    /// the same run lock, only the first is taken.
    pub(super) fn take(&mut self, source: &Source, messages: usize, mut runs: usize, bytes: usize) -> Vec<Address> {
        let Some((bucket, _)) = &self.page else { return Vec::new() };
        let (mut addresses, mut weight, mut last): (Vec<Address>, _, Option<Position>) = (Vec::new(), 0, None);
        while let Some(Candidate { name, label, order }) =
            self.candidates.front().filter(|_| addresses.len() < messages)
        {
            let starts_run = addresses.last().is_none_or(|previous| !label.follows(&previous.label));
            let conditions = usize::from(starts_run) + usize::from(label.exclusive.is_some());
            if !addresses.is_empty() && (weight + label.weight() > bytes || conditions > runs) {
                break;
            }
            if label.exclusive.is_none_or(|digest| source.blocked.locked().insert(digest)) {
                (weight, runs) = (weight + label.weight(), runs.saturating_sub(conditions));
                addresses.push(Address::labelled(bucket, name, *label));
                last = Some((bucket.place.bucket, *order));
            }
            self.candidates.pop_front();
        }
        last.into_iter().for_each(|position| self.share.claimed(position, Instant::now()));
        addresses
    }
}

/// How many consumers come before this one for `bucket`, if that bucket goes whole to one consumer.
fn whole_distance(whole_from: Option<u64>, peers: &Peers, bucket: u64) -> Option<usize> {
    whole_from.filter(|&from| from <= bucket).and_then(|_| peers.distance_to_bucket(bucket))
}
