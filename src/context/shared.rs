//! What every part of one client works with.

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

/// A watch is only a hint, and servers have lost them. So whoever waits on one also looks this often.
pub(crate) const LOOK_ANYWAY: Duration = Duration::from_secs(15);

/// One for the whole process, since that is what a message kills.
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
    /// What the user calls this client, or nothing.
    pub name: String,
    pub quarantine: Arc<Quarantine>,
    /// How many nodes a bucket takes before it is closed. Tests make it tiny.
    pub bucket_size: u64,
}

impl Context {
    pub(crate) fn new(store: Arc<dyn Store>, config: Config, name: String) -> Self {
        let env = store.as_memory().map_or_else(|| Arc::new(System) as Arc<dyn Env>, |memory| Arc::new(memory.clock()));
        // The memory store ends with the process, so there only a test's client can crash, and it crashes by itself.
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

    /// Those that a publish must pass, if its largest value has so many bytes.
    pub(crate) fn space_limits_to_publish(&self, bytes: usize) -> impl Iterator<Item = &SpaceLimit> {
        std::iter::once(&self.space_to_publish).chain((bytes > LARGE_BYTES).then_some(&self.space_in_file))
    }

    pub(crate) fn reached_limit_to_publish(&self, bytes: usize, now: Instant) -> Option<&SpaceLimit> {
        self.space_limits_to_publish(bytes).find(|limit| !limit.is_open(now))
    }

    /// For one message of so many bytes. Fails with `StoreFull`.
    pub(crate) async fn take_space_to_publish(&self, bytes: usize) -> Result<()> {
        self.take_space_to_publish_all(1, bytes, bytes).await
    }

    /// The same for several messages, of which `largest` is the size of the largest value.
    pub(crate) async fn take_space_to_publish_all(&self, messages: usize, largest: usize, bytes: usize) -> Result<()> {
        for limit in self.space_limits_to_publish(largest) {
            limit.open(&*self.store).await?;
            limit.spend(messages, bytes);
        }
        Ok(())
    }

    /// For messages that change their state, and so are written again. Fails with `StoreFull`.
    pub(crate) async fn take_space_to_move(&self, messages: usize, bytes: usize) -> Result<()> {
        self.space_to_claim.open(&*self.store).await.map(|()| self.space_to_claim.spend(messages, bytes))
    }

    /// The number of the present connection to the store. After a break, the store may have been restored from a backup.
    pub(crate) fn link(&self) -> u64 {
        self.store.session().borrow().link
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        self.is_over_budget.load(Relaxed)
    }

    /// Repeats `attempt` for as long as the store is unavailable, up to the request timeout.
    /// It must be safe to repeat, whatever became of the last one.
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
