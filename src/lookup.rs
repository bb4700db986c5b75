//! Finding and reading messages without claiming them.

use std::sync::Arc;

use crate::codec;
use crate::error::Result;
use crate::layout::Place;
use crate::message::{MessageId, Pointer, Slot, Stored};
use crate::store::{Freshness, Node, Path, Store};
use crate::token::{Generation, Uid};

pub(crate) struct Located {
    pub message: Stored,
    pub is_locked: bool,
}

/// Lists the bucket that the id names or, if the message has left that, the one that its index node names.
pub(crate) async fn locate(store: &(dyn Store + 'static), queue: Generation, id: MessageId) -> Result<Option<Located>> {
    Ok(follow(store, queue, id.uid, id.origin).await?.filter(|found| found.message.id() == id))
}

/// Finds a message by its index node alone.
pub(crate) async fn locate_moved(
    store: &(dyn Store + 'static),
    queue: Generation,
    uid: Uid,
) -> Result<Option<Located>> {
    let Some(index) = store.read(&queue.index(uid), Freshness::Monotonic).await? else { return Ok(None) };
    follow(store, queue, uid, Pointer::decode(&queue.index(uid), &index)?.0.origin).await
}

async fn follow(
    store: &(dyn Store + 'static),
    queue: Generation,
    uid: Uid,
    mut place: Place,
) -> Result<Option<Located>> {
    let (index, uid) = (queue.index(uid), uid.to_string());
    loop {
        let bucket = Arc::new(queue.bucket(place));
        // In one snapshot, so that a message on the move is never in neither.
        let ([moved], [listing]) = store.view([index.clone()], [bucket.messages.clone()], Freshness::Monotonic).await?;
        let mut named = listing.iter().filter(|child| child.name.starts_with(&uid));
        if let Some(slot) = named.find_map(|child| Slot::new(&bucket, &child.name)) {
            if let ([Some(node), lock], []) =
                store.view([slot.path.clone(), slot.lock()], [], Freshness::Monotonic).await?
            {
                return Ok(Some(Located { message: Stored::decode(slot, &node)?, is_locked: lock.is_some() }));
            }
            continue;
        }
        match moved.map(|node| Pointer::decode(&index, &node)).transpose()? {
            Some((now_at, _)) if now_at.origin != place => place = now_at.origin,
            _ => return Ok(None),
        }
    }
}

/// Those of `slots` that are still there and can be read.
pub(crate) async fn read_messages(store: &(dyn Store + 'static), slots: &[Slot]) -> Result<Vec<Stored>> {
    let paths: Vec<Path> = slots.iter().map(|slot| slot.path.clone()).collect();
    let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
    Ok(slots
        .iter()
        .zip(nodes)
        .filter_map(|(slot, node)| codec::or_report(Stored::decode(slot.clone(), &node?)))
        .collect())
}

/// Every lock in the queue, with the place of its message. There are as many as the consumers have claimed.
pub(crate) async fn held_locks(store: &(dyn Store + 'static), queue: Generation) -> Result<Vec<(Slot, Node)>> {
    const BUCKETS_AT_ONCE: usize = 16;
    let places = store.list(&queue.locks(), Freshness::Monotonic).await?;
    let places = places.iter().filter_map(|dir| Place::parse(&dir.name)).filter(|place| place.log.is_ready());
    let (buckets, mut held): (Vec<_>, _) = (places.map(|place| Arc::new(queue.bucket(place))).collect(), Vec::new());
    for buckets in buckets.chunks(BUCKETS_AT_ONCE) {
        let dirs: Vec<Path> = buckets.iter().map(|bucket| bucket.locks.clone()).collect();
        for (bucket, listing) in buckets.iter().zip(store.snapshot(&[], &dirs, Freshness::Monotonic).await?.dirs) {
            let slots: Vec<Slot> = listing.iter().filter_map(|lock| Slot::new(bucket, &lock.name)).collect();
            let locks = store.read_all(&Vec::from_iter(slots.iter().map(Slot::lock)), Freshness::Monotonic).await?;
            held.extend(slots.into_iter().zip(locks).filter_map(|(slot, lock)| Some((slot, lock?))));
        }
    }
    Ok(held)
}
