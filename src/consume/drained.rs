//! Ends a consumer that was told to stop when there is nothing left for it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::inbox::Inbox;
use super::source::Source;
use crate::error::Result;
use crate::layout::Place;
use crate::log::Scan;
use crate::store::{Path, Target};
use crate::token::Generation;
use crate::upkeep::Observer;

/// A busy consumer is without locks for a moment now and then, which is no reason to read the queue.
const SETTLE_DOWN: Duration = Duration::from_millis(10);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Until {
    /// Nothing that the consumer could take is ready.
    Idle,
    /// Nor is any such message running elsewhere, from where it might come back.
    Empty,
}

pub(super) async fn end_when(until: Until, sources: Vec<Arc<Source>>, inbox: Arc<Inbox>, observer: Arc<Observer>) {
    // The first look recovers owners whose grace ran out before this consumer began.
    let _ = observer.roster.clone().wait_for(Option::is_some).await;
    let mut ignored = BTreeSet::new();
    loop {
        inbox.idle().await;
        let claims = inbox.races().claims;
        match find_work(until, &sources, &mut ignored).await {
            // A message claimed during the look, and so missed by it, may have been released since.
            Ok(None) if claims == inbox.races().claims && inbox.end_if_idle() => return,
            Ok(Some((source, bucket))) if until == Until::Empty => {
                if let Ok(watch) = source.store().watch(Target::Children(bucket)).await
                    && matches!(find_work(until, &sources, &mut ignored).await, Ok(Some(_)))
                {
                    let _ = timeout(LOOK_AGAIN, watch).await;
                }
            }
            _ => {}
        }
        sleep(SETTLE_DOWN).await;
    }
}

/// The first bucket with a message that keeps the consumer going. Closed buckets with none of its kinds become `ignored`.
async fn find_work<'a>(
    until: Until,
    sources: &'a [Arc<Source>],
    ignored: &mut BTreeSet<(Generation, Place)>,
) -> Result<Option<(&'a Source, Path)>> {
    for source in sources {
        let mut scan = Scan::start(source.store(), source.queue()).await?.ok_or_else(|| source.destroyed())?;
        ignored.iter().filter(|(queue, _)| *queue == source.queue()).for_each(|&(_, place)| scan.ignore(place));
        while let Some(page) = scan.next_page(source.store()).await? {
            source.note_if_spent(&page);
            let mut wanted = page.entries.iter().filter(|entry| source.wanted(&entry.name).is_some()).peekable();
            if page.is_closed && !page.entries.is_empty() && wanted.peek().is_none() {
                ignored.insert((source.queue(), page.bucket.place));
            }
            if wanted.any(|entry| until == Until::Empty || !entry.is_locked) {
                return Ok(Some((source, page.bucket.messages.clone())));
            }
        }
    }
    Ok(None)
}
