//! Reads the waiting log once. Each keyed message goes in its key's wait list, and each child is handed on to have its
//! parents checked.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::lists::{PAGE, WaitLists};
use super::round::{EVENTS_AT_ONCE, WaitRound};
use crate::base::Result;
use crate::log::Reader;
use crate::maintenance::duty::QueueContext;
use crate::message::{FinishedEvent, KeyHash, Label, WaitListId, Waiter};
use crate::schema::codec;
use crate::schema::layout::Log;
use crate::store::{Node, Path};

/// Reading further ahead lets one write to a wait list add more messages.
const MAX_BUCKETS_AHEAD: usize = 32;
const MAX_GROUP: usize = 8 * PAGE;
/// The least time between listings of the waiting log, while there are finished events to handle.
const LIST_EVERY: Duration = Duration::from_millis(50);
const GROUPS_AT_ONCE: usize = 256;

/// A position in the waiting log. It is stored as the cursor, before which every message has been dealt with.
#[derive(Clone, Copy, PartialEq, prost::Message)]
struct ArrivalsPosition {
    #[prost(uint64, tag = "1")]
    bucket: u64,
    #[prost(uint64, tag = "2")]
    order: u64,
}

/// The messages that have been listed from the waiting log, and are not yet in a wait list.
#[derive(Default)]
pub(super) struct Arrivals {
    /// In the order of their first messages.
    groups: VecDeque<ArrivalGroup>,
    /// Where the listing that `groups` came from ended.
    listed_to: ArrivalsPosition,
    listed_at: Option<Instant>,
    buckets_ahead: usize,
}

/// Messages of one key, or one message that has parents, each with its order in its bucket.
struct ArrivalGroup {
    key: Option<KeyHash>,
    waiters: Vec<(Waiter, u64)>,
}

impl Arrivals {
    /// Starts at the stored cursor. If the cursor cannot be read, starts at the beginning of the log, which is slow but
    /// safe.
    pub(super) fn from(path: &Path, cursor: &Node) -> Self {
        Self { listed_to: codec::decode(path, cursor).unwrap_or_default(), ..Self::default() }
    }

    /// Adds new arrivals to the round, until the round is half full. Returns the cursor to store, or `None` if there were
    /// no arrivals or the round has too much work already.
    pub(super) async fn enlist(
        &mut self,
        queue_ctx: QueueContext<'_>,
        wait_lists: &mut WaitLists,
        round: &mut WaitRound<'_>,
    ) -> Result<Option<Bytes>> {
        let is_busy = !round.ops.is_empty() && self.listed_at.is_some_and(|at| at.elapsed() < LIST_EVERY);
        if self.groups.is_empty() && !is_busy {
            self.listed_at = Some(Instant::now());
            self.list(queue_ctx).await?;
        }
        let count = self.groups.len().min(GROUPS_AT_ONCE);
        if count == 0 || round.work.events.len() + round.work.dependents.len() >= 2 * EVENTS_AT_ONCE {
            return Ok(None);
        }
        let ids: Vec<WaitListId> =
            self.groups.range(..count).filter_map(|group| group.key.map(WaitListId::Key)).collect();
        wait_lists.load_tails(&*queue_ctx.ctx.store, &ids).await?;
        for _ in 0..count {
            let Some(ArrivalGroup { key, waiters }) =
                round.size.is_under_half().then(|| self.groups.pop_front()).flatten()
            else {
                break;
            };
            let Some(id) = key.map(WaitListId::Key) else {
                round.work.dependents.extend(waiters.into_iter().map(|(waiter, _)| waiter));
                continue;
            };
            // The cursor stays before the first group that is left, so another scheduler may already have added some of
            // these messages.
            let last = wait_lists.get(id).map(|wait_list| (wait_list.last_bucket, wait_list.last_order));
            for (waiter, order) in waiters.into_iter().filter(|(waiter, order)| Some((waiter.bucket, *order)) > last) {
                wait_lists.push(id, waiter, order, &mut round.size);
            }
            round.work.events.extend(last.is_none().then(|| FinishedEvent::new(id, 0)));
        }
        let next = self
            .groups
            .front()
            .map(|group| ArrivalsPosition { bucket: group.waiters[0].0.bucket, order: group.waiters[0].1 });
        Ok(Some(codec::encode(&next.unwrap_or(self.listed_to))))
    }

    async fn list(&mut self, QueueContext { ctx, queue, chores, .. }: QueueContext<'_>) -> Result<()> {
        let (mut reader, mut open) = (Reader::starting_at(queue, Log::Waiting, self.listed_to.bucket), BTreeMap::new());
        let (from, mut buckets) = (self.listed_to, 0);
        while buckets <= self.buckets_ahead || self.groups.is_empty() {
            let Some(page) = reader.next_page(&*ctx.store).await? else { break };
            let bucket = page.bucket.place.bucket;
            if page.is_closed && page.entries.is_empty() {
                chores.note_vacated(&page.bucket);
            }
            for entry in page.entries.into_iter().filter(|entry| (bucket, entry.order) >= (from.bucket, from.order)) {
                self.listed_to = ArrivalsPosition { bucket, order: entry.order.saturating_add(1) };
                let Some(Label { key, .. }) = Label::parse(&entry.name) else { continue };
                let joined = key.and_then(|key| open.get(&key)).copied();
                let index =
                    joined.filter(|&index: &usize| self.groups[index].waiters.len() < MAX_GROUP).unwrap_or_else(|| {
                        open.extend(key.map(|key| (key, self.groups.len())));
                        self.groups.push_back(ArrivalGroup { key, waiters: Vec::new() });
                        self.groups.len() - 1
                    });
                self.groups[index].waiters.push((Waiter { bucket, name: entry.name, parents_ended: 0 }, entry.order));
            }
            if !page.is_closed {
                return Ok(());
            }
            (self.listed_to, buckets) = (ArrivalsPosition { bucket: bucket + 1, order: 0 }, buckets + 1);
        }
        self.buckets_ahead = (8 * buckets).min(MAX_BUCKETS_AHEAD - 1);
        Ok(())
    }
}
