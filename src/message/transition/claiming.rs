//! Taking and giving up locks. The message stays where it is.

use crate::codec;
use crate::message::{Change, Lock, Record, Row, RunLock, Slot, Stored};
use crate::store::Op;
use crate::token::Generation;

/// From this many crashes on, every release says in the lock when the message starts.
const CRASHES_TO_NOTE_START: u32 = 2;

/// Locks all of `slots` or none. The listing may be stale, and etcd takes few conditions at once.
/// So this checks the first, the likeliest to be gone, and the caller proves the rest by reading them after.
pub(crate) fn claim(queue: Generation, slots: &[Slot], lock: &Lock) -> Change {
    let (mut change, lock) = (Change::new(queue), codec::encode(lock));
    change.ops.extend(slots.first().map(|first| Op::exists(first.path.clone())));
    let runs = slots.chunk_by(|a, b| b.label.follows(&a.label));
    change
        .ops
        .extend(runs.map(|run| Op::CreateRun { paths: run.iter().map(Slot::lock).collect(), data: lock.clone() }));
    for (slot, path) in slots.iter().filter_map(|slot| Some((slot, slot.run_lock()?))) {
        let holder = RunLock { place: slot.bucket.place.to_string(), name: slot.name().to_owned() };
        change.ops.push(Op::Create { path, data: codec::encode(&holder) });
    }
    change.tally.add(Row::Locks, slots.len() as i64);
    change
}

/// Gives up the lock of a message that is leaving, or turned out to be gone. Its equals may then run.
pub(crate) fn unlock(slot: &Slot) -> Change {
    let mut change = Change::new(slot.bucket.queue);
    change.ops.reserve_exact(2);
    change.ops.extend([Some(slot.lock()), slot.run_lock()].into_iter().flatten().map(|path| Op::DeleteOwned { path }));
    change.tally.add(Row::Locks, -1);
    change.wakes = slot.label.exclusive.is_some();
    change
}

pub(crate) fn release(slot: &Slot) -> Change {
    Change { wakes: true, ..unlock(slot) }
}

/// Releases a message whose owner died. It keeps its place.
pub(crate) fn crash(message: &Stored, lock: &Lock) -> Change {
    let mut change = release(&message.slot);
    if !(message.record.crashes >= CRASHES_TO_NOTE_START && lock.is_waiting_if_suspect) {
        let mut record = Record { crashes: message.record.crashes.saturating_add(1), ..message.record.clone() };
        if lock.shows_start_of(message) {
            (record.crashes_running, record.has_crashed_alone) =
                (record.crashes_running.saturating_add(1), lock.is_alone);
        }
        let path = message.slot.path.clone();
        change.ops.push(Op::Update { path, data: codec::encode(&record), version: Some(message.version) });
    }
    change
}

/// For the lock's owner, to say that the message has started and how far it has come.
pub(crate) fn rewrite_lock(message: &Stored, lock: &Lock) -> Change {
    let mut change = Change::new(message.queue());
    change.ops.push(Op::WriteOwned { path: message.slot.lock(), data: codec::encode(lock), is_new: false });
    change
}

/// For a claimed message that is unique only until it starts. Also makes `message` as it will then be.
pub(crate) fn free_digest(message: &mut Stored) -> Option<Change> {
    let digest =
        message.digest().filter(|_| message.record.unique.as_ref().is_some_and(|unique| unique.ends_at_start))?;
    let (mut change, before) = (Change::new(message.queue()), message.record.clone());
    message.record.unique = None;
    change.tally.note_rewrite(&before, &message.record);
    let (path, data) = (message.slot.path.clone(), codec::encode(&message.record));
    change.ops.extend([Op::DeleteOwned { path: digest }, Op::WriteOwned { path, data, is_new: false }]);
    Some(change)
}
