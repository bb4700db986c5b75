//! Changing all the messages that a listing would show.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{join_all, ready};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::clear_under_alarm::{self, is_alarmed};
use super::commit::{Effects, answer, make_room, settled};
use super::list::Filters;
use super::walk::Walk;
use super::{List, Queue, State, reading};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::lookup::read_messages;
use crate::message::transition::Verdict;
use crate::message::{Change, MessageId, Pointer, Slot, Stored, transition};
use crate::owner::Rejection;
use crate::rules::Rules;
use crate::settings::Settings;
use crate::upkeep::free_if_expired;

const DELETED: &str = "deleted";

type Plan = Arc<dyn Fn(&Stored, &Context, &Settings) -> Option<Change> + Send + Sync>;

/// These take only the [kinds](Self::only_kinds) of the handle. If the future is dropped or fails, some have been changed.
impl<T> Queue<T> {
    /// Deletes the messages in `state`, and says how many.
    ///
    /// # Errors
    /// `InvalidArgument` for [`State::Running`].
    pub async fn clear(&self, state: State) -> Result<u64> {
        count(self.list().state(state).delete()).await
    }

    /// Deletes the messages in every state but running, and says how many. The queue and its settings stay.
    pub async fn clear_all(&self) -> Result<u64> {
        count(self.list().delete()).await
    }

    /// [Retries](Self::retry) every dead message, and says how many. One whose equal has been published since stays
    /// dead.
    pub async fn retry_dead(&self) -> Result<u64> {
        count(self.list().state(State::Dead).retry()).await
    }

    /// Lets every key that a dead message blocks move on, whatever its kind.
    pub(super) async fn free_keys(&self) -> Result<u64> {
        let all = self.client.raw_queue(self.name())?.list();
        count(all.change_all("freed", &[State::Dead], |message, _, _| transition::free_key(message))).await
    }
}

async fn count(changed: BoxStream<'_, Result<MessageId>>) -> Result<u64> {
    changed.try_fold(0, |count, _| ready(Ok(count + 1))).await
}

