//! A message with parents stands in the line of the last of them that has not ended, until there is none.
//!
//! A parent that is seen unfinished will leave its note after this round has taken the notes, so no end is missed.

use std::collections::BTreeSet;

use super::lines::Lines;
use super::{Round, turns};
use crate::codec;
use crate::error::{Error, Result};
use crate::layout::Log;
use crate::lookup::logs_of;
use crate::message::{LineId, MessageId, Slot, Stored, Waiter, parents};
use crate::rules::Rules;
use crate::store::{Freshness, Path};
use crate::upkeep::Helper;

const DEPENDENTS_AT_ONCE: usize = 256;
const BYTES_AT_ONCE: usize = 2 << 20;
const PARENTS_AT_ONCE: usize = 2048;

struct Dependent {
    waiter: Waiter,
    message: Stored,
    /// Those not known to have ended.
    parents: Vec<MessageId>,
    is_blocked: bool,
}

/// Calls up a page of the line of each parent that has ended.
pub(super) fn call_up(lines: &mut Lines, Round { work, budget, .. }: &mut Round<'_>) {
    let mut seen = BTreeSet::new();
    work.ends.retain(|end| match LineId::parse(&end.line) {
        Some(id @ LineId::Parent(_)) => {
            let Some(line) = lines.get(id).filter(|_| seen.insert(id)) else { return false };
            if work.dependents.len() >= DEPENDENTS_AT_ONCE || !budget.is_under(2) {
                return true;
            }
            work.dependents.extend_from_slice(&line.waiters);
            let past_page = line.first_turn.wrapping_add(line.waiters.len() as u64);
            lines.peek(id, past_page).is_some() && lines.pass(id, past_page, budget)
        }
        key => key.is_some(),
    });
}

/// Admits those of the round's dependents whose parents have ended, and puts the others in line.
pub(super) async fn review(helper: Helper<'_>, lines: &mut Lines, round: &mut Round<'_>) -> Result<()> {
    if round.work.dependents.is_empty() {
        return Ok(());
    }
    ask_for_notes(helper).await?;
    let mut dependents = read(helper, &mut round.work.dependents).await?;
    find_unfinished(helper, &mut dependents).await?;
    let awaited = |dependent: &Dependent| dependent.parents.last().map(|parent| LineId::Parent(parent.uid));
    lines.load_tails(&*helper.ctx.store, &Vec::from_iter(dependents.iter().filter_map(awaited))).await?;
    for dependent in dependents {
        match awaited(&dependent) {
            _ if !round.budget.is_under(1) => round.work.dependents.push(dependent.waiter),
            Some(line) => lines.push(line, dependent.waiter, 0, &mut round.budget),
            None => round.admit(helper, &dependent.message, None),
        }
    }
    Ok(())
}

/// Before any parent is looked at, so that each which ends after that says so.
async fn ask_for_notes(Helper { ctx, queue, .. }: Helper<'_>) -> Result<()> {
    loop {
        let mut rules =
            Rules::read(&*ctx.store, queue).await?.ok_or_else(|| Error::unavailable("the queue is gone"))?;
        if std::mem::replace(&mut rules.notices.has_dependents, true)
            || ctx.store.try_commit(&[rules.update(queue)]).await?
        {
            return Ok(());
        }
    }
}

/// Takes the first of `waiters`, and leaves out those that are gone.
async fn read(Helper { ctx, queue, .. }: Helper<'_>, waiters: &mut Vec<Waiter>) -> Result<Vec<Dependent>> {
    waiters.retain(|waiter| turns::slot(queue, waiter).is_some());
    let mut slots: Vec<Slot> =
        waiters.iter().take(DEPENDENTS_AT_ONCE).filter_map(|waiter| turns::slot(queue, waiter)).collect();
    slots.truncate(Slot::within(slots.iter(), BYTES_AT_ONCE));
    let paths: Vec<Path> = slots.iter().flat_map(|slot| [slot.path.clone(), queue.parents(slot.label.uid)]).collect();
    let (nodes, mut seen) = (ctx.store.read_all(&paths, Freshness::Monotonic).await?, BTreeSet::new());
    let decode = |(index, (waiter, slot)): (usize, (Waiter, Slot))| {
        let node = nodes[2 * index].as_ref().filter(|_| seen.insert(slot.label.uid))?;
        let message = codec::or_report(Stored::decode(slot, node))?;
        let mut parents = codec::or_report(parents::decode(&paths[2 * index + 1], nodes[2 * index + 1].as_ref()))?;
        parents.truncate(parents.len().saturating_sub(waiter.parents_ended as usize));
        Some(Dependent { waiter, message, parents, is_blocked: false })
    };
    Ok(waiters.drain(..slots.len()).zip(slots).enumerate().filter_map(decode).collect())
}

/// Goes from the last parent back, since that is the likeliest to end last.
async fn find_unfinished(Helper { ctx, queue, .. }: Helper<'_>, dependents: &mut [Dependent]) -> Result<()> {
    let mut reach = 1;
    loop {
        let mut open: Vec<_> = dependents.iter_mut().filter(|one| !one.is_blocked && !one.parents.is_empty()).collect();
        let Some(share) = PARENTS_AT_ONCE.checked_div(open.len()) else { return Ok(()) };
        reach = (reach * 16).min(share);
        let ids: Vec<MessageId> = open.iter().flat_map(|one| one.parents.iter().rev().take(reach)).copied().collect();
        let mut logs = logs_of(&*ctx.store, queue, &ids).await?.into_iter();
        for one in &mut open {
            let own = Vec::from_iter(logs.by_ref().take(reach.min(one.parents.len())));
            let ended = own.iter().take_while(|log| log.is_none_or(|log| log == Log::Completed)).count();
            one.parents.truncate(one.parents.len() - ended);
            one.waiter.parents_ended = one.waiter.parents_ended.saturating_add(ended as u32);
            one.is_blocked = ended < own.len();
        }
    }
}
