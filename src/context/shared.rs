//! The [`Context`] that all of a client's tasks share, with its helpers for timeouts, retries and space limits.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::crowd::Crowd;
use super::meters::Meters;
use super::propagator::Propagator;
use super::quarantine::Quarantine;
use super::space::{LARGE_BYTES, SpaceLimit};
use crate::base::env::{Env, System};
use crate::base::{Error, Result};
use crate::config::Config;
use crate::store::Store;

/// The longest wait on a watch. A watch is only a hint, and servers have lost them, so every waiter also checks this
/// often.
pub(crate) const LOOK_ANYWAY: Duration = Duration::from_secs(15);

/// There is one quarantine for the whole process, since a message that causes a crash kills the whole process.
static QUARANTINE: LazyLock<Arc<Quarantine>> = LazyLock::new(Arc::default);

pub(crate) struct Context {
    pub store: Arc<dyn Store>,
    pub env: Arc<dyn Env>,
    pub config: Config,
    pub space_to_publish: SpaceLimit,
    pub space_to_claim: SpaceLimit,
    pub space_to_settle: SpaceLimit,
    pub space_in_file: SpaceLimit,
    pub space_over_budget: SpaceLimit,
    pub crowd: Crowd,
    /// Whether the root was last found over its budget, so that failures keep less of their errors.
    pub is_over_budget: AtomicBool,
    pub meters: Meters,
    pub propagator: Option<Arc<dyn Propagator>>,
    pub host: String,
    /// The name that the user gave this client, or an empty string.
    pub name: String,
    pub quarantine: Arc<Quarantine>,
    /// How many nodes a bucket takes before it is closed. Tests make it tiny.
    pub bucket_size: u64,
}

impl Context {
    pub(crate) fn new(store: Arc<dyn Store>, config: Config, name: String) -> Self {
        let env = store.as_memory().map_or_else(|| Arc::new(System) as Arc<dyn Env>, |memory| Arc::new(memory.clock()));
        // The memory store ends with the process, so only a test can crash one of its clients. Such a crash affects no
        // other client, so each client has a quarantine of its own.
        let quarantine = store.as_memory().map_or_else(|| QUARANTINE.clone(), |_| Arc::default());
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        Self {
            store,
            env,
            config,
            space_to_publish: SpaceLimit::for_publishing(),
            space_to_claim: SpaceLimit::for_claiming(),
            space_to_settle: SpaceLimit::for_large_settles(),
            space_in_file: SpaceLimit::for_large_values(),
            space_over_budget: SpaceLimit::for_kept_results(),
            crowd: Crowd::default(),
            is_over_budget: AtomicBool::new(false),
            meters: Meters::new(),
            propagator: None,
            host,
            name,
            quarantine,
            bucket_size: 1000,
        }
    }

    /// The space limits that apply to a publish whose largest value has this many bytes.
    pub(crate) fn space_limits_to_publish(&self, bytes: usize) -> impl Iterator<Item = &SpaceLimit> {
        std::iter::once(&self.space_to_publish).chain((bytes > LARGE_BYTES).then_some(&self.space_in_file))
    }

    pub(crate) fn reached_limit_to_publish(&self, bytes: usize, now: Instant) -> Option<&SpaceLimit> {
        self.space_limits_to_publish(bytes).find(|limit| !limit.is_open(now))
    }

    /// Takes space for publishing one message of this many bytes. Fails with `StoreFull`.
    pub(crate) async fn take_space_to_publish(&self, bytes: usize) -> Result<()> {
        self.take_space_to_publish_all(1, bytes, bytes).await
    }

    /// Takes space for publishing several messages, of `bytes` in all. `largest` is the size of their largest value.
    pub(crate) async fn take_space_to_publish_all(&self, messages: usize, largest: usize, bytes: usize) -> Result<()> {
        for limit in self.space_limits_to_publish(largest) {
            limit.open(&*self.store).await?;
            limit.spend(messages, bytes);
        }
        Ok(())
    }

    /// Takes space for messages that change their state, and so are written again. Fails with `StoreFull`.
    pub(crate) async fn take_space_to_move(&self, messages: usize, bytes: usize) -> Result<()> {
        self.space_to_claim.open(&*self.store).await.map(|()| self.space_to_claim.spend(messages, bytes))
    }

    /// The number of the current connection to the store. Between two connections, the store may have been restored from
    /// a backup.
    pub(crate) fn link(&self) -> u64 {
        self.store.session().borrow().link
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        self.is_over_budget.load(Relaxed)
    }

    /// Repeats `attempt` for as long as the store is unavailable, up to the request timeout. `attempt` must be safe to
    /// repeat, whatever became of the previous try.
    pub(crate) async fn retry_transient<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = None;
        let attempts = async {
            loop {
                match attempt().await {
                    Err(error) if error.is_transient() => {
                        backoff.get_or_insert_with(|| self.env.backoff()).wait().await
                    }
                    outcome => return outcome,
                }
            }
        };
        self.in_time(attempts).await?
    }

    pub(crate) async fn in_time<T>(&self, request: impl Future<Output = T>) -> Result<T> {
        timeout(self.config.request_timeout, request).await.map_err(|_| self.timed_out())
    }

    pub(crate) fn timed_out(&self) -> Error {
        let waited = humantime::format_duration(self.config.request_timeout);
        let cause = self.store.session().borrow().trouble.as_ref().map(|cause| format!(" ({cause})"));
        Error::unavailable(format_args!("no answer from the store within {waited}{}", cause.unwrap_or_default()))
    }
}
