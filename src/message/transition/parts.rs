//! The steps that transitions share: taking a message out of a log, putting it in a log, and removing its other nodes.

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

/// How a change is protected from other clients when it takes a message out of its log.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Authority {
    /// The sender holds the message's lock, which the change also deletes. Such a change cannot conflict.
    Lock,
    /// The sender holds no lock, so the change conflicts if the message is locked, or has changed since it was read.
    None,
}

/// Starts a change that takes the message out of its log.
pub(super) fn take(message: &Stored, authority: Authority) -> Change {
    let path = message.address.path.clone();
    let (mut change, delete) = match authority {
        Authority::Lock => (unlock(&message.address), Op::DeleteOwned { path }),
        Authority::None => (start_unlocked_change(message), Op::Delete { path, version: Some(message.version) }),
    };
    remove(&mut change, message, delete);
    change
}

/// Adds the removal of a message from its log to `change`. `delete` is the step that deletes the message's own node.
pub(super) fn remove(change: &mut Change, message: &Stored, delete: Op) {
    change.ops.push(delete);
    change.tally.count_messages(message.log(), -1, &message.record);
    if change.vacated.last() != Some(&message.address.bucket.place) {
        change.vacated.push(message.address.bucket.place);
    }
}

/// Gives up the lock of a message that is leaving its log, or that turned out to be gone. Any run lock goes too, so that
/// equal messages may run.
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

/// Starts a change to a message whose lock the sender does not hold.
///
/// Three writers move a message without checking its version: its claimant, the due scheduler and the wait scheduler. The
/// change therefore requires the lock to be absent, or touches the node that the scheduler's transaction is conditional
/// on.
pub(super) fn start_unlocked_change(message: &Stored) -> Change {
    let mut change = Change::new(message.queue());
    match message.log() {
        Log::Ready(_) => change.ops.push(Op::Absent { path: message.address.lock() }),
        Log::Waiting => change.signals.touches.push(change.queue.finished_events()),
        log if log.is_timed() => change.signals.touches.push(message.address.bucket.messages.clone()),
        _ => {}
    }
    change
}

/// Appends a message that was taken out of its log to `log`, with `record` as its new record, and writes its index node.
/// A message that must first wait for its turn or its parents goes to the waiting log instead.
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

/// Appends `record` to `log` and counts it. The parts of the label that depend on the record or the log are filled in
/// here.
pub(super) fn enter(change: &mut Change, log: Log, label: Label, record: &MessageRecord, pointer: Option<Op>) {
    let data: Bytes = codec::encode(record);
    let bytes = data.len() + record.body_bytes as usize + record.side_bytes();
    let due_ms = record.due_at_ms.filter(|_| log.is_timed());
    let key = record.key.as_deref().filter(|_| log == Log::Waiting).map(KeyHash::of);
    let turn_expires_ms = record.expires_at_ms.filter(|_| record.turn.is_some());
    let label = Label { kib: (bytes / 1024) as u16, due_ms, key, turn_expires_ms, ..label };
    change.append(log, (label.to_string().into(), data), pointer);
    change.tally.count_messages(log, 1, record);
}

/// Deletes the other nodes of a message that was taken out of its log. Those nodes are created and deleted with the
/// message, so the message's conditions protect them too.
pub(super) fn discard(change: &mut Change, message: &Stored) {
    let index = message.record.has_moved().then(|| change.queue.index(message.address.label.uid));
    let parts = [message.address.body(), message.result(), index];
    change.ops.extend(parts.into_iter().flatten().map(|path| Op::DeleteOwned { path }));
    drop_digest(change, message);
    finish(change, message);
}

/// For a message that is completed or deleted: frees the messages that wait for it, and deletes its list of parents and
/// its result references.
pub(super) fn finish(change: &mut Change, message: &Stored) {
    let uid = message.address.label.uid;
    change.finished.extend((message.log() != Log::Completed).then_some(uid));
    pass_turn(change, message);
    if let Some(dependency) = &message.record.dependency {
        let parts = dependency.result_refs(change.queue, uid).chain(message.parents());
        change.ops.extend(parts.map(|path| Op::DeleteOwned { path }));
    }
}

/// If the message has the turn on its key, adds the finished event that passes the turn to the next message.
pub(super) fn pass_turn(change: &mut Change, message: &Stored) {
    if let Some((key, turn)) = message.record.key.as_ref().zip(message.record.turn) {
        change.signals.events.push(FinishedEvent::new(WaitListId::Key(KeyHash::of(key)), turn.saturating_add(1)));
    }
}

fn drop_digest(change: &mut Change, message: &Stored) {
    change.ops.extend(message.digest().filter(|_| !message.has_ended()).map(|path| Op::DeleteOwned { path }));
}

/// The log for a message that waits for nothing but its due time. Clears a due time that has passed.
pub(super) fn log_by_time(record: &mut MessageRecord, now_ms: u64) -> Log {
    record.due_at_ms.take_if(|due| *due <= now_ms);
    if record.due_at_ms.is_some() { Log::Scheduled } else { Log::Ready(record.priority()) }
}
