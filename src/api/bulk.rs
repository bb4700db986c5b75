//! Changing all the messages in a state.

use futures::future::join_all;

use super::amend::{make_room, outcome};
use super::walk::Walk;
use super::{Queue, State};
use crate::error::{Error, Result};
use crate::lookup::read_messages;
use crate::message::{Change, Slot, Stored, transition};
use crate::owner::Rejection;

/// These go through the messages a piece at a time, and take only the [kinds](Self::only_kinds) of the handle.
/// If the future is dropped or fails, some have been changed.
impl<T> Queue<T> {
    /// Deletes the messages in `state`, and says how many.
    ///
    /// # Errors
    /// `InvalidArgument` for [`State::Running`].
    pub async fn clear(&self, state: State) -> Result<u64> {
        if state == State::Running {
            return Err(Error::invalid("running messages cannot be cleared; pause the queue and let them finish"));
        }
        self.change_all(state, |message| Some(transition::delete(message))).await
    }

    /// Deletes the messages in every state but running, and says how many. The queue and its settings stay.
    pub async fn clear_all(&self) -> Result<u64> {
        let mut cleared = 0;
        // Those that become ready by themselves go before the ready ones.
        for state in [State::Scheduled, State::Retrying, State::Held, State::Ready, State::Dead, State::Completed] {
            cleared += self.clear(state).await?;
        }
        Ok(cleared)
    }

    /// [Retries](Self::retry) every dead message, and says how many. One whose equal has been published since stays
    /// dead.
    pub async fn retry_dead(&self) -> Result<u64> {
        let env = &self.client.context()?.env;
        self.change_all(State::Dead, |message| transition::retry(message, env.now_ms())).await
    }

    async fn change_all(&self, state: State, plan: impl Fn(&Stored) -> Option<Change>) -> Result<u64> {
        let (ctx, engine) = (self.client.context()?, &self.client.engine);
        // No more than there are now, or this could chase for ever those that enter the state meanwhile.
        let mut left = self.stats().await?.count(state);
        let (mut walk, mut changed) = (Walk::new(self.untyped(), Some(state)), 0);
        while left > 0 {
            let Some(piece) = walk.next_piece().await? else { break };
            let mut slots: Vec<Slot> =
                piece.into_iter().map(|(slot, _)| slot).take(usize::try_from(left).unwrap_or(usize::MAX)).collect();
            left -= slots.len() as u64;
            while !slots.is_empty() {
                let mut messages = ctx.patiently(|| read_messages(&*ctx.store, &slots)).await?;
                messages.retain(|message| self.takes_kind(message.record.kind.as_deref()));
                let (sent, changes): (Vec<&Stored>, Vec<Change>) =
                    messages.iter().filter_map(|message| Some((message, plan(message)?))).unzip();
                make_room(ctx, &changes).await?;
                let owner = ctx.in_time(engine.presence.owner()).await??;
                let outcomes: Vec<_> = changes.into_iter().map(|change| outcome(ctx, owner.amend(change))).collect();
                slots.clear();
                for (message, outcome) in sent.into_iter().zip(join_all(outcomes).await) {
                    match outcome {
                        Ok(_) => changed += 1,
                        Err(Rejection::Fenced) => slots.push(message.slot.clone()),
                        Err(Rejection::Failed(error)) => {
                            return Err(error.during(format_args!("stopped after {changed} messages")));
                        }
                        // It was claimed, moved or removed first.
                        Err(Rejection::Conflict { .. } | Rejection::QueueGone | Rejection::Outdated) => {}
                    }
                    engine.trimmer.note(&message.slot.bucket);
                }
            }
        }
        Ok(changed)
    }
}
