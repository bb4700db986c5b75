//! Finding and reading messages without claiming them.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::base::Result;
use crate::message::{Address, Label, MessageId, Pointer, Stored};
use crate::schema::layout::{Bucket, Log, Place};
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Child, Freshness, Node, Path, Store};

const BUCKETS_AT_ONCE: usize = 16;

/// A message that a lookup has found, and whether it is claimed.
pub(crate) struct Located {
    pub message: Stored,
    pub is_locked: bool,
}

/// Finds a message by its id. Lists the bucket that the id names and, if the message has left that bucket, the bucket
/// that its index node names.
pub(crate) async fn locate(store: &(dyn Store + 'static), queue: QueueId, id: MessageId) -> Result<Option<Located>> {
    Ok(follow(store, queue, id.uid, id.origin).await?.filter(|found| found.message.id() == id))
}

/// Finds a message by its index node alone.
pub(crate) async fn locate_moved(store: &(dyn Store + 'static), queue: QueueId, uid: Uid) -> Result<Option<Located>> {
    let Some(index) = store.read(&queue.index(uid), Freshness::Monotonic).await? else { return Ok(None) };
    follow(store, queue, uid, Pointer::decode(&queue.index(uid), &index)?.0.origin).await
}

/// Looks for the message in `place`, and follows its index node for as long as that points elsewhere.
async fn follow(store: &(dyn Store + 'static), queue: QueueId, uid: Uid, mut place: Place) -> Result<Option<Located>> {
    let (index, uid) = (queue.index(uid), uid.to_string());
    loop {
        let bucket = Arc::new(queue.bucket(place));
        // Both are read in one snapshot, so that a message which is moving shows in either the listing or the index node.
        let ([moved], [listing]) = store.view([index.clone()], [bucket.messages.clone()], Freshness::Monotonic).await?;
        let mut named = listing.iter().filter(|child| child.name.starts_with(&uid));
        if let Some(address) = named.find_map(|child| Address::new(&bucket, &child.name)) {
            if let ([Some(node), lock], []) =
                store.view([address.path.clone(), address.lock()], [], Freshness::Monotonic).await?
            {
                return Ok(Some(Located { message: Stored::decode(address, &node)?, is_locked: lock.is_some() }));
            }
            continue;
        }
        match moved.map(|node| Pointer::decode(&index, &node)).transpose()? {
            Some((now_at, _)) if now_at.origin != place => place = now_at.origin,
            _ => return Ok(None),
        }
    }
}

/// The messages at `addresses` that still exist and can be read.
pub(crate) async fn read_messages(store: &(dyn Store + 'static), addresses: &[Address]) -> Result<Vec<Stored>> {
    let paths: Vec<Path> = addresses.iter().map(|address| address.path.clone()).collect();
    let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
    Ok(addresses
        .iter()
        .zip(nodes)
        .filter_map(|(address, node)| codec::or_report(Stored::decode(address.clone(), &node?)))
        .collect())
}

/// The buckets that have locks, each with the listing of its locks.
pub(crate) async fn lock_names(
    store: &(dyn Store + 'static),
    queue: QueueId,
) -> Result<Vec<(Arc<Bucket>, Vec<Child>)>> {
    /// Nearly all lock directories are empty, so many can be listed in one request.
    const DIRS_AT_ONCE: usize = 100;
    let places = store.list(&queue.locks(), Freshness::Monotonic).await?;
    let places = places.iter().filter_map(|dir| Place::parse(&dir.name)).filter(|place| place.log.is_ready());
    let (buckets, mut locked): (Vec<_>, _) = (places.map(|place| Arc::new(queue.bucket(place))).collect(), Vec::new());
    for buckets in buckets.chunks(DIRS_AT_ONCE) {
        let dirs: Vec<Path> = buckets.iter().map(|bucket| bucket.locks.clone()).collect();
        let listings = store.snapshot(&[], &dirs, Freshness::Monotonic).await?.dirs;
        locked.extend(buckets.iter().cloned().zip(listings).filter(|(_, listing)| !listing.is_empty()));
    }
    Ok(locked)
}

/// Every lock in the queue, with the address of its message. There are only as many locks as claimed messages.
pub(crate) async fn held_locks(store: &(dyn Store + 'static), queue: QueueId) -> Result<Vec<(Address, Node)>> {
    let mut held = Vec::new();
    for (bucket, listing) in lock_names(store, queue).await? {
        let addresses: Vec<Address> = listing.iter().filter_map(|lock| Address::new(&bucket, &lock.name)).collect();
        let locks = store.read_all(&Vec::from_iter(addresses.iter().map(Address::lock)), Freshness::Monotonic).await?;
        held.extend(addresses.into_iter().zip(locks).filter_map(|(address, lock)| Some((address, lock?))));
    }
    Ok(held)
}

/// The log that each message is in, or `None` for a message that is gone. Each bucket that the ids name is listed once.
pub(crate) async fn logs_of(
    store: &(dyn Store + 'static),
    queue: QueueId,
    ids: &[MessageId],
) -> Result<Vec<Option<Log>>> {
    let (mut unmoved, wanted) = (BTreeSet::new(), BTreeSet::from_iter(ids.iter().map(|id| id.uid)));
    for places in Vec::from_iter(BTreeSet::from_iter(ids.iter().map(|id| id.origin))).chunks(BUCKETS_AT_ONCE) {
        let dirs: Vec<Path> = places.iter().map(|&place| queue.bucket(place).messages).collect();
        for (&place, listing) in places.iter().zip(store.snapshot(&[], &dirs, Freshness::Monotonic).await?.dirs) {
            let uids = listing.iter().filter_map(|child| Some(Label::parse(&child.name)?.uid));
            unmoved.extend(uids.filter(|uid| wanted.contains(uid)).map(|uid| (place, uid)));
        }
    }
    // The index nodes are read after the listings, so that a message which moves meanwhile shows in one or the other.
    let is_unmoved = |id: &MessageId| unmoved.contains(&(id.origin, id.uid));
    let paths: Vec<Path> = ids.iter().filter(|id| !is_unmoved(id)).map(|id| queue.index(id.uid)).collect();
    let mut indexes = paths.iter().zip(store.read_all(&paths, Freshness::Monotonic).await?);
    let log_of = |id: &MessageId| {
        if is_unmoved(id) {
            return Some(id.origin.log);
        }
        let (path, node) = indexes.next()?;
        // A message whose index node cannot be read still exists, so it is reported in the log that its id names.
        Some(codec::or_report(Pointer::decode(path, &node?)).map_or(id.origin.log, |(now_at, _)| now_at.origin.log))
    };
    Ok(ids.iter().map(log_of).collect())
}
