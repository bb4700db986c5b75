//! Changes to messages that nobody is running.

use super::parts::{Authority, discard, log_by_time, pass_turn, put, remove, start_unlocked_change, take};
use crate::message::change::Change;
use crate::message::record::{MessageRecord, Pointer};
use crate::message::stored::Stored;
use crate::message::tombstone::{Loss, Tombstone};
use crate::schema::codec;
use crate::schema::layout::Log;
use crate::store::{Node, Op};

pub(crate) fn delete(message: &Stored) -> Change {
    let mut change = take(message, Authority::None);
    discard(&mut change, message);
    let loss =
        if message.log() == Log::Completed { message.result().map(|_| Loss::Result) } else { Some(Loss::Message) };
    change.signals.tombstones.extend(loss.map(|loss| Tombstone { id: message.id(), loss }));
    change
}

fn relocate(message: &Stored, log: Log, record: MessageRecord, now_ms: u64) -> Change {
    let mut change = take(message, Authority::None);
    put(&mut change, message, log, record, now_ms);
    change
}

fn rewrite(message: &Stored, record: &MessageRecord) -> Change {
    let (mut change, path) = (start_unlocked_change(message), message.address.path.clone());
    change.ops.push(Op::Update { path, data: codec::encode(record), version: Some(message.version) });
    change.tally.count_messages(message.log(), -1, &message.record);
    change.tally.count_messages(message.log(), 1, record);
    change
}

/// Holds a message. The message keeps its due time, which applies again when the hold ends. A waiting message keeps its
/// place, and moves to the held log when its wait is over.
pub(crate) fn hold(message: &Stored, now_ms: u64) -> Option<Change> {
    let (record, is_held) = (message.record.clone(), message.record.next_log().unwrap_or(message.log()) == Log::Held);
    (!is_held && !message.has_ended()).then(|| match message.log() {
        Log::Waiting => rewrite(message, &record.bound_for(Some(Log::Held))),
        _ => relocate(message, Log::Held, record, now_ms),
    })
}

pub(crate) fn unhold(message: &Stored, now_ms: u64) -> Option<Change> {
    let mut record = message.record.clone();
    if record.next_log() == Some(Log::Held) {
        return Some(rewrite(message, &record.bound_for(None)));
    }
    (message.log() == Log::Held).then(|| relocate(message, log_by_time(&mut record, now_ms), record, now_ms))
}

/// Makes a scheduled, retrying or dead message ready at once. A dead message starts afresh, and the change conflicts if
/// an equal message has since taken its digest.
pub(crate) fn retry(message: &Stored, now_ms: u64) -> Option<Change> {
    let (ready, mut record) = (
        Log::Ready(message.record.priority()),
        MessageRecord { due_at_ms: None, is_cancelled: false, ..message.record.clone() },
    );
    if message.log() != Log::Dead {
        return message.log().is_timed().then(|| relocate(message, ready, record, now_ms));
    }
    (record.attempts, record.crashes, record.expires_at_ms, record.ended_at_ms) = (0, 0, None, None);
    (record.crashes_running, record.has_crashed_alone) = (0, false);
    let mut change = relocate(message, ready, record, now_ms);
    let mut pointer = Pointer::to(message.id());
    (pointer.made_at_ms, pointer.is_scoped) = (now_ms, message.record.key.is_none());
    change.ops.extend(message.digest().map(|path| Op::Create { path, data: codec::encode(&pointer) }));
    Some(change)
}

/// Replaces the message's fields, without moving the message.
pub(crate) fn merge(message: &Stored, fields: String) -> Change {
    rewrite(message, &MessageRecord { fields, ..message.record.clone() })
}

/// Takes the turn from a dead message, so that the later messages with its key can run.
pub(crate) fn free_key(message: &Stored) -> Option<Change> {
    message.record.turn.map(|_| {
        let mut change = rewrite(message, &MessageRecord { turn: None, ..message.record.clone() });
        pass_turn(&mut change, message);
        change
    })
}

/// Like [`free_key`], for a dead message that has since expired. The message is appended again to drop the expiry from
/// its label, which would otherwise keep asking for this change.
pub(crate) fn unblock_expired(message: &Stored, now_ms: u64) -> Change {
    let mut change = relocate(message, Log::Dead, MessageRecord { turn: None, ..message.record.clone() }, now_ms);
    pass_turn(&mut change, message);
    change
}

/// Ends a message's wait, because the message gets `turn` on its key or because its parents have ended. The caller adds
/// the condition that protects the waiting log.
pub(crate) fn admit(message: &Stored, turn: Option<u64>, now_ms: u64) -> Change {
    let mut record = MessageRecord { turn, ..message.record.clone() };
    let log = record.next_log().unwrap_or_else(|| log_by_time(&mut record, now_ms));
    end_wait(message, log, record, now_ms)
}

/// Like [`admit`], but makes the message dead because it must not run. The message gets no turn, and waits for no parent
/// if it is retried.
pub(crate) fn bury_waiting(message: &Stored, reason: &str, host: &str, now_ms: u64) -> Change {
    let mut record = MessageRecord { due_at_ms: None, ended_at_ms: Some(now_ms), ..message.record.clone() };
    record.add_error(now_ms, host, reason);
    end_wait(message, Log::Dead, record, now_ms)
}

fn end_wait(message: &Stored, log: Log, mut record: MessageRecord, now_ms: u64) -> Change {
    let mut change = Change::new(message.queue());
    remove(&mut change, message, Op::DeleteOwned { path: message.address.path.clone() });
    record.dependency.iter_mut().for_each(|dependency| dependency.is_met = true);
    put(&mut change, message, log, record, now_ms);
    change
}

/// Makes due messages ready. The messages must share one bucket and one priority.
///
/// `bucket` is the bucket's own node, as it was read with the messages. Every other change to a message in the bucket
/// touches that node, so one condition on the node replaces a condition on each message.
pub(crate) fn promote(first: &Stored, more: &[Stored], bucket: &Node, now_ms: u64) -> Change {
    let mut change = Change::new(first.queue());
    let path = first.address.bucket.messages.clone();
    change.ops.push(Op::Update { path, data: bucket.data.clone(), version: Some(bucket.version) });
    for message in std::iter::once(first).chain(more) {
        remove(&mut change, message, Op::DeleteOwned { path: message.address.path.clone() });
        let record = MessageRecord { due_at_ms: None, ..message.record.clone() };
        put(&mut change, message, Log::Ready(record.priority()), record, now_ms);
    }
    change
}
