//! Every change of a message's state, each as one [`Change`].

use bytes::Bytes;

use crate::message::change::Change;
use crate::message::id::MessageId;
use crate::message::label::Label;
use crate::message::record::{MessageRecord, Pointer};
use crate::message::stored::{Address, Stored};
use crate::message::tally::Row;
use crate::message::wait_events::{FinishedEvent, KeyHash, WaitListId};
use crate::schema::codec;
use crate::schema::layout::{Log, Place};
use crate::store::Op;

/// What entitles a change to take a message from its place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Grip {
    /// The sender holds its lock, which goes too. Such a change cannot conflict.
    Lock,
    /// Nothing, so it conflicts if the message is locked or no longer as it was read.
    None,
}

/// Starts a change that takes the message out of its log.
pub(super) fn take(message: &Stored, grip: Grip) -> Change {
    let path = message.address.path.clone();
    let (mut change, delete) = match grip {
        Grip::Lock => (unlock(&message.address), Op::DeleteOwned { path }),
        Grip::None => (guard(message), Op::Delete { path, version: Some(message.version) }),
    };
    remove(&mut change, message, delete);
    change
}

/// `delete` is the step that deletes the message's own node.
pub(super) fn remove(change: &mut Change, message: &Stored, delete: Op) {
    change.ops.push(delete);
    change.tally.note(message.log(), -1, &message.record);
    if change.vacated.last() != Some(&message.address.bucket.place) {
        change.vacated.push(message.address.bucket.place);
    }
}

/// Gives up the lock of a message that is leaving, or turned out to be gone. Its equals may then run.
pub(crate) fn unlock(address: &Address) -> Change {
    let mut change = Change::new(address.bucket.queue);
    change.ops.reserve_exact(2);
    change
        .ops
        .extend([Some(address.lock()), address.run_lock()].into_iter().flatten().map(|path| Op::DeleteOwned { path }));
    change.tally.add(Row::Locks, -1);
    change.vacated.push(address.bucket.place);
    change.signals.wakes = address.label.exclusive.is_some();
    change
}

/// Starts a change to a message that the sender does not hold, and keeps it from those who need not check the message
/// itself: its claimant, or whoever promotes its bucket or ushers the waiting.
pub(super) fn guard(message: &Stored) -> Change {
    let mut change = Change::new(message.queue());
    match message.log() {
        Log::Ready(_) => change.ops.push(Op::Absent { path: message.address.lock() }),
        Log::Waiting => change.signals.touches.push(change.queue.finished_events()),
        log if log.is_timed() => change.signals.touches.push(message.address.bucket.messages.clone()),
        _ => {}
    }
    change
}

/// Puts a message that was taken at the end of `log`, as `record`.
pub(super) fn put(change: &mut Change, message: &Stored, log: Log, mut record: MessageRecord, now_ms: u64) {
    record.moved_at_ms = Some(now_ms);
    let (Label { uid, moves, .. }, log) = (message.address.label, record.route(log));
    let is_new = !record.has_moved();
    record.set_origin(message.id().origin);
    let data = codec::encode(&Pointer::to(MessageId { origin: Place { log, bucket: 0 }, uid }));
    let index = Op::WriteOwned { path: change.queue.index(uid), data, is_new };
    if log.has_ended() {
        drop_digest(change, message);
    }
    enter(change, log, Label { moves: moves.wrapping_add(1), ..message.address.label }, &record, Some(index));
}

pub(super) fn enter(change: &mut Change, log: Log, label: Label, record: &MessageRecord, pointer: Option<Op>) {
    let data: Bytes = codec::encode(record);
    let bytes = data.len() + record.body_bytes as usize + record.side_bytes();
    let due_ms = record.due_at_ms.filter(|_| log.is_timed());
    let key = record.key.as_deref().filter(|_| log == Log::Waiting).map(KeyHash::of);
    let turn_expires_ms = record.expires_at_ms.filter(|_| record.turn.is_some());
    let label = Label { kib: (bytes / 1024) as u16, due_ms, key, turn_expires_ms, ..label };
    change.append(log, (label.to_string().into(), data), pointer);
    change.tally.note(log, 1, record);
}

/// Removes what else belongs to a message that was taken. These come and go with it, so whatever guards it guards them.
pub(super) fn discard(change: &mut Change, message: &Stored) {
    let index = message.record.has_moved().then(|| change.queue.index(message.address.label.uid));
    let parts = [message.address.body(), message.result(), index];
    change.ops.extend(parts.into_iter().flatten().map(|path| Op::DeleteOwned { path }));
    drop_digest(change, message);
    finish(change, message);
}

/// A message is completed or deleted, so whatever waits for it need wait no longer, and it needs its parents no more.
pub(super) fn finish(change: &mut Change, message: &Stored) {
    let uid = message.address.label.uid;
    change.finished.extend((message.log() != Log::Completed).then_some(uid));
    pass_turn(change, message);
    if let Some(dependency) = &message.record.dependency {
        let parts = dependency.result_refs(change.queue, uid).chain(message.parents());
        change.ops.extend(parts.map(|path| Op::DeleteOwned { path }));
    }
}

pub(super) fn pass_turn(change: &mut Change, message: &Stored) {
    if let Some((key, turn)) = message.record.key.as_ref().zip(message.record.turn) {
        change.signals.events.push(FinishedEvent::new(WaitListId::Key(KeyHash::of(key)), turn.saturating_add(1)));
    }
}

fn drop_digest(change: &mut Change, message: &Stored) {
    change.ops.extend(message.digest().filter(|_| !message.has_ended()).map(|path| Op::DeleteOwned { path }));
}

/// Where a message goes that waits for nothing but its time.
pub(super) fn log_by_time(record: &mut MessageRecord, now_ms: u64) -> Log {
    record.due_at_ms.take_if(|due| *due <= now_ms);
    if record.due_at_ms.is_some() { Log::Scheduled } else { Log::Ready(record.priority()) }
}
