//! The latest that a consumer knows of its queue's rules, by which it settles and learns of cancels.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::context::{Context, LOOK_ANYWAY};
use crate::error::{Error, ErrorKind, Result};
use crate::rules::Rules;
use crate::store::Target;
use crate::sync::Lock;
use crate::token::Generation;
use crate::upkeep::Setbacks;

/// A message that is settled sooner than this costs no watch.
const WATCH_AFTER: Duration = Duration::from_millis(200);

pub(crate) struct Rulebook {
    pub ctx: Arc<Context>,
    queue: Generation,
    rules: watch::Sender<Arc<Rules>>,
    /// The connection on which they were learnt. After a restore from a backup, commit numbers are lower than before.
    link: AtomicU64,
    /// Runs for as long as anyone waits to hear of a cancel.
    watcher: Mutex<Weak<AbortOnDropHandle<()>>>,
}

impl Rulebook {
    pub(super) fn new(ctx: Arc<Context>, queue: Generation) -> Arc<Self> {
        Arc::new(Self {
            ctx,
            queue,
            rules: watch::Sender::default(),
            link: AtomicU64::new(0),
            watcher: Mutex::default(),
        })
    }

    pub(crate) fn current(&self) -> watch::Ref<'_, Arc<Rules>> {
        self.rules.borrow()
    }

    /// For rules that have just been read, which are the present ones whatever their commit.
    pub(super) fn learn_afresh(&self, rules: &Rules) {
        let link = self.ctx.store.session().borrow().link;
        if self.link.swap(link, Relaxed) == link {
            self.learn(rules)
        } else {
            drop(self.rules.send_replace(Arc::new(rules.clone())))
        }
    }

    pub(super) fn learn(&self, rules: &Rules) {
        self.rules.send_if_modified(|known| {
            let is_newer = rules.commit > known.commit;
            if is_newer {
                *known = Arc::new(rules.clone());
            }
            is_newer
        });
    }

    pub(crate) async fn refresh(&self) -> Result<()> {
        let destroyed = || Error::new(ErrorKind::QueueDestroyed, "the message's queue was destroyed");
        Rules::read(&*self.ctx.store, self.queue).await?.map(|rules| self.learn(&rules)).ok_or_else(destroyed)
    }

    /// Completes when the message whose node has this name, claimed at `since`, is cancelled.
    pub(super) async fn cancelled(self: &Arc<Self>, name: &str, since: Instant) {
        let mut rules = self.rules.subscribe();
        let watch = async {
            sleep_until(since + WATCH_AFTER).await;
            let _watcher = self.watcher();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = rules.wait_for(|rules| rules.cancel_of(name).is_some()) => {}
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
        let mut setbacks = Setbacks::new(&self.ctx, "watch for cancels", None);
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
            if let Some(changed) = setbacks.note(looked).await {
                let _ = timeout(LOOK_ANYWAY, changed).await;
            }
        }
    }
}
