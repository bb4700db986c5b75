//! A message with parents stands in the line of the last of them that has not ended, until there is none. It then goes
//! on if they all completed, and is dead if any was removed.
//!
//! A parent that is seen unfinished will leave its note after this round has taken the notes, so no end is missed.

use std::collections::BTreeSet;

use super::lists::WaitLists;
use super::round::{WaitRound, give_notice};
use super::turns;
use crate::base::Result;
use crate::lookup::{Tombstones, logs_of};
use crate::maintenance::duty::QueueContext;
use crate::message::parents::{self, Parents};
use crate::message::{Address, MessageId, Stored, WaitListId, Waiter};
use crate::schema::codec;
use crate::schema::layout::Log;
use crate::store::{Freshness, Path};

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
pub(super) fn call_up(wait_lists: &mut WaitLists, WaitRound { work, size, .. }: &mut WaitRound<'_>) {
    let mut seen = BTreeSet::new();
    work.events.retain(|end| match end.wait_list() {
        Some(id @ WaitListId::Parent(_)) => {
            let Some(wait_list) = wait_lists.get(id).filter(|_| seen.insert(id)) else { return false };
            if work.dependents.len() >= DEPENDENTS_AT_ONCE || !size.is_under_half() {
                return true;
            }
            work.dependents.extend_from_slice(&wait_list.waiters);
            let past_page = wait_list.first_turn.wrapping_add(wait_list.waiters.len() as u64);
            wait_lists.peek(id, past_page).is_some() && wait_lists.pass(id, past_page, size)
        }
        key => key.is_some(),
    });
}

/// Admits those of the round's dependents whose parents have ended, and puts the others in line.
pub(super) async fn review(
    queue_ctx: QueueContext<'_>,
    wait_lists: &mut WaitLists,
    round: &mut WaitRound<'_>,
) -> Result<()> {
    if round.work.dependents.is_empty() {
        return Ok(());
    }
    // Before any parent is looked at, so that each which ends after that says so.
    give_notice(queue_ctx, |notices| &mut notices.has_dependents).await?;
    let mut dependents = read(queue_ctx, &mut round.work.dependents).await?;
    find_unfinished(queue_ctx, &mut dependents).await?;
    let awaited = |dependent: &Dependent| dependent.unended().last().map(|parent| WaitListId::Parent(parent.uid));
    wait_lists.load_tails(&*queue_ctx.ctx.store, &Vec::from_iter(dependents.iter().filter_map(awaited))).await?;
    let done = dependents.iter().filter(|dependent| dependent.unended().is_empty());
    let ended = Vec::from_iter(done.flat_map(|dependent| dependent.parents.ids.iter().copied()));
    let tombstones = Tombstones::read(&*queue_ctx.ctx.store, queue_ctx.queue, &ended, Freshness::Monotonic).await?;
    for dependent in dependents {
        match awaited(&dependent) {
            _ if !round.size.has_room() => round.work.dependents.push(dependent.waiter),
            Some(wait_list) => wait_lists.push(wait_list, dependent.waiter, 0, &mut round.size),
            None => match tombstones.add_to(dependent.parents.losses, &dependent.parents.ids).removed {
                Some(parent) => {
                    let reason = format!("its parent {parent} was removed, and is not known to have completed");
                    round.bury(queue_ctx, &dependent.message, reason);
                }
                None => round.admit(queue_ctx, &dependent.message, None),
            },
        }
    }
    Ok(())
}

/// Takes the first of `waiters`, and leaves out those that are gone.
async fn read(QueueContext { ctx, queue, .. }: QueueContext<'_>, waiters: &mut Vec<Waiter>) -> Result<Vec<Dependent>> {
    waiters.retain(|waiter| turns::address(queue, waiter).is_some());
    let mut addresses: Vec<Address> =
        waiters.iter().take(DEPENDENTS_AT_ONCE).filter_map(|waiter| turns::address(queue, waiter)).collect();
    addresses.truncate(Address::within(addresses.iter(), BYTES_AT_ONCE));
    let paths: Vec<Path> =
        addresses.iter().flat_map(|address| [address.path.clone(), queue.parents(address.label.uid)]).collect();
    let (nodes, mut seen) = (ctx.store.read_all(&paths, Freshness::Monotonic).await?, BTreeSet::new());
    let decode = |(index, (waiter, address)): (usize, (Waiter, Address))| {
        let node = nodes[2 * index].as_ref().filter(|_| seen.insert(address.label.uid))?;
        let message = codec::or_report(Stored::decode(address, node))?;
        let parents = codec::or_report(parents::decode(&paths[2 * index + 1], nodes[2 * index + 1].as_ref()))?;
        Some(Dependent { waiter, message, parents, is_blocked: false })
    };
    Ok(waiters.drain(..addresses.len()).zip(addresses).enumerate().filter_map(decode).collect())
}

/// Goes from the last parent back, since that is the likeliest to end last.
async fn find_unfinished(
    QueueContext { ctx, queue, .. }: QueueContext<'_>,
    dependents: &mut [Dependent],
) -> Result<()> {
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
