//! How much room etcd's history takes, and compacting it if the URL asks for that.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcd_client::{CompactionOptions, GetOptions, StatusResponse};
use tokio::time::{sleep, timeout};

use super::errors::says_any;
use super::member::Member;
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::store::keeper::Keeper;
use crate::store::{Freshness, Space};
use crate::sync::Lock;

/// Before 3.6 a client cannot ask.
const DEFAULT_QUOTA: u64 = 2 << 30;
/// How long to wait for a compaction, which on a large store goes on for much longer, or after one has failed.
const PATIENCE: Duration = Duration::from_secs(2);
/// A little over the time between etcd's commits to its file.
const FILE_COMMIT: Duration = Duration::from_millis(120);

pub(super) struct History {
    quota: Option<u64>,
    compacts: bool,
    /// The revision at which this client last compacted for want of room, and the least that was in use since.
    pressed: Mutex<(i64, u64)>,
}

impl History {
    pub(super) fn new(config: &Config) -> Self {
        Self { quota: config.quota, compacts: config.compact.is_some(), pressed: Mutex::new((0, u64::MAX)) }
    }

    /// `None` if this client may not ask, which on some versions takes the root role.
    pub(super) async fn space(&self, member: &Member, freshness: Freshness) -> Result<Option<Space>> {
        let Some((space, revision)) = self.status(member).await? else { return Ok(None) };
        let is_last_resort = freshness == Freshness::Latest;
        if self.is_pressed(space, revision, is_last_resort) {
            timeout(PATIENCE, compact(member, revision, is_last_resort)).await.unwrap_or(Ok(()))?;
        }
        if freshness == Freshness::Monotonic || space.is_alarmed {
            return Ok(Some(space));
        }
        // What a compaction frees is counted only after further writes, which a full store would never get. Granting
        // and revoking a lease are writes that leave no history.
        let lease = member.grant(PATIENCE).await?.id();
        sleep(FILE_COMMIT).await;
        member.revoke(lease).await?;
        sleep(FILE_COMMIT).await;
        Ok(self.status(member).await?.map(|(space, _)| space))
    }

    /// A compaction walks all that is stored, so it is not repeated for a store that is simply full of live data.
    fn is_pressed(&self, space: Space, revision: i64, is_last_resort: bool) -> bool {
        let (compacted, least) = &mut *self.pressed.locked();
        *least = space.used.min(*least);
        let has_grown = if is_last_resort { revision > *compacted } else { space.used - *least > space.quota / 20 };
        let is_pressed = self.compacts && space.used > space.quota / 2 && has_grown;
        if is_pressed {
            (*compacted, *least) = (revision, space.used);
        }
        is_pressed
    }

    async fn status(&self, member: &Member) -> Result<Option<(Space, i64)>> {
        let Some(status) = status(member).await? else { return Ok(None) };
        let told = u64::try_from(status.db_size_quota()).ok().filter(|&quota| quota > 0);
        let space = Space {
            used: status.raft_used_db_size().max(0) as u64,
            quota: self.quota.or(told).unwrap_or(DEFAULT_QUOTA),
            is_alarmed: status.errors().iter().any(|alarm| alarm.contains("NOSPACE")),
        };
        Ok(Some((space, status.header().map_or(0, |header| header.revision()))))
    }
}

/// `None` if this client may not ask.
pub(super) async fn status(member: &Member) -> Result<Option<StatusResponse>> {
    let ask = || async { member.client.maintenance_client().status().await.map_err(|error| member.failed(error)) };
    match member.authorised(ask).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        status => status.map(Some),
    }
}

/// Whether the first revision is gone.
pub(super) async fn is_compacted(member: &Member, any_key: &str) -> Result<bool> {
    let ask = || async {
        match member.kv.clone().get(any_key, Some(GetOptions::new().with_revision(1))).await {
            Err(error) if says_any(&error, &["has been compacted"]) => Ok(true),
            read => read.map(|_| false).map_err(|error| member.failed(error)),
        }
    };
    member.authorised(ask).await
}

/// Keeps between one and two times `age` of history. With no new revisions it writes nothing.
pub(super) async fn compact_regularly(keeper: Arc<Keeper<Arc<Member>>>, probe_key: String, age: Duration) {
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
        match keeper.call(step).await {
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
