//! The background work of one client, and the order in which it shuts down.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::base::{Error, MutexExt, Result};
use crate::context::{Context, meters};
use crate::maintenance::{Chores, Janitor, Locks, OrphanMonitor, QueueContext, dissolve, sweep};
use crate::owner::{Owner, Presence};
use crate::schema::QueueId;

/// How long closing waits for an unreachable store. This rides out a failover, but not an outage. Other clients recover
/// whatever is left behind, as after a crash.
const CLOSING_PATIENCE: Duration = Duration::from_secs(3);
/// The time limit for the last, optional round of the wait scheduler when a client closes.
const LAST_ROUND: Duration = Duration::from_secs(2);
/// How long closing waits for a sweep of dead publishers that is under way.
const LAST_SWEEP: Duration = Duration::from_millis(500);

/// The state and background tasks that all handles to one client share. Dropping the engine closes the client.
pub(crate) struct Engine {
    pub ctx: Arc<Context>,
    pub presence: Arc<Presence>,
    pub chores: Arc<Chores>,
    /// Cancelled when closing begins.
    pub closing: CancellationToken,
    /// Tasks that end by themselves once closing begins, and may write until they do.
    pub tasks: TaskTracker,
    /// For spawning tasks from calls that may come from the user's own threads, outside the runtime.
    pub runtime: tokio::runtime::Handle,
    orphan_monitor: Mutex<Weak<OrphanMonitor>>,
    closed: watch::Receiver<Option<Result<()>>>,
    _close_on_drop: DropGuard,
}

impl Engine {
    pub(crate) fn start(ctx: Context) -> Arc<Self> {
        let ctx = Arc::new(ctx);
        let (closed_sender, closed) = watch::channel(None);
        let lifecycle = Lifecycle {
            presence: Presence::new(ctx.clone()),
            chores: Arc::new(Chores::new(ctx.clone())),
            ctx,
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        };
        let engine = Self {
            ctx: lifecycle.ctx.clone(),
            presence: lifecycle.presence.clone(),
            chores: lifecycle.chores.clone(),
            closing: lifecycle.closing.clone(),
            tasks: lifecycle.tasks.clone(),
            runtime: tokio::runtime::Handle::current(),
            orphan_monitor: Mutex::default(),
            closed,
            _close_on_drop: lifecycle.closing.clone().drop_guard(),
        };
        tokio::spawn(async move { closed_sender.send_replace(Some(lifecycle.run().await)) });
        Arc::new(engine)
    }

    pub(crate) fn ensure_open(&self) -> Result<()> {
        if self.closing.is_cancelled() { Err(Error::closed()) } else { Ok(()) }
    }

    /// Returns this client's owner. If the client has none, registers one within the request timeout.
    pub(crate) async fn owner(&self) -> Result<Arc<Owner>> {
        self.ctx.in_time(self.presence.owner()).await?
    }

    pub(crate) fn queue_ctx(&self, queue: QueueId) -> QueueContext<'_> {
        QueueContext { ctx: &self.ctx, presence: &self.presence, chores: &self.chores, queue }
    }

    pub(crate) fn orphan_monitor(&self) -> Arc<OrphanMonitor> {
        let mut shared = self.orphan_monitor.locked();
        let orphan_monitor = shared.upgrade().unwrap_or_else(|| {
            Arc::new(OrphanMonitor::start(self.ctx.clone(), self.presence.clone(), self.closing.clone()))
        });
        *shared = Arc::downgrade(&orphan_monitor);
        orphan_monitor
    }

    pub(crate) async fn close(&self) -> Result<()> {
        self.closing.cancel();
        let mut closed = self.closed.clone();
        closed.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone()).unwrap_or(Ok(()))
    }
}

/// The task that runs a client's background work, and then closes the client.
struct Lifecycle {
    ctx: Arc<Context>,
    presence: Arc<Presence>,
    chores: Arc<Chores>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Lifecycle {
    async fn run(self) -> Result<()> {
        let abort = CancellationToken::new();
        let outcome = tokio::select! {
            biased;
            outcome = self.serve(&abort) => outcome,
            error = self.give_up() => Err(error),
            never = meters::follow(self.ctx.store.session()) => match never {},
        };
        self.presence.leave();
        abort.cancel();
        self.ctx.store.close().await;
        outcome.map_err(|error| {
            error.during("closed without removing this client's data, which other clients will remove")
        })
    }

    async fn serve(&self, abort: &CancellationToken) -> Result<()> {
        let finish_tasks = async {
            self.closing.cancelled().await;
            self.tasks.close();
            self.tasks.wait().await;
            let _ = timeout(LAST_ROUND, self.janitor().move_waiting_once()).await;
            self.presence.leave();
        };
        let work = async {
            let janitor = self.janitor();
            tokio::join!(biased; finish_tasks, self.presence.run(abort), janitor.run(&self.closing));
            self.clean_up().await
        };
        let overdue = self.closing.cancelled().then(|()| sleep(LAST_SWEEP));
        let sweep = async {
            tokio::select! {
                biased;
                () = sweep(&self.ctx, &self.presence, &self.closing) => {}
                () = overdue => {}
            }
        };
        tokio::join!(biased; work, sweep).0
    }

    async fn clean_up(&self) -> Result<()> {
        let owner = self.presence.drain().await;
        let remove = async {
            let Some((owner, may_hold_locks)) = owner else { return Ok(()) };
            let locks = if may_hold_locks { Locks::GivenUp } else { Locks::None };
            self.ctx.retry_transient(|| dissolve(&*self.ctx.store, owner, None, locks)).await.map(drop)
        };
        let janitor = self.janitor();
        tokio::join!(biased; remove, janitor.tidy_up()).0
    }

    fn janitor(&self) -> Janitor<'_> {
        Janitor { ctx: &self.ctx, presence: &self.presence, chores: &self.chores }
    }

    /// Completes when closing has taken too long.
    async fn give_up(&self) -> Error {
        self.closing.cancelled().await;
        let mut session = self.ctx.store.session();
        let outage = async {
            loop {
                let Ok(Some(cause)) = session.wait_for(|s| s.trouble.is_some()).await.map(|s| s.trouble.clone()) else {
                    return Error::closed();
                };
                if timeout(CLOSING_PATIENCE, session.wait_for(|session| session.trouble.is_none())).await.is_err() {
                    return cause;
                }
            }
        };
        self.ctx.in_time(outage).await.unwrap_or_else(|timed_out| timed_out)
    }
}
