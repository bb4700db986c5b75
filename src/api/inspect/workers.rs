//! Listing the connected clients, and the messages that each is running.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::reading;
use crate::api::client::Client;
use crate::base::Result;
use crate::catalog::queues;
use crate::context::Context;
use crate::lookup::{held_locks, read_messages};
use crate::message::{Address, LockRecord, MessageId};
use crate::schema::{OwnerId, OwnerRecord, QueueId, codec, layout, read_records};
use crate::store::Freshness;

/// A client that has written to the store and has not closed: a consumer, a publisher or an operator's command.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// The client's unique id, which is also how the logs refer to it.
    pub id: String,
    /// The client's [name](crate::Connect::name).
    pub name: Option<String>,
    /// The name of the client's host.
    pub host: String,
    /// The client's process id on that host.
    pub pid: u32,
    /// Whether the client's session is alive.
    pub liveness: Liveness,
    /// The client's orphan grace.
    pub grace: Duration,
    /// The queues that the client works on, subscribes to, or holds a message of.
    pub queues: Vec<String>,
    /// The messages that the client has claimed, each with the name of its queue.
    pub running: Vec<(String, MessageId)>,
}

/// Whether a client's session is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Liveness {
    /// The session is alive.
    Alive,
    /// The session has ended. The client keeps its claims if it is back within its orphan grace.
    Suspect {
        /// About how much of the grace is left. `None` if the grace has not begun, because no consumer has noticed yet.
        grace_left: Option<Duration>,
    },
    /// The client has been given up for dead, and its messages are being released.
    Dead,
}

impl Client {
    /// Every client that has written under the root and has not closed, sorted by host and then by name. This writes
    /// nothing, and dropping the future has no effect.
    pub async fn workers(&self) -> Result<Vec<WorkerInfo>> {
        let ctx = self.context()?;
        let mut workers = ctx.retry_transient(|| read(ctx)).await?;
        workers.sort_by(|a, b| (&a.host, &a.name, a.pid).cmp(&(&b.host, &b.name, b.pid)));
        Ok(workers)
    }
}

async fn read(ctx: &Context) -> Result<Vec<WorkerInfo>> {
    let store = &*ctx.store;
    let ([], [owners, alive]) = store.view([], [layout::owners(), layout::alive()], Freshness::Latest).await?;
    let alive: BTreeMap<OwnerId, u64> =
        codec::parse_names(&layout::alive(), &alive, OwnerId::parse_alive).into_iter().collect();
    let mut records = read_records(store, &codec::parse_names(&layout::owners(), &owners, OwnerId::parse)).await?;
    records.retain(|(_, record)| !record.is_kept_by_foreign_node());

    let claimed_from: BTreeSet<u64> = records.iter().flat_map(|(_, record)| record.queues.iter().copied()).collect();
    let (mut names, mut running) = (BTreeMap::new(), BTreeMap::<u64, Vec<_>>::new());
    for (name, queue) in queues::all(ctx).await? {
        if claimed_from.contains(&queue.0) {
            for (owner, id) in claims(ctx, queue).await? {
                running.entry(owner).or_default().push((name.as_str().to_owned(), id));
            }
        }
        names.insert(queue.0, name.as_str().to_owned());
    }

    let mut workers = Vec::new();
    for (owner, record) in records {
        let running = running.remove(&owner.0).unwrap_or_default();
        let registrations = record.registrations.iter().filter_map(|registration| names.get(&registration.queue));
        let queues: BTreeSet<&String> = registrations.chain(running.iter().map(|(queue, _)| queue)).collect();
        workers.push(WorkerInfo {
            id: owner.to_string(),
            liveness: if alive.contains_key(&owner) { Liveness::Alive } else { absence(ctx, owner, &record).await? },
            grace: record.grace(),
            queues: queues.into_iter().cloned().collect(),
            name: reading::named(&record.name),
            host: record.host,
            pid: record.pid,
            running,
        });
    }
    Ok(workers)
}

async fn absence(ctx: &Context, owner: OwnerId, record: &OwnerRecord) -> Result<Liveness> {
    if record.is_fenced {
        return Ok(Liveness::Dead);
    }
    Ok(Liveness::Suspect { grace_left: ctx.store.stamp_left(&owner.stamp(record.revision), record.grace()).await? })
}

/// The owner and the message of each lock.
async fn claims(ctx: &Context, queue: QueueId) -> Result<Vec<(u64, MessageId)>> {
    let (mut owners, mut addresses, mut claims) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (address, node) in held_locks(&*ctx.store, queue).await? {
        owners.extend(
            codec::or_report(codec::decode::<LockRecord>(&address.lock(), &node))
                .map(|lock| (address.label.uid, lock.owner)),
        );
        addresses.push(address);
    }
    for piece in Address::pieces(&addresses) {
        let messages = read_messages(&*ctx.store, piece).await?;
        claims.extend(messages.iter().filter_map(|message| Some((*owners.get(&message.id().uid)?, message.id()))));
    }
    Ok(claims)
}
