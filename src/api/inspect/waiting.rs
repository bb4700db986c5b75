//! Finding what a message waits for, and reading its parents' results.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::api::consume::Job;
use crate::api::payload::Raw;
use crate::api::queue::Queue;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::lookup::{Located, Tombstones, locate, logs_of};
use crate::maintenance::key_holder;
use crate::message::parents::{self, Losses, Parents};
use crate::message::{KeyHash, MessageId, State, Stored, WaitListId};
use crate::schema::QueueId;
use crate::schema::layout::Log;
use crate::store::{Freshness, Path};

const PARENTS_AT_ONCE: usize = 2048;
/// The sizes of results are not known beforehand, so a read starts with a few, and takes more only while they are small.
const MAX_RESULTS_AT_ONCE: usize = 64;
const BYTES_AT_ONCE: usize = 1 << 20;

type Results = BoxStream<'static, Result<(MessageId, Option<Raw>)>>;

impl<T> Job<T> {
    /// The id of each message that this one [waited for](crate::Publish::after), in the order given, with its result if it
    /// has one. Results are read as they are needed, and dropping the stream has no effect.
    ///
    /// # Errors
    /// `ResultMissing` if any result has been evicted or deleted, or a parent was removed. So `None` always means a parent
    /// that completed with no result. The error is the stream's first item, unless the loss happens while the stream is
    /// read.
    pub fn parent_results(&self) -> BoxStream<'static, Result<(MessageId, Option<Raw>)>> {
        let ctx = self.claim.validity.control_cache.as_ref().map(|cache| cache.ctx.clone());
        ctx.map_or_else(|| stream::empty().boxed(), |ctx| results(ctx, self.claim.message.clone()))
    }
}

impl<T> Queue<T> {
    /// What [`Job::parent_results`] gives for the message with this id.
    ///
    /// # Errors
    /// `ResultMissing` also if the message is not in the queue, has completed, or has a parent that is still to complete.
    pub fn parent_results(&self, id: MessageId) -> BoxStream<'static, Result<(MessageId, Option<Raw>)>> {
        let handle = self.untyped();
        let find = async move {
            let ctx = handle.client.engine.ctx.clone();
            let why = match (handle.locate(id).await?, handle.waits_for(id).await?.first()) {
                (None, _) => "it is not in the queue".to_owned(),
                (Some(found), _) if found.message.log() == Log::Completed => "it has completed".to_owned(),
                (Some(found), Some((parent, state))) if found.message.parents().is_some() => {
                    format!("its parent {parent} is {state}")
                }
                (Some(found), _) => return Ok(results(ctx, found.message)),
            };
            Err(Error::new(
                ErrorKind::ResultMissing,
                format_args!("cannot read the results of the parents of {id}: {why}"),
            ))
        };
        stream::once(find).try_flatten().boxed()
    }

    /// What a waiting message is waiting for: the message that has the turn on its key, or its parents that have not
    /// completed. A parent that is running shows as ready. Dropping the future has no effect.
    pub async fn waits_for(&self, id: MessageId) -> Result<Vec<(MessageId, State)>> {
        let waits = |message: &Stored| message.log() == Log::Waiting || message.waits_for_parents();
        let Some(Located { message, .. }) = self.locate(id).await?.filter(|found| waits(&found.message)) else {
            return Ok(Vec::new());
        };
        let (ctx, queue, mut unfinished) = (self.client.context()?, message.queue(), Vec::new());
        if let Some(key) = &message.record.key {
            let holder =
                ctx.retry_transient(|| key_holder(&*ctx.store, queue, WaitListId::Key(KeyHash::of(key)))).await?;
            unfinished
                .extend(holder.map(|found| (found.message.id(), State::of(found.message.log(), found.is_locked))));
        }
        unfinished.extend(unfinished_among(ctx, queue, &read_parents(ctx, &message).await?.ids).await?);
        Ok(unfinished)
    }

    async fn locate(&self, id: MessageId) -> Result<Option<Located>> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(None) };
        ctx.retry_transient(|| locate(&*ctx.store, queue, id)).await
    }
}

