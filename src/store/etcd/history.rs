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

/// How long to wait for a compaction, which on a large store goes on for much longer, or after one has failed.
const PATIENCE: Duration = Duration::from_secs(2);

/// So much history of small messages takes about as much again in memory, for the index of its keys.
const WORTH_COMPACTING: u64 = 100 << 20;

#[derive(Clone, Copy)]
pub(super) struct Pressure {
    pub space: Space,
    pub revision: i64,
    pub is_heap_large: bool,
    /// Whether a write is about to be refused.
    pub is_last_resort: bool,
}

pub(super) struct History {
    compacts: bool,
    /// The revision at which this client last compacted for want of room, and the least that was in use since.
    pressed: Mutex<(i64, u64)>,
}

impl History {
    pub(super) fn new(config: &Config) -> Self {
        Self { compacts: config.compact.is_some(), pressed: Mutex::new((0, u64::MAX)) }
    }

    /// Drops all history if room or memory is short. As a last resort, it waits until that room is free.
    pub(super) async fn compact_if_pressed(&self, member: &Member, pressure: Pressure) -> Result<()> {
        if !self.is_pressed(pressure) {
            return Ok(());
        }
        timeout(PATIENCE, compact(member, pressure.revision, pressure.is_last_resort)).await.unwrap_or(Ok(()))
    }

    /// A compaction walks all that is stored, so it is not repeated for a store that is simply full of live data.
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

/// Whether `revision` is gone.
pub(super) async fn is_compacted(member: &Member, any_key: &str, revision: i64) -> Result<bool> {
    let ask = || async {
        match member.kv.clone().get(any_key, Some(GetOptions::new().with_revision(revision))).await {
            Err(error) if says_any(&error, &["has been compacted"]) => Ok(true),
            read => read.map(|_| false).map_err(|error| member.failed(error)),
        }
    };
    member.authorised(ask).await
}

/// Keeps between one and two times `age` of history. With no new revisions it writes nothing.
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

/// Asks to compact a revision that will never exist, which changes nothing.
pub(super) async fn may_compact(member: &Member) -> Result<bool> {
    try_compact(member, i64::MAX, false).await
}

/// With `waits`, returns once the room is free. A refusal is only reported, since the queue works without.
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

/// `false` if this client may not.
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
