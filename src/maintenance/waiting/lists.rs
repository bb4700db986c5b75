//! Wait lists: the messages that wait for one key, or for one parent. A list's own node holds its first page, and each
//! further page is a node beside it.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message as _;

use super::round::RoundSize;
use crate::base::Result;
use crate::lookup::{Located, locate_moved};
use crate::message::{FinishedEvent, Label, MessageId, Pointer, WaitListId, Waiter, parents};
use crate::schema::layout::Log;
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Op, Path, Store};

/// How many messages a page holds. As a list advances, its node is written once for each page, and not for each turn.
pub(super) const PAGE: usize = 32;
const MAX_CACHED: usize = 4096;

/// One stored page of a wait list. Pages after the first have only `waiters`.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct WaitListRecord {
    /// The messages of this page. In a key's wait list, the first few may already have had their turns.
    #[prost(message, repeated, tag = "1")]
    pub waiters: Vec<Waiter>,
    /// The turn number of the first of `waiters`.
    #[prost(uint64, tag = "2")]
    pub first_turn: u64,
    /// The further pages are numbered from `pages_turned + 1` to `pages_made`.
    #[prost(uint64, tag = "3")]
    pages_turned: u64,
    #[prost(uint64, tag = "4")]
    pages_made: u64,
    /// With `last_order`, the position in the waiting log of the last message that was added, so that no message is added
    /// twice.
    #[prost(uint64, tag = "5")]
    pub last_bucket: u64,
    #[prost(uint64, tag = "6")]
    pub last_order: u64,
}

/// A cache of the wait lists that the scheduler has read or changed. It is valid until another scheduler commits a round.
pub(super) struct WaitLists {
    queue: QueueId,
    /// Keyed by wait list and page number.
    nodes: BTreeMap<(WaitListId, u64), CachedWaitList>,
    changed: Vec<(WaitListId, u64)>,
}

#[derive(Default)]
struct CachedWaitList {
    wait_list: Option<WaitListRecord>,
    is_stored: bool,
    is_changed: bool,
}

impl WaitListRecord {
    fn next_page(&self) -> Option<u64> {
        (self.pages_turned < self.pages_made).then(|| self.pages_turned + 1)
    }

    /// The messages of this page from `turn` on.
    fn waiters_from(&self, turn: u64) -> &[Waiter] {
        self.waiters.get(turn.saturating_sub(self.first_turn) as usize..).unwrap_or_default()
    }

    fn end_turn(&self) -> u64 {
        self.first_turn.wrapping_add(self.waiters.len() as u64)
    }
}

impl WaitLists {
    pub(super) fn new(queue: QueueId) -> Self {
        Self { queue, nodes: BTreeMap::new(), changed: Vec::new() }
    }

    pub(super) fn get(&self, id: WaitListId) -> Option<&WaitListRecord> {
        self.page(id, 0)
    }

    fn page(&self, id: WaitListId, page: u64) -> Option<&WaitListRecord> {
        self.nodes.get(&(id, page))?.wait_list.as_ref()
    }

    fn is_unreadable(&self, id: WaitListId, page: u64) -> bool {
        self.nodes.get(&(id, page)).is_some_and(|node| node.is_stored && node.wait_list.is_none() && !node.is_changed)
    }

