//! Every change of a message's state, each as one [`Change`].

use bytes::Bytes;

use super::{Append, Change, Draft, KindHash, Label, Lock, Pointer, Record, Slot, Stored, Tally};
use crate::codec;
use crate::layout::Log;
use crate::store::Op;
use crate::token::{Generation, OwnerId, Uid};

/// etcd loads every value of a range that it lists, so larger payloads are kept out of the buckets.
const MAX_INLINE_BYTES: usize = 1024;

/// Conflicts on the title's node if another message has that title.
pub(crate) fn publish(queue: Generation, draft: &Draft, uid: Uid, now_ms: u64) -> Change {
    let log = Log::Ready(draft.priority);
    let bytes = draft.payload.len();
    let has_body = bytes > MAX_INLINE_BYTES;
    let mut change = Change::new(queue);
    if let Some(title) = &draft.title {
        change.ops.push(Op::Create { path: queue.title(title.as_str()), data: Pointer::unplaced(log, uid) });
    }
    if has_body {
        change.ops.push(Op::Create { path: queue.body(uid), data: draft.payload.clone() });
    }
    let label = Label {
        uid,
        kind: draft.kind.as_ref().map(|kind| KindHash::digest(kind.as_str().as_bytes())),
        body_kib: has_body.then(|| bytes.div_ceil(1024) as u16),
    };
    let record = Record {
        published_at_ms: now_ms,
        payload: if has_body { Bytes::new() } else { draft.payload.clone() },
        body_bytes: if has_body { bytes as u32 } else { 0 },
        title: draft.title.as_ref().map(|title| title.as_str().to_owned()),
        kind: draft.kind.as_ref().map(|kind| kind.as_str().to_owned()),
        crashes: 0,
    };
    let pointer = draft.title.is_some().then_some(0);
    change.append = Some(Append { log, label: label.to_string().into(), data: codec::encode(&record), pointer });
    change.tally = Tally { queued: 1, queued_bytes: bytes as i64, ..Tally::default() };
    change.makes_dirs = true;
    change
}

/// Locks all of `slots` or none. The listing may be stale, and etcd takes few conditions at once.
/// So this checks the first, the likeliest to be gone, and the caller proves the rest by reading them after.
pub(crate) fn claim(queue: Generation, slots: &[Slot], owner: OwnerId) -> Change {
    let lock = codec::encode(&Lock { owner: owner.0 });
    let mut change = Change::new(queue);
    change.ops.extend(slots.first().map(|first| Op::exists(first.path.clone())));
    let runs = slots.chunk_by(|a, b| b.label.follows(&a.label));
    change
        .ops
        .extend(runs.map(|run| Op::CreateRun { paths: run.iter().map(Slot::lock).collect(), data: lock.clone() }));
    change.tally.locks = slots.len() as i64;
    change
}

/// Gives up the lock of a message that turned out to be gone.
pub(crate) fn unlock(slot: &Slot) -> Change {
    let mut change = Change::new(slot.bucket.queue);
    change.ops.push(Op::DeleteOwned { path: slot.lock() });
    change.tally.locks = -1;
    change
}

pub(crate) fn release(slot: &Slot) -> Change {
    Change { wakes: true, ..unlock(slot) }
}

/// Releases a message whose owner died. It keeps its place.
pub(crate) fn crash(message: &Stored) -> Change {
    let record = Record { crashes: message.record.crashes.saturating_add(1), ..message.record.clone() };
    let mut change = release(&message.slot);
    let path = message.slot.path.clone();
    change.ops.push(Op::Update { path, data: codec::encode(&record), version: Some(message.version) });
    change
}

pub(crate) fn ack(message: &Stored) -> Change {
    let mut change = unlock(&message.slot);
    change.ops.push(Op::DeleteOwned { path: message.slot.path.clone() });
    remove_parts(message, &mut change);
    change.tally.completed = 1;
    change
}

/// Conflicts if the message is locked, or is no longer as it was read.
pub(crate) fn delete(message: &Stored) -> Change {
    let mut change = Change::new(message.slot.bucket.queue);
    change.ops.push(Op::Absent { path: message.slot.lock() });
    change.ops.push(Op::Delete { path: message.slot.path.clone(), version: Some(message.version) });
    remove_parts(message, &mut change);
    change
}

/// The body and the title come and go with their message, so whatever guards it guards them.
fn remove_parts(message: &Stored, change: &mut Change) {
    let title = message.record.title.as_deref().map(|title| change.queue.title(title));
    change.ops.extend([message.slot.body(), title].into_iter().flatten().map(|path| Op::DeleteOwned { path }));
    change.tally.queued = -1;
    change.tally.queued_bytes = -(message.record.payload_bytes() as i64);
}
