//! Makes expired messages dead where they hold up others: those that have a title which is wanted, or the turn on a key.
//! Any other expired message can wait until a consumer comes to it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Helper, Setbacks};
use crate::context::LOOK_ANYWAY;
use crate::error::Result;
use crate::layout::{Log, Place};
use crate::log::Scan;
use crate::lookup::{locate, read_messages};
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{MessageId, Pointer, Slot, Stored};
use crate::owner::Rejection;
use crate::rules::Rules;
use crate::store::Target;

/// Between passes, each of which lists the open buckets.
const BREATHER: Duration = Duration::from_millis(500);

/// Makes the message `id` dead if it has expired and is not running. Returns whether the
/// digest is worth reading again.
pub(crate) async fn free_if_expired(helper: Helper<'_>, id: MessageId, digest: &Pointer) -> Result<bool> {
    let now_ms = helper.ctx.env.now_ms();
    if !digest.has_expired_message(now_ms) {
        return Ok(false);
    }
    let found = locate(&*helper.ctx.store, helper.queue, id).await?.filter(|found| !found.is_locked);
    let expired = found.map(|found| found.message).filter(|message| message.has_expired(now_ms));
    bury(helper, expired.as_slice()).await.map(|()| expired.is_some())
}

/// One that is dead already only gives up its key. A message that someone else has claimed or moved first is left alone.
async fn bury(Helper { ctx, presence, trimmer, queue }: Helper<'_>, messages: &[Stored]) -> Result<()> {
    if messages.is_empty() {
        return Ok(());
    }
    let Some(rules) = Rules::read(&*ctx.store, queue).await? else { return Ok(()) };
    ctx.room_to_claim.open(&*ctx.store).await?;
    let owner = presence.owner().await?;
    let send = async |message: &Stored| {
        let occasion = Occasion {
            env: &*ctx.env,
            settings: &rules.settings,
            host: &ctx.host,
            run: None,
            fields: None,
            is_over_budget: false,
        };
        let change = match message.log() {
            Log::Dead => transition::unblock_expired(message, ctx.env.now_ms()),
            _ => transition::settle(message, Grip::None, Verdict::Expire, occasion),
        };
        let change = change.under(&rules);
        let stirs_waiting = change.stirs_waiting();
        ctx.room_to_claim.spend(1, change.stored_bytes());
        match owner.amend(change).outcome().await {
            Ok(_) if message.has_ended() => {}
            Ok(_) => tracing::warn!(id = %message.id(), reason = transition::EXPIRED, "a message is dead"),
            Err(Rejection::Failed(error)) => return Err(error),
            Err(_) => {}
        }
        trimmer.note(&message.slot.bucket);
        if stirs_waiting {
            trimmer.note_waiting(queue);
        }
        Ok(())
    };
    join_all(messages.iter().map(send)).await.into_iter().collect()
}

/// Finds the messages that have expired while it was their turn on a key. Their names say when they expire.
pub(crate) struct Expirer<'a> {
    helper: Helper<'a>,
    /// A closed bucket only loses messages, so it need not be listed again before the earliest expiry in it.
    closed: BTreeMap<Place, u64>,
    next_ms: u64,
}

impl<'a> Expirer<'a> {
    pub(crate) fn new(helper: Helper<'a>) -> Self {
        Self { helper, closed: BTreeMap::new(), next_ms: u64::MAX }
    }

    /// `rank` is how many consumers come before this one. Only the first does the work.
    pub(crate) async fn run(&mut self, rank: impl Fn() -> usize, mut setbacks: Setbacks<'_>) {
        loop {
            if rank() == 0 {
                setbacks.note(self.work_and_wait().await).await;
            }
            sleep(BREATHER).await;
        }
    }

    async fn work_and_wait(&mut self) -> Result<()> {
        let Helper { ctx, queue, .. } = self.helper;
        // Every round of the usher changes this node, and only those give out turns.
        let turn_given = ctx.store.watch(Target::Node(queue.ends())).await?;
        self.run_once().await?;
        let left = Duration::from_millis(self.next_ms.saturating_sub(ctx.env.now_ms()));
        let _ = timeout(left.saturating_sub(BREATHER).min(LOOK_ANYWAY), turn_given).await;
        Ok(())
    }

    /// Returns whether it found any.
    pub(crate) async fn run_once(&mut self) -> Result<bool> {
        let (Helper { ctx, queue, .. }, mut has_found) = (self.helper, false);
        let (store, now_ms) = (&*ctx.store, ctx.env.now_ms());
        let has_turns = |log: Log| !matches!(log, Log::Waiting | Log::Completed);
        let Some(scan) = Scan::start(store, queue, has_turns).await? else { return Ok(false) };
        let (mut scan, known) = (scan.bounded(store).await?, std::mem::take(&mut self.closed));
        scan.retain(|place| match known.get(&place) {
            Some(&earliest_ms) if earliest_ms > now_ms => {
                self.closed.insert(place, earliest_ms);
                false
            }
            _ => true,
        });
        self.next_ms = self.closed.values().copied().min().unwrap_or(u64::MAX);
        while let Some(page) = scan.next_page(store).await? {
            let (mut earliest_ms, mut expired) = (u64::MAX, Vec::new());
            for entry in &page.entries {
                let Some(slot) = Slot::new(&page.bucket, &entry.name) else { continue };
                let expires_ms = slot.label.turn_expires_ms.unwrap_or(u64::MAX);
                earliest_ms = earliest_ms.min(expires_ms);
                expired.extend((expires_ms <= now_ms && !entry.is_locked).then_some(slot));
            }
            for piece in Slot::pieces(&expired) {
                let mut messages = read_messages(store, piece).await?;
                messages.retain(|message| message.record.has_expired(now_ms));
                has_found |= !messages.is_empty();
                bury(self.helper, &messages).await?;
            }
            self.next_ms = self.next_ms.min(earliest_ms);
            self.closed.extend(page.is_closed.then_some((page.bucket.place, earliest_ms)));
        }
        Ok(has_found)
    }
}
