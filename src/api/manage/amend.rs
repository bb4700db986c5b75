//! Changing one message, named by its id.

use serde::Serialize;

use super::changes::{send, settled, take_space_for};
use crate::api::queue::{AsSeen, Queue};
use crate::base::env::time_from_ms;
use crate::base::{Error, ErrorKind, Result};
use crate::commit::{Rejection, WriteRequest};
use crate::context::Context;
use crate::lookup::{Located, locate};
use crate::maintenance::{Chore, DigestStatus, free_if_expired, without_lapsed};
use crate::message::transition::{self, Verdict};
use crate::message::{Change, LockRecord, MessageId, Pointer, State, Stored, fields, shorten};
use crate::schema::layout::Log;
use crate::schema::{Cancel, Digest, Name, Settings, codec};
use crate::store::{Attempt, Freshness, Op};

/// How many cancels of running messages may be pending at once. Each is a notice in the queue's control.
const MAX_CANCELS: usize = 256;

/// The outcome of changing a message by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Amended {
    /// The message was changed.
    Done,
    /// The message is in a state in which there was nothing to do.
    Unchanged,
    /// The queue has no message with that id.
    NotFound,
}

/// Each of these methods changes one message in one transaction. If a consumer has claimed the message, `cancel` stops it.
/// The other methods then fail with `Running`, or return `Unchanged` if they would have changed nothing anyway, as `retry`
/// and `unhold` do. All fail with `OutcomeUnknown` if the store did not answer in time. If the future is dropped, the change
/// may or may not be made.
impl<T> Queue<T> {
    /// Deletes a message in any state. Unless it had completed, its [children](crate::Publish::after) become dead.
    pub async fn delete(&self, id: MessageId) -> Result<Amended> {
        self.amend("delete", id, |message, _, _| Ok(Some(transition::delete(message)))).await
    }

    /// Makes a dead, retrying or scheduled message ready now. A dead message gets its attempts back and loses its expiry. A
    /// message in any other state, running included, is `Unchanged`.
    ///
    /// # Errors
    /// `Duplicate` if the message is dead and unique, and an equal message has been published since it died.
    pub async fn retry(&self, id: MessageId) -> Result<Amended> {
        self.amend("retry", id, |message, ctx, _| Ok(transition::retry(message, ctx.env.now_ms()))).await
    }

    /// Holds a ready, scheduled or retrying message until someone calls [`unhold`](Self::unhold). A waiting message is held
    /// when its wait ends.
    pub async fn hold(&self, id: MessageId) -> Result<Amended> {
        self.amend("hold", id, |message, ctx, _| Ok(transition::hold(message, ctx.env.now_ms()))).await
    }

    /// Ends the hold on a message. The message is ready at once, or scheduled if its due time is still to come.
    pub async fn unhold(&self, id: MessageId) -> Result<Amended> {
        self.amend("unhold", id, |message, ctx, _| Ok(transition::unhold(message, ctx.env.now_ms()))).await
    }

    /// Completes a message without running it. A dead message can be completed too.
    pub async fn complete(&self, id: MessageId) -> Result<Amended> {
        self.settle("complete", id, Verdict::Complete { result: None }).await
    }

    /// Spends one of a message's attempts, as if it had run and failed with `error`.
    pub async fn fail(&self, id: MessageId, error: &str) -> Result<Amended> {
        self.settle("fail", id, Verdict::Fail { error: error.to_owned(), backoff: None }).await
    }

    /// Makes a message dead and [cancelled](crate::MessageInfo::is_cancelled), with `reason` as its error.
    ///
    /// If the message is running, its handler is told within a second, and the message is dead once the handler has stopped
    /// or its consumer has died. After this returns `Done`, nothing that the handler does can complete the message or have
    /// it retried.
    pub async fn cancel(&self, id: MessageId, reason: &str) -> Result<Amended> {
        loop {
            match self.settle("cancel", id, Verdict::Cancel { reason: reason.to_owned() }).await {
                Err(error) if error.kind() == ErrorKind::Running => {}
                outcome => return outcome,
            }
            if self
                .ask_to_cancel(id, reason)
                .await
                .map_err(|error| error.during(format_args!("cannot cancel {id}")))?
                .is_committed()
            {
                return Ok(Amended::Done);
            }
        }
    }

    /// Adds a cancel notice for a running message to the queue's control. A conflict means that the message has stopped
    /// running, or that the control changed first.
    async fn ask_to_cancel(&self, id: MessageId, reason: &str) -> Result<Attempt> {
        let ctx = self.client.context()?;
        let Some((queue, control)) = self.stored_settings().await? else { return Ok(Attempt::Conflict) };
        let found = ctx.retry_transient(|| locate(&*ctx.store, queue, id)).await?.filter(|found| found.is_locked);
        let Some(found) = found else { return Ok(Attempt::Conflict) };
        let address = &found.message.address;
        if !self.is_as_seen(ctx, &found).await? {
            return Ok(Attempt::Conflict);
        } else if control.cancel_of(address.name()).is_some() {
            return Ok(Attempt::Committed);
        }
        let mut control = ctx.retry_transient(|| without_lapsed(&*ctx.store, queue, &control)).await?;
        control.notices.cancels.push(Cancel::new(address.bucket.place, address.name(), shorten(reason)));
        if control.notices.cancels.len() > MAX_CANCELS {
            let cause = format!("{MAX_CANCELS} cancels are waiting for their consumers; try again when some are done");
            return Err(Error::new(ErrorKind::Running, cause));
        }
        let mut ops = vec![control.update(queue), Op::exists(address.path.clone())];
        ops.extend(self.as_seen.map(|_| Op::exists(address.lock())));
        let request = WriteRequest::new(ops, Vec::new()).alone();
        match self.client.engine.owner().await?.amend(request).answer(ctx).await {
            Ok(_) => Ok(Attempt::Committed),
            Err(Rejection::Failed(error)) => Err(error),
            Err(_) => Ok(Attempt::Conflict),
        }
    }

