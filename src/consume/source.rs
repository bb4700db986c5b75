//! One queue as one consumer sees it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::control_cache::ControlCache;
use super::features::Features;
use crate::base::{Error, ErrorKind, MutexExt, Result};
use crate::commit::Rejection;
use crate::context::QueueMeters;
use crate::engine::Engine;
use crate::log::BucketPage;
use crate::maintenance::Rank;
use crate::message::{Kinds, Label};
use crate::owner::{ActiveOwner, QueueRef};
use crate::schema::{Digest, Name, QueueControl, QueueId, Uid, codec};
use crate::store::{Child, Store};

/// The messages that a consumer has claimed and could not read. They stay in the queue for a consumer that can read them.
pub(crate) type SetAside = Arc<Mutex<BTreeSet<Uid>>>;

/// Which messages to take.
#[derive(Clone)]
pub(crate) struct Selection {
    pub name: Name,
    pub queue: QueueId,
    pub kinds: Kinds,
    pub set_aside: SetAside,
}

/// The state that a feed shares with its claims. Each of them keeps the client open through it.
pub(super) struct Source {
    pub engine: Arc<Engine>,

    pub selection: Selection,
    pub control_cache: Arc<ControlCache>,
    pub meters: Arc<QueueMeters>,
    /// The queue's features, as of the feed's last restart.
    pub features: watch::Sender<Features>,
    /// Created when it is first needed, so that polling an empty queue writes nothing.
    queue_ref: OnceLock<QueueRef>,
    /// Tells the feed at once what its watch on the `wake` node would tell it a moment later, so that a lone consumer
    /// keeps the queue's order.
    needs_restart: AtomicBool,
    /// The run locks that this feed has taken, or has found taken, since its last restart.
    pub blocked: Mutex<BTreeSet<Digest>>,
    /// Until when the queue's limits keep the feed from claiming.
    pub shut_until: Mutex<Option<tokio::time::Instant>>,
    pub rank: Rank,
    /// Cancelled when the queue is found to be destroyed.
    pub gone: CancellationToken,
}

impl Source {
    pub(super) fn new(engine: &Arc<Engine>, selection: Selection) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),

            queue_ref: OnceLock::new(),
            control_cache: ControlCache::new(engine.ctx.clone(), selection.queue),
            meters: engine.ctx.meters.of(&selection.name),
            features: watch::Sender::default(),
            selection,
            needs_restart: AtomicBool::new(false),
            blocked: Mutex::default(),
            shut_until: Mutex::default(),
            rank: Rank::default(),
            gone: CancellationToken::new(),
        })
    }

    pub(super) fn queue(&self) -> QueueId {
        self.selection.queue
    }

    pub(super) async fn active_owner(&self) -> Result<ActiveOwner> {
        self.queue_ref.get_or_init(|| self.engine.presence.queue_ref(self.queue())).active_owner().await
    }

    pub(super) fn store(&self) -> &(dyn Store + 'static) {
        &*self.engine.ctx.store
    }

    /// Whether the connection has changed since `link`, which this brings up to date. If it has, the store may have been
    /// restored from a backup, and nothing that was learnt of the queue's buckets can be trusted.
    pub(super) fn is_on_new_link(&self, link: &mut u64) -> bool {
        std::mem::replace(link, self.engine.ctx.link()) != *link
    }

    /// The label in a node's name, if the node is a message that this consumer may want.
    pub(super) fn wanted(&self, name: &str) -> Option<Label> {
        let label = Label::parse(name).or_else(|| codec::recognised(&self.queue().dir(), name, None))?;
        let is_my_kind = self.selection.kinds.may_take(&label);
        (is_my_kind && !self.selection.set_aside.locked().contains(&label.uid)).then_some(label)
    }

    /// Has the janitor remove the page's bucket if it is closed and empty. The client that emptied the bucket may have
    /// died before removing it.
    pub(super) fn note_if_spent(&self, page: &BucketPage) {
        if page.is_closed && page.is_whole && page.entries.is_empty() {
            self.engine.chores.note_vacated(&page.bucket);
        }
    }

    /// Takes in what the feed has read at a restart. `listing` is the listing of the queue's directory.
    pub(super) fn restarted(&self, control: &QueueControl, listing: &[Child]) {
        self.control_cache.learn_afresh(control);
        let features = Features::of(self.queue(), listing, &control.notices);
        self.features.send_if_modified(|known| std::mem::replace(known, features) != features);
        self.blocked.locked().clear();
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

    /// The error to give the user for a settle that did not commit.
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
