//! The lines in which waiting messages stand, each a node with its first page and further pages beside it.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message as _;

use super::budget::Budget;
use crate::codec;
use crate::error::Result;
use crate::layout::Log;
use crate::lookup::{Located, locate_moved};
use crate::message::{End, Label, LineId, MessageId, Pointer, Waiter, parents};
use crate::store::{Freshness, Op, Path, Store};
use crate::token::Generation;

/// The node is written when a page is turned, and not for each turn.
pub(super) const PAGE: usize = 32;
const MAX_CACHED: usize = 4096;

/// A further page has only `waiters`.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Line {
    /// In a key's line, some of the first may have had their turns.
    #[prost(message, repeated, tag = "1")]
    pub waiters: Vec<Waiter>,
    /// The turn of the first of them.
    #[prost(uint64, tag = "2")]
    pub first_turn: u64,
    /// The further pages are numbered from after the first of these, up to the second.
    #[prost(uint64, tag = "3")]
    pages_turned: u64,
    #[prost(uint64, tag = "4")]
    pages_made: u64,
    /// Where in the waiting log the last to join is, so that none joins twice.
    #[prost(uint64, tag = "5")]
    pub last_bucket: u64,
    #[prost(uint64, tag = "6")]
    pub last_order: u64,
}

/// What the usher has read and changed. It holds for as long as nobody else ushers.
pub(super) struct Lines {
    queue: Generation,
    /// By line and page.
    nodes: BTreeMap<(LineId, u64), Cached>,
    changed: Vec<(LineId, u64)>,
}

#[derive(Default)]
struct Cached {
    line: Option<Line>,
    is_stored: bool,
    is_changed: bool,
}

impl Line {
    fn next_page(&self) -> Option<u64> {
        (self.pages_turned < self.pages_made).then(|| self.pages_turned + 1)
    }

    /// Those from `turn` on.
    fn from(&self, turn: u64) -> &[Waiter] {
        self.waiters.get(turn.saturating_sub(self.first_turn) as usize..).unwrap_or_default()
    }

    fn end_turn(&self) -> u64 {
        self.first_turn.wrapping_add(self.waiters.len() as u64)
    }
}

impl Lines {
    pub(super) fn new(queue: Generation) -> Self {
        Self { queue, nodes: BTreeMap::new(), changed: Vec::new() }
    }

    pub(super) fn get(&self, id: LineId) -> Option<&Line> {
        self.page(id, 0)
    }

    fn page(&self, id: LineId, page: u64) -> Option<&Line> {
        self.nodes.get(&(id, page))?.line.as_ref()
    }

    fn is_unreadable(&self, id: LineId, page: u64) -> bool {
        self.nodes.get(&(id, page)).is_some_and(|node| node.is_stored && node.line.is_none() && !node.is_changed)
    }

