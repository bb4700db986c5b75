//! The consumers of one queue. Each has a seat there, which is an ephemeral node, and watches the others'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::share::Peers;
use super::source::Source;
use crate::context::LOOK_ANYWAY;
use crate::error::Result;
use crate::owner::{Post, SeatGuard};
use crate::store::{Child, Freshness, Target};
use crate::upkeep::Setbacks;

/// A seat's name has room for so many. A consumer of more is taken for one of all kinds, which costs the others a short wait.
const MAX_NAMED_KINDS: usize = 64;

/// That is 3 s for a thousand consumers, who then list 10 MB a second between them.
const PAUSE_PER_PAIR: Duration = Duration::from_micros(3);

/// Keeps a seat for as long as it is held.
pub(super) struct Roster {
    /// `None` until the first look.
    pub peers: watch::Receiver<Option<Peers>>,
    _task: AbortOnDropHandle<()>,
}

/// A seat is named `CLIENT_NUMBER[_KIND…]`.
struct Seating {
    source: Arc<Source>,
    post: Post,
    peers: watch::Sender<Option<Peers>>,
    _guard: SeatGuard,
}

impl Roster {
    pub(super) fn join(source: &Arc<Source>) -> Self {
        let (presence, queue) = (&source.engine.presence, source.queue());
        let guard = presence.seat(queue, source.selection.kinds.hashes().map(|kind| kind.bits() as u32).collect());
        let kinds = guard.seat.kinds.iter().filter(|_| guard.seat.kinds.len() <= MAX_NAMED_KINDS);
        let name =
            kinds.fold(format!("{}_{}", presence.client, guard.seat.number), |name, kind| format!("{name}_{kind:x}"));
        let (post, (sender, peers)) = (Post::new(presence.clone(), queue, queue.seats(), name), watch::channel(None));
        let seating = Seating { source: source.clone(), post, peers: sender, _guard: guard };
        Self { peers, _task: AbortOnDropHandle::new(source.engine.tasks.spawn(seating.run())) }
    }
}

impl Seating {
    async fn run(mut self) {
        let source = self.source.clone();
        let mut setbacks = Setbacks::new(&source.engine.ctx, "find the other consumers", Some(&source.selection.name));
        loop {
            let outcome = self.look().await;
            if outcome.is_err() && self.peers.borrow().is_none() {
                self.peers.send_replace(Some(Peers::default()));
            }
            setbacks.note(outcome).await;
        }
    }

    /// Takes the seat if need be, reads the others, and waits for the next reason to do so.
    async fn look(&mut self) -> Result<()> {
        self.post.take().await?;
        let (store, dir) = (self.source.store(), self.source.queue().seats());
        let mut session = store.session();
        let changed = store.watch(Target::Children(dir.clone())).await?;
        let seats = store.list(&dir, Freshness::Monotonic).await?;
        let peers = Some(self.peers_in(&seats));
        self.peers.send_if_modified(|known| std::mem::replace(known, peers.clone()) != peers);
        // Every consumer lists all the seats, so the pause grows with the square of their number.
        let squared = PAUSE_PER_PAIR.saturating_mul(seats.len().saturating_pow(2).try_into().unwrap_or(u32::MAX));
        let pause = if seats.len() > self.source.engine.ctx.crowd.owners { squared } else { Duration::ZERO };
        tokio::select! {
            biased;
            _ = session.wait_for(|session| !self.post.is_taken_in(session.epoch)) => {}
            _ = async { tokio::join!(biased; timeout(LOOK_ANYWAY, changed), sleep(pause)) } => {}
        }
        Ok(())
    }

    fn peers_in(&self, seats: &[Child]) -> Peers {
        let (presence, own) = (&self.source.engine.presence, self.post.name());
        let client = presence.client.to_string();
        let kinds_of = |name: &str| {
            let mut fields = name.split('_');
            let (seated, number) = (fields.next()?, fields.next()?.parse().ok()?);
            let kinds = fields.map(|kind| u32::from_str_radix(kind, 16).ok()).collect::<Option<Vec<u32>>>()?;
            (seated != client || presence.has_seat(number)).then_some(kinds)
        };
        let names = seats.iter().map(|seat| Post::name_in(&seat.name));
        let others =
            BTreeMap::from_iter(names.filter(|name| *name != own).filter_map(|name| Some((name, kinds_of(name)?))));
        let (before, after): (Vec<_>, Vec<_>) = others.into_iter().partition(|(name, _)| *name < own);
        let kinds = |seats: Vec<(&str, Vec<u32>)>| seats.into_iter().map(|(_, kinds)| kinds).collect();
        Peers { before: kinds(before), own: kinds_of(own).unwrap_or_default(), after: kinds(after) }
    }
}
