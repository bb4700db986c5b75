//! What a message waits for, and what its parents gave.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::{Job, Queue, Raw, State};
use crate::context::Context;
use crate::error::Result;
use crate::layout::Log;
use crate::lookup::{Located, locate, logs_of};
use crate::message::{KeyHash, LineId, MessageId, Stored, parents};
use crate::store::{Freshness, Path};
use crate::token::Generation;
use crate::upkeep::key_holder;

const PARENTS_AT_ONCE: usize = 2048;
/// Their sizes are not known beforehand, so the pieces grow only while the results are small.
const MAX_RESULTS_AT_ONCE: usize = 64;
const BYTES_AT_ONCE: usize = 1 << 20;

type Results = BoxStream<'static, Result<(MessageId, Option<Raw>)>>;

impl<T> Job<T> {
    /// Each message that this one [waited for](crate::Publish::after), in the order given, with its result if it has one.
    /// They are read as they are needed, and dropping the stream has no effect.
    pub fn parent_results(&self) -> BoxStream<'static, Result<(MessageId, Option<Raw>)>> {
        let ctx = self.task.tenure.rulebook.as_ref().map(|book| book.ctx.clone());
        ctx.map_or_else(|| stream::empty().boxed(), |ctx| results(ctx, self.task.message.clone()))
    }
}

impl<T> Queue<T> {
    /// What [`Job::parent_results`] gives for the message with this id, until that is completed.
    pub fn parent_results(&self, id: MessageId) -> BoxStream<'static, Result<(MessageId, Option<Raw>)>> {
        let handle = self.untyped();
        let find = async move {
            let ctx = handle.client.engine.ctx.clone();
            Ok(handle.locate(id).await?.map(|found| results(ctx, found.message))) as Result<_>
        };
        stream::once(find).try_filter_map(|found| std::future::ready(Ok(found))).try_flatten().boxed()
    }

    /// What a waiting message is waiting for: the message that has the turn on its key, or its parents that have not
    /// completed. A parent that is running shows as ready. Dropping the future has no effect.
    pub async fn waits_for(&self, id: MessageId) -> Result<Vec<(MessageId, State)>> {
        let Some(Located { message, .. }) = self.locate(id).await?.filter(|found| found.message.log() == Log::Waiting)
        else {
            return Ok(Vec::new());
        };
        let (ctx, queue, mut unfinished) = (self.client.context()?, message.queue(), Vec::new());
        if let Some(key) = &message.record.key {
            let holder = ctx.patiently(|| key_holder(&*ctx.store, queue, LineId::Key(KeyHash::of(key)))).await?;
            unfinished
                .extend(holder.map(|found| (found.message.id(), State::of(found.message.log(), found.is_locked))));
        }
        for ids in read_parents(ctx, &message).await?.chunks(PARENTS_AT_ONCE) {
            let logs = ids.iter().zip(ctx.patiently(|| logs_of(&*ctx.store, queue, ids)).await?);
            unfinished.extend(
                logs.filter_map(|(&id, log)| Some((id, State::of(log.filter(|&log| log != Log::Completed)?, false)))),
            );
        }
        Ok(unfinished)
    }

    async fn locate(&self, id: MessageId) -> Result<Option<Located>> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(None) };
        ctx.patiently(|| locate(&*ctx.store, queue, id)).await
    }
}

async fn read_parents(ctx: &Context, message: &Stored) -> Result<Vec<MessageId>> {
    let Some(path) = message.parents() else { return Ok(Vec::new()) };
    parents::decode(&path, ctx.patiently(|| ctx.store.read(&path, Freshness::Monotonic)).await?.as_ref())
}

fn results(ctx: Arc<Context>, message: Stored) -> Results {
    let pieces = async move {
        let reading =
            Reading { ids: read_parents(&ctx, &message).await?.into_iter(), piece: 4, queue: message.queue(), ctx };
        Ok(stream::try_unfold(reading, Reading::next_piece)) as Result<_>
    };
    stream::once(pieces).try_flatten().map_ok(|piece| stream::iter(piece).map(Ok)).try_flatten().boxed()
}

struct Reading {
    ctx: Arc<Context>,
    queue: Generation,
    ids: std::vec::IntoIter<MessageId>,
    piece: usize,
}

impl Reading {
    async fn next_piece(mut self) -> Result<Option<(Vec<(MessageId, Option<Raw>)>, Self)>> {
        let ids: Vec<MessageId> = self.ids.by_ref().take(self.piece).collect();
        let paths: Vec<Path> = ids.iter().map(|id| self.queue.result(id.uid)).collect();
        let nodes = self.ctx.patiently(|| self.ctx.store.read_all(&paths, Freshness::Monotonic)).await?;
        let largest = nodes.iter().flatten().map(|node| node.data.len()).max().unwrap_or(0);
        self.piece = (2 * self.piece).min(MAX_RESULTS_AT_ONCE).min(BYTES_AT_ONCE / largest.max(1)).max(1);
        let piece = Vec::from_iter(ids.into_iter().zip(nodes.into_iter().map(|node| node.map(|node| Raw(node.data)))));
        Ok((!piece.is_empty()).then_some((piece, self)))
    }
}
