//! Changes to messages that nobody is running.

use super::{Grip, discard, guard, log_by_time, put, take};
use crate::codec;
use crate::layout::Log;
use crate::message::{Change, Pointer, Record, Stored};
use crate::store::{Node, Op};

pub(crate) fn delete(message: &Stored) -> Change {
    let mut change = take(message, Grip::None);
    discard(&mut change, message);
    change
}

fn relocate(message: &Stored, log: Log, record: Record) -> Change {
    let mut change = take(message, Grip::None);
    put(&mut change, message, log, record);
    change
}

/// It keeps its due time, which applies again when it is let go.
pub(crate) fn hold(message: &Stored) -> Option<Change> {
    (message.log() != Log::Held && !message.log().has_ended())
        .then(|| relocate(message, Log::Held, message.record.clone()))
}

pub(crate) fn unhold(message: &Stored, now_ms: u64) -> Option<Change> {
    let mut record = message.record.clone();
    (message.log() == Log::Held).then(|| relocate(message, log_by_time(&mut record, now_ms), record))
}

/// Makes it ready now. A dead one starts afresh, and conflicts on its digest if an equal has taken that since.
pub(crate) fn retry(message: &Stored, now_ms: u64) -> Option<Change> {
    let (ready, mut record) =
        (Log::Ready(message.record.priority()), Record { due_at_ms: None, ..message.record.clone() });
    if message.log() != Log::Dead {
        return message.log().is_timed().then(|| relocate(message, ready, record));
    }
    (record.attempts, record.crashes, record.expires_at_ms, record.ended_at_ms) = (0, 0, None, None);
    let mut change = relocate(message, ready, record);
    let mut pointer = Pointer::to(message.id());
    pointer.made_at_ms = now_ms;
    change.ops.extend(message.digest().map(|path| Op::Create { path, data: codec::encode(&pointer) }));
    Some(change)
}

/// Sets its fields, where it is.
pub(crate) fn merge(message: &Stored, fields: String) -> Change {
    let (mut change, record) = (guard(message), Record { fields, ..message.record.clone() });
    let (path, data) = (message.slot.path.clone(), codec::encode(&record));
    change.ops.push(Op::Update { path, data, version: Some(message.version) });
    change.tally.note(message.log(), -1, message.record.bytes());
    change.tally.note(message.log(), 1, record.bytes());
    change
}

/// Makes ready some due messages of one bucket and one priority. `bucket` is the directory's own node, as read with
/// them. Every other change to a message there touches it, so this one condition stands for one on each.
pub(crate) fn promote(first: &Stored, more: &[Stored], bucket: &Node) -> Change {
    let mut change = Change::new(first.queue());
    let path = first.slot.bucket.messages.clone();
    change.ops.push(Op::Update { path, data: bucket.data.clone(), version: Some(bucket.version) });
    for message in std::iter::once(first).chain(more) {
        change.ops.push(Op::DeleteOwned { path: message.slot.path.clone() });
        change.tally.note(message.log(), -1, message.record.bytes());
        let record = Record { due_at_ms: None, ..message.record.clone() };
        put(&mut change, message, Log::Ready(record.priority()), record);
    }
    change
}
