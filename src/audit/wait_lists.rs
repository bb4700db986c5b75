//! Lines that will never move, because what they wait for was removed by hand.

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
    /// The recount has seen nothing that `lines` wait for.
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
        self.note_all(
            "waiting",
            "keys or dependents that wait for a message which is gone",
            &stuck,
            REPAIR,
            is_repaired,
        );
        Ok(())
    }

    /// Before the recount, so that each is older than the pass that may miss what it waits for.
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

    /// The steps that move the line on, if nothing else will. While the guard stays as it is, no note is taken, so
    /// whatever has ended meanwhile has one.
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
        let ([later], [notes]) =
            store.view([queue.finished_events()], [queue.finished_events()], Freshness::Monotonic).await?;
        let paths: Vec<Path> = notes.iter().map(|note| queue.finished_events().join(&note.name)).collect();
        let mut is_noted = false;
        for (path, node) in paths.iter().zip(self.read(&paths).await?) {
            let names_it = |note: FinishedEvents| note.events.iter().any(|end| end.wait_list() == Some(wait_list));
            is_noted |= node.is_none_or(|node| codec::decode(path, &node).is_ok_and(names_it));
        }
        if is_awaited || is_noted || later.as_ref() != Some(&guard) {
            return Ok(None);
        }
        let mut ops = Vec::from_iter(
            FinishedEvents { events: vec![FinishedEvent::new(wait_list, 0)], ..FinishedEvents::default() }
                .leave(queue, &*self.ctx.env),
        );
        ops.push(Op::Update { path: queue.finished_events(), data: guard.data, version: Some(guard.version) });
        // A parent that had completed would have left a note.
        if let Some(id) = awaited_parent(store, queue, wait_list).await? {
            ops.push(Tombstone { id, loss: Loss::Message }.group(queue).write(queue, &[id.uid], &*self.ctx.env));
        }
        Ok(Some(ops))
    }
}
