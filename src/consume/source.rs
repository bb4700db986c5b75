//! One queue as one consumer sees it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::duties::Features;
use super::inbox::Inbox;
use super::rulebook::Rulebook;
use crate::codec;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::log::Page;
use crate::message::{Kinds, Label};
use crate::meters::QueueMeters;
use crate::name::Name;
use crate::owner::{Rejection, Stake, Standing};
use crate::store::Store;
use crate::sync::Lock;
use crate::token::{Digest, Generation, Uid};

/// Messages that a consumer has tried and cannot read. They stay in the queue for one that can.
pub(crate) type SetAside = Arc<Mutex<BTreeSet<Uid>>>;

/// Which messages to take.
#[derive(Clone)]
pub(crate) struct Selection {
    pub name: Name,
    pub queue: Generation,
    pub kinds: Kinds,
    pub set_aside: SetAside,
}

/// Shared by a feed and its claims, each of which keeps the client open.
pub(super) struct Source {
    pub engine: Arc<Engine>,
    pub inbox: Arc<Inbox>,
    pub selection: Selection,
    pub rulebook: Arc<Rulebook>,
    pub meters: Arc<QueueMeters>,
    /// As of the feed's last restart.
    pub features: watch::Sender<Features>,
    /// Taken on first need, so that polling an empty queue writes nothing.
    stake: OnceLock<Stake>,
    /// Says at once what the `wake` node's watch would say a moment later, which keeps one consumer's order.
    needs_restart: AtomicBool,
    /// Run locks that were taken, or found taken, since the last restart.
    pub blocked: Mutex<BTreeSet<Digest>>,
    /// Until when the queue's limits keep the feed from claiming.
    pub shut_until: Mutex<Option<tokio::time::Instant>>,
    /// How many of the queue's consumers come before this one.
    rank: AtomicUsize,
    /// Cancelled when the queue is found to be destroyed.
    pub gone: CancellationToken,
}

impl Source {
    pub(super) fn new(engine: &Arc<Engine>, selection: Selection, inbox: &Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            inbox: inbox.clone(),
            stake: OnceLock::new(),
            rulebook: Rulebook::new(engine.ctx.clone(), selection.queue),
            meters: engine.ctx.meters.of(&selection.name),
            features: watch::Sender::default(),
            selection,
            needs_restart: AtomicBool::new(false),
            blocked: Mutex::default(),
            shut_until: Mutex::default(),
            rank: AtomicUsize::new(1),
            gone: CancellationToken::new(),
        })
    }

    pub(super) fn queue(&self) -> Generation {
        self.selection.queue
    }

    pub(super) async fn standing(&self) -> Result<Standing> {
        self.stake.get_or_init(|| self.engine.presence.stake(self.queue())).standing().await
    }

    pub(super) fn store(&self) -> &(dyn Store + 'static) {
        &*self.engine.ctx.store
    }

    /// Whether the connection has broken since it was `link`, which is brought up to date. The store may then have been
    /// restored from a backup, and nothing that was learnt of its buckets can be trusted.
    pub(super) fn is_on_new_link(&self, link: &mut u64) -> bool {
        std::mem::replace(link, self.store().session().borrow().link) != *link
    }

    /// The label of a node, if that is a message that this consumer may want.
    pub(super) fn wanted(&self, name: &str) -> Option<Label> {
        let label = Label::parse(name).or_else(|| codec::recognised(&self.queue().dir(), name, None))?;
        let is_my_kind = self.selection.kinds.may_take(&label);
        (is_my_kind && !self.selection.set_aside.locked().contains(&label.uid)).then_some(label)
    }

    /// Closed buckets that were emptied by a client that then died are trimmed by whoever comes by.
    pub(super) fn note_if_spent(&self, page: &Page) {
        if page.is_closed && page.is_whole && page.entries.is_empty() {
            self.engine.trimmer.note(&page.bucket);
        }
    }

    pub(super) fn count_claim(&self, was_lost: bool) {
        self.inbox.count_claim(was_lost);
        self.meters.lost_races.increment(was_lost.into());
    }

    pub(super) fn ask_for_restart(&self) {
        self.needs_restart.store(true, Ordering::SeqCst);
    }

    pub(super) fn needs_restart(&self) -> bool {
        self.needs_restart.load(Ordering::SeqCst)
    }

    pub(super) fn take_restart(&self) -> bool {
        self.needs_restart.swap(false, Ordering::SeqCst)
    }

    pub(super) fn rank(&self) -> usize {
        self.rank.load(Ordering::Relaxed)
    }

    pub(super) fn set_rank(&self, rank: usize) {
        self.rank.store(rank, Ordering::Relaxed);
    }

    /// What to tell the user of a settle that did not commit.
    pub(super) fn refused_settle(&self, rejection: Rejection) -> Error {
        match rejection {
            Rejection::Fenced if self.engine.closing.is_cancelled() => Error::closed(),
            Rejection::Fenced => Error::claim_lost(),
            Rejection::Conflict { .. } | Rejection::Outdated => {
                Error::new(ErrorKind::Unreadable, "the message's nodes were changed by hand")
            }
            Rejection::QueueGone => self.destroyed(),
            Rejection::Failed(error) => error,
        }
    }

    pub(super) fn destroyed(&self) -> Error {
        self.gone.cancel();
        Error::new(ErrorKind::QueueDestroyed, format_args!("the queue {:?} was destroyed", self.selection.name))
    }
}
