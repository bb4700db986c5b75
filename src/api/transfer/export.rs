//! Writing a whole queue out as lines of JSON.

use std::collections::BTreeSet;

use futures::future::OptionFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::export_parents::{Lineage, lineages};
use crate::api::inspect::{DigestInfo, Walk, Whole, reading};
use crate::api::queue::Queue;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::QueueCounts;
use crate::lookup::{Located, locate_moved};
use crate::maintenance::{key_holder, sorted_names};
use crate::message::{Address, ErrorRecord, MessageJson, State, Stored, Tally, Unique, WaitListId, portable};
use crate::publish::schedules;
use crate::schema::codec::unless_unreadable;
use crate::schema::layout::shards;
use crate::schema::{Name, QueueControl, QueueId, Uid};
use crate::store::{Freshness, Path};

/// The state of an export while it reads the queue's messages.
struct Export {
    walk: Walk,
    /// The walk over the other states, if the first walk covers only the completed messages.
    next_walk: Option<Walk>,
    queue: QueueId,
    /// The queue's counts when the export began. If the counts are still the same, no message has moved.
    tally_at_start: Tally,
    control: QueueControl,
    seen: BTreeSet<Uid>,
    /// The shards of index nodes that are still to be searched for moved messages. `None` until the walks are over.
    shards_left: Option<Vec<Path>>,
    unreadable: usize,
}

impl<T> Queue<T> {
    /// Exports the queue's settings, its schedules and all its messages, of every kind, as lines of JSON for
    /// [`import`](Self::import). Messages are read as the stream is polled, and dropping the stream has no effect on the
    /// queue. A queue that does not exist gives no lines.
    ///
    /// An export is not a snapshot. But a message that is in the queue throughout the export appears exactly once, even
    /// if its state changes meanwhile. To ensure this, the export holds about 30 bytes of memory for each message.
    ///
    /// # Errors
    /// `Unreadable`, in place of the last line, if some messages could not be read.
    pub fn export(&self) -> BoxStream<'static, Result<String>> {
        let handle: Queue<()> = Queue::new(self.client.clone(), self.name.clone());
        let lines = async move {
            let Some(queue) = handle.find().await? else { return Ok(stream::empty().boxed()) };
            let QueueCounts { tally: tally_at_start, control, .. } = handle.queue_counts(queue).await?;
            let header = portable::header(&handle.name, queue, &control.settings);
            let ctx = handle.client.context()?;
            let crons = ctx.retry_transient(|| schedules(&*ctx.store, queue)).await?;
            let crons = Vec::from_iter(crons.iter().map(portable::cron));
            let digests =
                handle.digests().try_filter_map(async |DigestInfo { digest, id, made_at, expires_at, is_scoped }| {
                    Ok(expires_at.map(|expires_at| portable::digest(digest, id, made_at, expires_at, is_scoped)))
                });
            // If the queue has children, completed messages go first: parents' results must be imported before their
            // child can run.
            let result_refs = queue.result_refs();
            let (walk, next_walk) =
                match ctx.retry_transient(|| ctx.store.list(&result_refs, Freshness::Monotonic)).await?.is_empty() {
                    true => (Walk::new(handle, Vec::new()), None),
                    false => {
                        let others = State::ALL.iter().copied().filter(|&state| state != State::Completed).collect();
                        (Walk::new(handle.clone(), vec![State::Completed]), Some(Walk::new(handle, others)))
                    }
                };
            let export = Export {
                walk,
                next_walk,
                queue,
                tally_at_start,
                control,
                seen: BTreeSet::new(),
                shards_left: None,
                unreadable: 0,
            };
            let step = async |export: Option<Export>| OptionFuture::from(export.map(Export::step)).await.transpose();
            let messages =
                stream::try_unfold(Some(export), step).map_ok(|lines| stream::iter(lines).map(Ok)).try_flatten();
            Ok(stream::iter([header].into_iter().chain(crons).map(Ok)).chain(digests).chain(messages).boxed())
                as Result<_>
        };
        stream::once(lines).try_flatten().boxed()
    }

    pub(super) async fn queue_counts(&self, queue: QueueId) -> Result<QueueCounts> {
        let ctx = self.client.context()?;
        let destroyed =
            || Error::new(ErrorKind::QueueDestroyed, format_args!("the queue {:?} was destroyed", self.name));
        ctx.retry_transient(|| QueueCounts::take(ctx, queue)).await?.ok_or_else(destroyed)
    }
}

