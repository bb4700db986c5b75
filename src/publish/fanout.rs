//! The task that commits a client's publishes to topics, in the order of the calls. Messages that are waiting for the same
//! topic share a transaction.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use futures::TryFutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::bundle::Bundler;
use super::receipt::Receipt;
use crate::base::{BoundedCache, Error, ErrorKind, MutexExt, Result};
use crate::catalog::bindings::Bindings;
use crate::engine::Engine;
use crate::message::Draft;
use crate::schema::Name;

/// The most copies in one transaction, which is its messages times the topic's queues.
const MAX_COPIES: usize = 1000;
const MAX_BYTES: usize = 256 * 1024;
/// What a copy takes beside its payload and headers.
const COPY_BYTES: usize = 200;

/// The receipt from each of a topic's queues, by the queue's name.
pub(crate) type Receipts = BTreeMap<String, Receipt>;

pub(crate) struct Fanout {
    engine: Arc<Engine>,
    bundler: Arc<Bundler>,
    state: Mutex<FanoutState>,
}

#[derive(Default)]
struct FanoutState {
    waiting: VecDeque<FanoutMessage>,
    is_running: bool,
    bindings: BoundedCache<Name, Bindings>,
}

/// One message that waits to be published to a topic.
pub(crate) struct FanoutMessage {
    pub topic: Name,
    pub draft: Draft,
    pub allows_unbound: bool,
    /// Shared by the messages of one call. Once a message finds no room, or finds the topic unbound, no later message of
    /// the call is sent.
    pub failure: Arc<Mutex<Option<Error>>>,
    pub reply: oneshot::Sender<Result<Receipts>>,
}

impl Fanout {
    pub(crate) fn new(engine: Arc<Engine>, bundler: Arc<Bundler>) -> Self {
        Self { engine, bundler, state: Mutex::default() }
    }

    pub(crate) fn submit(self: &Arc<Self>, items: Vec<FanoutMessage>) {
        let mut state = self.state.locked();
        state.waiting.extend(items);
        if !std::mem::replace(&mut state.is_running, true) {
            self.engine.tasks.spawn(self.clone().run());
        }
    }

    async fn run(self: Arc<Self>) {
        let mut most = MAX_COPIES;
        while let Some(mut batch) = self.next_batch(most) {
            match self.commit(&batch).await {
                Ok(receipts) => {
                    most = (2 * most).min(MAX_COPIES);
                    batch.into_iter().zip(receipts).for_each(|(item, receipts)| _ = item.reply.send(Ok(receipts)));
                }
                // The messages behind this batch would only wait as long and then fail too.
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown) => {
                    let unsent = Error::unavailable(format_args!(
                        "the message was not sent, because an earlier publish failed: {error}"
                    ));
                    self.state.locked().waiting.drain(..).for_each(|item| _ = item.reply.send(Err(unsent.clone())));
                    batch.into_iter().for_each(|item| _ = item.reply.send(Err(error.clone())));
                }
                // A smaller batch may fit, or may leave out the message that is at fault.
                Err(_) if batch.len() > 1 => {
                    most = batch.len() / 2;
                    let waiting = &mut self.state.locked().waiting;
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

    /// Takes up to `most` waiting messages, all for one topic.
    fn next_batch(&self, most: usize) -> Option<Vec<FanoutMessage>> {
        let (mut fanout, mut batch, mut bytes) = (self.state.locked(), Vec::<FanoutMessage>::new(), 0);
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

    async fn commit(&self, batch: &[FanoutMessage]) -> Result<Vec<Receipts>> {
        let (ctx, topic, start) = (&*self.engine.ctx, &batch[0].topic, Instant::now());
        while start.elapsed() < ctx.config.request_timeout {
            let known = self.state.locked().bindings.remove(topic);
            let (was_known, bindings) = match known {
                Some(bindings) => (true, bindings),
                None => (false, ctx.retry_transient(|| Bindings::read(ctx, topic)).await?),
            };
            let Bindings { queues, .. } = &bindings;
            if queues.is_empty() {
                let unbound = || {
                    Error::new(ErrorKind::Unbound, "no queue is bound to the topic, so the message would go nowhere")
                };
                return batch.iter().map(|item| item.allows_unbound.then(Receipts::new).ok_or_else(unbound)).collect();
            }
            let copies: Vec<_> =
                batch.iter().flat_map(|item| queues.iter().map(|queue| (queue.clone(), item.draft.clone()))).collect();
            // Cached bindings may name a queue that has since been destroyed, and planning would silently create it again.
            // So only bindings that have just been read may create a queue.
            if was_known && !self.bundler.knows_all(queues) {
                continue;
            }
            let planned = self.bundler.plan(&self.engine, &copies, None);
            match planned.and_then(|bundle| self.bundler.commit(&self.engine, bundle, vec![bindings.guard()])).await {
                Ok(Some(receipts)) => {
                    let named = |receipts: &[Receipt]| {
                        queues.iter().map(|queue| queue.as_str().to_owned()).zip(receipts.iter().copied()).collect()
                    };
                    let receipts = receipts.chunks(queues.len()).map(named).collect();
                    self.state.locked().bindings.insert(topic.clone(), bindings);
                    return Ok(receipts);
                }
                // With cached bindings, the queue that is full may no longer be bound, so the bindings are read again.
                Err(error) if !(was_known && error.kind() == ErrorKind::QueueFull) => return Err(error),
                _ => {}
            }
        }
        Err(Error::unavailable("the topic's bindings or queues kept changing"))
    }
}
