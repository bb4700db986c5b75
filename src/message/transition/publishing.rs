//! Putting a message into a queue, by publishing or by importing it.

use bytes::Bytes;

use super::amending::delete;
use super::parts::{enter, log_by_time};
use crate::base::env::ms_after;
use crate::message::change::Change;
use crate::message::draft::{Draft, Unique};
use crate::message::id::MessageId;
use crate::message::kinds::hash_of;
use crate::message::label::Label;
use crate::message::parents;
use crate::message::portable::Portable;
use crate::message::record::{MessageRecord, Pointer, Uniqueness};
use crate::message::stored::Stored;
use crate::message::tally::Row;
use crate::schema::layout::{Log, Place};
use crate::schema::{Digest, Priority, QueueId, Serial, Uid, codec};
use crate::store::{Op, Version};

/// A digest that a new message takes over, because it has expired or because its message is replaced.
pub(crate) struct Supersedes {
    /// The version of the digest's node.
    pub digest: Version,
    /// The version of the digest's shard. A digest that is deleted and created again restarts at its first version, but
    /// every client that takes over or reaps a digest changes the shard's version.
    pub shard: Version,
    pub was_for_a_period: bool,
    pub replaced: Option<Stored>,
}

/// Returns the change that publishes `draft`, and the message's id. The id's bucket is 0 until the commit shows which
/// bucket the message went to.
///
/// If the message is unique and an equal message holds the digest, the change conflicts on the digest.
pub(crate) fn publish(
    queue: QueueId,
    draft: &Draft,
    serial: Serial,
    now_ms: u64,
    old: Option<&Supersedes>,
) -> (Change, MessageId) {
    let (options, uniqueness) = (&*draft.options, draft.uniqueness());
    let past = MessageRecord {
        published_at_ms: now_ms,
        due_at_ms: options.due.map(|due| due.ms(now_ms)),
        expires_at_ms: options.expires.map(|expiry| expiry.ms(now_ms)),
        ..MessageRecord::default()
    };
    let mut record = record_of(draft, uniqueness, past);
    let log = if options.is_held { Log::Held } else { log_by_time(&mut record, now_ms) };
    let log = record.route(log);
    let id = MessageId::issue(serial, queue, log);
    let label = label_of(draft, id.uid, uniqueness);
    let mut change = old.and_then(|old| old.replaced.as_ref()).map_or_else(|| Change::new(queue), delete);
    let pointer = uniqueness.filter(|&(unique, _)| unique != Unique::WhileRunning).map(|(unique, digest)| {
        let mut pointer = Pointer::to(id);
        (pointer.made_at_ms, pointer.is_scoped) = (now_ms, options.digest.is_none());
        pointer.message_expires_at_ms = record.expires_at_ms;
        if let Unique::For(period) = unique {
            pointer.expires_at_ms = Some(ms_after(now_ms, period));
        }
        change.tally.add(Row::LastingDigests, -i64::from(old.is_some_and(|old| old.was_for_a_period)));
        change.tally.add(Row::LastingDigests, pointer.expires_at_ms.is_some().into());
        let (path, data) = (queue.digest(digest), codec::encode(&pointer));
        let Some(old) = old else { return Op::Create { path, data } };
        change.ops.retain(|op| *op.path() != path);
        change.ops.push(Op::Update { path: path.parent(), data: Bytes::new(), version: Some(old.shard) });
        Op::Update { path, data, version: Some(old.digest) }
    });
    enter(&mut change, log, label, &record, pointer);
    change.ops.extend(body(queue, draft, &label));
    change.ops.extend(dependency_parts(queue, draft, id.uid));
    (change.tally.published, change.tally.checked) = (1, 1);
    (change, id)
}

