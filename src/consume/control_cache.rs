//! A consumer's cache of its queue's control. Settles are planned under the cached control, and cancels are learnt from
//! it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::base::{Error, ErrorKind, MutexExt, Result};
use crate::context::{Context, LOOK_ANYWAY};
use crate::maintenance::Retrier;
use crate::schema::{QueueControl, QueueId};
use crate::store::Target;

/// A message that is settled sooner than this costs no watch.
const WATCH_AFTER: Duration = Duration::from_millis(200);

pub(crate) struct ControlCache {
    pub ctx: Arc<Context>,
    queue: QueueId,
    control: watch::Sender<Arc<QueueControl>>,
    /// The connection on which the cached control was read. After a restore from a backup, commit numbers are lower than
    /// before, so they cannot be compared across connections.
    link: AtomicU64,
    /// The task that watches the control. It runs for as long as anyone waits to hear of a cancel.
    watcher: Mutex<Weak<AbortOnDropHandle<()>>>,
}

impl ControlCache {
    pub(super) fn new(ctx: Arc<Context>, queue: QueueId) -> Arc<Self> {
        Arc::new(Self {
            ctx,
            queue,
            control: watch::Sender::default(),
            link: AtomicU64::new(0),
            watcher: Mutex::default(),
        })
    }

    pub(crate) fn current(&self) -> watch::Ref<'_, Arc<QueueControl>> {
        self.control.borrow()
    }

    /// Caches a control that has just been read. On a new connection, it replaces the cached control whatever its commit
    /// number.
    pub(super) fn learn_afresh(&self, control: &QueueControl) {
        let link = self.ctx.link();
        if self.link.swap(link, Relaxed) == link {
            self.learn(control)
        } else {
            drop(self.control.send_replace(Arc::new(control.clone())))
        }
    }

    pub(super) fn learn(&self, control: &QueueControl) {
        self.control.send_if_modified(|known| {
            let is_newer = control.commit > known.commit;
            if is_newer {
                *known = Arc::new(control.clone());
            }
            is_newer
        });
    }

    pub(crate) async fn refresh(&self) -> Result<()> {
        let destroyed = || Error::new(ErrorKind::QueueDestroyed, "the message's queue was destroyed");
        QueueControl::read(&*self.ctx.store, self.queue)
            .await?
            .map(|control| self.learn(&control))
            .ok_or_else(destroyed)
    }

    /// Completes when a message is cancelled. `name` is the name of the message's node, and `since` is when it was
    /// claimed.
    pub(super) async fn cancelled(self: &Arc<Self>, name: &str, since: Instant) {
        let mut control = self.control.subscribe();
        let watch = async {
            sleep_until(since + WATCH_AFTER).await;
            let _watcher = self.watcher();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = control.wait_for(|control| control.cancel_of(name).is_some()) => {}
            () = watch => {}
        }
    }

    fn watcher(self: &Arc<Self>) -> Arc<AbortOnDropHandle<()>> {
        let mut shared = self.watcher.locked();
        let watcher =
            shared.upgrade().unwrap_or_else(|| Arc::new(AbortOnDropHandle::new(tokio::spawn(self.clone().watch()))));
        *shared = Arc::downgrade(&watcher);
        watcher
    }

    async fn watch(self: Arc<Self>) {
        let mut retrier = Retrier::new(&self.ctx, "watch for cancels", None);
        loop {
            let look = async {
                let changed = self.ctx.store.watch(Target::Node(self.queue.settings())).await?;
                self.refresh().await.map(|()| changed)
            };
            let looked = look.await;
            if looked.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Closed | ErrorKind::QueueDestroyed))
            {
                return;
            }
            if let Some(changed) = retrier.note(looked).await {
                let _ = timeout(LOOK_ANYWAY, changed).await;
            }
        }
    }
}
