//! Ends a consumer that was told to stop when there is nothing left for it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::duties;
use super::inbox::Inbox;
use super::source::Source;
use crate::base::{MutexExt, Result};
use crate::counts::QueueCounts;
use crate::log::Scan;
use crate::maintenance::{DutyPass, OrphanMonitor, Retrier};
use crate::message::{Label, Tally};
use crate::schema::layout::{Log, Place};
use crate::schema::{QueueControl, QueueId, codec};
use crate::store::{Freshness, Path, Target};

/// A busy consumer holds no lock for a moment now and then. This pause keeps it from reading the queue each time.
const SETTLE_DOWN: Duration = Duration::from_millis(10);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// The condition on which a consumer ends by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Until {
    /// No message that the consumer could take is ready, or the queue's limits keep the consumer from claiming for over a
    /// second.
    Idle,
    /// No message that the consumer could take is ready, retrying, or running elsewhere (from where it might come back),
    /// and none is waiting behind a message in one of those states.
    Empty,
}

pub(super) async fn end_when(
    until: Until,
    sources: Vec<Arc<Source>>,
    inbox: Arc<Inbox>,
    orphan_monitor: Arc<OrphanMonitor>,
) {
    orphan_monitor.begun().await;
    let Some(first) = sources.first() else { return };
    let (mut ignored, mut retrier) =
        (BTreeSet::new(), Retrier::new(&first.engine.ctx, "tell whether work is left", None));
    let mut link = 0;
    loop {
        inbox.idle().await;
        if first.is_on_new_link(&mut link) {
            ignored.clear();
        }
        let claims = inbox.races().claims;
        match retrier.note(find_work(until, &sources, &mut ignored).await).await {
            // A message that was claimed during the search, and so was missed, may have been released since. So the
            // consumer ends only if it has tried no claim meanwhile.
            Some(None) if claims == inbox.races().claims && inbox.end_if_idle() => return,
            Some(Some((source, bucket))) if until == Until::Empty => {
                if let Ok(watch) = source.store().watch(Target::Children(bucket)).await
                    && matches!(find_work(until, &sources, &mut ignored).await, Ok(Some(_)))
                {
                    let _ = timeout(LOOK_AGAIN, watch).await;
                }
            }
            Some(Some((source, _))) if source.shut_until.locked().is_some() => sleep(LOOK_AGAIN / 4).await,
            None => sleep(LOOK_AGAIN / 4).await,
            _ => {}
        }
        sleep(SETTLE_DOWN).await;
    }
}

/// Finds the first message that keeps the consumer going, and returns its source and the directory to watch for a change.
/// Closed buckets with no message of the consumer's kinds are added to `ignored`.
async fn find_work<'a>(
    until: Until,
    sources: &'a [Arc<Source>],
    ignored: &mut BTreeSet<(QueueId, Place)>,
) -> Result<Option<(&'a Source, Path)>> {
    // The ready logs are scanned again at the end, for a message that became ready between the first two scans.
    let is_retrying = |log| log == Log::Retrying;
    let passes: &[fn(Log) -> bool] =
        if until == Until::Idle { &[Log::is_ready] } else { &[Log::is_ready, is_retrying, Log::is_ready] };
    for source in sources {
        let (store, queue) = (source.store(), source.queue());
        let settings = store.read(&queue.settings(), Freshness::Latest).await?.ok_or_else(|| source.destroyed())?;
        let Some(QueueControl { settings, .. }) = codec::or_report(QueueControl::decode(queue, &settings)) else {
            continue;
        };
        let is_shut = source.shut_until.locked().is_some_and(|until| until > Instant::now() + LOOK_AGAIN);
        if until == Until::Idle && (settings.paused || is_shut) {
            continue;
        }
        let before = waiting_counts(source).await?;
        if duties::catch_up(source).await? == DutyPass::FoundWork {
            return Ok(Some((source, queue.dir())));
        }
        for pass in passes {
            let mut scan = Scan::start(store, queue, pass).await?.ok_or_else(|| source.destroyed())?;
            ignored.iter().filter(|(of, _)| *of == queue).for_each(|&(_, place)| scan.ignore(place));
            while let Some(page) = scan.next_page(store).await? {
                source.note_if_spent(&page);
                let wanted =
                    page.entries.iter().filter_map(|entry| Some((entry.is_locked, source.wanted(&entry.name)?)));
                let mut wanted = wanted.peekable();
                if page.is_closed && !page.entries.is_empty() && wanted.peek().is_none() {
                    ignored.insert((queue, page.bucket.place));
                }
                let is_blocked =
                    |label: Label| label.exclusive.is_some_and(|digest| source.blocked.locked().contains(&digest));
                if wanted.any(|(is_locked, label)| until == Until::Empty || !(is_locked || is_blocked(label))) {
                    return Ok(Some((source, page.bucket.messages.clone())));
                }
            }
        }
        if let Some(before) = before.filter(|_| until == Until::Empty)
            && may_stop_waiting(source, before).await?
        {
            return Ok(Some((source, queue.finished_events())));
        }
    }
    Ok(None)
}

/// The queue's counts, or `None` if no message is in the waiting state.
async fn waiting_counts(source: &Source) -> Result<Option<Tally>> {
    let (store, queue) = (source.store(), source.queue());
    if store.read(&queue.finished_events(), Freshness::Monotonic).await?.is_none() {
        return Ok(None);
    }
    Ok(QueueCounts::take(&source.engine.ctx, queue)
        .await?
        .map(|queue_counts| queue_counts.tally)
        .filter(|tally| tally.of(Log::Waiting).0 > 0))
}

/// Whether a waiting message may yet become ready for this consumer. It may if the counts have changed since `before`, or
/// if a message of the consumer's kinds is waiting while the queue has work of other kinds.
async fn may_stop_waiting(source: &Source, before: Tally) -> Result<bool> {
    let has_work = [Log::any_ready(), Log::Retrying].into_iter().any(|log| before.of(log).0 > 0);
    if waiting_counts(source).await? != Some(before) {
        return Ok(true);
    }
    let scan = Scan::start(source.store(), source.queue(), |log| log == Log::Waiting).await?;
    let Some(mut scan) = scan.filter(|_| has_work && !source.selection.kinds.are_all()) else { return Ok(false) };
    while let Some(page) = scan.next_page(source.store()).await? {
        if page.entries.iter().any(|entry| source.wanted(&entry.name).is_some()) {
            return Ok(true);
        }
    }
    Ok(false)
}
