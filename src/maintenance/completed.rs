//! Evicts completed messages that are too old or too many, or whose room is needed. Results that an unfinished child
//! depends on are spared.

use super::result_refs::ResultRefs;
use crate::base::Result;
use crate::commit::sizing;
use crate::context::Context;
use crate::counts::{QueueCounts, add_to_totals};
use crate::log::{self, Reader};
use crate::lookup::read_messages;
use crate::message::tombstone::NewTombstones;
use crate::message::{Address, Stored, Tally, transition};
use crate::schema::layout::Log;
use crate::schema::{QueueControl, QueueId, codec};
use crate::store::{Load, Op};

/// The load of deleting a message with its body, its result and its index node, and of writing its tombstone.
const ONE_EVICTION: Load = Load::of_steps(5, 1);
const MAX_CONFLICTS: usize = 8;

/// Evicts the oldest completed messages: as many as the queue's settings call for, and at least `for_room` if there are
/// that many to evict. Returns how many were evicted.
///
/// Each transaction is conditional on the totals that it was planned from, so two clients never both remove the excess.
pub(crate) async fn evict(ctx: &Context, queue: QueueId, for_room: u64) -> Result<u64> {
    let store = &*ctx.store;
    let (mut reader, mut evicted, mut conflicts) = (Reader::new(queue, Log::Completed), 0, 0);
    let (mut result_refs, mut spared, mut counts) = (ResultRefs::new(queue), 0, None);
    while let Some(page) = reader.next_page(store).await? {
        let addresses: Vec<Address> =
            page.entries.iter().filter_map(|entry| Address::new(&page.bucket, &entry.name)).collect();
        let mut rest = &addresses[..];
        while !rest.is_empty() {
            if counts.is_none() {
                counts = QueueCounts::take(ctx, queue).await?;
            }
            let Some(QueueCounts { tally, control: QueueControl { settings, .. }, totals, .. }) = &counts else {
                return Ok(evicted);
            };
            let over = tally.of(Log::Completed).0.saturating_sub(settings.max_completed.saturating_add(spared));
            let excess = over.max(for_room.saturating_sub(evicted));
            let oldest_kept = u128::from(ctx.env.now_ms()).saturating_sub(settings.max_completed_age.as_millis());
            let is_too_old = |message: &Stored| u128::from(message.record.ended_at_ms.unwrap_or(0)) < oldest_kept;
            let piece = &rest[..rest.len().min(sizing::items_at_once(store, ONE_EVICTION))];
            let messages = read_messages(store, piece).await?;
            let (mut doomed, mut referenced) = (Vec::new(), 0);
            result_refs.refresh();
            for message in &messages {
                if doomed.len() as u64 >= excess.saturating_sub(referenced).max(for_room.saturating_sub(evicted))
                    && !is_too_old(message)
                {
                    break;
                } else if message.result().is_some() && result_refs.keep_result_of(ctx, message).await? {
                    referenced += 1;
                } else {
                    doomed.push(message);
                }
            }

            let (mut ops, mut removed): (Vec<Op>, _) = (Vec::new(), Tally::default());
            let mut tombstones = NewTombstones::default();
            for change in doomed.iter().copied().map(transition::delete) {
                ops.extend_from_slice(change.ops());
                removed += *change.tally();
                change.signals().tombstones.iter().for_each(|&tombstone| tombstones.add(queue, tombstone));
            }
            ops.extend(tombstones.write(queue, &*ctx.env));
            let Some(update_totals) = codec::or_report(add_to_totals(queue.totals(), totals, removed)) else {
                return Ok(evicted);
            };
            ops.push(update_totals);
            if !doomed.is_empty() {
                counts = None;
            }
            if !doomed.is_empty() && !store.try_commit(&ops).await?.is_committed() {
                conflicts += 1;
                if conflicts < MAX_CONFLICTS { continue } else { return Ok(evicted) }
            }
            (evicted, spared) = (evicted + doomed.len() as u64, spared + referenced);
            if doomed.len() + (referenced as usize) < messages.len() {
                return Ok(evicted);
            }
            rest = &rest[piece.len()..];
        }
        if !page.is_closed {
            break;
        }
        log::trim(store, &page.bucket).await?;
    }
    Ok(evicted)
}
