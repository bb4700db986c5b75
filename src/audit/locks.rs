//! Finds the locks whose owner or message is gone, and releases those that nobody else would ever remove.

use std::collections::BTreeSet;
use std::time::Duration;

use super::auditor::{Auditor, REPAIR};
use crate::base::Result;
use crate::lookup::held_locks;
use crate::message::{Address, LockRecord};
use crate::schema::layout::Place;
use crate::schema::{OwnerId, QueueId, codec};
use crate::store::{Freshness, Node, Op, Path};

/// A healthy claimant that finds its message gone gives the lock back within this time.
const GIVING_BACK: Duration = Duration::from_secs(1);

impl Auditor<'_> {
    pub(super) async fn check_locks(&mut self, queue: QueueId) -> Result<()> {
        for place in self.names(&queue.locks(), Place::parse).await? {
            self.names(&queue.bucket(place).locks, crate::message::Label::parse).await?;
        }
        let locks = self.ctx.retry_transient(|| held_locks(&*self.ctx.store, queue)).await?;
        let owner_of = |(address, node): &(Address, Node)| {
            codec::decode::<LockRecord>(&address.lock(), node).ok().map(|lock| OwnerId(lock.owner))
        };
        let owners = Vec::from_iter(locks.iter().filter_map(owner_of).collect::<BTreeSet<_>>());
        let records = self.read(&Vec::from_iter(owners.iter().map(|owner| owner.record()))).await?;
        let present: BTreeSet<OwnerId> =
            owners.into_iter().zip(records).filter_map(|(id, record)| record.map(|_| id)).collect();
        let messages = self.read(&Vec::from_iter(locks.iter().map(|(address, _)| address.path.clone()))).await?;

        let (mut ownerless, mut without_message) = (Vec::new(), Vec::new());
        for (lock, message) in locks.iter().zip(messages) {
            match (owner_of(lock), message) {
                (Some(owner), _) if !present.contains(&owner) => ownerless.push(lock),
                (Some(_), Some(_)) => {}
                (None, Some(_)) => self.unreadable.push(lock.0.lock()),
                (owner, None) => without_message.push((lock, owner)),
            }
        }
        if !without_message.is_empty() {
            tokio::time::sleep(GIVING_BACK).await;
        }
        let mut held = Vec::new();
        for (lock @ (address, node), owner) in without_message {
            match owner {
                None => ownerless.push(lock),
                Some(_) if self.read(&[address.lock()]).await?[0].as_ref() == Some(node) => held.push(address.lock()),
                Some(_) => {}
            }
        }
        let first = self.findings.len();
        self.add_finding_for_paths(
            "locks",
            "locks whose message is gone",
            &held,
            "each is removed when its worker settles the message, or is found dead",
            false,
        );
        self.findings[first..].iter_mut().for_each(|finding| finding.is_harmful = false);

        let (mut stuck, mut is_repaired) = (Vec::new(), true);
        for (address, node) in ownerless {
            if let Some(release) = self.release(address, node).await? {
                stuck.push(address.lock());
                is_repaired &= self.is_repaired_by(&release).await?;
            }
        }
        self.add_finding_for_paths(
            "locks",
            "locks that no worker holds, so their messages never run",
            &stuck,
            REPAIR,
            is_repaired,
        );
        Ok(())
    }

    /// The steps that remove a lock whose owner is known to be gone, if the lock is still as it `was`.
    ///
    /// Only another repair could delete the lock meanwhile, and so let a new claim create a lock at the same path. Each
    /// repair changes the directory's version, which excludes the other.
    async fn release(&self, address: &Address, was: &Node) -> Result<Option<Vec<Op>>> {
        let paths: [Path; 2] = [address.lock(), address.bucket.locks.clone()];
        let ([Some(lock), Some(dir)], []) =
            self.ctx.retry_transient(|| self.ctx.store.view(paths.clone(), [], Freshness::Monotonic)).await?
        else {
            return Ok(None);
        };
        Ok((lock == *was).then(|| {
            vec![
                Op::Update { path: address.bucket.locks.clone(), data: dir.data, version: Some(dir.version) },
                Op::Delete { path: address.lock(), version: Some(lock.version) },
                Op::touch(address.bucket.queue.wake()),
            ]
        }))
    }
}
