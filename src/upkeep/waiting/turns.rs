//! Gives each key's turn to the next in its line that is still waiting.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::lines::Lines;
use super::{ENDS_AT_ONCE, Round, give_notice};
use crate::codec;
use crate::error::Result;
use crate::layout::{Log, Place};
use crate::message::{End, LineId, Slot, Stored, Waiter, transition};
use crate::store::{Freshness, Path};
use crate::token::Generation;
use crate::upkeep::Helper;

const BYTES_AT_ONCE: usize = 4 << 20;

/// Who is next in one line.
struct Next {
    line: LineId,
    turn: u64,
    /// From that turn to the end of its page. The first is the one to read.
    rest: Vec<Waiter>,
    found: Option<Result<Stored>>,
}

pub(super) fn slot(queue: Generation, waiter: &Waiter) -> Option<Slot> {
    Slot::new(&Arc::new(queue.bucket(Place { log: Log::Waiting, bucket: waiter.bucket })), &waiter.name)
}

/// Deals with as many of the round's ends as fit.
pub(super) async fn pass(
    helper: Helper<'_>,
    lines: &mut Lines,
    round: &mut Round<'_>,
    appetite: &mut usize,
) -> Result<()> {
    let (mut nexts, mut seen, mut bytes) = (Vec::new(), BTreeSet::new(), 0);
    round.work.ends.retain(|end| {
        let Some(line @ LineId::Key(_)) = LineId::parse(&end.line) else { return true };
        if nexts.len() >= *appetite || bytes >= BYTES_AT_ONCE {
            return true;
        }
        if let Some((turn, waiters)) = lines.peek(line, end.next_turn).filter(|_| seen.insert(line)) {
            bytes += waiters
                .first()
                .and_then(|first| crate::message::Label::parse(&first.name))
                .map_or(0, |label| label.weight());
            nexts.push(Next { line, turn, rest: waiters.iter().take(1).cloned().collect(), found: None });
        }
        false
    });
    read(helper, &mut nexts).await?;
    // Only for a line whose next has been removed is the rest of the page read.
    let gone = nexts.iter_mut().filter(|next| next.found.is_none() && !next.rest.is_empty());
    for next in gone.take(8) {
        next.rest = lines.peek(next.line, next.turn).map_or(Vec::new(), |(_, waiters)| waiters.to_vec());
        read(helper, std::slice::from_mut(next)).await?;
    }

    if nexts.iter().any(|next| matches!(&next.found, Some(Ok(message)) if message.record.expires_at_ms.is_some())) {
        give_notice(helper, |notices| &mut notices.has_expiring_turns).await?;
    }
    let mut admitted = 0;
    for Next { line, turn, rest, found } in nexts {
        if !round.budget.is_under(1) {
            round.work.ends.push(End::new(line, turn));
            *appetite = admitted + admitted / 8 + 8;
            continue;
        }
        let goes_on = lines.pass(line, turn, &mut round.budget);
        match found {
            Some(Ok(message)) if message.has_expired(round.now_ms) => {
                round.bury(helper, &message, transition::EXPIRED.to_owned());
                round.work.ends.push(End::new(line, turn.wrapping_add(1)));
                admitted += 1;
            }
            // One that cannot be read is not overtaken. A repair tries it again.
            Some(message) => {
                codec::or_report(message).inspect(|message| round.admit(helper, message, Some(turn)));
                admitted += 1;
            }
            None if goes_on => round.work.ends.push(End::new(line, turn.wrapping_add(rest.len() as u64))),
            None => {}
        }
    }
    if admitted == *appetite {
        *appetite = (2 * admitted).min(ENDS_AT_ONCE);
    }
    Ok(())
}

/// Finds for each the first of its `rest` that is there, and moves its turn on to that.
async fn read(Helper { ctx, queue, .. }: Helper<'_>, nexts: &mut [Next]) -> Result<()> {
    let slots: Vec<Option<Slot>> = nexts.iter().flat_map(|next| &next.rest).map(|waiter| slot(queue, waiter)).collect();
    let paths: Vec<Path> = slots.iter().flatten().map(|slot| slot.path.clone()).collect();
    let mut nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
    let mut messages = slots.into_iter().map(|slot| Some(Stored::decode(slot?, &nodes.next()??)));
    for next in nexts {
        let own = Vec::from_iter((0..).zip(messages.by_ref().take(next.rest.len())));
        if let Some((skipped, found)) = own.into_iter().find(|(_, found)| found.is_some()) {
            (next.turn, next.found) = (next.turn.wrapping_add(skipped), found);
        }
    }
    Ok(())
}
