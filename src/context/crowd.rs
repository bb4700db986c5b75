//! When a root has so many clients that what each of them does must stop growing with their number.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::{MutexExt, Result};
use crate::schema::layout;
use crate::store::Store;

/// How long a count of the open lanes is good for, if they were few and if they were many. On etcd, counting many is costly.
const FEW_LASTS: Duration = Duration::from_secs(1);
const MANY_LASTS: Duration = Duration::from_secs(15);

pub(crate) struct Crowd {
    /// More owners than this are a crowd. Tests make it tiny.
    pub owners: usize,
    /// How many consumers look for dead owners in a crowd.
    pub lookouts: usize,
    /// How many owners there were at the last look, or `usize::MAX` before the first.
    last_owners: AtomicUsize,
    /// Whether the open lanes were many at the last count, and until when that is taken to hold.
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

    /// The least time between two listings of so many `clients`, which in a crowd may come and go without a break.
    pub(crate) fn pause_between_listings(&self, clients: usize) -> Duration {
        const PER_CLIENT: Duration = Duration::from_micros(500);
        const LONGEST: Duration = Duration::from_millis(500);
        PER_CLIENT.saturating_mul(clients.saturating_sub(self.owners).try_into().unwrap_or(u32::MAX)).min(LONGEST)
    }

    /// Whether the last look found no crowd.
    pub(crate) fn was_absent(&self) -> bool {
        self.last_owners() <= self.owners
    }

    /// Whether lanes that have gone quiet should hand in their counts.
    pub(crate) async fn has_many_open_lanes(&self, store: &(dyn Store + 'static)) -> Result<bool> {
        if let Some((are_many, _)) = self.open_lanes.locked().filter(|&(_, until)| Instant::now() < until) {
            return Ok(are_many);
        }
        let [count] = store.counts([layout::open_lanes()]).await?;
        let are_many = count > self.owners / 2;
        *self.open_lanes.locked() = Some((are_many, Instant::now() + if are_many { MANY_LASTS } else { FEW_LASTS }));
        Ok(are_many)
    }
}
