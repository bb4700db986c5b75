//! Into a queue.

use bytes::Bytes;

use super::{delete, enter, log_by_time};
use crate::codec;
use crate::env::ms_after;
use crate::layout::{Log, Place};
use crate::message::{Change, Draft, KindHash, Label, MessageId, Pointer, Record, Stored, Unique, Uniqueness};
use crate::name::Priority;
use crate::store::{Op, Version};
use crate::token::{Generation, Uid};

/// etcd loads every value of a range that it lists, so larger payloads are kept out of the buckets.
const MAX_INLINE_BYTES: usize = 1024;

/// A digest that a new message takes over, because it has expired or because its message is replaced.
pub(crate) struct Supersedes {
    pub digest: Version,
    /// A digest that is made again is back at its first version. But whoever takes over or reaps one changes the
    /// version of its shard.
    pub shard: Version,
    pub was_for_a_period: bool,
    pub replaced: Option<Stored>,
}

/// Conflicts on the digest if the message is unique and an equal has that. Also returns the log that it goes to.
pub(crate) fn publish(
    queue: Generation,
    draft: &Draft,
    uid: Uid,
    now_ms: u64,
    old: Option<&Supersedes>,
) -> (Change, Log) {
    let (options, uniqueness) = (&*draft.options, draft.uniqueness());
    let has_body = draft.payload.len() > MAX_INLINE_BYTES;
    let mut record = Record {
        published_at_ms: now_ms,
        payload: if has_body { Bytes::new() } else { draft.payload.clone() },
        body_bytes: if has_body { draft.payload.len() as u32 } else { 0 },
        title: options.title.as_ref().map(|title| title.as_str().to_owned()),
        kind: options.kind.as_ref().map(|kind| kind.as_str().to_owned()),
        priority_level: (options.priority != Priority::default()).then_some(options.priority.level().into()),
        headers: options.headers.clone(),
        max_attempts: options.max_attempts,
        due_at_ms: options.due.map(|due| due.ms(now_ms)),
        expires_at_ms: options.expires.map(|expiry| expiry.ms(now_ms)),
        is_kept: options.is_kept,
        ..Record::default()
    };
    let log = if options.is_held { Log::Held } else { log_by_time(&mut record, now_ms) };
    let kind = options.kind.as_ref().map(|kind| KindHash::digest(kind.as_str().as_bytes()));
    let mut label = Label { kind, has_body, ..Label::new(uid) };

    let mut change = old.and_then(|old| old.replaced.as_ref()).map_or_else(|| Change::new(queue), delete);
    let pointer = uniqueness.and_then(|(unique, digest)| {
        let mut pointer = Pointer::to(MessageId { origin: Place { log, bucket: 0 }, uid });
        pointer.made_at_ms = now_ms;
        match unique {
            Unique::WhileRunning => {
                label.exclusive = Some(digest);
                return None;
            }
            Unique::For(period) => pointer.expires_at_ms = Some(ms_after(now_ms, period)),
            Unique::UntilStarted | Unique::UntilEnded => {
                let ends_at_start = unique == Unique::UntilStarted;
                record.unique = Some(Box::new(Uniqueness { digest: digest.to_string(), ends_at_start }));
            }
        }
        change.tally.lasting =
            i64::from(pointer.expires_at_ms.is_some()) - i64::from(old.is_some_and(|old| old.was_for_a_period));
        let (path, data) = (queue.digest(digest), codec::encode(&pointer));
        let Some(old) = old else { return Some(Op::Create { path, data }) };
        change.ops.retain(|op| *op.path() != path);
        change.ops.push(Op::Update { path: path.parent(), data: Bytes::new(), version: Some(old.shard) });
        Some(Op::Update { path, data, version: Some(old.digest) })
    });
    enter(&mut change, log, label, &record, pointer);
    if has_body {
        change.ops.push(Op::WriteOwned { path: queue.body(uid), data: draft.payload.clone(), is_new: true });
    }
    (change, log)
}
