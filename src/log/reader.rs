//! Reading a log from a position, one bucket at a time.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashSet;

use super::tail::open_bucket;
use crate::base::Result;
use crate::schema::layout::{Bucket, Log, Place, parse_bucket};
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Child, Freshness, Store};

/// The logs in a listing of a queue's directory: the ready logs, highest priority first, and then the others.
pub(crate) fn logs_in(queue: QueueId, listing: &[Child]) -> Vec<Log> {
    let mut logs: Vec<Log> =
        codec::parse_names(&queue.dir(), listing, QueueId::parse_child).into_iter().flatten().collect();
    logs.sort_by_key(|&log| listing_order(log));
    logs
}

fn listing_order(log: Log) -> impl Ord {
    (std::cmp::Reverse(log.is_ready().then_some(log)), log)
}

pub(crate) async fn buckets(store: &(dyn Store + 'static), queue: QueueId, log: Log) -> Result<BTreeSet<u64>> {
    let listing = store.list(&queue.log(log), Freshness::Monotonic).await?;
    Ok(codec::parse_names(&queue.log(log), &listing, parse_bucket).into_iter().collect())
}

/// A cursor over one log.
pub(crate) struct Reader {
    queue: QueueId,
    /// The bucket to read next. If it does not exist, the reader takes the first later bucket that does.
    place: Place,
    /// The order of the last entry read from that bucket.
    after: Option<u64>,
    /// The buckets from `place` on that existed at the last listing.
    known: VecDeque<u64>,
    ignored: BTreeSet<u64>,
    /// Whether to stop after the buckets in `known`.
    is_bounded: bool,
}

/// What one snapshot showed of a bucket, leaving out what earlier pages held.
pub(crate) struct BucketPage {
    pub bucket: Arc<Bucket>,
    pub entries: Vec<ListedMessage>,
    /// Whether `entries` is all that the bucket holds.
    pub is_whole: bool,
    /// Whether the bucket is closed. If so, nothing more will be appended to it, and the reader has moved on.
    pub is_closed: bool,
}

pub(crate) struct ListedMessage {
    pub name: String,
    pub order: u64,
    pub is_locked: bool,
}

impl Reader {
    pub(crate) fn new(queue: QueueId, log: Log) -> Self {
        Self {
            queue,
            place: Place { log, bucket: 0 },
            after: None,
            known: VecDeque::new(),
            ignored: BTreeSet::new(),
            is_bounded: false,
        }
    }

    pub(crate) fn starting_at(queue: QueueId, log: Log, bucket: u64) -> Self {
        Self { place: Place { log, bucket }, ..Self::new(queue, log) }
    }

    /// Goes back to the start of `bucket`, unless that still lies ahead.
    pub(crate) fn rewind(&mut self, bucket: u64) {
        if bucket < self.place.bucket {
            self.place.bucket = bucket;
            self.known.clear();
        }
        if bucket == self.place.bucket {
            self.after = None;
        }
    }

    /// Makes a page of the messages that a watch saw appended to the bucket being read. The reader does not advance,
    /// because a watch can miss messages. Only a listing advances it.
    pub(crate) fn preview(&self, bucket: &Arc<Bucket>, added: Vec<Child>) -> BucketPage {
        let unread = added.into_iter().filter(|child| self.after.is_none_or(|after| child.order > after));
        let entries = unread.map(|Child { name, order }| ListedMessage { name, order, is_locked: false }).collect();
        BucketPage { bucket: bucket.clone(), entries, is_whole: false, is_closed: false }
    }

    /// Leaves a closed bucket out of every later pass.
    pub(crate) fn ignore(&mut self, bucket: u64) {
        self.ignored.insert(bucket);
    }

    /// Skips the next closed buckets for as long as `is_skipped` accepts them, without listing them.
    pub(crate) async fn skip_while(
        &mut self,
        store: &(dyn Store + 'static),
        mut is_skipped: impl FnMut(u64) -> bool,
    ) -> Result<()> {
        self.find_buckets(store).await?;
        while self.known.len() > 1 && is_skipped(self.known[0]) {
            self.known.pop_front();
            (self.place.bucket, self.after) = (self.known[0], None);
        }
        Ok(())
    }

    async fn find_buckets(&mut self, store: &(dyn Store + 'static)) -> Result<()> {
        if self.known.is_empty() && !self.is_bounded {
            let buckets = buckets(store, self.queue, self.place.log).await?;
            self.ignored.retain(|bucket| buckets.contains(bucket));
            self.known = buckets.range(self.place.bucket..).filter(|n| !self.ignored.contains(n)).copied().collect();
        }
        Ok(())
    }

    /// `None` means that the log does not exist. Safe to cancel.
    pub(crate) async fn next_page(&mut self, store: &(dyn Store + 'static)) -> Result<Option<BucketPage>> {
        self.find_buckets(store).await?;
        let log = self.queue.log(self.place.log);
        let Some(&number) = self.known.front() else { return Ok(None) };
        let bucket = self.queue.bucket(Place { bucket: number, ..self.place });
        // One snapshot: a listing made before the bucket closed could miss its last messages.
        let dirs = [bucket.messages.clone(), bucket.locks.clone()];
        let ([Some(head)], [mut messages, locks]) = store.view([log.clone()], dirs, Freshness::Monotonic).await? else {
            return Ok(None);
        };
        // If the log's node cannot be read, a bucket counts as closed if a later bucket was listed.
        let is_closed = codec::or_report(open_bucket(&log, &head)).map_or(self.known.len() > 1, |open| open > number);
        // A foreign name may end in any number, which must not move the reader past the messages.
        let uid = |name: &str| Uid::parse(name.split(['-', '.']).next()?);
        messages.retain(|child| codec::recognised(&bucket.messages, &child.name, uid(&child.name)).is_some());

        let after = self.after.filter(|_| number == self.place.bucket);
        let (held, last) = (messages.len(), messages.last().map(|child| child.order));
        let locked: HashSet<&str> = locks.iter().map(|lock| lock.name.as_str()).collect();
        let entries: Vec<ListedMessage> = messages
            .into_iter()
            .filter(|child| after.is_none_or(|after| child.order > after))
            .map(|Child { name, order }| ListedMessage { is_locked: locked.contains(name.as_str()), name, order })
            .collect();
        (self.place.bucket, self.after) = if is_closed { (number + 1, None) } else { (number, after.max(last)) };
        if is_closed {
            self.known.pop_front();
        }
        Ok(Some(BucketPage { bucket: Arc::new(bucket), is_whole: entries.len() == held, entries, is_closed }))
    }
}

/// One pass over some of the logs of a queue.
pub(crate) struct Scan {
    readers: VecDeque<Reader>,
}

impl Scan {
    /// `None` means that the queue was destroyed.
    pub(crate) async fn start(
        store: &(dyn Store + 'static),
        queue: QueueId,
        picks: impl Fn(Log) -> bool,
    ) -> Result<Option<Self>> {
        let ([wake], [logs]) = store.view([queue.wake()], [queue.dir()], Freshness::Latest).await?;
        Ok(wake.map(|_| Self {
            readers: logs_in(queue, &logs)
                .into_iter()
                .filter(|&log| picks(log))
                .map(|log| Reader::new(queue, log))
                .collect(),
        }))
    }

    /// Leaves out the buckets that are opened later, so that the scan ends however fast messages arrive.
    pub(crate) async fn bounded(mut self, store: &(dyn Store + 'static)) -> Result<Self> {
        futures::future::try_join_all(self.readers.iter_mut().map(|reader| reader.find_buckets(store))).await?;
        self.readers.iter_mut().for_each(|reader| reader.is_bounded = true);
        Ok(self)
    }

    /// For a [bounded](Self::bounded) scan: leaves out the buckets that are not wanted.
    pub(crate) fn retain(&mut self, mut is_wanted: impl FnMut(Place) -> bool) {
        for Reader { known, place, .. } in &mut self.readers {
            known.retain(|&bucket| is_wanted(Place { bucket, ..*place }));
        }
    }

    /// For a bounded scan: skips to just after the message whose order is `after` in the bucket `start`.
    pub(crate) fn skip_to(&mut self, start: Place, after: u64) {
        self.retain(|place| (listing_order(place.log), place.bucket) >= (listing_order(start.log), start.bucket));
        for reader in self.readers.iter_mut().filter(|reader| reader.place.log == start.log) {
            (reader.place, reader.after) = (start, Some(after));
        }
    }

    /// Leaves a closed bucket out.
    pub(crate) fn ignore(&mut self, place: Place) {
        self.readers
            .iter_mut()
            .filter(|reader| reader.place.log == place.log)
            .for_each(|reader| reader.ignore(place.bucket));
    }

    /// Safe to cancel, and to call again after an error.
    pub(crate) async fn next_page(&mut self, store: &(dyn Store + 'static)) -> Result<Option<BucketPage>> {
        while let Some(reader) = self.readers.front_mut() {
            let page = reader.next_page(store).await?;
            if page.as_ref().is_none_or(|page| !page.is_closed) {
                self.readers.pop_front();
            }
            if page.is_some() {
                return Ok(page);
            }
        }
        Ok(None)
    }
}
