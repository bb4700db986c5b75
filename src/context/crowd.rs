//! Detecting a crowd: so many clients in one root that each client's work must stop growing with their number.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::{MutexExt, Result};
use crate::schema::layout;
use crate::store::Store;

/// How long a count of the open lanes is cached, if it found few and if it found many. On etcd, counting many is costly.
const FEW_CACHED_FOR: Duration = Duration::from_secs(1);
const MANY_CACHED_FOR: Duration = Duration::from_secs(15);

/// The thresholds for a crowd, and this client's latest knowledge of whether there is one.
pub(crate) struct Crowd {
    /// More owners than this are a crowd. Tests make it tiny.
    pub owners: usize,
    /// How many consumers look for dead owners in a crowd.
    pub lookouts: usize,
    /// How many owners there were at the last count, or `usize::MAX` before the first.
    last_owners: AtomicUsize,
    /// Whether the last count found many open lanes, and until when that answer is cached.
    open_lanes: Mutex<Option<(bool, Instant)>>,
}

impl Default for Crowd {
    fn default() -> Self {
        // Enough lookouts that some are left when a worker's whole machine dies.
        Self::new(64, 4)
    }
}

impl Crowd {
    pub(crate) fn new(owners: usize, lookouts: usize) -> Self {
        Self { owners, lookouts, last_owners: AtomicUsize::new(usize::MAX), open_lanes: Mutex::default() }
    }

    pub(crate) fn note_owners(&self, count: usize) {
        self.last_owners.store(count, Relaxed);
    }

    pub(crate) fn last_owners(&self) -> usize {
        self.last_owners.load(Relaxed)
    }

    /// The least time between two listings of this many `clients`. In a crowd, clients may come and go without a break.
    pub(crate) fn pause_between_listings(&self, clients: usize) -> Duration {
        const PER_CLIENT: Duration = Duration::from_micros(500);
        const LONGEST: Duration = Duration::from_millis(500);
        PER_CLIENT.saturating_mul(clients.saturating_sub(self.owners).try_into().unwrap_or(u32::MAX)).min(LONGEST)
    }

    /// Whether the last count found no crowd.
    pub(crate) fn was_absent(&self) -> bool {
        self.last_owners() <= self.owners
    }

    /// Whether so many lanes are open that a lane which has gone quiet should fold its counts into the totals.
    pub(crate) async fn has_many_open_lanes(&self, store: &(dyn Store + 'static)) -> Result<bool> {
        if let Some((are_many, _)) = self.open_lanes.locked().filter(|&(_, until)| Instant::now() < until) {
            return Ok(are_many);
        }
        let [count] = store.counts([layout::open_lanes()]).await?;
        let are_many = count > self.owners / 2;
        *self.open_lanes.locked() =
            Some((are_many, Instant::now() + if are_many { MANY_CACHED_FOR } else { FEW_CACHED_FOR }));
        Ok(are_many)
    }
}