    /// Whether the message meets the condition of [`as_seen`](Self::as_seen), if the handle has that condition.
    async fn is_as_seen(&self, ctx: &Context, Located { message, is_locked }: &Located) -> Result<bool> {
        let Some(AsSeen { state, at }) = self.as_seen else { return Ok(true) };
        let (mut entered_at_ms, lock) = (message.record.entered_at_ms(), message.address.lock());
        if *is_locked && let Some(node) = ctx.retry_transient(|| ctx.store.read(&lock, Freshness::Monotonic)).await? {
            entered_at_ms = codec::decode::<LockRecord>(&lock, &node)?.claimed_at_ms;
        }
        Ok(State::of(message.log(), *is_locked) == state && time_from_ms(entered_at_ms) <= at)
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

    /// The id of the message that has this title, for as long as the title makes that message unique.
    pub async fn id_of(&self, title: &str) -> Result<Option<MessageId>> {
        let (ctx, title) = (self.client.context()?, Name::new("title", title)?);
        let Some(queue) = self.find().await? else { return Ok(None) };
        let path = queue.digest(Digest::digest(title.as_str().as_bytes()));
        let Some(node) = ctx.retry_transient(|| ctx.store.read(&path, Freshness::Monotonic)).await? else {
            return Ok(None);
        };
        Pointer::decode(&path, &node).map(|(id, digest)| (!digest.has_expired(ctx.env.now_ms())).then_some(id))
    }

    async fn settle(&self, verb: &str, id: MessageId, verdict: Verdict) -> Result<Amended> {
        let settle = |message: &Stored, ctx: &Context, settings: &Settings| {
            let applies = match verdict {
                Verdict::Complete { .. } => message.log() != Log::Completed,
                // Failing a waiting message would lose its position in its wait list.
                Verdict::Fail { .. } if message.log() == Log::Waiting => false,
                _ => !message.has_ended(),
            };
            Ok(applies.then(|| settled(message, ctx, settings, verdict.clone())))
        };
        self.amend(verb, id, settle).await
    }

    /// Reads the message, plans a change with `plan`, and commits the change. Starts again whenever the message changes
    /// between the read and the write.
    async fn amend(
        &self,
        verb: &str,
        id: MessageId,
        plan: impl Fn(&Stored, &Context, &Settings) -> Result<Option<Change>>,
    ) -> Result<Amended> {
        let (ctx, chores) = (self.client.context()?, &self.client.engine.chores);
        let amend = async {
            while let Some((queue, control)) = self.stored_settings().await? {
                let Some(found) = ctx.retry_transient(|| locate(&*ctx.store, queue, id)).await? else { break };
                if !self.is_as_seen(ctx, &found).await? {
                    return Ok(Amended::Unchanged);
                }
                let Located { message, is_locked } = found;
                // A cancel notice with no lock means that the message was cancelled while it ran, and its consumer has died
                // or released it. That cancel is carried out first.
                let cancel = control.cancel_of(message.address.name()).filter(|_| !is_locked);
                let planned = match cancel {
                    Some(reason) => {
                        Some(settled(&message, ctx, &control.settings, Verdict::Cancel { reason: reason.to_owned() }))
                    }
                    None => plan(&message, ctx, &control.settings)?,
                };
                let Some(change) = planned.map(|change| change.under(&control)) else { return Ok(Amended::Unchanged) };
                if is_locked {
                    return Err(Error::new(
                        ErrorKind::Running,
                        "it is running; cancel it, or try again when its run has ended",
                    ));
                }
                take_space_for(ctx, [&change]).await?;
                let owner = self.client.engine.owner().await?;
                match send(&self.client.engine, &owner, &self.name, change).await {
                    Ok(_) if cancel.is_some() => chores.add(queue, Chore::ForgetCancels),
                    Ok(_) => return Ok(Amended::Done),
                    Err(rejection) => self.unless_final(&message, rejection).await?,
                }
            }
            Ok(Amended::NotFound)
        };
        amend.await.map_err(|error| error.during(format_args!("cannot {verb} {id}")))
    }

    /// Fails if planning the change to `message` again would meet the same rejection.
    async fn unless_final(&self, message: &Stored, rejection: Rejection) -> Result<()> {
        let engine = &self.client.engine;
        let ctx = &engine.ctx;
        match rejection {
            Rejection::Conflict { path, found: Some(node) } if Some(&path) == message.digest().as_ref() => {
                let (equal, digest) = Pointer::decode(&path, &node)?;
                match ctx.retry_transient(|| free_if_expired(engine.queue_ctx(message.queue()), equal, &digest)).await?
                {
                    DigestStatus::Held => Err(Error::new(
                        ErrorKind::Duplicate,
                        format!("an equal message, {equal}, has been published since"),
                    )),
                    DigestStatus::MayBeFree => Ok(()),
                }
            }
            // Another node that the change needs is missing. Either the message's bucket was removed along with the message,
            // or the tree is damaged.
            Rejection::Conflict { path, found: None } if path != message.address.path => {
                match ctx.retry_transient(|| ctx.store.read(&message.address.path, Freshness::Monotonic)).await? {
                    Some(_) => Err(codec::unreadable(&path, "it is missing")),
                    None => Ok(()),
                }
            }
            Rejection::Failed(error) => Err(error),
            _ => Ok(()),
        }
    }
}