/// Marks a message as dead if it was cancelled while running, as it will be once its consumer settles it. The cancel
/// notice is not exported, so the message would otherwise run again in the queue that imports it.
fn apply_cancel(ctx: &Context, control: &QueueControl, whole: &mut Whole) {
    let Some(reason) = control.cancel_of(whole.message.address.name()) else { return };
    let (record, now_ms) = (&mut whole.message.record, ctx.env.now_ms());
    record.errors.push(ErrorRecord { at_ms: now_ms, host: ctx.host.clone(), text: reason.to_owned() });
    record.turn = record.turn.filter(|_| control.settings.dead_blocks_key);
    (record.is_cancelled, record.ended_at_ms, whole.state) = (true, Some(now_ms), State::Dead);
}

/// The export's line for a message: what a listing shows, less the fields that an import ignores, plus the extra fields
/// that an import needs.
fn message_line(queue: &Name, mut whole: Whole, lineage: Lineage) -> String {
    let Stored { record, address, .. } = &mut whole.message;
    let unique = match &record.unique {
        Some(unique) => Some(if unique.ends_at_start { Unique::UntilStarted } else { Unique::UntilEnded }),
        None => address.label.exclusive.map(|_| Unique::WhileRunning),
    };
    // A waiting message is exported in the state that it is bound for. An import sends it through the waiting log again.
    let state = record.next_log().map_or(whole.state, |log| State::of(log, false));
    let blocks_key = state == State::Dead && (record.turn.is_some() || record.next_log().is_some());
    let (fields, keep, max_attempts) = (std::mem::take(&mut record.fields), record.is_kept, record.max_attempts);
    let listed = reading::describe(queue, whole).into_json();
    let exported = MessageJson {
        queue: None,
        progress: None,
        error: None,
        // An export gives a worker that had no name as the empty string.
        worker: listed.host.as_ref().map(|_| listed.worker.clone().unwrap_or_default()),
        result: listed.result.filter(Option::is_some),
        state: Some(state.to_string()),
        blocks_key,
        waits_for: (!listed.after.is_empty()).then(|| lineage.into_json()),
        unique: Some(portable::name_of_unique(unique).to_owned()),
        keep: Some(keep),
        max_attempts: Some(max_attempts),
        ..listed
    };
    exported.to_line(&fields)
}

impl Export {
    /// Returns the next lines, and the export to continue with. The export is `None` after the last line.
    async fn step(mut self) -> Result<(Vec<String>, Option<Self>)> {
        if let Some(addresses) = self.walk.next_piece().await? {
            let lines = self.read(&addresses).await?;
            return Ok(([self.read_turn_holders(&addresses).await?, lines].concat(), Some(self)));
        }
        if let Some(walk) = self.next_walk.take() {
            return Ok((Vec::new(), Some(Self { walk, ..self })));
        }
        let handle = self.walk.queue.clone();
        let ctx = handle.client.context()?;
        let shards = match &mut self.shards_left {
            Some(shards) => shards,
            shards_left if handle.queue_counts(self.queue).await?.tally == self.tally_at_start => {
                shards_left.insert(Vec::new())
            }
            shards_left => {
                tracing::warn!(
                    "the queue is changing; messages that come or go during the export may or may not be in it"
                );
                shards_left.insert(shards(&self.queue.indexes()).collect())
            }
        };
        if let Some(shard) = shards.pop() {
            let mut lines = Vec::new();
            for uid in
                ctx.retry_transient(|| sorted_names(ctx, &shard)).await?.iter().filter_map(|name| Uid::parse(name))
            {
                lines.extend(self.read_moved(ctx, uid).await?);
            }
            return Ok((lines, Some(self)));
        }
        match self.unreadable {
            0 => Ok((vec![portable::end()], None)),
            count => Err(Error::new(
                ErrorKind::Unreadable,
                format_args!("{count} messages could not be read, and are left out"),
            )),
        }
    }

