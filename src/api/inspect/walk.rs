//! Going through a queue's messages in pieces of bounded size.

use std::collections::VecDeque;

use tokio::sync::Mutex;

use super::bookmark::Bookmark;
use crate::api::queue::Queue;
use crate::base::Result;
use crate::context::Context;
use crate::log::Scan;
use crate::lookup::lock_names;
use crate::message::{Address, State};
use crate::schema::QueueId;

const PIECE_MESSAGES: usize = 512;
const PIECE_BYTES: usize = 4 << 20;

type Piece = Vec<(Address, State)>;

/// A cursor over the addresses of a queue's messages.
pub(crate) struct Walk {
    pub queue: Queue<()>,
    /// Every message up to this bookmark has been returned, or is not wanted.
    pub passed: Option<Bookmark>,
    states: Vec<State>,
    /// The mutex is only for lending the scan to each retry of a read.
    scan: Option<Mutex<Scan>>,
    addresses: VecDeque<((Address, State), Bookmark)>,
    /// The end of the bucket listing that `addresses` came from.
    listed: Option<Bookmark>,
    /// The most messages in the next piece. It starts small and grows, for callers that want only the first few.
    piece: usize,
}

impl Walk {
    /// Starts a walk over the messages in `states`, or in any state if `states` is empty. The walk skips messages whose
    /// labels show that they are not of the handle's kinds.
    pub(crate) fn new(queue: Queue<()>, states: Vec<State>) -> Self {
        Self { queue, passed: None, states, scan: None, addresses: VecDeque::new(), listed: None, piece: 1 }
    }

    pub(super) fn starting_at(self, start: Option<Bookmark>) -> Self {
        Self { passed: start, piece: PIECE_MESSAGES / 8, ..self }
    }

    pub(crate) async fn next_piece(&mut self) -> Result<Option<Piece>> {
        loop {
            match self.next_marked(usize::MAX).await? {
                Some((piece, _)) if piece.is_empty() => {}
                next => return Ok(next.map(|(piece, _)| piece)),
            }
        }
    }

    /// Returns the next piece, with the bookmark after each message. Lists at most one bucket, so the piece may be empty.
    pub(super) async fn next_marked(&mut self, most: usize) -> Result<Option<(Piece, Vec<Bookmark>)>> {
        if self.addresses.is_empty() && !self.list_next_bucket().await? {
            return Ok(None);
        }
        let addresses = self.addresses.iter().map(|((address, _), _)| address).take(self.piece.min(most));
        let count = Address::within(addresses, PIECE_BYTES).min(self.addresses.len());
        self.piece = (self.piece * 8).min(PIECE_MESSAGES);
        let (piece, marks): (Piece, Vec<Bookmark>) = self.addresses.drain(..count).unzip();
        self.passed = if self.addresses.is_empty() { self.listed } else { marks.last().copied() }.or(self.passed);
        Ok(Some((piece, marks)))
    }

    fn is_wanted(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    async fn start(&self, ctx: &Context, queue: QueueId) -> Result<Option<Scan>> {
        let picks = |log| [false, true].into_iter().any(|is_locked| self.is_wanted(State::of(log, is_locked)));
        let Some(scan) = Scan::start(&*ctx.store, queue, picks).await? else { return Ok(None) };
        let mut scan = scan.bounded(&*ctx.store).await?;
        if let Some(start) = self.passed {
            scan.skip_to(start.place, start.after);
        }
        if self.is_wanted(State::Running) && !self.is_wanted(State::Ready) {
            let locked = lock_names(&*ctx.store, queue).await?;
            scan.retain(|place| !place.log.is_ready() || locked.iter().any(|(bucket, _)| bucket.place == place));
        }
        Ok(Some(scan))
    }

    async fn list_next_bucket(&mut self) -> Result<bool> {
        let ctx = self.queue.client.context()?;
        if self.scan.is_none()
            && let Some(queue) = self.queue.find().await?
        {
            self.scan = ctx.retry_transient(|| self.start(ctx, queue)).await?.map(Mutex::new);
        }
        let Some(scan) = &self.scan else { return Ok(false) };
        let Some(page) = ctx.retry_transient(|| async { scan.lock().await.next_page(&*ctx.store).await }).await? else {
            return Ok(false);
        };
        for entry in page.entries {
            let (state, mark) = (
                State::of(page.bucket.place.log, entry.is_locked),
                Bookmark { place: page.bucket.place, after: entry.order },
            );
            let address = Address::new(&page.bucket, &entry.name)
                .filter(|address| self.is_wanted(state) && self.queue.kinds.may_take(&address.label));
            self.addresses.extend(address.map(|address| ((address, state), mark)));
            self.listed = Some(mark);
        }
        Ok(true)
    }
}
