//! Ends the wait of children. A child waits on one unfinished parent at a time, starting with the last. Once no parent is
//! unfinished, the child goes on if they all completed, and is made dead if any was removed.
//!
//! A round reads the finished events before it looks at any parent. A parent that the round sees unfinished therefore
//! writes its finished event later, and a later round reads that event, so none is missed.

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

const CHILDREN_AT_ONCE: usize = 256;
const BYTES_AT_ONCE: usize = 2 << 20;
const PARENTS_AT_ONCE: usize = 2048;

/// A waiting child whose parents are being checked.
struct WaitingChild {
    waiter: Waiter,
    message: Stored,
    parents: Parents,
    /// Whether an unfinished parent has been found.
    is_blocked: bool,
}

impl WaitingChild {
    /// The parents that are not known to have ended.
    fn unfinished_parents(&self) -> &[MessageId] {
        &self.parents.ids[..self.parents.ids.len().saturating_sub(self.waiter.parents_ended as usize)]
    }
}

/// For each parent that has finished, moves one page of its wait list into the round's children. The parent's finished
/// event is kept while its list has more pages.
pub(super) fn take_from_finished_parents(wait_lists: &mut WaitLists, WaitRound { work, size, .. }: &mut WaitRound<'_>) {
    let mut seen = BTreeSet::new();
    work.events.retain(|event| match event.wait_list() {
        Some(id @ WaitListId::Parent(_)) => {
            let Some(wait_list) = wait_lists.get(id).filter(|_| seen.insert(id)) else { return false };
            if work.dependents.len() >= CHILDREN_AT_ONCE || !size.is_under_half() {
                return true;
            }
            work.dependents.extend_from_slice(&wait_list.waiters);
            let past_page = wait_list.first_turn.wrapping_add(wait_list.waiters.len() as u64);
            wait_lists.peek(id, past_page).is_some() && wait_lists.advance_to(id, past_page, size)
        }
        key => key.is_some(),
    });
}

/// Ends the wait of each of the round's children whose parents have all ended. Puts every other child in the wait list of
/// its last unfinished parent.
pub(super) async fn review(
    queue_ctx: QueueContext<'_>,
    wait_lists: &mut WaitLists,
    round: &mut WaitRound<'_>,
) -> Result<()> {
    if round.work.dependents.is_empty() {
        return Ok(());
    }
    // The flag is set before any parent is checked, so that every parent which ends after the check writes a finished
    // event.
    give_notice(queue_ctx, |notices| &mut notices.has_dependents).await?;
    let mut children = read(queue_ctx, &mut round.work.dependents).await?;
    find_unfinished(queue_ctx, &mut children).await?;
    let awaited = |child: &WaitingChild| child.unfinished_parents().last().map(|parent| WaitListId::Parent(parent.uid));
    wait_lists.load_tails(&*queue_ctx.ctx.store, &Vec::from_iter(children.iter().filter_map(awaited))).await?;
    let done = children.iter().filter(|child| child.unfinished_parents().is_empty());
    let ended = Vec::from_iter(done.flat_map(|child| child.parents.ids.iter().copied()));
    let tombstones = Tombstones::read(&*queue_ctx.ctx.store, queue_ctx.queue, &ended, Freshness::Monotonic).await?;
    for child in children {
        match awaited(&child) {
            _ if !round.size.has_room() => round.work.dependents.push(child.waiter),
            Some(wait_list) => wait_lists.push(wait_list, child.waiter, 0, &mut round.size),
            None => match tombstones.add_to(child.parents.losses, &child.parents.ids).removed {
                Some(parent) => {
                    let reason = format!("its parent {parent} was removed, and is not known to have completed");
                    round.bury(queue_ctx, &child.message, reason);
                }
                None => round.admit(queue_ctx, &child.message, None),
            },
        }
    }
    Ok(())
}

/// Removes a batch from the front of `waiters`, and reads those children. Any that are gone or unreadable are left out.
async fn read(
    QueueContext { ctx, queue, .. }: QueueContext<'_>,
    waiters: &mut Vec<Waiter>,
) -> Result<Vec<WaitingChild>> {
    waiters.retain(|waiter| turns::address(queue, waiter).is_some());
    let mut addresses: Vec<Address> =
        waiters.iter().take(CHILDREN_AT_ONCE).filter_map(|waiter| turns::address(queue, waiter)).collect();
    addresses.truncate(Address::within(addresses.iter(), BYTES_AT_ONCE));
    let paths: Vec<Path> =
        addresses.iter().flat_map(|address| [address.path.clone(), queue.parents(address.label.uid)]).collect();
    let (nodes, mut seen) = (ctx.store.read_all(&paths, Freshness::Monotonic).await?, BTreeSet::new());
    let decode = |(index, (waiter, address)): (usize, (Waiter, Address))| {
        let node = nodes[2 * index].as_ref().filter(|_| seen.insert(address.label.uid))?;
        let message = codec::or_report(Stored::decode(address, node))?;
        let parents = codec::or_report(parents::decode(&paths[2 * index + 1], nodes[2 * index + 1].as_ref()))?;
        Some(WaitingChild { waiter, message, parents, is_blocked: false })
    };
    Ok(waiters.drain(..addresses.len()).zip(addresses).enumerate().filter_map(decode).collect())
}

/// Finds each child's last unfinished parent. The search goes backwards, since the last parent is the likeliest to end
/// last.
async fn find_unfinished(
    QueueContext { ctx, queue, .. }: QueueContext<'_>,
    children: &mut [WaitingChild],
) -> Result<()> {
    let mut reach = 1;
    loop {
        let mut open: Vec<_> =
            children.iter_mut().filter(|child| !child.is_blocked && !child.unfinished_parents().is_empty()).collect();
        let Some(share) = PARENTS_AT_ONCE.checked_div(open.len()) else { return Ok(()) };
        reach = (reach * 16).min(share);
        let ids: Vec<MessageId> =
            open.iter().flat_map(|child| child.unfinished_parents().iter().rev().take(reach)).copied().collect();
        let mut logs = logs_of(&*ctx.store, queue, &ids).await?.into_iter();
        for child in &mut open {
            let own = Vec::from_iter(logs.by_ref().take(reach.min(child.unfinished_parents().len())));
            let ended = own.iter().take_while(|log| log.is_none_or(|log| log == Log::Completed)).count();
            child.waiter.parents_ended = child.waiter.parents_ended.saturating_add(ended as u32);
            child.is_blocked = ended < own.len();
        }
    }
}
