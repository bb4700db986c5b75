//! What a message needs before it goes to the lane: room, an owner, and a decision about its equals.

use tokio::time::Instant;

use super::{Entry, Flight, Open, Task};
use crate::api::equals::{Contest, contest};
use crate::api::vetting::{needs_vetting, vet};
use crate::api::{Receipt, catalog};
use crate::audit::reseal;
use crate::error::{Error, Result};
use crate::message::Draft;
use crate::message::transition::{self, Supersedes};
use crate::name::Name;
use crate::token::Generation;
use crate::upkeep::Helper;
use crate::upkeep::room::{Measured, Need, Room};

/// The rooms are only a cache, which must not grow with the number of queues ever used.
const MAX_ROOMS: usize = 4096;

enum Prepared {
    /// With the room that it takes, and the digest that it takes over.
    Ready(Need, Option<Box<Supersedes>>),
    /// It is a duplicate, or is refused.
    Decided,
    /// For the messages that are in flight.
    MustWait,
    TryAgain,
}

impl Task {
    /// Sends in order, until one has to wait for those in flight. Safe to cancel.
    pub(super) async fn send_unsent(&mut self) {
        let now = Instant::now();
        while let Some(entry) = self.window.get(self.sent) {
            if let Entry::Open(Open { call, .. }) = entry {
                let call = call.clone();
                let sent = match call.failure.get() {
                    Some(error) => Err(error.clone()),
                    None => self.send(&call.queue, now).await,
                };
                match sent {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(error) => self.settle(self.sent, Err(call.failure.get_or_init(|| error).clone())),
                }
            }
            self.sent += 1;
        }
    }

    /// Sends the first unsent entry, or finds it a duplicate. `false` if it has to wait for those in flight.
    async fn send(&mut self, name: &Name, now: Instant) -> Result<bool> {
        let Entry::Open(open) = &self.window[self.sent] else { return Ok(true) };
        let (replaces, bytes) = (open.replaces, open.draft.bytes());
        // An earlier one that has to be sent again would otherwise replace this.
        if replaces.is_some() && self.in_flight().any(|open| open.replaces == replaces) {
            return Ok(false);
        }
        if let Some(ticket) = &mut self.abandoned {
            ticket.let_go().await;
            self.abandoned = None;
        }
        // Before registering, so that a publish which is refused writes nothing.
        while let Some(gauge) = self.ctx.shut_gauge_to_publish(bytes, now) {
            // The store's figure cannot show what is still on its way.
            if gauge.is_spent() && self.in_flight().next().is_some() {
                return Ok(false);
            }
            let opened = self.ctx.patiently(|| gauge.open(&*self.ctx.store)).await;
            match opened {
                Err(error) if error.is_for_want_of_room() => return self.settle_if_duplicate(name, error).await,
                opened => opened?,
            }
        }
        if self.owner.as_ref().is_none_or(|owner| !owner.is_taking_changes()) {
            // What the last owner still holds will be sent again, and must not be overtaken.
            if self.in_flight().next().is_some() {
                return Ok(false);
            }
            self.owner = Some(self.presence.owner().await?);
        }
        let (need, old) = loop {
            match self.prepare(name, now).await? {
                Prepared::Ready(need, old) => break (need, old),
                Prepared::Decided => return Ok(true),
                Prepared::MustWait => return Ok(false),
                Prepared::TryAgain => {}
            }
        };
        let (Entry::Open(open), Some(room), Some(owner)) =
            (&mut self.window[self.sent], self.rooms.get_mut(name), &self.owner)
        else {
            return Ok(true);
        };
        let serial = self.serials.next(&*self.ctx.env);
        let (change, id) = transition::publish(room.queue, &open.draft, serial, self.ctx.env.now_ms(), old.as_deref());
        let change = change.under(&room.rules);
        room.take(need);
        self.ctx.gauges_to_publish(bytes).for_each(|gauge| gauge.spend(1, bytes));
        open.flight = Some(Flight {
            queue: room.queue,
            id,
            stirs_waiting: change.stirs_waiting(),
            ticket: owner.publish(change, Some(self.convoy.clone())),
            vacated: old.and_then(|old| Some(old.replaced?.slot.bucket)),
        });
        Ok(true)
    }

