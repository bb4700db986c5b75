//! Reading messages together with their bodies, results, parents and locks.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Map;

use super::info::{ErrorInfo, MessageInfo};
use crate::api::payload::Raw;
use crate::base::Result;
use crate::base::env::time_from_ms;
use crate::message::parents::{self, Parents};
use crate::message::{Address, LockRecord, State, Stored, fields};
use crate::schema::layout::Log;
use crate::schema::{Name, OwnerId, OwnerRecord, codec, read_records};
use crate::store::{Freshness, Path, Store};

/// A message together with its payload, result, parents and lock.
pub(crate) struct Whole {
    pub message: Stored,
    pub state: State,
    pub payload: Raw,
    pub result: Option<Raw>,
    pub parents: Parents,
    lock: Option<LockRecord>,
}

/// Returns the messages at `addresses`, and the number that could not be read, each of which is reported. Messages that are
/// gone are left out.
pub(crate) async fn read_whole(
    store: &(dyn Store + 'static),
    addresses: &[(Address, State)],
) -> Result<(Vec<Whole>, usize)> {
    let parts = |(address, state): &(Address, State)| {
        let result = (*state == State::Completed).then(|| address.bucket.queue.result(address.label.uid));
        [Some(address.path.clone()), address.body(), result, (*state == State::Running).then(|| address.lock())]
    };
    let paths: Vec<Path> = addresses.iter().flat_map(parts).flatten().collect();
    let mut nodes = store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
    let (mut found, mut unreadable) = (Vec::new(), 0);
    for listed @ (address, state) in addresses {
        let [Some(node), body, result, lock] = parts(listed).map(|path| path.and_then(|_| nodes.next()?)) else {
            continue;
        };
        let decoded =
            Stored::decode(address.clone(), &node).and_then(|message| Ok((Raw(message.payload(body)?), message)));
        let Some((payload, message)) = codec::or_report(decoded) else {
            unreadable += 1;
            continue;
        };
        let lock = lock.and_then(|lock| codec::or_report(codec::decode(&address.lock(), &lock)));
        found.push(Whole {
            message,
            state: *state,
            payload,
            result: result.map(|node| Raw(node.data)),
            parents: Parents::default(),
            lock,
        });
    }
    // A list of parents never changes, and is deleted only when its message ends, so it can be read separately.
    let paths: Vec<Path> = found.iter().filter_map(|whole| whole.message.parents()).collect();
    let mut lists = paths.iter().zip(store.read_all(&paths, Freshness::Monotonic).await?);
    found.retain_mut(|whole| match whole.message.parents().and_then(|_| lists.next()) {
        Some((path, node @ Some(_))) => {
            let parents = codec::or_report(parents::decode(path, node.as_ref()));
            unreadable += usize::from(parents.is_none());
            let Some(parents) = parents else { return false };
            whole.parents = parents;
            true
        }
        list => list.is_none(),
    });
    Ok((found, unreadable))
}

pub(crate) async fn read(
    store: &(dyn Store + 'static),
    queue: &Name,
    addresses: &[(Address, State)],
) -> Result<Vec<MessageInfo>> {
    let describe = |mut whole: Whole| {
        let lock = whole.lock.take();
        (describe(queue, whole), lock)
    };
    let found: Vec<_> = read_whole(store, addresses).await?.0.into_iter().map(describe).collect();
    let owners: BTreeSet<OwnerId> = found.iter().filter_map(|(_, lock)| Some(OwnerId(lock.as_ref()?.owner))).collect();
    let owners: BTreeMap<OwnerId, OwnerRecord> =
        read_records(store, &Vec::from_iter(owners)).await?.into_iter().collect();
    let with_present_run = |(mut info, lock): (MessageInfo, Option<LockRecord>)| {
        if let Some(lock) = lock {
            info.progress = lock.progress.and_then(|json| serde_json::from_str(&json).ok());
            let owner = owners.get(&OwnerId(lock.owner));
            info.entered_at = time_from_ms(lock.claimed_at_ms);
            (info.started_at, info.ended_at) = (Some(info.entered_at), None);
            (info.host, info.worker) =
                (owner.map(|owner| owner.host.clone()), owner.and_then(|owner| named(&owner.name)));
        }
        info
    };
    Ok(found.into_iter().map(with_present_run).collect())
}

pub(super) fn named(worker: &str) -> Option<String> {
    (!worker.is_empty()).then(|| worker.to_owned())
}

pub(crate) fn describe(queue: &Name, Whole { message, state, payload, result, parents, .. }: Whole) -> MessageInfo {
    let (id, record) = (message.id(), message.record);
    let (entered_at, is_held) = (time_from_ms(record.entered_at_ms()), record.next_log() == Some(Log::Held));
    let (priority, run) = (record.priority().level(), record.last_run);
    let errors = record.errors.into_iter().map(|e| ErrorInfo { at: time_from_ms(e.at_ms), host: e.host, text: e.text });
    MessageInfo {
        queue: queue.as_str().to_owned(),
        id,
        state,
        title: record.title,
        kind: record.kind,
        key: record.key,
        blocks_key: state == State::Dead && record.turn.is_some(),
        is_held: is_held || state == State::Held,
        parents: parents.ids,
        is_cancelled: record.is_cancelled,
        progress: None,
        priority,
        headers: record.headers,
        attempts: record.attempts,
        crashes: record.crashes,
        errors: errors.collect(),
        published_at: time_from_ms(record.published_at_ms),
        entered_at,
        due_at: record.due_at_ms.map(time_from_ms),
        expires_at: record.expires_at_ms.map(time_from_ms),
        started_at: run.as_ref().map(|run| time_from_ms(run.started_at_ms)),
        ended_at: record.ended_at_ms.or(run.as_ref().map(|run| run.ended_at_ms)).map(time_from_ms),
        worker: run.as_ref().and_then(|run| named(&run.worker)),
        host: run.map(|run| run.host),
        fields: if record.fields.is_empty() { Map::new() } else { fields::parse(&record.fields) },
        result,
        payload,
    }
}
