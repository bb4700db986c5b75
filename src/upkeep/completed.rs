//! Removes kept completions that are too old or too many, or whose room is needed, but for the results that
//! an unfinished message depends on.

use super::pins::Pins;
use crate::codec;
use crate::context::Context;
use crate::error::Result;
use crate::layout::Log;
use crate::log::{self, Reader};
use crate::lookup::read_messages;
use crate::message::tombstone::NewTombstones;
use crate::message::{Slot, Stored, Tally, transition};
use crate::owner::Census;
use crate::owner::ledger::add_to_totals;
use crate::rules::Rules;
use crate::store::Op;
use crate::token::Generation;

/// Each is a condition, and etcd takes 128.
const AT_ONCE: usize = 96;
const MAX_CONFLICTS: usize = 8;

/// Removes the oldest, as far as the settings call for it and then `for_room` more. Returns how many went.
///
/// Each transaction is conditional on the totals that it was planned by, so two clients never both remove the excess.
pub(crate) async fn evict(ctx: &Context, queue: Generation, for_room: u64) -> Result<u64> {
    let store = &*ctx.store;
    let (mut reader, mut evicted, mut conflicts) = (Reader::new(queue, Log::Completed), 0, 0);
    let (mut pins, mut spared, mut known) = (Pins::new(queue), 0, None);
    while let Some(page) = reader.next_page(store).await? {
        let slots: Vec<Slot> = page.entries.iter().filter_map(|entry| Slot::new(&page.bucket, &entry.name)).collect();
        let mut rest = &slots[..];
        while !rest.is_empty() {
            if known.is_none() {
                known = Census::take(ctx, queue).await?;
            }
            let Some(Census { tally, rules: Rules { settings, .. }, totals, .. }) = &known else { return Ok(evicted) };
            let over = tally.of(Log::Completed).0.saturating_sub(settings.max_completed.saturating_add(spared));
            let excess = over.max(for_room.saturating_sub(evicted));
            let oldest_kept = u128::from(ctx.env.now_ms()).saturating_sub(settings.max_completed_age.as_millis());
            let is_too_old = |message: &Stored| u128::from(message.record.ended_at_ms.unwrap_or(0)) < oldest_kept;
            let piece = &rest[..rest.len().min(AT_ONCE)];
            let messages = read_messages(store, piece).await?;
            let (mut doomed, mut pinned) = (Vec::new(), 0);
            pins.refresh();
            for message in &messages {
                if doomed.len() as u64 >= excess.saturating_sub(pinned).max(for_room.saturating_sub(evicted))
                    && !is_too_old(message)
                {
                    break;
                } else if message.result().is_some() && pins.keep_result_of(ctx, message).await? {
                    pinned += 1;
                } else {
                    doomed.push(message);
                }
            }

            let (mut ops, mut removed): (Vec<Op>, _) = (Vec::new(), Tally::default());
            let mut tombstones = NewTombstones::default();
            for change in doomed.iter().copied().map(transition::delete) {
                ops.extend(change.ops);
                removed += change.tally;
                change.tombstone.into_iter().for_each(|tombstone| tombstones.add(queue, *tombstone));
            }
            ops.extend(tombstones.write(queue, &*ctx.env));
            let Some(count) = codec::or_report(add_to_totals(queue.totals(), totals, removed)) else {
                return Ok(evicted);
            };
            ops.push(count);
            if !doomed.is_empty() {
                known = None;
            }
            if !doomed.is_empty() && !store.try_commit(&ops).await? {
                conflicts += 1;
                if conflicts < MAX_CONFLICTS { continue } else { return Ok(evicted) }
            }
            (evicted, spared) = (evicted + doomed.len() as u64, spared + pinned);
            if doomed.len() + (pinned as usize) < messages.len() {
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
