//! Compacting etcd's history, if the URL asks for that.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcd_client::{CompactionOptions, GetOptions};
use tokio::time::{sleep, timeout};

use super::errors::says_any;
use super::member::Member;
use crate::base::{ErrorKind, MutexExt, Result};
use crate::config::Config;
use crate::store::Space;
use crate::store::shared_connection::SharedConnection;

/// The longest wait for a compaction, which can take much longer on a large store. It is also the pause after a failed
/// compaction.
const PATIENCE: Duration = Duration::from_secs(2);

/// The growth that makes a compaction worthwhile under any quota. This much history of small messages takes about as much
/// again in memory, for the index of its keys.
const WORTH_COMPACTING: u64 = 100 << 20;

/// The figures that decide whether to compact early, because space or memory is short.
#[derive(Clone, Copy)]
pub(super) struct Pressure {
    pub space: Space,
    pub revision: i64,
    pub is_heap_large: bool,
    /// Whether a write is about to be refused.
    pub is_last_resort: bool,
}

/// Decides when to compact early, and does so.
pub(super) struct History {
    compacts: bool,
    /// The revision at which this client last compacted early, and the fewest bytes that have been in use since then.
    pressed: Mutex<(i64, u64)>,
}

impl History {
    pub(super) fn new(config: &Config) -> Self {
        Self { compacts: config.compact.is_some(), pressed: Mutex::new((0, u64::MAX)) }
    }

    /// Compacts all history if space or memory is short. If a write is about to be refused, also waits until the space is
    /// free.
    pub(super) async fn compact_if_pressed(&self, member: &Member, pressure: Pressure) -> Result<()> {
        if !self.is_pressed(pressure) {
            return Ok(());
        }
        timeout(PATIENCE, compact(member, pressure.revision, pressure.is_last_resort)).await.unwrap_or(Ok(()))
    }

    /// Whether to compact now. A compaction walks over all that is stored, so it is not repeated on a store that is simply
    /// full of live data.
    fn is_pressed(&self, Pressure { space, revision, is_heap_large, is_last_resort }: Pressure) -> bool {
        let (compacted, least) = &mut *self.pressed.locked();
        *least = space.used.min(*least);
        let worth_it = (space.quota / 20).min(WORTH_COMPACTING);
        let has_grown = if is_last_resort { revision > *compacted } else { space.used - *least > worth_it };
        let is_pressed = self.compacts && (space.used > space.quota / 2 || is_heap_large) && has_grown;
        if is_pressed {
            (*compacted, *least) = (revision, space.used);
        }
        is_pressed
    }
}

/// Whether `revision` has been compacted away.
pub(super) async fn is_compacted(member: &Member, any_key: &str, revision: i64) -> Result<bool> {
    let ask = || async {
        match member.kv.clone().get(any_key, Some(GetOptions::new().with_revision(revision))).await {
            Err(error) if says_any(&error, &["has been compacted"]) => Ok(true),
            read => read.map(|_| false).map_err(|error| member.failed(error)),
        }
    };
    member.authorised(ask).await
}

/// Compacts once every `age`, which keeps between one and two times `age` of history. Writes nothing while there are no new
/// revisions.
pub(super) async fn compact_regularly(
    connection: Arc<SharedConnection<Arc<Member>>>,
    probe_key: String,
    age: Duration,
) {
    let (mut old, mut compacted, probe_key) = (0, 0, probe_key.as_str());
    loop {
        let step = |member: Arc<Member>| async move {
            let ask = || async { member.kv.clone().get(probe_key, None).await.map_err(|error| member.failed(error)) };
            let now = member.authorised(ask).await?.header().map_or(0, |header| header.revision());
            if old > compacted {
                compact(&member, old, false).await?;
            }
            Ok(now) as Result<i64>
        };
        match connection.call(step).await {
            Ok(Ok(now)) => (compacted, old) = (old, now),
            _ => {
                sleep(age.min(PATIENCE)).await;
                continue;
            }
        }
        sleep(age).await;
    }
}

/// Whether this client is allowed to compact. It asks to compact a revision that will never exist, which changes nothing.
pub(super) async fn may_compact(member: &Member) -> Result<bool> {
    try_compact(member, i64::MAX, false).await
}

/// Compacts up to `revision`. With `waits`, returns once the space is free. A lack of permission is only logged, since the
/// queue works without compaction.
async fn compact(member: &Member, revision: i64, waits: bool) -> Result<()> {
    if try_compact(member, revision, waits).await? {
        tracing::debug!(revision, "compacted etcd's history");
    } else {
        tracing::warn!(
            "compact= does nothing, because this etcd lets only the root role compact; run etcd with \
             --auto-compaction-retention instead"
        );
    }
    Ok(())
}

/// Returns `false` if this client is not allowed to compact.
async fn try_compact(member: &Member, revision: i64, waits: bool) -> Result<bool> {
    let ask = || async {
        match member.kv.clone().compact(revision, waits.then(|| CompactionOptions::new().with_physical())).await {
            Err(error) if !says_any(&error, &["has been compacted", "future revision"]) => Err(member.failed(error)),
            _ => Ok(()),
        }
    };
    match member.authorised(ask).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
