//! Deleting one message.

use std::sync::Arc;

use super::Queue;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{MessageId, Pointer, Slot, Stored, transition};
use crate::name::Name;
use crate::owner::Rejection;
use crate::store::Freshness;
use crate::token::Generation;

impl<T> Queue<T> {
    /// Deletes a message, and says whether there was one with that id. If the future is dropped, it may or may not
    /// be deleted.
    ///
    /// # Errors
    /// `Running` if a consumer has claimed it. `OutcomeUnknown` if the store did not answer in time.
    pub async fn delete(&self, id: MessageId) -> Result<bool> {
        let Some(queue) = self.find().await? else { return Ok(false) };
        self.delete_from(queue, id).await.map_err(|error| error.during(format_args!("cannot delete {id}")))
    }

    /// Deletes the message that has this title, and gives its id. Otherwise like [`delete`](Self::delete).
    pub async fn delete_by_title(&self, title: &str) -> Result<Option<MessageId>> {
        let (ctx, title) = (self.client.context()?, Name::new("title", title)?);
        let Some(queue) = self.find().await? else { return Ok(None) };
        let path = queue.title(title.as_str());
        let Some(node) = ctx.patiently(|| ctx.store.read(&path, Freshness::Monotonic)).await? else { return Ok(None) };
        let id = Pointer::follow(&path, &node)?;
        Ok(self.delete(id).await?.then_some(id))
    }

    async fn delete_from(&self, queue: Generation, id: MessageId) -> Result<bool> {
        let (ctx, engine) = (self.client.context()?, &self.client.engine);
        loop {
            let Some(message) = ctx.patiently(|| locate(ctx, queue, id)).await? else { return Ok(false) };
            let mut ticket = ctx.in_time(engine.presence.owner()).await??.amend(transition::delete(&message));
            match ctx.in_time(ticket.outcome()).await.unwrap_or_else(|timed_out| ticket.give_up(timed_out)) {
                Ok(_) => {
                    engine.trimmer.note(&message.slot.bucket);
                    return Ok(true);
                }
                Err(Rejection::Conflict { path, found: Some(_) }) if path == message.slot.lock() => {
                    return Err(Error::new(ErrorKind::Running, "it is running; try again when it is not"));
                }
                Err(Rejection::Conflict { path, found: None }) if path != message.slot.path => return Ok(false),
                Err(Rejection::Conflict { .. } | Rejection::Fenced) => engine.ensure_open()?,
                Err(Rejection::QueueGone) => return Ok(false),
                Err(Rejection::Failed(error)) => return Err(error),
            }
        }
    }
}

/// Lists the one bucket that the id names.
async fn locate(ctx: &Context, queue: Generation, id: MessageId) -> Result<Option<Stored>> {
    let bucket = Arc::new(queue.bucket(id.origin));
    let (listing, uid) = (ctx.store.list(&bucket.messages, Freshness::Monotonic).await?, id.uid.to_string());
    let slot =
        listing.iter().filter(|child| child.name.starts_with(&uid)).find_map(|child| Slot::new(&bucket, &child.name));
    let Some(slot) = slot else { return Ok(None) };
    let node = ctx.store.read(&slot.path, Freshness::Monotonic).await?;
    node.map(|node| Stored::decode(slot, &node)).transpose()
}

/// A write that was repeated until time ran out may have landed on any of the tries.
pub(super) fn in_doubt(error: Error) -> Error {
    match error.is_transient() {
        true => Error::new(ErrorKind::OutcomeUnknown, format_args!("it may or may not have happened: {error}")),
        false => error,
    }
}