    /// Takes the first unsent entry one step nearer to being sent. A plain message with room to hand needs only one.
    async fn prepare(&mut self, name: &Name, now: Instant) -> Result<Prepared> {
        let Entry::Open(open) = &self.window[self.sent] else { return Ok(Prepared::Decided) };
        let (mut need, mut old) = (Need::of(&open.draft), None);
        let Some(&Room { queue, is_mixed, .. }) = self.rooms.get(name) else {
            return Ok(if self.find_room(name, Need::default()).await? {
                Prepared::TryAgain
            } else {
                Prepared::MustWait
            });
        };
        if open.vetted_for != Some(queue) && needs_vetting(&open.draft, is_mixed) {
            return self.vet_unsent(name, queue, is_mixed).await.map(|()| Prepared::TryAgain);
        }
        let (is_contested, replaces) = (open.is_contested, open.replaces.is_some());
        if let Some(digest) = is_contested.then(|| open.draft.digest()).flatten() {
            if self.in_flight().any(|other| other.is_contested && other.draft.digest() == Some(digest)) {
                return Ok(Prepared::MustWait);
            }
            let path = queue.digest(digest);
            match self.ctx.patiently(|| contest(self.helper(queue), &path, replaces)).await? {
                Contest::Free => {}
                Contest::Won(supersedes) => {
                    tracing::trace!("a publish takes over a digest");
                    (need, old) = (need.in_place_of(&supersedes), Some(supersedes));
                }
                Contest::Duplicate(id) => {
                    self.settle(self.sent, Ok(Receipt { id, is_duplicate: true }));
                    return Ok(Prepared::Decided);
                }
            }
        }
        if self.rooms.get_mut(name).is_some_and(|room| room.fits(need, now)) {
            return Ok(Prepared::Ready(need, old));
        }
        match (self.find_room(name, need).await, &mut self.window[self.sent]) {
            (Ok(true), _) if self.rooms.get(name).is_some_and(|room| room.queue == queue) => {
                Ok(Prepared::Ready(need, old))
            }
            // The queue was destroyed and made again.
            (Ok(true), _) => Ok(Prepared::TryAgain),
            (Ok(false), _) => Ok(Prepared::MustWait),
            // A duplicate needs no room, and a replacement needs little.
            (Err(error), Entry::Open(open))
                if error.is_for_want_of_room() && !is_contested && open.draft.digest().is_some() =>
            {
                open.is_contested = true;
                Ok(Prepared::TryAgain)
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Vets all the queue's unsent messages at once, which costs little more than vetting the first.
    async fn vet_unsent(&mut self, name: &Name, queue: Generation, is_mixed: bool) -> Result<()> {
        let unvetted = |index| match &self.window[index] {
            Entry::Open(open) if open.call.queue == *name && open.vetted_for != Some(queue) => {
                needs_vetting(&open.draft, is_mixed).then_some((index, &open.draft))
            }
            _ => None,
        };
        let (indexes, drafts): (Vec<usize>, Vec<&Draft>) = (self.sent..self.window.len()).filter_map(unvetted).unzip();
        let vetted = self.ctx.patiently(|| vet(&self.ctx, queue, &drafts)).await?;
        for (index, vetted) in indexes.into_iter().zip(vetted) {
            match (vetted, &mut self.window[index]) {
                (Ok(draft), Entry::Open(open)) => {
                    self.window_bytes = self.window_bytes + draft.bytes() - open.draft.bytes();
                    (open.draft, open.vetted_for) = (draft, Some(queue));
                }
                (Ok(_), Entry::Decided(_)) => {}
                (Err(error), _) => self.settle(index, Err(error)),
            }
        }
        Ok(())
    }

    fn helper(&self, queue: Generation) -> Helper<'_> {
        Helper { ctx: &self.ctx, presence: &self.presence, trimmer: &self.trimmer, queue }
    }

    /// A duplicate needs no room, so a publish that is repeated gets its receipt from a full store too.
    async fn settle_if_duplicate(&mut self, name: &Name, full: Error) -> Result<bool> {
        let Entry::Open(Open { draft, replaces: None, .. }) = &self.window[self.sent] else { return Err(full) };
        let Some(digest) = draft.digest() else {
            return Err(full);
        };
        let find = || async {
            let Some(queue) = catalog::find(&self.ctx, name).await? else { return Ok(Contest::Free) };
            contest(self.helper(queue), &queue.digest(digest), false).await
        };
        let Contest::Duplicate(id) = self.ctx.patiently(find).await? else { return Err(full) };
        self.settle(self.sent, Ok(Receipt { id, is_duplicate: true }));
        Ok(true)
    }

    fn in_flight(&self) -> impl Iterator<Item = &Open> {
        self.window.range(..self.sent).filter_map(|entry| match entry {
            Entry::Open(open) => Some(open),
            Entry::Decided(_) => None,
        })
    }

    /// Counts the queue, making it if need be. `false` if the answer depends on those in flight.
    async fn find_room(&mut self, name: &Name, need: Need) -> Result<bool> {
        let pending = self.in_flight().filter(|open| open.call.queue == *name);
        let pending = pending.fold(Need::default(), |mut sum, open| {
            sum += Need::of(&open.draft);
            sum
        });
        let (ctx, mut known) = (&self.ctx, self.rooms.get(name).map(|room| room.queue));
        loop {
            let queue = match known.take() {
                Some(queue) => queue,
                // They may be on their way to a queue that was destroyed, and must not be overtaken.
                None if !pending.is_nothing() => return Ok(false),
                None => ctx.patiently(|| catalog::find_or_create(ctx, name)).await?,
            };
            match ctx.patiently(|| Room::measure(ctx, queue, need, pending)).await? {
                Measured::Room(room) => {
                    if self.rooms.len() >= MAX_ROOMS {
                        self.rooms.clear();
                    }
                    self.rooms.insert(name.clone(), *room);
                    return Ok(true);
                }
                Measured::Undecided => return Ok(false),
                Measured::QueueGone => {}
                Measured::Unsealed(_) => reseal(ctx, name, queue).await?,
            }
        }
    }
}
