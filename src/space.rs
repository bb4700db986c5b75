//! Keeps a client from filling the store: publishing stops well short of the quota, and claiming a little short.
//!
//! The store's figure lags its writes. So a client takes a share of what is free, spends that by a generous estimate,
//! and asks again no sooner than the figure can have caught up.

use std::sync::Mutex;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::{Instant, sleep_until};

use crate::error::{Error, ErrorKind, Result};
use crate::store::{Freshness, Space, Store};
use crate::sync::Lock;

/// etcd commits to its file every 100 ms.
const FIGURE_LAGS: Duration = Duration::from_millis(200);
/// Others write too, so a share that is not used up lapses. So does a refusal.
const SHARE_LASTS: Duration = Duration::from_secs(1);
const SHARES: u64 = 8;
/// Beside its data, with what settling it will write.
const BYTES_PER_MESSAGE: u64 = 512;

pub(crate) struct Gauge {
    limit_percent: u64,
    share: Mutex<Share>,
}

#[derive(Clone, Default)]
struct Share {
    bytes: u64,
    taken: Option<Instant>,
    refusal: Option<Error>,
}

impl Gauge {
    pub(crate) fn for_publishing() -> Self {
        Self { limit_percent: 70, share: Mutex::default() }
    }

    /// What is above its limit is left for settling what runs, and for the store's other users.
    pub(crate) fn for_claiming() -> Self {
        Self { limit_percent: 90, share: Mutex::default() }
    }

    pub(crate) fn is_open(&self, now: Instant) -> bool {
        let Share { bytes, taken, .. } = *self.share.locked();
        bytes > 0 && taken.is_some_and(|taken| now < taken + SHARE_LASTS)
    }

    /// Returns once there is something to spend, or fails with `StoreFull`. Safe to cancel.
    pub(crate) async fn open(&self, store: &dyn Store) -> Result<()> {
        if self.is_open(Instant::now()) {
            return Ok(());
        }
        let Share { taken, refusal, .. } = self.share.locked().clone();
        match (taken, refusal) {
            (Some(taken), Some(refusal)) if taken.elapsed() < SHARE_LASTS => return Err(refusal),
            (Some(taken), _) if taken.elapsed() < FIGURE_LAGS => sleep_until(taken + FIGURE_LAGS).await,
            _ => {}
        }
        let mut share = self.share_of(store.space(Freshness::Monotonic).await?);
        if share.is_err() {
            share = self.share_of(store.space(Freshness::Latest).await?);
        }
        let bytes = *share.as_ref().unwrap_or(&0);
        *self.share.locked() = Share { bytes, taken: Some(Instant::now()), refusal: share.clone().err() };
        share.map(drop)
    }

    /// For messages that are published, claimed or moved, with `bytes` to be written in all.
    pub(crate) fn spend(&self, messages: usize, bytes: usize) {
        let share = &mut self.share.locked().bytes;
        // Pages are never full, and a large value wastes part of its last.
        *share = share.saturating_sub(messages as u64 * BYTES_PER_MESSAGE + 2 * bytes as u64);
    }

    fn share_of(&self, space: Option<Space>) -> Result<u64> {
        let Some(Space { used, quota, is_alarmed }) = space else { return Ok(u64::MAX) };
        match (quota / 100 * self.limit_percent).checked_sub(used) {
            _ if is_alarmed => Err(Space::alarm()),
            // Not less, or the limit would only ever be approached.
            Some(free) => Ok((free / SHARES).max(quota / 64)),
            None => Err(Error::new(
                ErrorKind::StoreFull,
                format_args!(
                    "the store has {} in use, over {}% of its quota of {}. Compact it: run etcd with \
                     --auto-compaction-retention, or add compact=5m to the URL. If it is the backlog that fills it, \
                     consume or clear some first. If its quota is larger, say so with quota=",
                    ByteSize(used),
                    self.limit_percent,
                    ByteSize(quota),
                ),
            )),
        }
    }
}