/// The messages among `ids` that are in the queue and have not completed.
async fn unfinished_among(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<Vec<(MessageId, State)>> {
    let mut present = present_among(ctx, queue, ids).await?;
    present.retain(|&(_, state)| state != State::Completed);
    Ok(present)
}

/// The messages among `ids` that are in the queue, with their states. A running message shows as ready.
pub(crate) async fn present_among(ctx: &Context, queue: QueueId, ids: &[MessageId]) -> Result<Vec<(MessageId, State)>> {
    let mut present = Vec::new();
    for ids in ids.chunks(PARENTS_AT_ONCE) {
        let logs = ids.iter().zip(ctx.retry_transient(|| logs_of(&*ctx.store, queue, ids)).await?);
        present.extend(logs.filter_map(|(&id, log)| Some((id, State::of(log?, false)))));
    }
    Ok(present)
}

async fn read_parents(ctx: &Context, message: &Stored) -> Result<Parents> {
    let Some(path) = message.parents() else { return Ok(Parents::default()) };
    parents::decode(&path, ctx.retry_transient(|| ctx.store.read(&path, Freshness::Monotonic)).await?.as_ref())
}

fn results(ctx: Arc<Context>, message: Stored) -> Results {
    let pieces = async move {
        let parents = read_parents(&ctx, &message).await?;
        let reading = ResultReader { parents, read: 0, piece: 4, has_gaps: false, queue: message.queue(), ctx };
        if !reading.parents.ids.is_empty() {
            reading.ensure_none_is_lost().await?;
        }
        Ok(stream::try_unfold(reading, ResultReader::next_piece)) as Result<_>
    };
    stream::once(pieces).try_flatten().map_ok(|piece| stream::iter(piece).map(Ok)).try_flatten().boxed()
}

/// A reader of one child's parents' results, a piece at a time.
struct ResultReader {
    ctx: Arc<Context>,
    queue: QueueId,
    parents: Parents,
    /// How many of the parents' results have been read.
    read: usize,
    /// How many results to read next.
    piece: usize,
    /// Whether any parent that has been read had no result.
    has_gaps: bool,
}

impl ResultReader {
    async fn ensure_none_is_lost(&self) -> Result<()> {
        let Self { ctx, queue, parents, .. } = self;
        let tombstones =
            ctx.retry_transient(|| Tombstones::read(&*ctx.store, *queue, &parents.ids, Freshness::Monotonic)).await?;
        let cause = match tombstones.add_to(parents.losses, &parents.ids) {
            Losses { removed: Some(parent), .. } => {
                format!("the parent {parent} was removed, and is not known to have completed")
            }
            Losses { without_result: Some(parent), .. } => format!(
                "the result of the parent {parent} is gone. It was deleted or, if the two were not published together, may have been evicted first"
            ),
            Losses { .. } => return Ok(()),
        };
        Err(Error::new(ErrorKind::ResultMissing, format_args!("cannot read all the parents' results: {cause}")))
    }

    async fn next_piece(mut self) -> Result<Option<(Vec<(MessageId, Option<Raw>)>, Self)>> {
        let ids: Vec<MessageId> = self.parents.ids[self.read..].iter().copied().take(self.piece).collect();
        let paths: Vec<Path> = ids.iter().map(|id| self.queue.result(id.uid)).collect();
        let nodes = self.ctx.retry_transient(|| self.ctx.store.read_all(&paths, Freshness::Monotonic)).await?;
        self.read += ids.len();
        self.has_gaps |= nodes.iter().any(Option::is_none);
        // A result may have been deleted since the first check, so check again before returning the last piece.
        if self.has_gaps && !ids.is_empty() && self.read == self.parents.ids.len() {
            self.ensure_none_is_lost().await?;
        }
        let largest = nodes.iter().flatten().map(|node| node.data.len()).max().unwrap_or(0);
        self.piece = (2 * self.piece).min(MAX_RESULTS_AT_ONCE).min(BYTES_AT_ONCE / largest.max(1)).max(1);
        let piece = Vec::from_iter(ids.into_iter().zip(nodes.into_iter().map(|node| node.map(|node| Raw(node.data)))));
        Ok((!piece.is_empty()).then_some((piece, self)))
    }
}
