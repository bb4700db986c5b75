//! Gives each key's turn to the next message in its wait list that is still waiting.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::lists::WaitLists;
use super::round::{EVENTS_AT_ONCE, WaitRound, give_notice};
use crate::base::Result;
use crate::maintenance::duty::QueueContext;
use crate::message::{Address, FinishedEvent, Stored, WaitListId, Waiter, transition};
use crate::schema::layout::{Log, Place};
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Path};

const BYTES_AT_ONCE: usize = 4 << 20;

/// The candidates for the next turn in one wait list.
struct NextTurn {
    wait_list: WaitListId,
    turn: u64,
    /// The messages to read, from `turn` on. At first this is one message, and if that message is gone, the rest of its
    /// page.
    rest: Vec<Waiter>,
    /// The first of `rest` that still exists, once it has been read.
    found: Option<Result<Stored>>,
}

pub(super) fn address(queue: QueueId, waiter: &Waiter) -> Option<Address> {
    Address::new(&Arc::new(queue.bucket(Place { log: Log::Waiting, bucket: waiter.bucket })), &waiter.name)
}

/// Handles as many of the round's finished events for keys as fit, and adjusts `batch_size` to how many did fit.
pub(super) async fn give_turns(
    queue_ctx: QueueContext<'_>,
    wait_lists: &mut WaitLists,
    round: &mut WaitRound<'_>,
    batch_size: &mut usize,
) -> Result<()> {
    let (mut nexts, mut seen, mut bytes) = (Vec::new(), BTreeSet::new(), 0);
    round.work.events.retain(|event| {
        let Some(wait_list @ WaitListId::Key(_)) = event.wait_list() else { return true };
        if nexts.len() >= *batch_size || bytes >= BYTES_AT_ONCE {
            return true;
        }
        if let Some((turn, waiters)) = wait_lists.peek(wait_list, event.next_turn).filter(|_| seen.insert(wait_list)) {
            bytes += waiters
                .first()
                .and_then(|first| crate::message::Label::parse(&first.name))
                .map_or(0, |label| label.weight());
            nexts.push(NextTurn { wait_list, turn, rest: waiters.iter().take(1).cloned().collect(), found: None });
        }
        false
    });
    read(queue_ctx, &mut nexts).await?;
    // The rest of the page is read only for a wait list whose next message has been removed.
    let gone = nexts.iter_mut().filter(|next| next.found.is_none() && !next.rest.is_empty());
    for next in gone.take(8) {
        next.rest = wait_lists.peek(next.wait_list, next.turn).map_or(Vec::new(), |(_, waiters)| waiters.to_vec());
        read(queue_ctx, std::slice::from_mut(next)).await?;
    }

    if nexts.iter().any(|next| matches!(&next.found, Some(Ok(message)) if message.record.expires_at_ms.is_some())) {
        give_notice(queue_ctx, |notices| &mut notices.has_expiring_turns).await?;
    }
    let mut admitted = 0;
    for NextTurn { wait_list, turn, rest, found } in nexts {
        if !round.size.has_room() {
            round.work.events.push(FinishedEvent::new(wait_list, turn));
            *batch_size = admitted + admitted / 8 + 8;
            continue;
        }
        let goes_on = wait_lists.advance_to(wait_list, turn, &mut round.size);
        match found {
            Some(Ok(message)) if message.has_expired(round.now_ms) => {
                round.bury(queue_ctx, &message, transition::EXPIRED.to_owned());
                round.work.events.push(FinishedEvent::new(wait_list, turn.wrapping_add(1)));
                admitted += 1;
            }
            // A message that cannot be read keeps the turn, so that it is not overtaken. A repair tries the message
            // again.
            Some(message) => {
                codec::or_report(message).inspect(|message| round.admit(queue_ctx, message, Some(turn)));
                admitted += 1;
            }
            None if goes_on => {
                round.work.events.push(FinishedEvent::new(wait_list, turn.wrapping_add(rest.len() as u64)))
            }
            None => {}
        }
    }
    if admitted == *batch_size {
        *batch_size = (2 * admitted).min(EVENTS_AT_ONCE);
    }
    Ok(())
}

/// For each of `nexts`, finds the first message in `rest` that still exists, and advances `turn` to that message.
async fn read(QueueContext { ctx, queue, .. }: QueueContext<'_>, nexts: &mut [NextTurn]) -> Result<()> {
    let addresses: Vec<Option<Address>> =
        nexts.iter().flat_map(|next| &next.rest).map(|waiter| address(queue, waiter)).collect();
    let paths: Vec<Path> = addresses.iter().flatten().map(|address| address.path.clone()).collect();
    let mut nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
    let mut messages = addresses.into_iter().map(|address| Some(Stored::decode(address?, &nodes.next()??)));
    for next in nexts {
        let own = Vec::from_iter((0..).zip(messages.by_ref().take(next.rest.len())));
        if let Some((skipped, found)) = own.into_iter().find(|(_, found)| found.is_some()) {
            (next.turn, next.found) = (next.turn.wrapping_add(skipped), found);
        }
    }
    Ok(())
}
