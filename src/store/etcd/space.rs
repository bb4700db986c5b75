//! How full etcd is, from whatever it will tell this client.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use etcd_client::StatusResponse;
use tokio::time::sleep;

use super::history::{self, Pressure};
use super::member::Member;
use super::metrics::Quota;
use super::state::Etcd;
use crate::base::{ErrorKind, MutexExt, Result};
use crate::store::{Freshness, Space};

/// For a server that does not tell its quota: the least that coordq is safe on.
const ASSUMED_QUOTA: u64 = 64 << 20;
/// A little over the time between etcd's commits to its file.
const FILE_COMMIT: Duration = Duration::from_millis(120);
/// How soon a member that did not tell its quota is asked again.
const ASK_AGAIN: Duration = Duration::from_secs(10);
/// Estimates of the space in use are good to this much.
const MARK_BYTES: u64 = 1 << 20;

impl Etcd {
    /// `None` if the server has no quota.
    pub(super) async fn space_on(&self, member: &Member, freshness: Freshness) -> Result<Option<Space>> {
        let Some(space) = self.measure(member, freshness).await? else { return Ok(None) };
        self.usage.warn_once(&space);
        let is_last_resort = freshness == Freshness::Latest;
        let (revision, is_heap_large) = (self.seen.load(SeqCst), self.padding.is_needed());
        self.history.compact_if_pressed(member, Pressure { space, revision, is_heap_large, is_last_resort }).await?;
        if !is_last_resort || space.is_alarmed {
            return Ok(Some(space));
        }
        // What a compaction frees is counted only after further writes, which a full store would never get. Granting
        // and revoking a lease are writes that leave no history.
        let lease = member.grant(ASK_AGAIN).await?.id();
        sleep(FILE_COMMIT).await;
        member.revoke(lease).await?;
        sleep(FILE_COMMIT).await;
        self.measure(member, Freshness::Monotonic).await
    }

    /// Goes by the member's status alone, which does not always tell the quota.
    pub(super) async fn is_under_half_of_any_quota(&self, member: &Member) -> Result<bool> {
        let Some(status) = status(member).await? else { return Ok(false) };
        self.usage.is_use_told.store(true, SeqCst);
        let told = u64::try_from(status.db_size_quota()).ok().filter(|&quota| quota > 0);
        let least_quota = told.unwrap_or(ASSUMED_QUOTA).min(self.usage.stated_quota.unwrap_or(u64::MAX));
        Ok(status.errors().is_empty() && (status.db_size().max(0) as u64) < least_quota / 2)
    }

    async fn measure(&self, member: &Member, freshness: Freshness) -> Result<Option<Space>> {
        let (status, mut metrics) = tokio::join!(status(member), member.metrics.read(Duration::MAX));
        let status = status?;
        self.observe(status.as_ref().and_then(StatusResponse::header));
        let in_status = status.as_ref().map(|status| status.db_size_quota()).filter(|&quota| quota > 0);
        if status.is_none() && metrics.bytes_in_use.is_some() {
            metrics = member.metrics.read(FILE_COMMIT).await;
        } else if in_status.is_none() && metrics.quota.is_none() {
            metrics = member.metrics.read(if freshness == Freshness::Latest { FILE_COMMIT } else { ASK_AGAIN }).await;
        }
        let used = status.as_ref().map(|status| status.raft_used_db_size().max(0) as u64).or(metrics.bytes_in_use);
        self.usage.is_use_told.store(used.is_some(), SeqCst);
        let told = in_status.map(|quota| Quota::Bytes(quota as u64)).or(metrics.quota);
        let quota = match (told, self.usage.stated_quota) {
            (Some(Quota::Off), None) => return Ok(None),
            (Some(Quota::Bytes(told)), stated) => Some(told.min(stated.unwrap_or(told))),
            (_, stated) => stated,
        };
        let beyond_stated = match (told, quota) {
            (Some(Quota::Bytes(told)), Some(quota)) => told - quota,
            _ => 0,
        };
        let file = status.as_ref().map(|status| status.db_size().max(0) as u64).or(metrics.file_bytes);
        // With the file over the quota, the next write by anyone raises the alarm again.
        let is_over = matches!((told, file), (Some(Quota::Bytes(told)), Some(file)) if file >= told);
        let (is_use_estimated, used) = match used {
            Some(used) => (false, used),
            None => (true, self.own_history(member).await?),
        };
        Ok(Some(Space {
            used,
            // A `quota=` below the real one leaves that much more for the file.
            allocated: file.map_or(used, |file| file.saturating_sub(beyond_stated)),
            quota: quota.unwrap_or(ASSUMED_QUOTA),
            is_alarmed: is_over
                || match status {
                    Some(status) => status.errors().iter().any(|alarm| alarm.contains("NOSPACE")),
                    None => member.was_refused_a_lease(),
                },
            is_quota_assumed: quota.is_none(),
            is_use_estimated,
        }))
    }

    /// The space taken by what this client has written since the last compaction.
    async fn own_history(&self, member: &Member) -> Result<u64> {
        let (marks, written) = (&self.usage.marks, self.usage.written.load(SeqCst));
        if marks.locked().back().is_some_and(|&(_, earlier)| written > earlier + MARK_BYTES) {
            marks.locked().push_back((self.seen.load(SeqCst), written));
        }
        let oldest_kept = || marks.locked().get(1).copied();
        while let Some((revision, _)) = oldest_kept()
            && history::is_compacted(member, &self.keys.node(""), revision - 1).await?
        {
            let mut marks = marks.locked();
            while marks.get(1).is_some_and(|&(next, _)| next <= revision) {
                marks.pop_front();
            }
        }
        // Pages are never full, and a large value wastes part of its last.
        Ok(2 * written.saturating_sub(marks.locked().front().map_or(0, |&(_, compacted)| compacted)))
    }
}

/// `None` if this client may not ask, which on some versions takes the root role.
pub(super) async fn status(member: &Member) -> Result<Option<StatusResponse>> {
    let ask = || async { member.client.maintenance_client().status().await.map_err(|error| member.failed(error)) };
    match member.authorised(ask).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        status => status.map(Some),
    }
}
