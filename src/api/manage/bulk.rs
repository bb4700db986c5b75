//! Changing all the messages that a listing would show.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::{join_all, ready};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::changes::{send, settled, take_space_for};
use crate::api::clear_under_alarm::{self, is_alarmed};
use crate::api::inspect::{Filters, List, Walk, reading};
use crate::api::queue::Queue;
use crate::base::{Error, Result};
use crate::commit::Rejection;
use crate::context::Context;
use crate::lookup::read_messages;
use crate::maintenance::{DigestStatus, free_if_expired};
use crate::message::transition::{self, Verdict};
use crate::message::{Address, Change, MessageId, Pointer, State, Stored};
use crate::schema::layout::Log;
use crate::schema::{QueueControl, Settings};

#[derive(Clone, Copy, PartialEq)]
enum BulkAction {
    Delete,
    Retry,
    Hold,
    Unhold,
    Cancel,
    FreeKey,
}

impl BulkAction {
    /// The error for a query that asks for a state to which the action does not apply.
    fn refusal(self, state: State) -> Error {
        let outcome = match self {
            Self::Delete => "deleted",
            Self::Retry => "retried",
            Self::Hold => "held",
            Self::Unhold => "taken off hold",
            Self::Cancel if state == State::Running => "cancelled together with messages in other states",
            Self::Cancel => "cancelled",
            Self::FreeKey => "made to unblock their keys",
        };
        Error::invalid(format_args!("{state} messages cannot be {outcome}"))
    }
}

type PlanChange = Arc<dyn Fn(&Stored, &Context, &Settings) -> Option<Change> + Send + Sync>;

/// These methods change only messages of the handle's [kinds](Self::only_kinds). If the future is dropped or fails, some
/// messages may have been changed already.
impl<T> Queue<T> {
    /// Deletes the messages in `state`, and returns how many were deleted.
    ///
    /// # Errors
    /// `InvalidArgument` for [`State::Running`].
    pub async fn clear(&self, state: State) -> Result<u64> {
        count(self.list().state(state).delete()).await
    }

    /// Deletes all messages that are not running, and returns how many were deleted. The queue and its settings stay.
    pub async fn clear_all(&self) -> Result<u64> {
        count(self.list().delete()).await
    }

    /// [Retries](Self::retry) every dead message, and returns how many were retried. A unique message stays dead if an equal
    /// message has been published since it died.
    pub async fn retry_dead(&self) -> Result<u64> {
        count(self.list().state(State::Dead).retry()).await
    }

    /// Unblocks every key that a dead message blocks, whatever the message's kind.
    pub(super) async fn free_keys(&self) -> Result<u64> {
        let all = self.client.raw_queue(self.name())?.list();
        count(all.change_all(BulkAction::FreeKey, &[State::Dead], |message, _, _| transition::free_key(message))).await
    }
}

async fn count(changed: BoxStream<'_, Result<MessageId>>) -> Result<u64> {
    changed.try_fold(0, |count, _| ready(Ok(count + 1))).await
}

/// These methods change the listed messages in batches, as the returned stream is read. The stream gives the id of each
/// message that was changed. A message that is claimed or moved first is left alone. The stream ends even if new messages
/// keep arriving.
impl List {
    /// Deletes the listed messages, except those that are running.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for [`State::Running`].
    pub fn delete(self) -> BoxStream<'static, Result<MessageId>> {
        // States whose messages become ready by themselves are cleared before `Ready`, so that no message slips past.
        let states = [
            State::Waiting,
            State::Scheduled,
            State::Retrying,
            State::Held,
            State::Ready,
            State::Dead,
            State::Completed,
        ];
        self.change_all(BulkAction::Delete, &states, |message, _, _| Some(transition::delete(message)))
    }

    /// [Retries](Queue::retry) the listed messages that are dead, retrying or scheduled.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for another state.
    pub fn retry(self) -> BoxStream<'static, Result<MessageId>> {
        self.change_all(BulkAction::Retry, &[State::Dead, State::Retrying, State::Scheduled], |message, ctx, _| {
            transition::retry(message, ctx.env.now_ms())
        })
    }

    /// [Holds](Queue::hold) the listed messages that are waiting, scheduled, retrying or ready.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for another state.
    pub fn hold(self) -> BoxStream<'static, Result<MessageId>> {
        let states = [State::Waiting, State::Scheduled, State::Retrying, State::Ready];
        self.change_all(BulkAction::Hold, &states, |message, ctx, _| transition::hold(message, ctx.env.now_ms()))
    }

    /// [Ends the hold](Queue::unhold) on the listed messages that are held, or that will be held when their wait ends.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for another state.
    pub fn unhold(self) -> BoxStream<'static, Result<MessageId>> {
        self.change_all(BulkAction::Unhold, &[State::Waiting, State::Held], |message, ctx, _| {
            transition::unhold(message, ctx.env.now_ms())
        })
    }

    /// [Cancels](Queue::cancel) the listed messages that have not ended. Running messages are cancelled only if the query
    /// asks for [`State::Running`] and no other state.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for dead or completed messages, or for running messages and another state.
    pub fn cancel(self, reason: &str) -> BoxStream<'static, Result<MessageId>> {
        let reason = reason.to_owned();
        if self.states == [State::Running] {
            let client = self.client.clone();
            let cancel = move |info: crate::api::inspect::MessageInfo| {
                let (queue, reason) = (client.raw_queue(&info.queue), reason.clone());
                async move { Ok((queue?.cancel(info.id, &reason).await? == super::amend::Amended::Done).then_some(info.id)) }
            };
            return self.stream().try_filter_map(cancel).boxed();
        }
        let states = [State::Waiting, State::Scheduled, State::Retrying, State::Held, State::Ready];
        self.change_all(BulkAction::Cancel, &states, move |message, ctx, settings| {
            (!message.has_ended()).then(|| settled(message, ctx, settings, Verdict::Cancel { reason: reason.clone() }))
        })
    }

    fn change_all(
        self,
        action: BulkAction,
        possible: &[State],
        plan: impl Fn(&Stored, &Context, &Settings) -> Option<Change> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<MessageId>> {
        if let Some(state) = self.states.iter().find(|state| !possible.contains(state)) {
            return stream::iter([Err(action.refusal(*state))]).boxed();
        }
        let states: Vec<State> =
            possible.iter().copied().filter(|state| self.states.is_empty() || self.states.contains(state)).collect();
        let (filters, plan): (_, PlanChange) = (self.filters.clone(), Arc::new(plan));

        let sweeps = self.queues().map_ok(move |queue| {
            let sweeps = states.iter().map(|&state| Sweep {
                walk: Walk::new(queue.clone(), vec![state]),
                filters: filters.clone(),
                plan: plan.clone(),
                action,
            });
            stream::iter(Vec::from_iter(sweeps)).flat_map(|sweep| stream::try_unfold(sweep, Sweep::step))
        });
        sweeps.try_flatten().map_ok(stream::iter).try_flatten().boxed()
    }
}

