//! Makes expired messages dead when they hold up other messages, by holding either a title that a publisher wants or the
//! turn on a key. Any other expired message can wait until a consumer reaches it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::chores::FollowUp;
use super::duty::{Duty, DutyPass, QueueContext, Rank};
use crate::base::Result;
use crate::commit::Rejection;
use crate::context::LOOK_ANYWAY;
use crate::log::Scan;
use crate::lookup::{locate, read_messages};
use crate::message::transition::{self, Authority, SettleContext, Verdict};
use crate::message::{Address, MessageId, Pointer, Stored};
use crate::schema::QueueControl;
use crate::schema::layout::{Log, Place};
use crate::store::Target;

/// The pause between passes, each of which lists the open buckets.
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_millis(500);

/// What a publisher should make of a digest that was in its way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DigestStatus {
    /// The digest's message still holds it.
    Held,
    /// The digest may have been freed, and is worth reading again.
    MayBeFree,
}

/// If the message `id`, which holds `digest`, has expired and is not running, makes the message dead.
pub(crate) async fn free_if_expired(
    queue_ctx: QueueContext<'_>,
    id: MessageId,
    digest: &Pointer,
) -> Result<DigestStatus> {
    let now_ms = queue_ctx.ctx.env.now_ms();
    if !digest.has_expired_message(now_ms) {
        return Ok(DigestStatus::Held);
    }
    let found = locate(&*queue_ctx.ctx.store, queue_ctx.queue, id).await?.filter(|found| !found.is_locked);
    let expired = found.map(|found| found.message).filter(|message| message.has_expired(now_ms));
    bury(queue_ctx, expired.as_slice())
        .await
        .map(|()| if expired.is_some() { DigestStatus::MayBeFree } else { DigestStatus::Held })
}

/// Makes expired messages dead. A message that is dead already only gives up its key. A message that another client has
/// claimed or moved first is left alone.
async fn bury(QueueContext { ctx, presence, chores, queue }: QueueContext<'_>, messages: &[Stored]) -> Result<()> {
    if messages.is_empty() {
        return Ok(());
    }
    let Some(control) = QueueControl::read(&*ctx.store, queue).await? else { return Ok(()) };
    ctx.space_to_claim.open(&*ctx.store).await?;
    let owner = presence.owner().await?;
    let send = async |message: &Stored| {
        let context = SettleContext::new(&*ctx.env, &control.settings, &ctx.host);
        let change = match message.log() {
            Log::Dead => transition::unblock_expired(message, ctx.env.now_ms()),
            _ => transition::settle(message, Authority::None, Verdict::Expire, context),
        };
        let change = change.under(&control);
        let follow_up = FollowUp::of(&change);
        ctx.space_to_claim.spend(1, change.stored_bytes());
        match owner.amend(change).outcome().await {
            Ok(_) if message.has_ended() => {}
            Ok(_) => tracing::warn!(id = %message.id(), reason = transition::EXPIRED, "a message is dead"),
            Err(Rejection::Failed(error)) => return Err(error),
            Err(_) => {}
        }
        chores.follow_up(&follow_up);
        Ok(())
    };
    join_all(messages.iter().map(send)).await.into_iter().collect()
}

/// The duty that finds messages which have expired while they had the turn on a key. Their names say when they expire.
pub(crate) struct Expirer<'a> {
    queue_ctx: QueueContext<'a>,
    /// The earliest expiry in each closed bucket. A closed bucket only loses messages, so it need not be listed again
    /// before then.
    closed: BTreeMap<Place, u64>,
    /// The earliest expiry in any bucket.
    next_ms: u64,
}

impl Duty for Expirer<'_> {
    const WHAT: &'static str = "free the keys of expired messages";

    /// A pass lists the whole backlog, so only the first consumer makes it.
    async fn work_and_wait(&mut self, rank: &Rank) -> Result<()> {
        let outcome = if rank.is_first() { self.expire_and_wait().await } else { Ok(()) };
        sleep(PAUSE_BETWEEN_PASSES).await;
        outcome
    }
}

impl<'a> Expirer<'a> {
    pub(crate) fn new(queue_ctx: QueueContext<'a>) -> Self {
        Self { queue_ctx, closed: BTreeMap::new(), next_ms: u64::MAX }
    }

    async fn expire_and_wait(&mut self) -> Result<()> {
        let QueueContext { ctx, queue, .. } = self.queue_ctx;
        // Only the wait scheduler gives out turns, and each of its rounds changes this node.
        let turn_given = ctx.store.watch(Target::Node(queue.finished_events())).await?;
        self.run_once().await?;
        let left = Duration::from_millis(self.next_ms.saturating_sub(ctx.env.now_ms()));
        let _ = timeout(left.saturating_sub(PAUSE_BETWEEN_PASSES).min(LOOK_ANYWAY), turn_given).await;
        Ok(())
    }

    pub(crate) async fn run_once(&mut self) -> Result<DutyPass> {
        let (QueueContext { ctx, queue, .. }, mut has_found) = (self.queue_ctx, false);
        let (store, now_ms) = (&*ctx.store, ctx.env.now_ms());
        let has_turns = |log: Log| !matches!(log, Log::Waiting | Log::Completed);
        let Some(scan) = Scan::start(store, queue, has_turns).await? else { return Ok(DutyPass::Idle) };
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
                let Some(address) = Address::new(&page.bucket, &entry.name) else { continue };
                let expires_ms = address.label.turn_expires_ms.unwrap_or(u64::MAX);
                earliest_ms = earliest_ms.min(expires_ms);
                expired.extend((expires_ms <= now_ms && !entry.is_locked).then_some(address));
            }
            for piece in Address::pieces(&expired) {
                let mut messages = read_messages(store, piece).await?;
                messages.retain(|message| message.record.has_expired(now_ms));
                has_found |= !messages.is_empty();
                bury(self.queue_ctx, &messages).await?;
            }
            self.next_ms = self.next_ms.min(earliest_ms);
            self.closed.extend(page.is_closed.then_some((page.bucket.place, earliest_ms)));
        }
        Ok(DutyPass::found_work_if(has_found))
    }
}