    async fn load(&mut self, store: &(dyn Store + 'static), mut wanted: Vec<(LineId, u64)>) -> Result<()> {
        wanted.retain(|key| !self.nodes.contains_key(key));
        let paths: Vec<Path> = wanted.iter().map(|&(id, page)| self.queue.line(id, page)).collect();
        for ((key, path), node) in
            wanted.into_iter().zip(&paths).zip(store.read_all(&paths, Freshness::Monotonic).await?)
        {
            let line = node.as_ref().and_then(|node| codec::or_report(codec::decode(path, node)));
            self.nodes.insert(key, Cached { line, is_stored: node.is_some(), is_changed: false });
        }
        Ok(())
    }

    /// Reads what [`push`](Self::push) needs.
    pub(super) async fn load_tails(&mut self, store: &(dyn Store + 'static), ids: &[LineId]) -> Result<()> {
        self.load(store, ids.iter().map(|&id| (id, 0)).collect()).await?;
        let last_page = |&id: &LineId| self.get(id).and_then(|line| line.next_page().map(|_| (id, line.pages_made)));
        self.load(store, ids.iter().filter_map(last_page).collect()).await
    }

    /// Reads what moving on those lines needs.
    pub(super) async fn load_for(&mut self, store: &(dyn Store + 'static), ends: &[End]) -> Result<()> {
        let ends: Vec<_> = ends.iter().filter_map(|end| Some((LineId::parse(&end.line)?, end.next_turn))).collect();
        self.load(store, ends.iter().map(|&(id, _)| (id, 0)).collect()).await?;
        let next_page = |&(id, turn): &(LineId, u64)| {
            let line = self.get(id).filter(|line| matches!(id, LineId::Parent(_)) || line.from(turn).is_empty())?;
            Some((id, line.next_page()?))
        };
        self.load(store, ends.iter().filter_map(next_page).collect()).await
    }

    fn change(&mut self, id: LineId, page: u64, budget: &mut Budget<'_>) -> &mut Option<Line> {
        let node = self.nodes.entry((id, page)).or_default();
        if !std::mem::replace(&mut node.is_changed, true) {
            self.changed.push((id, page));
            let write = Op::WriteOwned { path: self.queue.line(id, page), data: Bytes::new(), is_new: !node.is_stored };
            budget.spend_on_op(&write, node.line.as_ref().map_or(0, Line::encoded_len));
        }
        &mut node.line
    }

    /// Puts a message at the end of a line, making that if need be. `order` is its order in its bucket.
    pub(super) fn push(&mut self, id: LineId, waiter: Waiter, order: u64, budget: &mut Budget<'_>) {
        let last = self.get(id).and_then(|line| line.next_page().map(|_| line.pages_made)).unwrap_or(0);
        if self.is_unreadable(id, 0) || self.is_unreadable(id, last) {
            return;
        }
        let is_full = self.page(id, last).is_some_and(|page| page.waiters.len() >= PAGE);
        let line = self.change(id, 0, budget).get_or_insert_default();
        (line.last_bucket, line.last_order) = (waiter.bucket, order);
        line.pages_made = line.pages_made.saturating_add(is_full.into());
        let page = if is_full { line.pages_made } else { last };
        budget.spend_bytes(waiter.encoded_len() + 2);
        self.change(id, page, budget).get_or_insert_default().waiters.push(waiter);
    }

    /// Those who are next in a line from `turn` on, up to the end of a page, and the turn of the first.
    /// `None` if the line cannot move.
    pub(super) fn peek(&self, id: LineId, turn: u64) -> Option<(u64, &[Waiter])> {
        let line = self.get(id)?;
        match line.next_page().filter(|_| line.from(turn).is_empty()) {
            None => Some((turn.max(line.first_turn), line.from(turn))),
            Some(page) if self.is_unreadable(id, page) => None,
            Some(page) => Some((line.end_turn(), self.page(id, page).map_or(&[], |page| &page.waiters))),
        }
    }

    /// Notes that all before `turn` have left the line. Returns `false` if that is the end of it.
    pub(super) fn pass(&mut self, id: LineId, turn: u64, budget: &mut Budget<'_>) -> bool {
        let Some(line) = self.get(id) else { return false };
        if !line.from(turn).is_empty() {
            return true;
        }
        let Some(page) = line.next_page() else {
            *self.change(id, 0, budget) = None;
            return false;
        };
        if self.nodes.contains_key(&(id, page)) && !self.is_unreadable(id, page) {
            let waiters = self.change(id, page, budget).take().unwrap_or_default().waiters;
            let line = self.change(id, 0, budget).get_or_insert_default();
            (line.first_turn, line.pages_turned, line.waiters) = (line.end_turn(), page, waiters);
        }
        true
    }

    /// The steps that store the changes. Unless they commit, all of this must be dropped.
    pub(super) fn flush(&mut self) -> Vec<Op> {
        let mut ops = Vec::new();
        for (id, page) in self.changed.drain(..) {
            let (Some(node), path) = (self.nodes.get_mut(&(id, page)), self.queue.line(id, page)) else { continue };
            ops.extend(match &node.line {
                Some(line) => Some(Op::WriteOwned { path, data: codec::encode(line), is_new: !node.is_stored }),
                None => node.is_stored.then_some(Op::DeleteOwned { path }),
            });
            (node.is_stored, node.is_changed) = (node.line.is_some(), false);
        }
        let has_room = self.nodes.len() <= MAX_CACHED;
        self.nodes.retain(|_, node| has_room && node.line.is_some());
        ops
    }
}

/// The whole id of the parent that a line is named for, from the list of any child that still stands in it.
pub(crate) async fn awaited_parent(
    store: &(dyn Store + 'static),
    queue: Generation,
    id: LineId,
) -> Result<Option<MessageId>> {
    let (LineId::Parent(uid), mut lines) = (id, Lines::new(queue)) else { return Ok(None) };
    lines.load(store, vec![(id, 0)]).await?;
    let further = lines.get(id).map(|line| line.pages_turned.saturating_add(1)..=line.pages_made);
    for page in [0].into_iter().chain(further.into_iter().flatten()) {
        lines.load(store, vec![(id, page)]).await?;
        let Some(Line { waiters, .. }) = lines.page(id, page) else { break };
        for path in waiters.iter().filter_map(|waiter| Some(queue.parents(Label::parse(&waiter.name)?.uid))) {
            if let Some(list) = store.read(&path, Freshness::Monotonic).await? {
                return Ok(parents::decode(&path, Some(&list))?.ids.into_iter().find(|parent| parent.uid == uid));
            }
        }
    }
    Ok(None)
}

/// The message that has the turn in a key's line. It has left the waiting log, so it has an index node.
pub(crate) async fn key_holder(
    store: &(dyn Store + 'static),
    queue: Generation,
    id: LineId,
) -> Result<Option<Located>> {
    let path = queue.line(id, 0);
    let Some(node) = store.read(&path, Freshness::Monotonic).await? else { return Ok(None) };
    let waiters = codec::decode::<Line>(&path, &node)?.waiters;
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
