//! Taking and giving up locks. The message stays where it is.

use super::parts::unlock;
use crate::message::change::Change;
use crate::message::record::{LockRecord, MessageRecord, RunLock};
use crate::message::stored::{Address, Stored};
use crate::message::tally::Row;
use crate::schema::{QueueId, codec};
use crate::store::Op;

/// Once a message has been through this many crashes, every version of coordq records the message's start in its lock.
const CRASHES_TO_RECORD_START: u32 = 2;

/// Locks all of the messages at `addresses`, or none of them.
///
/// The listing may be stale, but etcd allows few conditions in one transaction. So the change checks only the first
/// message, which is the likeliest to be gone. The caller proves that the others exist by reading them afterwards.
pub(crate) fn claim(queue: QueueId, addresses: &[Address], lock: &LockRecord) -> Change {
    let (mut change, lock) = (Change::new(queue), codec::encode(lock));
    change.ops.extend(addresses.first().map(|first| Op::exists(first.path.clone())));
    let runs = addresses.chunk_by(|a, b| b.label.follows(&a.label));
    change
        .ops
        .extend(runs.map(|run| Op::CreateRun { paths: run.iter().map(Address::lock).collect(), data: lock.clone() }));
    for (address, path) in addresses.iter().filter_map(|address| Some((address, address.run_lock()?))) {
        change
            .ops
            .push(Op::Create { path, data: codec::encode(&RunLock::held_by(address.bucket.place, address.name())) });
    }
    change.tally.add(Row::Locks, addresses.len() as i64);
    change
}

/// Makes the message ready again, in its old place.
pub(crate) fn release(address: &Address) -> Change {
    let mut change = unlock(address);
    change.signals.wakes = true;
    change
}

/// Releases a message whose owner died, and counts the crash unless the lock shows that the message had not started. The
/// message keeps its place.
pub(crate) fn crash(message: &Stored, lock: &LockRecord) -> Change {
    let mut change = release(&message.address);
    if !(message.record.crashes >= CRASHES_TO_RECORD_START && lock.is_waiting_if_suspect) {
        let mut record = MessageRecord { crashes: message.record.crashes.saturating_add(1), ..message.record.clone() };
        if lock.shows_start_of(&message.record) {
            (record.crashes_running, record.has_crashed_alone) =
                (record.crashes_running.saturating_add(1), lock.is_alone);
        }
        let path = message.address.path.clone();
        change.ops.push(Op::Update { path, data: codec::encode(&record), version: Some(message.version) });
    }
    change
}

/// Rewrites a lock, so that its owner can record that the message has started, or the handler's progress.
pub(crate) fn rewrite_lock(message: &Stored, lock: &LockRecord) -> Change {
    let mut change = Change::new(message.queue());
    change.ops.push(Op::WriteOwned { path: message.address.lock(), data: codec::encode(lock), is_new: false });
    change
}

/// Frees the digest of a claimed message that is unique only until it starts. Also updates `message` to match what the
/// change will store.
pub(crate) fn free_digest(message: &mut Stored) -> Option<Change> {
    let digest =
        message.digest().filter(|_| message.record.unique.as_ref().is_some_and(|unique| unique.ends_at_start))?;
    let (mut change, before) = (Change::new(message.queue()), message.record.clone());
    message.record.unique = None;
    change.tally.count_rewrite(&before, &message.record);
    let (path, data) = (message.address.path.clone(), codec::encode(&message.record));
    change.ops.extend([Op::DeleteOwned { path: digest }, Op::WriteOwned { path, data, is_new: false }]);
    Some(change)
}
