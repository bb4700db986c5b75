//! What the verbs that change stored messages share.

use crate::context::Context;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::Log;
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{Change, Stored};
use crate::name::Name;
use crate::owner::{Outcome, Ticket};
use crate::settings::Settings;

pub(super) fn settled(message: &Stored, ctx: &Context, settings: &Settings, verdict: Verdict) -> Change {
    let occasion =
        Occasion { env: &*ctx.env, settings, host: &ctx.host, run: None, fields: None, is_over_budget: false };
    transition::settle(message, Grip::None, verdict, occasion)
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
pub(super) async fn answer(ctx: &Context, mut ticket: Ticket) -> Outcome {
    ctx.in_time(ticket.outcome()).await.unwrap_or_else(|timed_out| ticket.give_up(timed_out))
}

/// What is left to do once a change to one message has committed.
pub(super) struct Effects {
    goes_to: Option<Log>,
    completes: bool,
    stirs_waiting: bool,
    leaves_tombstone: bool,
}

impl Effects {
    pub(super) fn of(change: &Change) -> Self {
        Self {
            goes_to: change.log(),
            completes: change.tally.completed > 0,
            stirs_waiting: change.stirs_waiting(),
            leaves_tombstone: change.tombstone.is_some(),
        }
    }

    pub(super) fn record(&self, engine: &Engine, queue: &Name, message: &Stored) {
        let meters = engine.ctx.meters.of(queue);
        meters.dead.increment((self.goes_to == Some(Log::Dead)).into());
        meters.completed.increment(self.completes.into());
        self.tidy_up(engine, message);
    }

    /// Harmless if the change has not committed.
    pub(super) fn tidy_up(&self, engine: &Engine, message: &Stored) {
        engine.trimmer.note(&message.slot.bucket);
        if self.goes_to == Some(Log::Completed) {
            engine.trimmer.note_completions(message.queue());
        }
        if self.leaves_tombstone {
            engine.trimmer.note_tombstones(message.queue());
        }
        if self.stirs_waiting {
            engine.trimmer.note_waiting(message.queue());
        }
    }
}
