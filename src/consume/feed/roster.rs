//! Finds the consumers of one queue. Each consumer has a registration there, which is an ephemeral node, and watches the
//! registrations of the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::share::Peers;
use crate::base::Result;
use crate::consume::source::Source;
use crate::context::LOOK_ANYWAY;
use crate::maintenance::Retrier;
use crate::owner::{ConsumerRegistration, EphemeralNode};
use crate::store::{Child, Freshness, Target};

/// The most kinds that a registration's name lists. A consumer of more kinds registers as taking all kinds, which costs
/// the other consumers a short wait.
const MAX_NAMED_KINDS: usize = 64;

/// The pause between listings, for each pair of consumers. It comes to 3 s for a thousand consumers, who then list 10 MB a
/// second between them.
const PAUSE_PER_PAIR: Duration = Duration::from_micros(3);

/// A consumer's view of its peers. The consumer stays registered for as long as its roster is held.
pub(super) struct Roster {
    /// `None` until the first attempt to list the registrations.
    pub peers: watch::Receiver<Option<Peers>>,
    _task: AbortOnDropHandle<()>,
}

/// The task that keeps this consumer's registration and lists the others. A registration is named `CLIENT_NUMBER[_KIND…]`.
struct Registrations {
    source: Arc<Source>,
    ephemeral: EphemeralNode,
    peers: watch::Sender<Option<Peers>>,
    _consumer: ConsumerRegistration,
}

impl Roster {
    pub(super) fn join(source: &Arc<Source>) -> Self {
        let (presence, queue) = (&source.engine.presence, source.queue());
        let consumer =
            presence.registration(queue, source.selection.kinds.hashes().map(|kind| kind.bits() as u32).collect());
        let kinds = consumer.registration.kinds.iter().filter(|_| consumer.registration.kinds.len() <= MAX_NAMED_KINDS);
        let name = kinds.fold(format!("{}_{}", presence.client, consumer.registration.number), |name, kind| {
            format!("{name}_{kind:x}")
        });
        let (ephemeral, (sender, peers)) =
            (EphemeralNode::new(presence.clone(), Some(queue), queue.registrations(), name), watch::channel(None));
        let task = Registrations { source: source.clone(), ephemeral, peers: sender, _consumer: consumer };
        Self { peers, _task: AbortOnDropHandle::new(source.engine.tasks.spawn(task.run())) }
    }
}

impl Registrations {
    async fn run(mut self) {
        let source = self.source.clone();
        let mut retrier = Retrier::new(&source.engine.ctx, "find the other consumers", Some(&source.selection.name));
        loop {
            let outcome = self.look().await;
            if outcome.is_err() && self.peers.borrow().is_none() {
                self.peers.send_replace(Some(Peers::default()));
            }
            retrier.note(outcome).await;
        }
    }

    /// Registers this consumer if need be, lists the registrations, and waits for a reason to do so again.
    async fn look(&mut self) -> Result<()> {
        self.ephemeral.take().await?;
        let (store, dir) = (self.source.store(), self.source.queue().registrations());
        let mut session = store.session();
        let changed = store.watch(Target::Children(dir.clone())).await?;
        let registrations = store.list(&dir, Freshness::Monotonic).await?;
        let peers = Some(self.peers_in(&registrations));
        self.peers.send_if_modified(|known| std::mem::replace(known, peers.clone()) != peers);
        // Every consumer lists all the registrations, so the pause grows with the square of their number.
        let squared =
            PAUSE_PER_PAIR.saturating_mul(registrations.len().saturating_pow(2).try_into().unwrap_or(u32::MAX));
        let pause = if registrations.len() > self.source.engine.ctx.crowd.owners { squared } else { Duration::ZERO };
        tokio::select! {
            biased;
            _ = session.wait_for(|session| !self.ephemeral.is_taken_in(session.epoch)) => {}
            _ = async { tokio::join!(biased; timeout(LOOK_ANYWAY, changed), sleep(pause)) } => {}
        }
        Ok(())
    }

    fn peers_in(&self, registrations: &[Child]) -> Peers {
        let (presence, own) = (&self.source.engine.presence, self.ephemeral.name());
        let client = presence.client.to_string();
        let kinds_of = |name: &str| {
            let mut fields = name.split('_');
            let (registered, number) = (fields.next()?, fields.next()?.parse().ok()?);
            let kinds = fields.map(|kind| u32::from_str_radix(kind, 16).ok()).collect::<Option<Vec<u32>>>()?;
            (registered != client || presence.has_consumer(number)).then_some(kinds)
        };
        let names = registrations.iter().map(|registration| EphemeralNode::name_in(&registration.name));
        let others =
            BTreeMap::from_iter(names.filter(|name| *name != own).filter_map(|name| Some((name, kinds_of(name)?))));
        let (before, after): (Vec<_>, Vec<_>) = others.into_iter().partition(|(name, _)| *name < own);
        let kinds = |registrations: Vec<(&str, Vec<u32>)>| registrations.into_iter().map(|(_, kinds)| kinds).collect();
        Peers { before: kinds(before), own: kinds_of(own).unwrap_or_default(), after: kinds(after) }
    }
}
