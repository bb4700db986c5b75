//! The task that commits a client's publishes to topics, in the order of the calls. Whatever is waiting shares a
//! transaction.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use futures::TryFutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::bindings::Bindings;
use super::{Client, Receipt};
use crate::error::{Error, ErrorKind, Result};
use crate::message::Draft;
use crate::name::Name;
use crate::sync::Lock;

/// Copies, that is: messages times queues.
const MAX_COPIES: usize = 1000;
const MAX_BYTES: usize = 256 * 1024;
/// What a copy takes beside its payload and headers.
const COPY_BYTES: usize = 200;
const MAX_CACHED: usize = 1024;

/// For each queue.
pub(super) type Receipts = BTreeMap<String, Receipt>;

#[derive(Default)]
pub(super) struct Fanout {
    waiting: VecDeque<Item>,
    is_running: bool,
    bindings: BTreeMap<Name, Bindings>,
}

pub(super) struct Item {
    pub topic: Name,
    pub draft: Draft,
    pub allows_unbound: bool,
    /// Shared by the messages of one call. Once one finds no room or no store, none after it is sent.
    pub failure: Arc<Mutex<Option<Error>>>,
    pub reply: oneshot::Sender<Result<Receipts>>,
}

pub(super) fn submit(client: &Client, items: Vec<Item>) {
    let mut fanout = client.fanout.locked();
    fanout.waiting.extend(items);
    if !std::mem::replace(&mut fanout.is_running, true) {
        client.engine.tasks.spawn(run(client.clone()));
    }
}

async fn run(client: Client) {
    let mut most = MAX_COPIES;
    while let Some(mut batch) = next_batch(&client, most) {
        match commit(&client, &batch).await {
            Ok(receipts) => {
                most = (2 * most).min(MAX_COPIES);
                batch.into_iter().zip(receipts).for_each(|(item, receipts)| _ = item.reply.send(Ok(receipts)));
            }
            // What is behind would only wait as long, to no purpose.
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown) => {
                let unsent = Error::unavailable(format_args!("it was not sent, after an earlier one failed: {error}"));
                client.fanout.locked().waiting.drain(..).for_each(|item| _ = item.reply.send(Err(unsent.clone())));
                batch.into_iter().for_each(|item| _ = item.reply.send(Err(error.clone())));
            }
            // Fewer may fit, or be without fault.
            Err(_) if batch.len() > 1 => {
                most = batch.len() / 2;
                let waiting = &mut client.fanout.locked().waiting;
                batch.into_iter().rev().for_each(|item| waiting.push_front(item));
            }
            Err(error) => {
                let Some(item) = batch.pop() else { continue };
                *item.failure.locked() =
                    (error.is_for_want_of_room() || error.kind() == ErrorKind::Unbound).then(|| error.clone());
                let _ = item.reply.send(Err(error));
            }
        }
    }
}

/// Up to `most` items for one topic.
fn next_batch(client: &Client, most: usize) -> Option<Vec<Item>> {
    let (mut fanout, mut batch, mut bytes) = (client.fanout.locked(), Vec::<Item>::new(), 0);
    while let Some(item) = fanout.waiting.pop_front() {
        let copies = fanout.bindings.get(&item.topic).map_or(MAX_COPIES, |bound| bound.queues.len().max(1));
        let failure = item.failure.locked().clone();
        if let Some(error) = failure.or_else(|| item.reply.is_closed().then(Error::closed)) {
            let _ = item.reply.send(Err(error));
            continue;
        }
        bytes += copies * (item.draft.bytes() + COPY_BYTES);
        let is_over = batch.len() >= most.min(MAX_COPIES / copies) || bytes > MAX_BYTES;
        if batch.first().is_some_and(|first| is_over || first.topic != item.topic) {
            fanout.waiting.push_front(item);
            break;
        }
        batch.push(item);
    }
    fanout.is_running = !batch.is_empty();
    fanout.is_running.then_some(batch)
}

async fn commit(client: &Client, batch: &[Item]) -> Result<Vec<Receipts>> {
    let (ctx, topic, start) = (&*client.engine.ctx, &batch[0].topic, Instant::now());
    while start.elapsed() < ctx.config.request_timeout {
        let known = client.fanout.locked().bindings.remove(topic);
        let (was_known, bindings) = match known {
            Some(bindings) => (true, bindings),
            None => (false, ctx.patiently(|| Bindings::read(ctx, topic)).await?),
        };
        let Bindings { queues, .. } = &bindings;
        if queues.is_empty() {
            let unbound = || Error::new(ErrorKind::Unbound, "no queue is bound to it, so the message would go nowhere");
            return batch.iter().map(|item| item.allows_unbound.then(Receipts::new).ok_or_else(unbound)).collect();
        }
        let copies: Vec<_> =
            batch.iter().flat_map(|item| queues.iter().map(|queue| (queue.clone(), item.draft.clone()))).collect();
        // Making a queue that was destroyed since would go unnoticed, so only bindings that are fresh may do that.
        if was_known && !client.bundler.knows_all(queues) {
            continue;
        }
        let planned = client.bundler.plan(&client.engine, &copies, None);
        match planned.and_then(|bundle| client.bundler.commit(&client.engine, bundle, vec![bindings.guard()])).await {
            Ok(Some(receipts)) => {
                let named = |receipts: &[Receipt]| {
                    queues.iter().map(|queue| queue.as_str().to_owned()).zip(receipts.iter().copied()).collect()
                };
                let (receipts, cached) =
                    (receipts.chunks(queues.len()).map(named).collect(), &mut client.fanout.locked().bindings);
                if cached.len() >= MAX_CACHED {
                    cached.clear();
                }
                cached.insert(topic.clone(), bindings);
                return Ok(receipts);
            }
            // The queue that is full may no longer be bound.
            Err(error) if !(was_known && error.kind() == ErrorKind::QueueFull) => return Err(error),
            _ => {}
        }
    }
    Err(Error::unavailable("its bindings or its queues kept changing"))
}
