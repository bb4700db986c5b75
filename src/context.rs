//! What every part of one client works with.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::config::Config;
use crate::crowd::Crowd;
use crate::env::{Env, System};
use crate::error::{Error, Result};
use crate::meters::Meters;
use crate::propagator::Propagator;
use crate::quarantine::Quarantine;
use crate::space::{Gauge, LARGE_BYTES};
use crate::store::Store;

/// A watch is only a hint, and servers have lost them. So whoever waits on one also looks this often.
pub(crate) const LOOK_ANYWAY: Duration = Duration::from_secs(15);

/// One for the whole process, since that is what a message kills.
static QUARANTINE: LazyLock<Arc<Quarantine>> = LazyLock::new(Arc::default);

pub(crate) struct Context {
    pub store: Arc<dyn Store>,
    pub env: Arc<dyn Env>,
    pub config: Config,
    pub room_to_publish: Gauge,
    pub room_to_claim: Gauge,
    pub room_to_settle: Gauge,
    pub room_in_file: Gauge,
    pub room_over_budget: Gauge,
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
            room_to_publish: Gauge::for_publishing(),
            room_to_claim: Gauge::for_claiming(),
            room_to_settle: Gauge::for_large_settles(),
            room_in_file: Gauge::for_large_values(),
            room_over_budget: Gauge::for_pinned_results(),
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
    pub(crate) fn gauges_to_publish(&self, bytes: usize) -> impl Iterator<Item = &Gauge> {
        std::iter::once(&self.room_to_publish).chain((bytes > LARGE_BYTES).then_some(&self.room_in_file))
    }

    pub(crate) fn shut_gauge_to_publish(&self, bytes: usize, now: Instant) -> Option<&Gauge> {
        self.gauges_to_publish(bytes).find(|gauge| !gauge.is_open(now))
    }

    /// For one message of so many bytes. Fails with `StoreFull`.
    pub(crate) async fn take_room_to_publish(&self, bytes: usize) -> Result<()> {
        for gauge in self.gauges_to_publish(bytes) {
            gauge.open(&*self.store).await?;
            gauge.spend(1, bytes);
        }
        Ok(())
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        self.is_over_budget.load(Relaxed)
    }

    /// Repeats `attempt` for as long as the store is unavailable, up to the request timeout.
    /// It must be safe to repeat, whatever became of the last one.
    pub(crate) async fn patiently<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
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