/// Stores a message as it was exported. The message is not in the place that its id names, so it gets an index node, and
/// the caller must know that this node does not exist yet. `salt` keeps the message from reusing a name that it had in
/// this queue before.
///
/// `source` is the queue that the message was exported from. If the message `is_large`, this also returns a second
/// change, which writes the body and must commit first.
pub(crate) fn restore(
    queue: QueueId,
    source: Option<QueueId>,
    message: &Portable,
    salt: u16,
    is_large: bool,
    now_ms: u64,
) -> (Change, Option<Change>) {
    let (Portable { id, log, draft, past, result, .. }, mut change) = (message, Change::new(queue));
    let mut past = MessageRecord { moved_at_ms: Some(now_ms), ..past.clone() };
    past.set_origin(id.origin);
    let (record, label) = (record_of(draft, message.uniqueness(), past), label_of(draft, id.uid, message.uniqueness()));
    let data = codec::encode(&Pointer::to(MessageId { origin: Place { log: *log, bucket: 0 }, uid: id.uid }));
    let index = Op::WriteOwned { path: queue.index(id.uid), data, is_new: true };
    enter(&mut change, *log, Label { moves: u32::from(salt) + 1, ..label }, &record, Some(index));

    let mut pointer = Pointer::to(*id);
    (pointer.made_at_ms, pointer.message_expires_at_ms, pointer.is_scoped) =
        (record.published_at_ms, record.expires_at_ms, true);
    change.ops.extend(
        message.digest().map(|digest| Op::Create { path: queue.digest(digest), data: codec::encode(&pointer) }),
    );
    change.ops.extend(result.clone().map(|data| Op::WriteOwned { path: queue.result(id.uid), data, is_new: true }));
    change.ops.extend(dependency_parts(queue, draft, id.uid));
    (change.tally.published, change.tally.completed) = (1, (*log == Log::Completed).into());
    change.tally.checked = source.is_some_and(|source| id.was_issued_by(source)).into();
    let Some(body) = body(queue, draft, &label) else { return (change, None) };
    let ahead = is_large.then(|| Change::of_ops(queue, [body.clone()]).making_dirs());
    change.ops.push(if is_large { Op::exists(body.path().clone()) } else { body });
    (change, ahead)
}

/// Stores a digest that lasts for a period.
pub(crate) fn restore_digest(queue: QueueId, digest: Digest, pointer: &Pointer) -> Change {
    let create = Op::Create { path: queue.digest(digest), data: codec::encode(pointer) };
    let mut change = Change::of_ops(queue, [create]).making_dirs();
    change.tally.add(Row::LastingDigests, 1);
    change
}

/// Builds a message's record from `draft`, and takes the fields that a draft does not have from `past`.
fn record_of(draft: &Draft, uniqueness: Option<(Unique, Digest)>, past: MessageRecord) -> MessageRecord {
    let (options, has_body) = (&*draft.options, draft.has_body());
    let tied = uniqueness.filter(|(unique, _)| matches!(unique, Unique::UntilStarted | Unique::UntilEnded));
    MessageRecord {
        payload: if has_body { Bytes::new() } else { draft.payload.clone() },
        body_bytes: if has_body { draft.payload.len() as u32 } else { 0 },
        title: options.title.as_ref().map(|title| title.as_str().to_owned()),
        kind: options.kind.as_ref().map(|kind| kind.as_str().to_owned()),
        key: options.key.as_ref().map(|key| key.as_str().to_owned()),
        dependency: parents::describe(&options.parents, options.losses).map(|(dependency, _)| Box::new(dependency)),
        priority_level: (options.priority != Priority::default()).then_some(options.priority.level().into()),
        headers: options.headers.clone(),
        max_attempts: options.max_attempts,
        is_kept: options.is_kept,
        unique: tied.map(|(unique, digest)| {
            Box::new(Uniqueness { digest: digest.to_string(), ends_at_start: unique == Unique::UntilStarted })
        }),
        ..past
    }
}

fn label_of(draft: &Draft, uid: Uid, uniqueness: Option<(Unique, Digest)>) -> Label {
    let (kind, has_body) = (draft.options.kind.as_ref().map(hash_of), draft.has_body());
    let exclusive = uniqueness.filter(|&(unique, _)| unique == Unique::WhileRunning).map(|(_, digest)| digest);
    Label { kind, has_body, exclusive, ..Label::new(uid) }
}

fn body(queue: QueueId, draft: &Draft, label: &Label) -> Option<Op> {
    label.has_body.then(|| Op::WriteOwned { path: queue.body(label.uid), data: draft.payload.clone(), is_new: true })
}

/// The steps that store a child's list of parents, and the result references that keep the parents' results.
fn dependency_parts(queue: QueueId, draft: &Draft, uid: Uid) -> Vec<Op> {
    let Some((dependency, list)) = parents::describe(&draft.options.parents, draft.options.losses) else {
        return Vec::new();
    };
    let parts = dependency
        .result_refs(queue, uid)
        .map(|result_ref| (result_ref, Bytes::new()))
        .chain([(queue.parents(uid), list)]);
    parts.map(|(path, data)| Op::WriteOwned { path, data, is_new: true }).collect()
}