/// One pass over one state of one queue.
struct Sweep {
    walk: Walk,
    filters: Filters,
    plan: PlanChange,
    action: BulkAction,
}

impl Sweep {
    async fn step(mut self) -> Result<Option<(Vec<Result<MessageId>>, Self)>> {
        let Some(piece) = self.walk.next_piece().await? else { return Ok(None) };
        let (mut addresses, mut changed) = (self.passing_filters(&piece).await?, Changed::default());
        while !addresses.is_empty() && changed.failure.is_none() {
            addresses = self.change_once(&addresses, &mut changed).await?;
        }
        Ok(Some((changed.ids.into_iter().map(Ok).chain(changed.failure.map(Err)).collect(), self)))
    }

    /// Applies the filters that need more of a message than its own node.
    async fn passing_filters(&self, piece: &[(Address, State)]) -> Result<Vec<Address>> {
        let (queue, mut addresses) =
            (&self.walk.queue, Vec::from_iter(piece.iter().map(|(address, _)| address.clone())));
        if !self.filters.go_by_headers() {
            let ctx = queue.client.context()?;
            let found = ctx.retry_transient(|| reading::read(&*ctx.store, &queue.name, piece)).await?;
            let passing =
                BTreeSet::from_iter(found.iter().filter(|info| self.filters.pass(info)).map(|info| info.id.uid));
            addresses.retain(|address| passing.contains(&address.label.uid));
        }
        Ok(addresses)
    }

    /// Reads the messages and changes them. Returns the addresses of the messages that are worth another attempt.
    async fn change_once(&self, addresses: &[Address], changed: &mut Changed) -> Result<Vec<Address>> {
        let queue = &self.walk.queue;
        let (ctx, engine) = (queue.client.context()?, &queue.client.engine);
        let mut messages = ctx.retry_transient(|| read_messages(&*ctx.store, addresses)).await?;
        messages
            .retain(|message| queue.kinds.take(message.record.kind.as_deref()) && self.filters.pass_stored(message));
        let Some(control) = ctx.retry_transient(|| QueueControl::read(&*ctx.store, addresses[0].bucket.queue)).await?
        else {
            return Ok(Vec::new());
        };
        let (sent, changes): (Vec<&Stored>, Vec<Change>) =
            messages.iter().filter_map(|message| Some((message, self.plan_for(message, ctx, &control)?))).unzip();
        if self.action == BulkAction::Delete && is_alarmed(ctx).await? {
            changed.ids.extend(clear_under_alarm::delete(engine, &sent, changes).await?);
            return Ok(Vec::new());
        }
        take_space_for(ctx, &changes).await?;
        let (owner, mut again) = (engine.owner().await?, Vec::new());
        let outcomes = Vec::from_iter(changes.into_iter().map(|change| send(engine, &owner, &queue.name, change)));
        for (message, outcome) in sent.into_iter().zip(join_all(outcomes).await) {
            match outcome {
                Ok(_) => changed.ids.push(message.id()),
                Err(Rejection::Fenced | Rejection::Outdated) => again.push(message.address.clone()),
                Err(Rejection::Failed(error)) => changed.failure = Some(error),
                // A retry has found its title taken, perhaps by a message that has expired.
                Err(Rejection::Conflict { path, found: Some(node) }) if Some(&path) == message.digest().as_ref() => {
                    let Ok((equal, digest)) = Pointer::decode(&path, &node) else { continue };
                    let status = ctx
                        .retry_transient(|| free_if_expired(engine.queue_ctx(message.queue()), equal, &digest))
                        .await?;
                    again.extend((status == DigestStatus::MayBeFree).then(|| message.address.clone()));
                }
                // The message was claimed, moved or removed first.
                Err(Rejection::Conflict { .. } | Rejection::QueueGone) => {}
            }
        }
        Ok(again)
    }

    fn plan_for(&self, message: &Stored, ctx: &Context, control: &QueueControl) -> Option<Change> {
        let change = (self.plan)(message, ctx, &control.settings)?.under(control);
        // A message that was cancelled while it ran may be deleted or ended, but must not be moved to where it could run.
        let is_cancelled = control.cancel_of(message.address.name()).is_some();
        (!is_cancelled || change.log().is_none_or(Log::has_ended)).then_some(change)
    }
}

/// The outcome of changing one piece of a sweep.
#[derive(Default)]
struct Changed {
    ids: Vec<MessageId>,
    failure: Option<Error>,
}
