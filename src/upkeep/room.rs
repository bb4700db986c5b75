//! How much one publisher may add to a queue before it must count again.

use std::time::Duration;

use tokio::time::Instant;

use super::budget::{Account, Share, evict_some};
use super::{ReapLimits, reap};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::message::transition::Supersedes;
use crate::message::{Draft, NODE_BYTES, Row, Tally, Unique};
use crate::owner::Census;
use crate::rules::Rules;
use crate::token::{Generation, Uid};

/// A count is good for a large share of the room for this long, and after that for one batch.
const FRESH: Duration = Duration::from_secs(1);
const BATCH_MESSAGES: u64 = 1000;
const BATCH_FOOTPRINT: u64 = 32 << 10;
const FOOTPRINT_LASTS: Duration = Duration::from_secs(60);
const BATCH_BYTES: u64 = 1 << 20;

pub(crate) struct Room {
    pub queue: Generation,
    /// That the limits came from.
    pub rules: Rules,
    /// Whether the queue may have had messages of an earlier release.
    pub is_mixed: bool,
    messages: u64,
    bytes: u64,
    lasting_digests: u64,
    /// Of the root's budget, if it has one.
    footprint: Option<u64>,
    counted: Instant,
}

/// What some messages take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    messages: u64,
    bytes: u64,
    /// Those that are unique for a period. Their digests have the same limit as messages, and a count of their own.
    lasting_digests: u64,
    /// Of the root's budget.
    footprint: u64,
}

impl Need {
    pub(crate) fn is_nothing(&self) -> bool {
        self.messages == 0
    }

    pub(crate) fn of(draft: &Draft) -> Self {
        Self {
            messages: 1,
            bytes: draft.bytes() as u64,
            lasting_digests: matches!(draft.options.unique, Some(Unique::For(_))).into(),
            footprint: draft.footprint(),
        }
    }

    /// For the list of so many parents.
    pub(crate) fn for_parents(count: usize) -> Self {
        let bytes = (count * Uid::BYTES) as u64;
        Self { bytes, footprint: bytes, ..Self::default() }
    }

    /// What is still needed once the room of `old` has been given up.
    pub(crate) fn in_place_of(self, old: &Supersedes) -> Self {
        let replaced = old.replaced.as_ref().map(|message| message.record.bytes() as u64);
        Self {
            messages: self.messages.saturating_sub(replaced.is_some().into()),
            bytes: self.bytes.saturating_sub(replaced.unwrap_or(0)),
            lasting_digests: self.lasting_digests.saturating_sub(old.was_for_a_period.into()),
            footprint: self
                .footprint
                .saturating_sub(old.replaced.as_ref().map_or(0, |message| message.record.footprint())),
        }
    }
}

impl std::ops::AddAssign for Need {
    fn add_assign(&mut self, other: Self) {
        (self.messages, self.bytes) = (self.messages + other.messages, self.bytes + other.bytes);
        self.lasting_digests += other.lasting_digests;
        self.footprint += other.footprint;
    }
}

pub(crate) enum Measured {
    Room(Box<Room>),
    /// It depends on what becomes of the messages that are on their way.
    Undecided,
    QueueGone,
    /// Its counts are wrong until a repair, because messages were cleared under etcd's alarm.
    Unsealed(Box<Rules>),
}

impl Room {
    pub(crate) fn fits(&mut self, need: Need, now: Instant) -> bool {
        if now > self.counted + FRESH {
            (self.messages, self.bytes) = (self.messages.min(BATCH_MESSAGES), self.bytes.min(BATCH_BYTES));
            // All the publishers of all queues share the budget, and what is kept here may have been given to another.
            let kept = if now > self.counted + FOOTPRINT_LASTS { 0 } else { BATCH_FOOTPRINT };
            self.footprint = self.footprint.map(|footprint| footprint.min(kept));
        }
        self.messages >= need.messages
            && self.bytes >= need.bytes
            && self.lasting_digests >= need.lasting_digests
            && self.footprint.is_none_or(|footprint| footprint >= need.footprint)
    }

    pub(crate) fn take(&mut self, need: Need) {
        (self.messages, self.bytes) = (self.messages - need.messages, self.bytes - need.bytes);
        self.lasting_digests -= need.lasting_digests;
        self.footprint = self.footprint.map(|footprint| footprint - need.footprint);
    }

