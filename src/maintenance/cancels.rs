//! Removes from a queue's control the cancel notices that are no longer needed.

use crate::base::Result;
use crate::schema::{QueueControl, QueueId};
use crate::store::{Freshness, Path, Store};

/// A copy of `control` without the cancel notices whose messages have left the addresses at which they were cancelled.
pub(crate) async fn without_lapsed(
    store: &(dyn Store + 'static),
    queue: QueueId,
    control: &QueueControl,
) -> Result<QueueControl> {
    let mut control = control.clone();
    control.notices.cancels.retain(|cancel| cancel.message(queue).is_some());
    let paths: Vec<Path> = control.notices.cancels.iter().filter_map(|cancel| cancel.message(queue)).collect();
    let mut nodes = store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
    control.notices.cancels.retain(|_| nodes.next().flatten().is_some());
    Ok(control)
}

pub(super) async fn run_once(store: &(dyn Store + 'static), queue: QueueId) -> Result<()> {
    while let Some(stored) = QueueControl::read(store, queue).await? {
        let control = without_lapsed(store, queue, &stored).await?;
        if control.notices == stored.notices || store.try_commit(&[control.update(queue)]).await?.is_committed() {
            break;
        }
    }
    Ok(())
}