    async fn load(&mut self, store: &(dyn Store + 'static), mut wanted: Vec<(WaitListId, u64)>) -> Result<()> {
        wanted.retain(|key| !self.nodes.contains_key(key));
        let paths: Vec<Path> = wanted.iter().map(|&(id, page)| self.queue.wait_list(id, page)).collect();
        for ((key, path), node) in
            wanted.into_iter().zip(&paths).zip(store.read_all(&paths, Freshness::Monotonic).await?)
        {
            let wait_list = node.as_ref().and_then(|node| codec::or_report(codec::decode(path, node)));
            self.nodes.insert(key, CachedWaitList { wait_list, is_stored: node.is_some(), is_changed: false });
        }
        Ok(())
    }

    /// Reads what [`push`](Self::push) needs.
    pub(super) async fn load_tails(&mut self, store: &(dyn Store + 'static), ids: &[WaitListId]) -> Result<()> {
        self.load(store, ids.iter().map(|&id| (id, 0)).collect()).await?;
        let last_page = |&id: &WaitListId| {
            self.get(id).and_then(|wait_list| wait_list.next_page().map(|_| (id, wait_list.pages_made)))
        };
        self.load(store, ids.iter().filter_map(last_page).collect()).await
    }

    /// Reads the pages that are needed to advance the wait lists which `events` name.
    pub(super) async fn load_for(&mut self, store: &(dyn Store + 'static), events: &[FinishedEvent]) -> Result<()> {
        let events: Vec<_> = events.iter().filter_map(|event| Some((event.wait_list()?, event.next_turn))).collect();
        self.load(store, events.iter().map(|&(id, _)| (id, 0)).collect()).await?;
        let next_page = |&(id, turn): &(WaitListId, u64)| {
            let wait_list = self
                .get(id)
                .filter(|wait_list| matches!(id, WaitListId::Parent(_)) || wait_list.waiters_from(turn).is_empty())?;
            Some((id, wait_list.next_page()?))
        };
        self.load(store, events.iter().filter_map(next_page).collect()).await
    }

    /// Gives a page to modify. The first time in a round, adds the page's write to `size`.
    fn change(&mut self, id: WaitListId, page: u64, size: &mut RoundSize<'_>) -> &mut Option<WaitListRecord> {
        let node = self.nodes.entry((id, page)).or_default();
        if !std::mem::replace(&mut node.is_changed, true) {
            self.changed.push((id, page));
            let write =
                Op::WriteOwned { path: self.queue.wait_list(id, page), data: Bytes::new(), is_new: !node.is_stored };
            size.0.add_op(&write);
            size.0.add_bytes(node.wait_list.as_ref().map_or(0, WaitListRecord::encoded_len));
        }
        &mut node.wait_list
    }

    /// Appends a message to a wait list, and creates the list if necessary. `order` is the message's order in its bucket.
    /// Does nothing if the list's first or last page cannot be read.
    pub(super) fn push(&mut self, id: WaitListId, waiter: Waiter, order: u64, size: &mut RoundSize<'_>) {
        let last = self.get(id).and_then(|wait_list| wait_list.next_page().map(|_| wait_list.pages_made)).unwrap_or(0);
        if self.is_unreadable(id, 0) || self.is_unreadable(id, last) {
            return;
        }
        let is_full = self.page(id, last).is_some_and(|page| page.waiters.len() >= PAGE);
        let wait_list = self.change(id, 0, size).get_or_insert_default();
        (wait_list.last_bucket, wait_list.last_order) = (waiter.bucket, order);
        wait_list.pages_made = wait_list.pages_made.saturating_add(is_full.into());
        let page = if is_full { wait_list.pages_made } else { last };
        size.0.add_bytes(waiter.encoded_len() + 2);
        self.change(id, page, size).get_or_insert_default().waiters.push(waiter);
    }

    /// Returns the first turn from `turn` on that the wait list holds, and the messages from that turn to the end of
    /// their page. `None` if the list does not exist, or its next page cannot be read.
    pub(super) fn peek(&self, id: WaitListId, turn: u64) -> Option<(u64, &[Waiter])> {
        let wait_list = self.get(id)?;
        match wait_list.next_page().filter(|_| wait_list.waiters_from(turn).is_empty()) {
            None => Some((turn.max(wait_list.first_turn), wait_list.waiters_from(turn))),
            Some(page) if self.is_unreadable(id, page) => None,
            Some(page) => Some((wait_list.end_turn(), self.page(id, page).map_or(&[], |page| &page.waiters))),
        }
    }

    /// Records that every message before `turn` has left the wait list, and moves to the next page if the first is used
    /// up. Returns `false` if the list has ended, in which case it is deleted.
    pub(super) fn advance_to(&mut self, id: WaitListId, turn: u64, size: &mut RoundSize<'_>) -> bool {
        let Some(wait_list) = self.get(id) else { return false };
        if !wait_list.waiters_from(turn).is_empty() {
            return true;
        }
        let Some(page) = wait_list.next_page() else {
            *self.change(id, 0, size) = None;
            return false;
        };
        if self.nodes.contains_key(&(id, page)) && !self.is_unreadable(id, page) {
            let waiters = self.change(id, page, size).take().unwrap_or_default().waiters;
            let wait_list = self.change(id, 0, size).get_or_insert_default();
            (wait_list.first_turn, wait_list.pages_turned, wait_list.waiters) = (wait_list.end_turn(), page, waiters);
        }
        true
    }

    /// The steps that store the changed pages. If they do not commit, this whole cache must be dropped.
    pub(super) fn flush(&mut self) -> Vec<Op> {
        let mut ops = Vec::new();
        for (id, page) in self.changed.drain(..) {
            let (Some(node), path) = (self.nodes.get_mut(&(id, page)), self.queue.wait_list(id, page)) else {
                continue;
            };
            ops.extend(match &node.wait_list {
                Some(wait_list) => {
                    Some(Op::WriteOwned { path, data: codec::encode(wait_list), is_new: !node.is_stored })
                }
                None => node.is_stored.then_some(Op::DeleteOwned { path }),
            });
            (node.is_stored, node.is_changed) = (node.wait_list.is_some(), false);
        }
        let has_room = self.nodes.len() <= MAX_CACHED;
        self.nodes.retain(|_, node| has_room && node.wait_list.is_some());
        ops
    }
}

/// The full id of the parent that a wait list is for. The list's name has only the parent's UID, so the id comes from the
/// list of parents of any child that is still in the wait list.
pub(crate) async fn awaited_parent(
    store: &(dyn Store + 'static),
    queue: QueueId,
    id: WaitListId,
) -> Result<Option<MessageId>> {
    let (WaitListId::Parent(uid), mut wait_lists) = (id, WaitLists::new(queue)) else { return Ok(None) };
    wait_lists.load(store, vec![(id, 0)]).await?;
    let further = wait_lists.get(id).map(|wait_list| wait_list.pages_turned.saturating_add(1)..=wait_list.pages_made);
    for page in [0].into_iter().chain(further.into_iter().flatten()) {
        wait_lists.load(store, vec![(id, page)]).await?;
        let Some(WaitListRecord { waiters, .. }) = wait_lists.page(id, page) else { break };
        for path in waiters.iter().filter_map(|waiter| Some(queue.parents(Label::parse(&waiter.name)?.uid))) {
            if let Some(list) = store.read(&path, Freshness::Monotonic).await? {
                return Ok(parents::decode(&path, Some(&list))?.ids.into_iter().find(|parent| parent.uid == uid));
            }
        }
    }
    Ok(None)
}

/// The message that has the turn in a key's wait list. That message has left the waiting log, so it has an index node.
pub(crate) async fn key_holder(
    store: &(dyn Store + 'static),
    queue: QueueId,
    id: WaitListId,
) -> Result<Option<Located>> {
    let path = queue.wait_list(id, 0);
    let Some(node) = store.read(&path, Freshness::Monotonic).await? else { return Ok(None) };
    let waiters = codec::decode::<WaitListRecord>(&path, &node)?.waiters;
    let uids: Vec<_> = waiters.iter().filter_map(|waiter| Some(Label::parse(&waiter.name)?.uid)).collect();
    let paths: Vec<Path> = uids.iter().map(|&uid| queue.index(uid)).collect();
    for ((uid, path), index) in
        uids.into_iter().zip(&paths).zip(store.read_all(&paths, Freshness::Monotonic).await?).rev()
    {
        let log = index.map(|index| Pointer::decode(path, &index)).transpose()?.map(|(now_at, _)| now_at.origin.log);
        if log.is_some_and(|log| !matches!(log, Log::Waiting | Log::Completed))
            && let Some(found) =
                locate_moved(store, queue, uid).await?.filter(|found| found.message.record.turn.is_some())
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