    /// Finds room for messages, evicting kept completions and expired digests if need be. `pending` is what this publisher
    /// has sent that the count may not include.
    pub(crate) async fn measure(ctx: &Context, queue: Generation, need: Need, pending: Need) -> Result<Measured> {
        let Need { messages, bytes, lasting_digests, footprint } = need;
        loop {
            let Some((census, account)) = Account::with_census(ctx, queue).await? else {
                return Ok(Measured::QueueGone);
            };
            let (kept, kept_bytes) = census.tally.of(Log::Completed);
            if census.is_unsealed {
                return Ok(Measured::Unsealed(Box::new(census.rules)));
            }
            let (limits, used) = (&census.rules.settings, census.tally.total());
            let free_messages = limits.max_messages.saturating_sub(used.0.saturating_add(pending.messages));
            let free_bytes = limits.max_bytes.saturating_sub(used.1.saturating_add(pending.bytes));
            let lasting = census.tally.count(Row::LastingDigests).max(0) as u64;
            let free_digests = limits.max_messages.saturating_sub(lasting.saturating_add(pending.messages));
            if free_messages >= messages && free_bytes >= bytes && free_digests >= lasting_digests {
                // Each kept completion has an index node too.
                let could_free = kept.saturating_mul(2 * NODE_BYTES).saturating_add(kept_bytes);
                let footprint = match account.draw(ctx, &census, footprint, pending.footprint).await? {
                    Share::Granted(bytes) => Some(bytes),
                    Share::Unlimited => None,
                    Share::Outdated => continue,
                    // What takes no more room, such as a replacement, goes ahead in a root that is over its budget.
                    Share::Refused { .. } if footprint == 0 => Some(0),
                    Share::Refused { .. } if !pending.is_nothing() => return Ok(Measured::Undecided),
                    Share::Refused { shortfall, .. }
                        if shortfall <= could_free && evict_some(ctx, queue, &census).await? =>
                    {
                        continue;
                    }
                    Share::Refused { error, .. } => return Err(error),
                };
                // Every other writer may be doing the same.
                let shares = 2 * census.writers as u64;
                let (messages, bytes) = ((free_messages / shares).max(messages), (free_bytes / shares).max(bytes));
                let lasting_digests = (free_digests / shares).max(lasting_digests);
                let room = Self {
                    queue,
                    is_mixed: census.tally.has_unchecked_ids(),
                    rules: census.rules,
                    messages,
                    bytes,
                    lasting_digests,
                    footprint,
                    counted: Instant::now(),
                };
                return Ok(Measured::Room(Box::new(room)));
            }
            if !pending.is_nothing() {
                return Ok(Measured::Undecided);
            }
            if free_digests < lasting_digests {
                // Briefly, since the client's other publishes wait meanwhile.
                let limits = ReapLimits { max_time: Duration::from_millis(50), ..ReapLimits::default() };
                if reap(ctx, queue, &limits).await?.expired > 0 {
                    continue;
                }
                return Err(remembers_too_many(&census));
            }
            let would_help = used.0.saturating_sub(kept) + messages <= limits.max_messages
                && used.1.saturating_sub(kept_bytes) + bytes <= limits.max_bytes;
            if !would_help || !evict_some(ctx, queue, &census).await? {
                return Err(full(&census, free_messages < messages));
            }
        }
    }
}

/// Whether the queue could hold `tally`.
pub(crate) fn check_limits(census: &Census, tally: &Tally) -> Result<()> {
    let (limits, (messages, bytes)) = (&census.rules.settings, tally.total());
    if messages > limits.max_messages || bytes > limits.max_bytes {
        Err(full(census, messages > limits.max_messages))
    } else if tally.count(Row::LastingDigests).max(0) as u64 > limits.max_messages {
        Err(remembers_too_many(census))
    } else {
        Ok(())
    }
}

fn remembers_too_many(census: &Census) -> Error {
    let (limit, count) = (census.rules.settings.max_messages, census.tally.count(Row::LastingDigests));
    let cause = format!("max_messages is {limit}, and it remembers {count} messages that are unique for a period");
    Error::new(ErrorKind::QueueFull, format_args!("the queue is full: {cause}"))
}

fn full(census: &Census, by_count: bool) -> Error {
    let describe = |log: Log| {
        let (messages, bytes) = census.tally.of(log);
        let state = if log.is_ready() { "ready or running" } else { log.state() };
        (messages > 0).then(|| format!("{messages} {state} ({bytes} bytes)"))
    };
    let held: Vec<String> = [Log::any_ready()].into_iter().chain(Log::NOT_READY).filter_map(describe).collect();
    let limit = match by_count {
        true => format!("max_messages is {}", census.rules.settings.max_messages),
        false => format!("max_bytes is {}", census.rules.settings.max_bytes),
    };
    let held = if held.is_empty() { "nothing".to_owned() } else { held.join(", ") };
    Error::new(ErrorKind::QueueFull, format_args!("the queue is full: {limit}, and it holds {held}"))
}