/// These give the id of each message that they have changed, and work a piece at a time as the stream is read. A message
/// that is claimed or moved first is left alone, and they end however many more come meanwhile.
impl List {
    /// Deletes the messages, but for those that are running.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for [`State::Running`].
    pub fn delete(self) -> BoxStream<'static, Result<MessageId>> {
        // Those that become ready by themselves go before the ready ones.
        let states = [
            State::Waiting,
            State::Scheduled,
            State::Retrying,
            State::Held,
            State::Ready,
            State::Dead,
            State::Completed,
        ];
        self.change_all(DELETED, &states, |message, _, _| Some(transition::delete(message)))
    }

    /// [Retries](Queue::retry) those that are dead, retrying or scheduled.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for another state.
    pub fn retry(self) -> BoxStream<'static, Result<MessageId>> {
        self.change_all("retried", &[State::Dead, State::Retrying, State::Scheduled], |message, ctx, _| {
            transition::retry(message, ctx.env.now_ms())
        })
    }

    /// [Holds](Queue::hold) those that are waiting, scheduled, retrying or ready.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for another state.
    pub fn hold(self) -> BoxStream<'static, Result<MessageId>> {
        let states = [State::Waiting, State::Scheduled, State::Retrying, State::Ready];
        self.change_all("held", &states, |message, ctx, _| transition::hold(message, ctx.env.now_ms()))
    }

    /// [Lets go](Queue::unhold) of those that are held, or will be when their wait ends.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for another state.
    pub fn unhold(self) -> BoxStream<'static, Result<MessageId>> {
        self.change_all("let go", &[State::Waiting, State::Held], |message, ctx, _| {
            transition::unhold(message, ctx.env.now_ms())
        })
    }

    /// [Cancels](Queue::cancel) those that have not ended. It takes running ones only if the query asks for nothing else.
    ///
    /// # Errors
    /// `InvalidArgument` if the query asks for a state in which they have ended, or for running and another.
    pub fn cancel(self, reason: &str) -> BoxStream<'static, Result<MessageId>> {
        let reason = reason.to_owned();
        if self.states == [State::Running] {
            let client = self.client.clone();
            let cancel = move |info: super::MessageInfo| {
                let (queue, reason) = (client.raw_queue(&info.queue), reason.clone());
                async move { Ok((queue?.cancel(info.id, &reason).await? == super::Amended::Done).then_some(info.id)) }
            };
            return self.stream().try_filter_map(cancel).boxed();
        }
        let states = [State::Waiting, State::Scheduled, State::Retrying, State::Held, State::Ready];
        self.change_all("cancelled along with others", &states, move |message, ctx, settings| {
            (!message.has_ended()).then(|| settled(message, ctx, settings, Verdict::Cancel { reason: reason.clone() }))
        })
    }

    fn change_all(
        self,
        verb: &str,
        possible: &[State],
        plan: impl Fn(&Stored, &Context, &Settings) -> Option<Change> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<MessageId>> {
        if let Some(state) = self.states.iter().find(|state| !possible.contains(state)) {
            return stream::iter([Err(Error::invalid(format_args!("{state} messages cannot be {verb}")))]).boxed();
        }
        let states: Vec<State> =
            possible.iter().copied().filter(|state| self.states.is_empty() || self.states.contains(state)).collect();
        let (filters, plan): (_, Plan) = (self.filters.clone(), Arc::new(plan));
        let deletes = verb == DELETED;
        let sweeps = self.queues().map_ok(move |queue| {
            let sweeps = states.iter().map(|&state| Sweep {
                walk: Walk::new(queue.clone(), vec![state]),
                filters: filters.clone(),
                plan: plan.clone(),
                deletes,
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
    plan: Plan,
    deletes: bool,
}

impl Sweep {
    async fn step(mut self) -> Result<Option<(Vec<Result<MessageId>>, Self)>> {
        let Some(piece) = self.walk.next_piece().await? else { return Ok(None) };
        let queue = &self.walk.queue;
        let (ctx, engine) = (queue.client.context()?, &queue.client.engine);
        let mut slots: Vec<Slot> = piece.iter().map(|(slot, _)| slot.clone()).collect();
        if !self.filters.go_by_headers() {
            let found = ctx.patiently(|| reading::read(&*ctx.store, &queue.name, &piece)).await?;
            let passes: BTreeMap<_, _> = found.iter().map(|info| (info.id.uid, self.filters.pass(info))).collect();
            slots.retain(|slot| passes.get(&slot.label.uid) == Some(&true));
        }
        let (mut changed, mut failure) = (Vec::new(), None);
        while !slots.is_empty() && failure.is_none() {
            let mut messages = ctx.patiently(|| read_messages(&*ctx.store, &slots)).await?;
            messages.retain(|message| {
                queue.kinds.take(message.record.kind.as_deref()) && self.filters.pass_stored(message)
            });
            let Some(rules) = ctx.patiently(|| Rules::read(&*ctx.store, slots[0].bucket.queue)).await? else { break };
            let planned = messages
                .iter()
                .filter_map(|message| Some((message, (self.plan)(message, ctx, &rules.settings)?.under(&rules))));
            // One that was cancelled as it ran must not be moved anywhere but to the dead.
            let planned = planned.filter(|(message, change)| {
                rules.cancel_of(message.slot.name()).is_none() || change.log().is_none_or(|log| log.has_ended())
            });
            let (sent, changes): (Vec<&Stored>, Vec<Change>) = planned.unzip();
            if self.deletes && is_alarmed(ctx).await? {
                let deleted = clear_under_alarm::delete(engine, &sent, changes).await?;
                changed.extend(deleted.into_iter().map(Ok));
                break;
            }
            make_room(ctx, &changes).await?;
            let owner = engine.owner().await?;
            let effects = Vec::from_iter(changes.iter().map(Effects::of));
            let outcomes: Vec<_> = changes.into_iter().map(|change| answer(ctx, owner.amend(change))).collect();
            slots.clear();
            for ((message, effects), outcome) in sent.into_iter().zip(effects).zip(join_all(outcomes).await) {
                match outcome {
                    Ok(_) => {
                        effects.record(engine, &queue.name, message);
                        changed.push(Ok(message.id()));
                    }
                    Err(Rejection::Fenced | Rejection::Outdated) => slots.push(message.slot.clone()),
                    // It may have committed all the same.
                    Err(Rejection::Failed(error)) => {
                        effects.tidy_up(engine, message);
                        failure = Some(error);
                    }
                    // A retry has found its title taken, perhaps by a message that has expired.
                    Err(Rejection::Conflict { path, found: Some(node) })
                        if Some(&path) == message.digest().as_ref() =>
                    {
                        if let Ok((equal, digest)) = Pointer::decode(&path, &node)
                            && ctx.patiently(|| free_if_expired(engine.helper(message.queue()), equal, &digest)).await?
                        {
                            slots.push(message.slot.clone());
                        }
                    }
                    // It was claimed, moved or removed first.
                    Err(Rejection::Conflict { .. } | Rejection::QueueGone) => {}
                }
            }
        }
        changed.extend(failure.map(Err));
        Ok(Some((changed, self)))
    }
}
