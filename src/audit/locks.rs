//! Locks that nobody will ever remove.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Auditor, REPAIR};
use crate::codec;
use crate::error::Result;
use crate::layout::Place;
use crate::lookup::held_locks;
use crate::message::{Lock, Slot};
use crate::store::{Freshness, Node, Op, Path};
use crate::token::{Generation, OwnerId};

/// A claimant that finds its message gone gives the lock back within this, unless it is in trouble.
const GIVING_BACK: Duration = Duration::from_secs(1);

impl Auditor<'_> {
    pub(super) async fn check_locks(&mut self, queue: Generation) -> Result<()> {
        for place in self.names(&queue.locks(), Place::parse).await? {
            self.names(&queue.bucket(place).locks, crate::message::Label::parse).await?;
        }
        let locks = self.ctx.patiently(|| held_locks(&*self.ctx.store, queue)).await?;
        let owner_of = |(slot, node): &(Slot, Node)| {
            codec::decode::<Lock>(&slot.lock(), node).ok().map(|lock| OwnerId(lock.owner))
        };
        let owners = Vec::from_iter(locks.iter().filter_map(owner_of).collect::<BTreeSet<_>>());
        let records = self.read(&Vec::from_iter(owners.iter().map(|owner| owner.record()))).await?;
        let present: BTreeSet<OwnerId> =
            owners.into_iter().zip(records).filter_map(|(id, record)| record.map(|_| id)).collect();
        let messages = self.read(&Vec::from_iter(locks.iter().map(|(slot, _)| slot.path.clone()))).await?;

        let (mut ownerless, mut bare) = (Vec::new(), Vec::new());
        for (lock, message) in locks.iter().zip(messages) {
            match (owner_of(lock), message) {
                (Some(owner), _) if !present.contains(&owner) => ownerless.push(lock),
                (Some(_), Some(_)) => {}
                (None, Some(_)) => self.unreadable.push(lock.0.lock()),
                (owner, None) => bare.push((lock, owner)),
            }
        }
        if !bare.is_empty() {
            tokio::time::sleep(GIVING_BACK).await;
        }
        let mut held = Vec::new();
        for (lock @ (slot, node), owner) in bare {
            match owner {
                None => ownerless.push(lock),
                Some(_) if self.read(&[slot.lock()]).await?[0].as_ref() == Some(node) => held.push(slot.lock()),
                Some(_) => {}
            }
        }
        let first = self.findings.len();
        self.note_all(
            "locks",
            "locks whose message is gone",
            &held,
            "they go when their worker settles them, or is recovered",
            false,
        );
        self.findings[first..].iter_mut().for_each(|finding| finding.is_harmful = false);

        let (mut stuck, mut is_repaired) = (Vec::new(), true);
        for (slot, node) in ownerless {
            if let Some(release) = self.release(slot, node).await? {
                stuck.push(slot.lock());
                is_repaired &= self.repair(&release).await?;
            }
        }
        self.note_all("locks", "locks that have no owner, so their messages never run", &stuck, REPAIR, is_repaired);
        Ok(())
    }

    /// The steps that remove a lock whose owner is known to be gone, if it is still as it was.
    ///
    /// Only another repair could delete it now, and so let a new claim take its place. The directory's version excludes that.
    async fn release(&self, slot: &Slot, was: &Node) -> Result<Option<Vec<Op>>> {
        let paths: [Path; 2] = [slot.lock(), slot.bucket.locks.clone()];
        let ([Some(lock), Some(dir)], []) =
            self.ctx.patiently(|| self.ctx.store.view(paths.clone(), [], Freshness::Monotonic)).await?
        else {
            return Ok(None);
        };
        Ok((lock == *was).then(|| {
            vec![
                Op::Update { path: slot.bucket.locks.clone(), data: dir.data, version: Some(dir.version) },
                Op::Delete { path: slot.lock(), version: Some(lock.version) },
                Op::touch(slot.bucket.queue.wake()),
            ]
        }))
    }
}
