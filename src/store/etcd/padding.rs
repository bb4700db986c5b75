//! Keeps the members' memory bounded.
//!
//! A member holds its raft log in memory until its next snapshot, which by default is 100,000 entries away however large
//! they are. No client can ask for a snapshot. So while the heap is large, each large transaction is followed by
//! entries that change nothing, and those bring the snapshot nearer.

use std::sync::Mutex;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::member::Member;
use super::metrics::Metrics;
use super::size::Size;
use crate::base::MutexExt;

/// How far the heap may grow above what the member needs for other things, before padding begins.
const HEAP_ALLOWANCE: u64 = 448 << 20;
/// Transactions of small steps are not padded for below this size of the heap, since padding slows them the most.
const LEAST_HEAP_FOR_SMALL_STEPS: u64 = 832 << 20;
const SMALL_STEP_BYTES: usize = 640;
/// The average size of an entry while padding.
const ENTRY_BYTES: usize = 1536;
/// The same for a member that does not tell its heap, and so is padded for all the time.
const BLIND_ENTRY_BYTES: usize = 3072;
/// So many entries include a snapshot at the default count, and then a garbage collection that shows what it has freed.
const ENTRIES_TO_FREE: u64 = 160_000;
/// The heap is looked at again after this much has been written and this much time has passed.
const LOOK_AFTER: (usize, Duration) = (256 << 10, Duration::from_millis(250));
const ENTRIES_AT_ONCE: usize = 128;

pub(super) struct Padding {
    /// A key that never exists. Deleting it takes an entry, and leaves no history.
    absent_key: String,
    heap: Mutex<Heap>,
}

#[derive(Default)]
struct Heap {
    bytes_since_look: usize,
    is_large: bool,
    /// The part that snapshots have been seen not to free.
    floor: u64,
    /// While the heap is large: the raft index at which it became so, and its smallest size since.
    stretch: Option<(u64, u64)>,
}

impl Padding {
    pub(super) fn new(absent_key: String) -> Self {
        Self { absent_key, heap: Mutex::default() }
    }

    /// Whether the heap was large enough for padding when this client last wrote.
    pub(super) fn is_needed(&self) -> bool {
        self.heap.locked().is_large
    }

    /// Pads for a transaction of that size. Failures are left for the transaction to report.
    pub(super) async fn follow(&self, member: &Member, Size { bytes, steps }: Size) {
        if bytes < ENTRY_BYTES {
            return;
        }
        let max_age = self.heap.locked().note_written(bytes);
        let metrics = member.metrics.read(max_age).await;
        let entries = self.heap.locked().entries_for(Size { bytes, steps }, metrics);
        let pad = |_| async { member.kv.clone().delete(&*self.absent_key, None).await.map(drop) };
        let _ = stream::iter(0..entries).map(pad).buffer_unordered(ENTRIES_AT_ONCE).try_collect::<()>().await;
    }
}

impl Heap {
    /// Returns how old a reading of the heap may be.
    fn note_written(&mut self, bytes: usize) -> Duration {
        self.bytes_since_look += bytes;
        if self.bytes_since_look < LOOK_AFTER.0 {
            return Duration::MAX;
        }
        self.bytes_since_look = 0;
        LOOK_AFTER.1
    }

    fn entries_for(&mut self, Size { bytes, steps }: Size, metrics: Metrics) -> usize {
        let Some((heap, index)) = metrics.heap_goal.zip(metrics.raft_index) else { return bytes / BLIND_ENTRY_BYTES };
        let (began, least) = self.stretch.map_or((index, heap), |(began, least)| (began, least.min(heap)));
        self.stretch = Some((began, least));
        self.floor = self.floor.min(heap);
        if index.saturating_sub(began) > ENTRIES_TO_FREE {
            (self.floor, self.stretch) = (least, None);
        }
        self.is_large = heap - self.floor > HEAP_ALLOWANCE;
        self.stretch.take_if(|_| !self.is_large);
        let is_spared = bytes < steps * SMALL_STEP_BYTES && heap < LEAST_HEAP_FOR_SMALL_STEPS;
        if self.is_large && !is_spared { bytes / ENTRY_BYTES } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(heap: &mut Heap, heap_mib: u64, index: u64) -> usize {
        let metrics = Metrics { heap_goal: Some(heap_mib << 20), raft_index: Some(index), ..Metrics::default() };
        heap.entries_for(Size { bytes: 10 * ENTRY_BYTES, steps: 1 }, metrics)
    }

    #[test]
    fn padding_lasts_from_a_large_heap_until_a_snapshot_frees_it() {
        let heap = &mut Heap::default();
        assert_eq!([entries(heap, 100, 0), entries(heap, 700, 500), entries(heap, 50, 100_000)], [0, 10, 0]);
        assert_eq!(heap.entries_for(Size { bytes: BLIND_ENTRY_BYTES, steps: 1 }, Metrics::default()), 1);
    }

    #[test]
    fn a_heap_that_no_snapshot_frees_is_padded_for_once() {
        let heap = &mut Heap::default();
        assert_eq!([entries(heap, 4000, 0), entries(heap, 3900, 60_000), entries(heap, 4000, 170_000)], [10, 10, 0]);
        assert_eq!(entries(heap, 4800, 171_000), 10);
    }
}
