//! Changing one message, named by its id.

use serde::Serialize;

use super::Queue;
use super::commit::{Effects, answer, make_room, settled};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::lookup::{Located, locate};
use crate::message::transition::{self, Verdict};
use crate::message::{Change, MessageId, Pointer, Stored, fields};
use crate::name::Name;
use crate::owner::Rejection;
use crate::rules::Cancel;
use crate::settings::Settings;
use crate::store::{Freshness, Op};
use crate::token::{Digest, Generation};
use crate::upkeep::{free_if_expired, without_lapsed};

/// Cancels of running messages that have yet to be carried out. Each is in the node of the settings.
const MAX_CANCELS: usize = 256;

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

/// Each of these is one transaction. If a consumer has claimed the message, `cancel` stops it, `retry` and `unhold` change
/// nothing, and the rest fail with `Running`. All fail with `OutcomeUnknown` if the store did not answer in time.
/// If the future is dropped, the change may or may not be made.
impl<T> Queue<T> {
    /// Deletes a message in any state. Unless it had completed, its [children](crate::Publish::after) become dead.
    pub async fn delete(&self, id: MessageId) -> Result<Amended> {
        self.amend("delete", id, |message, _, _| Ok(Some(transition::delete(message)))).await
    }

    /// Makes a dead, retrying or scheduled message ready now. A dead one gets its attempts back, and no longer expires.
    /// A message in any other state, running included, is `Unchanged`.
    ///
    /// # Errors
    /// `Duplicate` if it is dead and unique, and an equal has been published since.
    pub async fn retry(&self, id: MessageId) -> Result<Amended> {
        self.amend("retry", id, |message, ctx, _| Ok(transition::retry(message, ctx.env.now_ms()))).await
    }

    /// Holds a ready, scheduled or retrying message until someone lets it go. A waiting one is held when its wait ends.
    pub async fn hold(&self, id: MessageId) -> Result<Amended> {
        self.amend("hold", id, |message, ctx, _| Ok(transition::hold(message, ctx.env.now_ms()))).await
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

    /// Makes a message dead and [cancelled](crate::MessageInfo::is_cancelled), with `reason` as its error.
    ///
    /// If it is running, its handler is told within a second, and it is dead once that has stopped or its consumer has
    /// died. From when this gives `Done`, nothing that the handler does can complete it or have it retried.
    pub async fn cancel(&self, id: MessageId, reason: &str) -> Result<Amended> {
        loop {
            match self.settle("cancel", id, Verdict::Cancel { reason: reason.to_owned() }).await {
                Err(error) if error.kind() == ErrorKind::Running => {}
                outcome => return outcome,
            }
            if self.ask_to_cancel(id, reason).await.map_err(|error| error.during(format_args!("cannot cancel {id}")))? {
                return Ok(Amended::Done);
            }
        }
    }

    /// `false` if the message is no longer running, or the rules changed first.
    async fn ask_to_cancel(&self, id: MessageId, reason: &str) -> Result<bool> {
        let ctx = self.client.context()?;
        let Some((queue, rules)) = self.stored_settings().await? else { return Ok(false) };
        let found = ctx.patiently(|| locate(&*ctx.store, queue, id)).await?.filter(|found| found.is_locked);
        let Some(slot) = found.map(|found| found.message.slot) else { return Ok(false) };
        if rules.cancel_of(slot.name()).is_some() {
            return Ok(true);
        }
        let mut rules = ctx.patiently(|| without_lapsed(&*ctx.store, queue, &rules)).await?;
        let (place, name) = (slot.bucket.place.to_string(), slot.name().to_owned());
        rules.notices.cancels.push(Cancel { place, name, reason: transition::shorten(reason) });
        if rules.notices.cancels.len() > MAX_CANCELS {
            let cause = format!("{MAX_CANCELS} cancels are waiting for their consumers; try again when some are done");
            return Err(Error::new(ErrorKind::Running, cause));
        }
        let change = Change {
            ops: vec![rules.update(queue), Op::exists(slot.path)],
            goes_alone: true,
            ..Change::new(Generation::NONE)
        };
        match answer(ctx, self.client.engine.owner().await?.amend(change)).await {
            Err(Rejection::Failed(error)) => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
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
            let applies = match verdict {
                Verdict::Complete { .. } => message.log() != Log::Completed,
                // Failing it would lose its place in its line.
                Verdict::Fail { .. } if message.log() == Log::Waiting => false,
                _ => !message.has_ended(),
            };
            Ok(applies.then(|| settled(message, ctx, settings, verdict.clone())))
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
            while let Some((queue, rules)) = self.stored_settings().await? {
                let Some(Located { message, is_locked }) = ctx.patiently(|| locate(&*ctx.store, queue, id)).await?
                else {
                    break;
                };
                // It was cancelled while it ran, and its consumer has died or let it go.
                let cancel = rules.cancel_of(message.slot.name()).filter(|_| !is_locked);
                let planned = match cancel {
                    Some(reason) => {
                        Some(settled(&message, ctx, &rules.settings, Verdict::Cancel { reason: reason.to_owned() }))
                    }
                    None => plan(&message, ctx, &rules.settings)?,
                };
                let Some(change) = planned.map(|change| change.under(&rules)) else { return Ok(Amended::Unchanged) };
                if is_locked {
                    return Err(Error::new(ErrorKind::Running, "it is running; try again when it is not"));
                }
                let effects = Effects::of(&change);
                make_room(ctx, [&change]).await?;
                let ticket = self.client.engine.owner().await?.amend(change);
                match answer(ctx, ticket).await {
                    Ok(_) => {
                        effects.record(&self.client.engine, &self.name, &message);
                        match cancel {
                            Some(_) => trimmer.note_cancels(queue),
                            None => return Ok(Amended::Done),
                        }
                    }
                    Err(Rejection::Conflict { path, found: Some(node) })
                        if Some(&path) == message.digest().as_ref() =>
                    {
                        let (equal, digest) = Pointer::decode(&path, &node)?;
                        if !ctx.patiently(|| free_if_expired(self.client.engine.helper(queue), equal, &digest)).await? {
                            let cause = format!("an equal message, {equal}, has been published since");
                            return Err(Error::new(ErrorKind::Duplicate, cause));
                        }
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
