//! Writing a whole queue out as lines of JSON.

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::walk::Walk;
use super::{DigestInfo, Queue, info};
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Tally, portable};
use crate::owner::Census;
use crate::token::Generation;

struct Export {
    walk: Walk,
    queue: Generation,
    before: Tally,
    unreadable: usize,
}

impl<T> Queue<T> {
    /// The queue's settings and all its messages, of every kind, as lines of JSON for [`import`](Self::import). They are
    /// read as they are needed, and dropping the stream has no effect. A queue that does not exist gives no lines.
    ///
    /// It is not a snapshot: a message that changes state meanwhile may be missed, and `tracing` warns if any has.
    ///
    /// # Errors
    /// `Unreadable`, after all that could be read, if some messages could not.
    pub fn export(&self) -> BoxStream<'static, Result<String>> {
        let handle: Queue<()> = Queue::new(self.client.clone(), self.name.clone());
        let lines = async move {
            let Some(queue) = handle.find().await? else { return Ok(stream::empty().boxed()) };
            let Census { tally: before, settings, .. } = handle.census(queue).await?;
            let header = portable::header(&handle.name, queue, &settings);
            let digests = handle.digests().try_filter_map(async |DigestInfo { digest, id, made_at, expires_at }| {
                Ok(expires_at.map(|expires_at| portable::digest(digest, id, made_at, expires_at)))
            });
            let export = Export { walk: Walk::new(handle, Vec::new()), queue, before, unreadable: 0 };
            let messages = stream::try_unfold(Some(export), next_piece).map_ok(stream::iter).try_flatten();
            Ok(stream::iter([Ok(header)]).chain(digests).chain(messages).boxed()) as Result<_>
        };
        stream::once(lines).try_flatten().boxed()
    }

    pub(super) async fn census(&self, queue: Generation) -> Result<Census> {
        let ctx = self.client.context()?;
        let destroyed =
            || Error::new(ErrorKind::QueueDestroyed, format_args!("the queue {:?} was destroyed", self.name));
        ctx.patiently(|| Census::take(&*ctx.store, queue)).await?.ok_or_else(destroyed)
    }
}

async fn next_piece(export: Option<Export>) -> Result<Option<(Vec<Result<String>>, Option<Export>)>> {
    let Some(mut export) = export else { return Ok(None) };
    let Some(slots) = export.walk.next_piece().await? else {
        let Export { walk, queue, before, unreadable } = export;
        if walk.queue.census(queue).await?.tally != before {
            tracing::warn!(
                "the queue changed during the export, which may lack some messages; pause it and its publishers"
            );
        }
        let left_out = Error::new(
            ErrorKind::Unreadable,
            format_args!("{unreadable} messages could not be read, and are left out"),
        );
        return Ok(Some((
            [Ok(portable::end())].into_iter().chain((unreadable > 0).then_some(Err(left_out))).collect(),
            None,
        )));
    };
    let ctx = export.walk.queue.client.context()?;
    let (messages, unreadable) = ctx.patiently(|| info::read_whole(&*ctx.store, &slots)).await?;
    export.unreadable += unreadable;
    let line = |whole: info::Whole| {
        Ok(portable::message(whole.message, whole.state.as_str(), &whole.payload, whole.result.as_deref()))
    };
    Ok(Some((messages.into_iter().map(line).collect(), Some(export))))
}
