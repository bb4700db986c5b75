//! A message with parents stands in the line of the last of them that has not ended, until there is none. It then goes
//! on if they all completed, and is dead if any was removed.
//!
//! A parent that is seen unfinished will leave its note after this round has taken the notes, so no end is missed.

use std::collections::BTreeSet;

use super::lines::Lines;
use super::{Round, give_notice, turns};
use crate::codec;
use crate::error::Result;
use crate::layout::Log;
use crate::lookup::logs_of;
use crate::message::parents::{self, Parents};
use crate::message::{LineId, MessageId, Slot, Stored, Waiter};
use crate::store::{Freshness, Path};
use crate::tombstones::Tombstones;
use crate::upkeep::Helper;

const DEPENDENTS_AT_ONCE: usize = 256;
const BYTES_AT_ONCE: usize = 2 << 20;
const PARENTS_AT_ONCE: usize = 2048;

struct Dependent {
    waiter: Waiter,
    message: Stored,
    parents: Parents,
    is_blocked: bool,
}

impl Dependent {
    /// The parents that are not known to have ended.
    fn unended(&self) -> &[MessageId] {
        &self.parents.ids[..self.parents.ids.len().saturating_sub(self.waiter.parents_ended as usize)]
    }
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
    // Before any parent is looked at, so that each which ends after that says so.
    give_notice(helper, |notices| &mut notices.has_dependents).await?;
    let mut dependents = read(helper, &mut round.work.dependents).await?;
    find_unfinished(helper, &mut dependents).await?;
    let awaited = |dependent: &Dependent| dependent.unended().last().map(|parent| LineId::Parent(parent.uid));
    lines.load_tails(&*helper.ctx.store, &Vec::from_iter(dependents.iter().filter_map(awaited))).await?;
    let done = dependents.iter().filter(|dependent| dependent.unended().is_empty());
    let ended = Vec::from_iter(done.flat_map(|dependent| dependent.parents.ids.iter().copied()));
    let tombstones = Tombstones::read(&*helper.ctx.store, helper.queue, &ended, Freshness::Monotonic).await?;
    for dependent in dependents {
        match awaited(&dependent) {
            _ if !round.budget.is_under(1) => round.work.dependents.push(dependent.waiter),
            Some(line) => lines.push(line, dependent.waiter, 0, &mut round.budget),
            None => match tombstones.add_to(dependent.parents.losses, &dependent.parents.ids).removed {
                Some(parent) => {
                    let reason = format!("its parent {parent} was removed, and is not known to have completed");
                    round.bury(helper, &dependent.message, reason);
                }
                None => round.admit(helper, &dependent.message, None),
            },
        }
    }
    Ok(())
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
        let parents = codec::or_report(parents::decode(&paths[2 * index + 1], nodes[2 * index + 1].as_ref()))?;
        Some(Dependent { waiter, message, parents, is_blocked: false })
    };
    Ok(waiters.drain(..slots.len()).zip(slots).enumerate().filter_map(decode).collect())
}

/// Goes from the last parent back, since that is the likeliest to end last.
async fn find_unfinished(Helper { ctx, queue, .. }: Helper<'_>, dependents: &mut [Dependent]) -> Result<()> {
    let mut reach = 1;
    loop {
        let mut open: Vec<_> =
            dependents.iter_mut().filter(|one| !one.is_blocked && !one.unended().is_empty()).collect();
        let Some(share) = PARENTS_AT_ONCE.checked_div(open.len()) else { return Ok(()) };
        reach = (reach * 16).min(share);
        let ids: Vec<MessageId> = open.iter().flat_map(|one| one.unended().iter().rev().take(reach)).copied().collect();
        let mut logs = logs_of(&*ctx.store, queue, &ids).await?.into_iter();
        for one in &mut open {
            let own = Vec::from_iter(logs.by_ref().take(reach.min(one.unended().len())));
            let ended = own.iter().take_while(|log| log.is_none_or(|log| log == Log::Completed)).count();
            one.waiter.parents_ended = one.waiter.parents_ended.saturating_add(ended as u32);
            one.is_blocked = ended < own.len();
        }
    }
}