    /// Returns the lines of any unexported messages that have the turn on the keys in `addresses`. A message whose turn
    /// has come since the walk began must still be written before the messages that wait behind it.
    async fn read_turn_holders(&mut self, addresses: &[(Address, State)]) -> Result<Vec<String>> {
        let (handle, keys) = (
            self.walk.queue.clone(),
            BTreeSet::from_iter(addresses.iter().filter_map(|(address, _)| address.label.key)),
        );
        let (ctx, queue, mut lines) = (handle.client.context()?, self.queue, Vec::new());
        if keys.is_empty() || handle.queue_counts(queue).await?.tally == self.tally_at_start {
            return Ok(lines);
        }
        let holder = |key| async move {
            unless_unreadable(ctx.retry_transient(|| key_holder(&*ctx.store, queue, WaitListId::Key(key))).await)
        };
        for found in futures::future::try_join_all(keys.into_iter().map(holder)).await?.into_iter().flatten().flatten()
        {
            lines.extend(self.read_moved(ctx, found.message.address.label.uid).await?);
        }
        Ok(lines)
    }

    /// Finds the message `uid` through its index node and returns its lines, unless it is exported already. The walk
    /// misses a message that moves from an unread log to a log that has been read, but such a message has an index node.
    async fn read_moved(&mut self, ctx: &Context, uid: Uid) -> Result<Vec<String>> {
        while !self.seen.contains(&uid) {
            let found = unless_unreadable(ctx.retry_transient(|| locate_moved(&*ctx.store, self.queue, uid)).await)?;
            let Some(Located { message, is_locked }) = found.flatten() else { break };
            let (unreadable, state) = (self.unreadable, State::of(message.log(), is_locked));
            let lines = self.read(&[(message.address, state)]).await?;
            if !lines.is_empty() || self.unreadable > unreadable {
                return Ok(lines);
            }
        }
        Ok(Vec::new())
    }

    async fn read(&mut self, addresses: &[(Address, State)]) -> Result<Vec<String>> {
        let client = self.walk.queue.client.clone();
        let ctx = client.context()?;
        let (messages, unreadable) = ctx.retry_transient(|| reading::read_whole(&*ctx.store, addresses)).await?;
        self.unreadable += unreadable;
        let unseen = messages.into_iter().filter(|whole| self.seen.insert(whole.message.address.label.uid));
        let (messages, mut lines): (Vec<Whole>, _) = (unseen.collect(), Vec::new());
        let mut found = lineages(ctx, self.queue, &messages).await?;
        // An import needs a parent before its child, and a parent may have moved to a log that has been read.
        // A dead child's unfinished parents are left in their places, so as to keep the order of their keys.
        let needed = messages.iter().zip(&found).flat_map(|(whole, lineage)| {
            lineage.present.iter().filter(|(_, state)| !whole.message.has_ended() || *state == State::Completed)
        });
        let awaited = needed.map(|(id, _)| id.uid);
        let missed: BTreeSet<Uid> = awaited.filter(|uid| !self.seen.contains(uid)).collect();
        for &uid in &missed {
            lines.extend(Box::pin(self.read_moved(ctx, uid)).await?);
        }
        if !missed.is_empty() {
            found = lineages(ctx, self.queue, &messages).await?;
        }
        for (mut whole, lineage) in messages.into_iter().zip(found) {
            apply_cancel(ctx, &self.control, &mut whole);
            lines.push(message_line(&self.walk.queue.name, whole, lineage));
        }
        Ok(lines)
    }
}
