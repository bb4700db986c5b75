//! Goes through the waiting log once, and puts each message in its key's line or sends it to have its parents looked at.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::lines::{Lines, PAGE};
use super::{ENDS_AT_ONCE, Round};
use crate::codec;
use crate::error::Result;
use crate::layout::Log;
use crate::log::Reader;
use crate::message::{End, KeyHash, Label, LineId, Waiter};
use crate::store::{Node, Path};
use crate::upkeep::Helper;

/// Looking further ahead lets one write to a line take more messages.
const MAX_BUCKETS_AHEAD: usize = 32;
const MAX_GROUP: usize = 8 * PAGE;
/// While there are notes to deal with.
const LIST_EVERY: Duration = Duration::from_millis(50);
const GROUPS_AT_ONCE: usize = 256;

/// All before this place in the waiting log have been dealt with.
#[derive(Clone, Copy, PartialEq, prost::Message)]
struct Cursor {
    #[prost(uint64, tag = "1")]
    bucket: u64,
    #[prost(uint64, tag = "2")]
    order: u64,
}

#[derive(Default)]
pub(super) struct Arrivals {
    /// In the order of their first messages.
    groups: VecDeque<Group>,
    /// Where the listing that they came from ended.
    listed_to: Cursor,
    listed_at: Option<Instant>,
    buckets_ahead: usize,
}

/// Messages of one key, or one message that has parents, each with its order in its bucket.
struct Group {
    key: Option<KeyHash>,
    waiters: Vec<(Waiter, u64)>,
}

impl Arrivals {
    /// A cursor that cannot be read starts over, which is only slow.
    pub(super) fn from(path: &Path, cursor: &Node) -> Self {
        Self { listed_to: codec::decode(path, cursor).unwrap_or_default(), ..Self::default() }
    }

    /// Takes some, with up to half of the budget. Returns the cursor to store, if there were any.
    pub(super) async fn line_up(
        &mut self,
        helper: Helper<'_>,
        lines: &mut Lines,
        round: &mut Round<'_>,
    ) -> Result<Option<Bytes>> {
        let is_busy = !round.change.ops.is_empty() && self.listed_at.is_some_and(|at| at.elapsed() < LIST_EVERY);
        if self.groups.is_empty() && !is_busy {
            self.listed_at = Some(Instant::now());
            self.list(helper).await?;
        }
        let count = self.groups.len().min(GROUPS_AT_ONCE);
        if count == 0 || round.work.ends.len() + round.work.dependents.len() >= 2 * ENDS_AT_ONCE {
            return Ok(None);
        }
        let ids: Vec<LineId> = self.groups.range(..count).filter_map(|group| group.key.map(LineId::Key)).collect();
        lines.load_tails(&*helper.ctx.store, &ids).await?;
        for _ in 0..count {
            let Some(Group { key, waiters }) = round.budget.is_under(2).then(|| self.groups.pop_front()).flatten()
            else {
                break;
            };
            let Some(id) = key.map(LineId::Key) else {
                round.work.dependents.extend(waiters.into_iter().map(|(waiter, _)| waiter));
                continue;
            };
            // The cursor stays before the first group that is left, so another usher may have come this way.
            let last = lines.get(id).map(|line| (line.last_bucket, line.last_order));
            for (waiter, order) in waiters.into_iter().filter(|(waiter, order)| Some((waiter.bucket, *order)) > last) {
                lines.push(id, waiter, order, &mut round.budget);
            }
            round.work.ends.extend(last.is_none().then(|| End::new(id, 0)));
        }
        let next =
            self.groups.front().map(|group| Cursor { bucket: group.waiters[0].0.bucket, order: group.waiters[0].1 });
        Ok(Some(codec::encode(&next.unwrap_or(self.listed_to))))
    }

    async fn list(&mut self, Helper { ctx, queue, trimmer, .. }: Helper<'_>) -> Result<()> {
        let (mut reader, mut open) = (Reader::starting_at(queue, Log::Waiting, self.listed_to.bucket), BTreeMap::new());
        let (from, mut buckets) = (self.listed_to, 0);
        while buckets <= self.buckets_ahead || self.groups.is_empty() {
            let Some(page) = reader.next_page(&*ctx.store).await? else { break };
            let bucket = page.bucket.place.bucket;
            if page.is_closed && page.entries.is_empty() {
                trimmer.note(&page.bucket);
            }
            for entry in page.entries.into_iter().filter(|entry| (bucket, entry.order) >= (from.bucket, from.order)) {
                self.listed_to = Cursor { bucket, order: entry.order.saturating_add(1) };
                let Some(Label { key, .. }) = Label::parse(&entry.name) else { continue };
                let joined = key.and_then(|key| open.get(&key)).copied();
                let index =
                    joined.filter(|&index: &usize| self.groups[index].waiters.len() < MAX_GROUP).unwrap_or_else(|| {
                        open.extend(key.map(|key| (key, self.groups.len())));
                        self.groups.push_back(Group { key, waiters: Vec::new() });
                        self.groups.len() - 1
                    });
                self.groups[index].waiters.push((Waiter { bucket, name: entry.name, parents_ended: 0 }, entry.order));
            }
            if !page.is_closed {
                return Ok(());
            }
            (self.listed_to, buckets) = (Cursor { bucket: bucket + 1, order: 0 }, buckets + 1);
        }
        self.buckets_ahead = (8 * buckets).min(MAX_BUCKETS_AHEAD - 1);
        Ok(())
    }
}
