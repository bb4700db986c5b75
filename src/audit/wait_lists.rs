//! Finds the wait lists that will never advance, because the message that they wait for was removed by hand.

use std::collections::BTreeSet;

use super::auditor::{Auditor, REPAIR};
use crate::base::Result;
use crate::lookup::locate_moved;
use crate::maintenance::{awaited_parent, key_holder};
use crate::message::tombstone::{Loss, Tombstone};
use crate::message::{FinishedEvent, FinishedEvents, WaitListId};
use crate::schema::layout::Log;
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Op, Path};

impl Auditor<'_> {
    /// Reports, or restarts, those of `wait_lists` that are stuck. They are the lists for which the recount saw no
    /// awaited message.
    pub(super) async fn check_wait_lists(&mut self, queue: QueueId, wait_lists: Vec<WaitListId>) -> Result<()> {
        let (mut stuck, mut is_repaired) = (Vec::new(), true);
        for wait_list in wait_lists {
            if let Some(ops) =
                codec::unless_unreadable(self.ctx.retry_transient(|| self.restart(queue, wait_list)).await)?.flatten()
            {
                stuck.push(queue.wait_list(wait_list, 0));
                is_repaired &= self.is_repaired_by(&ops).await?;
            }
        }
        self.add_finding_for_paths(
            "waiting",
            "keys or children that wait for a message which is gone",
            &stuck,
            REPAIR,
            is_repaired,
        );
        Ok(())
    }

    /// Call this before the recount, so that each wait list is older than the recount. Otherwise the recount could miss
    /// an awaited message only because the message is new.
    pub(super) async fn list_wait_lists(&mut self, queue: QueueId) -> Result<BTreeSet<WaitListId>> {
        let mut wait_lists = BTreeSet::new();
        for shard in self.shards(&queue.wait_lists()).await? {
            let parse = |name: &str| {
                name.split_once('-')
                    .map_or(WaitListId::parse(name).map(Some), |(id, _)| WaitListId::parse(id).map(|_| None))
            };
            wait_lists.extend(self.names(&shard, parse).await?.into_iter().flatten());
        }
        Ok(wait_lists)
    }

    /// The steps that advance the wait list, if nothing else will. While the `ends` node (`guard`) is unchanged, the wait
    /// scheduler has consumed no finished events, so any message that has ended meanwhile still has its event.
    async fn restart(&self, queue: QueueId, wait_list: WaitListId) -> Result<Option<Vec<Op>>> {
        let store = &*self.ctx.store;
        let ([Some(guard), Some(_)], []) =
            store.view([queue.finished_events(), queue.wait_list(wait_list, 0)], [], Freshness::Monotonic).await?
        else {
            return Ok(None);
        };
        let is_awaited = match wait_list {
            WaitListId::Key(_) => key_holder(store, queue, wait_list).await?.is_some(),
            WaitListId::Parent(uid) => {
                locate_moved(store, queue, uid).await?.is_some_and(|found| found.message.log() != Log::Completed)
            }
        };
        let ([later], [event_nodes]) =
            store.view([queue.finished_events()], [queue.finished_events()], Freshness::Monotonic).await?;
        let paths: Vec<Path> = event_nodes.iter().map(|child| queue.finished_events().join(&child.name)).collect();
        let mut has_event = false;
        for (path, node) in paths.iter().zip(self.read(&paths).await?) {
            let names_wait_list =
                |finished: FinishedEvents| finished.events.iter().any(|event| event.wait_list() == Some(wait_list));
            has_event |= node.is_none_or(|node| codec::decode(path, &node).is_ok_and(names_wait_list));
        }
        if is_awaited || has_event || later.as_ref() != Some(&guard) {
            return Ok(None);
        }
        let mut ops = Vec::from_iter(
            FinishedEvents { events: vec![FinishedEvent::new(wait_list, 0)], ..FinishedEvents::default() }
                .write(queue, &*self.ctx.env),
        );
        ops.push(Op::Update { path: queue.finished_events(), data: guard.data, version: Some(guard.version) });
        // A parent that had completed would have written a finished event, so this parent was removed.
        if let Some(id) = awaited_parent(store, queue, wait_list).await? {
            ops.push(Tombstone { id, loss: Loss::Message }.group(queue).write(queue, &[id.uid], &*self.ctx.env));
        }
        Ok(Some(ops))
    }
}
