//! Going through a queue's messages in pieces of bounded size.

use std::collections::VecDeque;

use tokio::sync::Mutex;

use super::{Queue, State};
use crate::error::Result;
use crate::log::Scan;
use crate::message::Slot;

const PIECE_MESSAGES: usize = 512;
const PIECE_BYTES: usize = 4 << 20;

pub(super) struct Walk {
    pub queue: Queue<()>,
    states: Vec<State>,
    /// Locked only to lend it to each try at a read.
    scan: Option<Mutex<Scan>>,
    slots: VecDeque<(Slot, State)>,
    /// Starts small and grows, for callers that want only the first few.
    piece: usize,
}

impl Walk {
    /// Over the messages in `states`, or with none in any, whose names say that they may be of the handle's kinds.
    pub(super) fn new(queue: Queue<()>, states: Vec<State>) -> Self {
        Self { queue, states, scan: None, slots: VecDeque::new(), piece: 1 }
    }

    pub(super) async fn next_piece(&mut self) -> Result<Option<Vec<(Slot, State)>>> {
        while self.slots.is_empty() {
            if !self.turn_page().await? {
                return Ok(None);
            }
        }
        let count = Slot::within(self.slots.iter().map(|(slot, _)| slot).take(self.piece), PIECE_BYTES);
        self.piece = (self.piece * 8).min(PIECE_MESSAGES);
        Ok(Some(self.slots.drain(..count).collect()))
    }

    async fn turn_page(&mut self) -> Result<bool> {
        let (ctx, is_wanted) =
            (self.queue.client.context()?, |state| self.states.is_empty() || self.states.contains(&state));
        if self.scan.is_none()
            && let Some(queue) = self.queue.find().await?
        {
            let picks = |log| [false, true].into_iter().any(|is_locked| is_wanted(State::of(log, is_locked)));
            let start = || async {
                let Some(scan) = Scan::start(&*ctx.store, queue, picks).await? else { return Ok(None) };
                scan.bounded(&*ctx.store).await.map(Some)
            };
            self.scan = ctx.patiently(start).await?.map(Mutex::new);
        }
        let Some(scan) = &self.scan else { return Ok(false) };
        let Some(page) = ctx.patiently(|| async { scan.lock().await.next_page(&*ctx.store).await }).await? else {
            return Ok(false);
        };
        for entry in page.entries {
            let state = State::of(page.bucket.place.log, entry.is_locked);
            let slot = Slot::new(&page.bucket, &entry.name)
                .filter(|slot| is_wanted(state) && self.queue.kinds.may_take(&slot.label));
            self.slots.extend(slot.map(|slot| (slot, state)));
        }
        Ok(true)
    }
}
