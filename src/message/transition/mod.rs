//! Every change of a message's state, each as one [`Change`].

mod amending;
mod claiming;
mod publishing;
mod settling;

use bytes::Bytes;

pub(crate) use self::amending::{
    admit, bury_waiting, delete, free_key, hold, merge, promote, retry, unblock_expired, unhold,
};
pub(crate) use self::claiming::{claim, crash, free_digest, release, rewrite_lock, unlock};
pub(crate) use self::publishing::{Supersedes, publish, restore, restore_digest};
pub(super) use self::settling::KEPT_ERRORS;
pub(crate) use self::settling::{EXPIRED, Occasion, Verdict, settle, shorten};
use super::{Change, End, KeyHash, Label, LineId, MessageId, Pointer, Record, Stored};
use crate::codec;
use crate::layout::{Log, Place};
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
fn take(message: &Stored, grip: Grip) -> Change {
    let path = message.slot.path.clone();
    let mut change = match grip {
        Grip::Lock => unlock(&message.slot),
        Grip::None => guard(message),
    };
    change.ops.push(match grip {
        Grip::Lock => Op::DeleteOwned { path },
        Grip::None => Op::Delete { path, version: Some(message.version) },
    });
    change.tally.note(message.log(), -1, &message.record);
    change
}

/// Starts a change to a message that the sender does not hold, and keeps it from those who need not check the message
/// itself: its claimant, or whoever promotes its bucket or ushers the waiting.
fn guard(message: &Stored) -> Change {
    let mut change = Change::new(message.queue());
    match message.log() {
        Log::Ready(_) => change.ops.push(Op::Absent { path: message.slot.lock() }),
        Log::Waiting => change.touches = Some(change.queue.ends()),
        log if log.is_timed() => change.touches = Some(message.slot.bucket.messages.clone()),
        _ => {}
    }
    change
}

/// Puts a message that was taken at the end of `log`, as `record`.
fn put(change: &mut Change, message: &Stored, log: Log, mut record: Record, now_ms: u64) {
    record.moved_at_ms = Some(now_ms);
    let (Label { uid, moves, .. }, log) = (message.slot.label, record.route(log));
    let is_new = record.origin.replace(message.id().origin.to_string()).is_none();
    let data = codec::encode(&Pointer::to(MessageId { origin: Place { log, bucket: 0 }, uid }));
    let index = Op::WriteOwned { path: change.queue.index(uid), data, is_new };
    if log.has_ended() {
        drop_digest(change, message);
    }
    enter(change, log, Label { moves: moves.wrapping_add(1), ..message.slot.label }, &record, Some(index));
}

fn enter(change: &mut Change, log: Log, label: Label, record: &Record, pointer: Option<Op>) {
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
fn discard(change: &mut Change, message: &Stored) {
    let index = message.record.origin.as_ref().map(|_| change.queue.index(message.slot.label.uid));
    let parts = [message.slot.body(), message.result(), index];
    change.ops.extend(parts.into_iter().flatten().map(|path| Op::DeleteOwned { path }));
    drop_digest(change, message);
    finish(change, message);
}

/// A message is completed or deleted, so whatever waits for it need wait no longer, and it needs its parents no more.
fn finish(change: &mut Change, message: &Stored) {
    let uid = message.slot.label.uid;
    change.finishes = (message.log() != Log::Completed).then_some(uid);
    pass_turn(change, message);
    if let Some(dependency) = &message.record.dependency {
        let parts = dependency.pins(change.queue, uid).chain(message.parents());
        change.ops.extend(parts.map(|path| Op::DeleteOwned { path }));
    }
}

fn pass_turn(change: &mut Change, message: &Stored) {
    if let Some((key, turn)) = message.record.key.as_ref().zip(message.record.turn) {
        change.ends.push(End::new(LineId::Key(KeyHash::of(key)), turn.saturating_add(1)));
    }
}

fn drop_digest(change: &mut Change, message: &Stored) {
    change.ops.extend(message.digest().filter(|_| !message.has_ended()).map(|path| Op::DeleteOwned { path }));
}

/// Where a message goes that waits for nothing but its time.
fn log_by_time(record: &mut Record, now_ms: u64) -> Log {
    record.due_at_ms.take_if(|due| *due <= now_ms);
    if record.due_at_ms.is_some() { Log::Scheduled } else { Log::Ready(record.priority()) }
}
