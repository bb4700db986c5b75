//! Finding the owners that have lost their session, and removing them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::recovery::{Locks, dissolve};
use crate::base::Result;
use crate::context::Context;
use crate::schema::{OwnerId, OwnerRecord, codec, layout, read_records};
use crate::store::{Freshness, Path, Version};

/// How long a recovery may pause before another orphan monitor takes it over.
pub(super) const TAKE_OVER_AFTER: Duration = Duration::from_secs(1);
const RECORDS_AT_ONCE: usize = 256;
const REMOVALS_AT_ONCE: usize = 8;
/// How many dead publishers a client removes when it may itself be about to exit. This is more than one client can leave
/// behind, so dead publishers do not pile up.
pub(super) const SHORT_PASS_REMOVALS: usize = 8;

/// An owner that had a record and no ephemeral node in one snapshot.
pub(super) struct AbsentOwner {
    pub owner: OwnerId,
    pub record: OwnerRecord,
    version: Version,
}

/// What one listing of the owners has found.
#[derive(Default)]
pub(super) struct Absentees {
    /// The absent owners that get their grace.
    pub absent_owners: Vec<AbsentOwner>,
    /// Absent owners that have never claimed, when the absent owners alone are a crowd. These get no grace. A grace would
    /// only let them learn the outcome of a write whose reply was lost, and would cost a stamp and a second visit for
    /// each.
    pub surplus: Vec<AbsentOwner>,
    /// How many owners are alive.
    pub alive: usize,
}

/// Recovery for consumers that do not live as long as a grace. Stamps each absent owner, and recovers those whose stamp
/// is older than their grace. In a crowd that has lookouts, leaves the work to them.
pub(crate) async fn recover_stamped(ctx: &Context) -> Result<()> {
    if !ctx.crowd.was_absent() {
        let [owners, alive, lookouts] =
            ctx.store.counts([layout::owners(), layout::alive(), layout::lookouts()]).await?;
        ctx.crowd.note_owners(owners);
        if !ctx.crowd.was_absent() && (owners == alive || lookouts > 0) {
            return Ok(());
        }
    }
    look_for_stamped(ctx).await
}

/// Like [`recover_stamped`], but acts even if there are lookouts.
pub(super) async fn look_for_stamped(ctx: &Context) -> Result<()> {
    let Absentees { absent_owners, surplus, .. } = find_absent(ctx, usize::MAX).await?;
    for absent in absent_owners {
        absent.recover_if_stamped(ctx).await?;
    }
    remove_all(ctx, &surplus[..surplus.len().min(SHORT_PASS_REMOVALS)]).await
}

pub(super) async fn remove_all(ctx: &Context, absent_owners: &[AbsentOwner]) -> Result<()> {
    let removals = Vec::from_iter(absent_owners.iter().map(|absent| absent.recover(ctx)));
    stream::iter(removals).buffer_unordered(REMOVALS_AT_ONCE).try_collect().await
}

/// Lists the owners, and reads the records of at most `most` absent owners, starting at a random one.
pub(super) async fn find_absent(ctx: &Context, most: usize) -> Result<Absentees> {
    let ([], [owners, alive]) = ctx.store.view([], [layout::owners(), layout::alive()], Freshness::Monotonic).await?;
    ctx.crowd.note_owners(owners.len());
    let alive = codec::parse_names(&layout::alive(), &alive, |name| Some(OwnerId::parse_alive(name)?.0));
    let (alive, mut absent) =
        (BTreeSet::from_iter(alive), codec::parse_names(&layout::owners(), &owners, OwnerId::parse));
    absent.retain(|owner| !alive.contains(owner));
    let (mut found, are_many) =
        (Absentees { alive: alive.len(), ..Absentees::default() }, absent.len() > ctx.crowd.owners);
    if !absent.is_empty() {
        let first = ctx.env.random() as usize % absent.len();
        absent.rotate_left(first);
        absent.truncate(most);
    }
    for owners in absent.chunks(RECORDS_AT_ONCE) {
        for absent in confirm(ctx, owners).await? {
            let is_surplus = are_many && absent.record.queues.is_empty();
            if is_surplus { found.surplus.push(absent) } else { found.absent_owners.push(absent) }
        }
    }
    Ok(found)
}

/// Returns those of `owners` that are still absent. Recovery is conditional on a version of the record at which the owner
/// was absent, so each record is read again together with the ephemeral node that it names.
async fn confirm(ctx: &Context, owners: &[OwnerId]) -> Result<Vec<AbsentOwner>> {
    let mut records = read_records(&*ctx.store, owners).await?;
    records.retain(|(_, record)| !record.is_kept_by_foreign_node());
    let paths: Vec<Path> =
        records.iter().flat_map(|(owner, record)| [owner.record(), owner.alive(record.revision)]).collect();
    let nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
    let absent = |((owner, record), pair): ((OwnerId, OwnerRecord), &[_])| {
        let [Some(node), None] = pair else { return None };
        let is_unchanged = codec::decode::<OwnerRecord>(&owner.record(), node).is_ok_and(|now| now == record);
        is_unchanged.then_some(AbsentOwner { owner, record, version: node.version })
    };
    Ok(records.into_iter().zip(nodes.chunks(2)).filter_map(absent).collect())
}

impl AbsentOwner {
    /// How long to wait before recovering this owner. If it is fenced, another client has begun to recover it.
    pub(super) fn wait(&self) -> Duration {
        if self.record.is_fenced { TAKE_OVER_AFTER } else { self.record.grace() }
    }

    /// Leaves a stamp if there is none, and says whether the stamp is older than the owner's grace.
    pub(super) async fn stamp_and_check_grace(&self, ctx: &Context) -> Result<bool> {
        if self.record.is_fenced || self.record.grace().is_zero() {
            return Ok(true);
        }
        ctx.store.stamp(&self.owner.stamp(self.record.revision), self.record.grace()).await
    }

    pub(super) async fn recover_if_stamped(&self, ctx: &Context) -> Result<()> {
        if !self.stamp_and_check_grace(ctx).await? {
            return Ok(());
        }
        tracing::debug!(owner = %self.owner, "an owner's stamp is older than its grace");
        self.recover(ctx).await
    }

    pub(super) async fn recover(&self, ctx: &Context) -> Result<()> {
        let OwnerRecord { name, host, pid, queues, .. } = &self.record;
        match dissolve(&*ctx.store, self.owner, Some(self.version), Locks::Crashed).await? {
            None => tracing::debug!(owner = %self.owner, "a recovery was overtaken"),
            Some(0) if queues.is_empty() => {
                tracing::debug!(owner = %self.owner, ?name, ?host, pid, "removed a dead publisher")
            }
            Some(0) => {
                tracing::info!(owner = %self.owner, ?name, ?host, pid, "removed a dead worker, which held no messages")
            }
            Some(messages) => {
                ctx.meters.recovered.increment(messages as u64);
                tracing::warn!(owner = %self.owner, ?name, ?host, pid, messages, "recovered the messages of a dead consumer");
            }
        }
        Ok(())
    }
}
