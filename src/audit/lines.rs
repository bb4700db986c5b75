//! Lines that will never move, because what they wait for was removed by hand.

use std::collections::BTreeSet;

use super::{Auditor, REPAIR};
use crate::codec;
use crate::error::Result;
use crate::layout::Log;
use crate::lookup::locate_moved;
use crate::message::tombstone::{Loss, Tombstone};
use crate::message::{End, LineId, Note};
use crate::store::{Freshness, Op, Path};
use crate::token::Generation;
use crate::upkeep::{awaited_parent, key_holder};

impl Auditor<'_> {
    /// The recount has seen nothing that `lines` wait for.
    pub(super) async fn check_lines(&mut self, queue: Generation, lines: Vec<LineId>) -> Result<()> {
        let (mut stuck, mut is_repaired) = (Vec::new(), true);
        for line in lines {
            if let Some(ops) =
                codec::unless_unreadable(self.ctx.patiently(|| self.restart(queue, line)).await)?.flatten()
            {
                stuck.push(queue.line(line, 0));
                is_repaired &= self.repair(&ops).await?;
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
    pub(super) async fn list_lines(&mut self, queue: Generation) -> Result<BTreeSet<LineId>> {
        let mut lines = BTreeSet::new();
        for shard in self.shards(&queue.lines()).await? {
            let parse = |name: &str| {
                name.split_once('-').map_or(LineId::parse(name).map(Some), |(id, _)| LineId::parse(id).map(|_| None))
            };
            lines.extend(self.names(&shard, parse).await?.into_iter().flatten());
        }
        Ok(lines)
    }

    /// The steps that move the line on, if nothing else will. While the guard stays as it is, no note is taken, so
    /// whatever has ended meanwhile has one.
    async fn restart(&self, queue: Generation, line: LineId) -> Result<Option<Vec<Op>>> {
        let store = &*self.ctx.store;
        let ([Some(guard), Some(_)], []) =
            store.view([queue.ends(), queue.line(line, 0)], [], Freshness::Monotonic).await?
        else {
            return Ok(None);
        };
        let is_awaited = match line {
            LineId::Key(_) => key_holder(store, queue, line).await?.is_some(),
            LineId::Parent(uid) => {
                locate_moved(store, queue, uid).await?.is_some_and(|found| found.message.log() != Log::Completed)
            }
        };
        let ([later], [notes]) = store.view([queue.ends()], [queue.ends()], Freshness::Monotonic).await?;
        let paths: Vec<Path> = notes.iter().map(|note| queue.ends().join(&note.name)).collect();
        let mut is_noted = false;
        for (path, node) in paths.iter().zip(self.read(&paths).await?) {
            let names_it = |note: Note| note.ends.iter().any(|end| LineId::parse(&end.line) == Some(line));
            is_noted |= node.is_none_or(|node| codec::decode(path, &node).is_ok_and(names_it));
        }
        if is_awaited || is_noted || later.as_ref() != Some(&guard) {
            return Ok(None);
        }
        let mut ops =
            Vec::from_iter(Note { ends: vec![End::new(line, 0)], ..Note::default() }.leave(queue, &*self.ctx.env));
        ops.push(Op::Update { path: queue.ends(), data: guard.data, version: Some(guard.version) });
        // A parent that had completed would have left a note.
        if let Some(id) = awaited_parent(store, queue, line).await? {
            ops.push(Tombstone { id, loss: Loss::Message }.group(queue).write(queue, &[id.uid], &*self.ctx.env));
        }
        Ok(Some(ops))
    }
}
