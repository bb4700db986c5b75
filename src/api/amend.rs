//! Changing one message, named by its id, that nobody is running.

use serde::Serialize;

use super::Queue;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::lookup::{Located, locate};
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{Change, MessageId, Pointer, Stored, fields};
use crate::name::Name;
use crate::owner::{Outcome, Rejection, Ticket};
use crate::settings::Settings;
use crate::store::Freshness;
use crate::token::Digest;

/// What came of changing a message by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Amended {
    /// It was changed.
    Done,
    /// It is in a state in which there was nothing to do.
    Unchanged,
    /// The queue has no message with that id.
    NotFound,
}

/// Each of these is one transaction. They fail with `Running` if a consumer has claimed the message, and with
/// `OutcomeUnknown` if the store did not answer in time. If the future is dropped, the change may or may not be made.
impl<T> Queue<T> {
    /// Deletes a message in any state.
    pub async fn delete(&self, id: MessageId) -> Result<Amended> {
        self.amend("delete", id, |message, _, _| Ok(Some(transition::delete(message)))).await
    }

    /// Makes a dead, retrying or scheduled message ready now. A dead one gets its attempts back.
    /// A message in any other state, running included, is `Unchanged`.
    ///
    /// # Errors
    /// `Duplicate` if it is dead and unique, and an equal has been published since.
    pub async fn retry(&self, id: MessageId) -> Result<Amended> {
        self.amend("retry", id, |message, ctx, _| Ok(transition::retry(message, ctx.env.now_ms()))).await
    }

    /// Holds a ready, scheduled or retrying message until someone lets it go.
    pub async fn hold(&self, id: MessageId) -> Result<Amended> {
        self.amend("hold", id, |message, _, _| Ok(transition::hold(message))).await
    }

    /// Lets a held message go. It is ready at once, or scheduled if it had a time that is still to come.
    pub async fn unhold(&self, id: MessageId) -> Result<Amended> {
        self.amend("unhold", id, |message, ctx, _| Ok(transition::unhold(message, ctx.env.now_ms()))).await
    }

    /// Completes a message without running it. A dead one can be completed too.
    pub async fn complete(&self, id: MessageId) -> Result<Amended> {
        self.settle("complete", id, Verdict::Complete { result: None }).await
    }

    /// Spends one of a message's attempts, as if it had run and failed with `error`.
    pub async fn fail(&self, id: MessageId, error: &str) -> Result<Amended> {
        self.settle("fail", id, Verdict::Fail { error: error.to_owned(), backoff: None }).await
    }

    /// Makes a message dead, with `reason` as its error.
    pub async fn cancel(&self, id: MessageId, reason: &str) -> Result<Amended> {
        self.settle("cancel", id, Verdict::Bury { reason: reason.to_owned() }).await
    }

    /// Merges the members of a JSON object into a message's fields, as [`Job::merge`](crate::Job::merge) does.
    pub async fn merge(&self, id: MessageId, fields: &impl Serialize) -> Result<Amended> {
        let fields = fields::to_object(fields)?;
        let merge = |message: &Stored, _: &Context, _: &Settings| {
            let merged = fields::merge(&message.record.fields, fields.clone())?;
            Ok((merged != message.record.fields).then(|| transition::merge(message, merged)))
        };
        self.amend("merge into", id, merge).await
    }

    /// The id of the message that has this title, for as long as the title makes it unique.
    pub async fn id_of(&self, title: &str) -> Result<Option<MessageId>> {
        let (ctx, title) = (self.client.context()?, Name::new("title", title)?);
        let Some(queue) = self.find().await? else { return Ok(None) };
        let path = queue.digest(Digest::digest(title.as_str().as_bytes()));
        let Some(node) = ctx.patiently(|| ctx.store.read(&path, Freshness::Monotonic)).await? else { return Ok(None) };
        Pointer::decode(&path, &node).map(|(id, digest)| (!digest.has_expired(ctx.env.now_ms())).then_some(id))
    }

    async fn settle(&self, verb: &str, id: MessageId, verdict: Verdict) -> Result<Amended> {
        let settle = |message: &Stored, ctx: &Context, settings: &Settings| {
            let applies =
                !message.log().has_ended() || message.log() == Log::Dead && matches!(verdict, Verdict::Complete { .. });
            let occasion = Occasion { env: &*ctx.env, settings, host: &ctx.host, run: None, fields: None };
            Ok(applies.then(|| transition::settle(message, Grip::None, verdict.clone(), occasion)))
        };
        self.amend(verb, id, settle).await
    }

    /// Plans again for as long as the message changes between being read and being written.
    async fn amend(
        &self,
        verb: &str,
        id: MessageId,
        plan: impl Fn(&Stored, &Context, &Settings) -> Result<Option<Change>>,
    ) -> Result<Amended> {
        let (ctx, trimmer) = (self.client.context()?, &self.client.engine.trimmer);
        let amend = async {
            while let Some((queue, settings, _)) = self.stored_settings().await? {
                let Some(Located { message, is_locked }) = ctx.patiently(|| locate(&*ctx.store, queue, id)).await?
                else {
                    break;
                };
                let Some(change) = plan(&message, ctx, &settings)? else { return Ok(Amended::Unchanged) };
                if is_locked {
                    return Err(Error::new(ErrorKind::Running, "it is running; try again when it is not"));
                }
                let is_kept = change.log() == Some(Log::Completed);
                make_room(ctx, [&change]).await?;
                let ticket = ctx.in_time(self.client.engine.presence.owner()).await??.amend(change);
                match outcome(ctx, ticket).await {
                    Ok(_) => {
                        trimmer.note(&message.slot.bucket);
                        is_kept.then(|| trimmer.note_completions(queue));
                        return Ok(Amended::Done);
                    }
                    Err(Rejection::Conflict { path, found: Some(node) })
                        if Some(&path) == message.digest().as_ref() =>
                    {
                        let cause =
                            format!("an equal message, {}, has been published since", Pointer::decode(&path, &node)?.0);
                        return Err(Error::new(ErrorKind::Duplicate, cause));
                    }
                    Err(Rejection::Conflict { path, found: None }) if path != message.slot.path => {
                        // Its bucket went with it, or was damaged.
                        if ctx.patiently(|| ctx.store.read(&message.slot.path, Freshness::Monotonic)).await?.is_some() {
                            return Err(crate::codec::unreadable(&path, "it is missing"));
                        }
                    }
                    Err(Rejection::Failed(error)) => return Err(error),
                    Err(_) => {}
                }
            }
            Ok(Amended::NotFound)
        };
        amend.await.map_err(|error| error.during(format_args!("cannot {verb} {id}")))
    }
}

/// In a store that is nearly full, only deletions go ahead.
pub(super) async fn make_room(ctx: &Context, changes: impl IntoIterator<Item = &Change>) -> Result<()> {
    let sizes: Vec<usize> = changes.into_iter().map(Change::stored_bytes).filter(|&bytes| bytes > 0).collect();
    if !sizes.is_empty() {
        ctx.patiently(|| ctx.room_to_claim.open(&*ctx.store)).await?;
        ctx.room_to_claim.spend(sizes.len(), sizes.iter().sum());
    }
    Ok(())
}

/// Waits for a lane's answer, up to the request timeout.
pub(super) async fn outcome(ctx: &Context, mut ticket: Ticket) -> Outcome {
    ctx.in_time(ticket.outcome()).await.unwrap_or_else(|timed_out| ticket.give_up(timed_out))
}
