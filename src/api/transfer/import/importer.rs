//! [`Import`], which checks the lines of an export and stores them in batches.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;

use super::backlog::Backlog;
use super::journal::{Journal, JournalGuard};
use super::parents::record_missing_parents;
use super::run::{Fingerprints, ImportProgress, ImportRun};
use crate::api::queue::Queue;
use crate::base::{Error, Result};
use crate::commit::Rejection;
use crate::commit::sizing::TxnSize;
use crate::context::Context;
use crate::counts::QueueCounts;
use crate::engine::Engine;
use crate::log::Tail;
use crate::lookup::Tombstones;
use crate::maintenance::budget::check_budget;
use crate::maintenance::{Chore, ReapLimits, ResultReservation, reap};
use crate::message::portable::{ExportLine, Portable};
use crate::message::{Change, MessageId, Pointer, transition};
use crate::publish::admission::{Need, check_limits};
use crate::schema::layout::{Log, Place};
use crate::schema::{Digest, QueueId, Settings, Uid};
use crate::store::{Attempt, Freshness, Node, Op, Path};

/// The most bytes of payload and result that fit one transaction together.
const BYTES_TOGETHER: usize = 768 * 1024;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// An import in progress. [`add`](Self::add) lines, [`flush`](Self::flush) from time to time, and then
/// [`finish`](Self::finish).
///
/// Messages keep their ids, states and histories, except that running messages become ready. A message whose id is
/// already in the queue is skipped. Until an import is finished, the queue remembers which messages the import has
/// stored. So an interrupted import can be run again from the start without storing any message twice, even from a fresh
/// export and while consumers are running.
///
/// A line with no id is a new message, unless the import begins with all the lines that an unfinished import had read.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
/// use coordq::{Client, StreamExt};
///
/// let old = Client::connect("memory://").await?.raw_queue("emails")?;
/// let new = Client::connect("memory://").await?.raw_queue("emails")?;
/// let id = old.publish("hello").await?.id();
///
/// let (mut lines, mut import) = (old.export(), new.import());
/// while let Some(line) = lines.next().await {
///     import.add(line?.as_bytes())?;
/// }
/// assert_eq!(import.finish().await?.stored, 1);
/// assert!(new.get(id).await?.is_some());
/// # Ok(()) }
/// ```
#[must_use = "nothing is imported until lines are added and flushed"]
pub struct Import {
    handle: Queue<()>,
    /// The fingerprints of all lines so far.
    fingerprints: Fingerprints,
    /// The lines to be stored next. Later lines are in the backlog.
    pending: VecDeque<Pending>,
    backlog: Backlog,
    /// How many lines have left the backlog.
    lines_taken: usize,
    /// The fingerprint of the first line that has no id. From that line on, the import needs a run.
    first_without_id: Option<Uid>,
    run: Option<ImportRun>,
    /// A random number that distinguishes this import from another import that takes over its run.
    holder: Option<u64>,
    /// The queue that the lines come from, as the last header gives it. With no header, this is an id made from the first
    /// line.
    source: Option<QueueId>,
    exported_settings: Option<Settings>,
    lacks_end: bool,
    journal: Option<Journal>,
    /// Keeps the imported results from eviction, for children that are still to be imported.
    reservation: Option<ResultReservation>,
    /// How many lines to try in the next transaction.
    batch_size: usize,
    imported: Imported,
}

/// A parsed line that is waiting to be stored.
struct Pending {
    line: ExportLine,
    /// The line's position in the import, counted from 0.
    index: usize,
    lacks_id: bool,
}

/// What an import has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// How many messages the import stored.
    pub stored: u64,
    /// How many messages were skipped, because they were already in the queue or an earlier try had stored them.
    pub skipped: u64,
    /// How many of the stored messages have an equal message in the queue, such as a message with the same title. The
    /// message that was there first remains the one that keeps further equal messages from being published. Each
    /// duplicate's id is logged through `tracing`.
    pub duplicates: u64,
}

impl<T> Queue<T> {
    /// Begins an import of the lines that [`export`](Self::export) gave.
    ///
    /// The queue is created if it does not exist. It takes the export's settings if it is unused and has the default
    /// settings. An export that is over its own limits is still imported in full, if the queue is empty and its limits
    /// are no lower than the export's.
    pub fn import(&self) -> Import {
        Import {
            handle: self.untyped(),
            fingerprints: Fingerprints::default(),
            pending: VecDeque::new(),
            backlog: Backlog::new(),
            lines_taken: 0,
            first_without_id: None,
            run: None,
            holder: None,
            source: None,
            exported_settings: None,
            lacks_end: false,
            journal: None,
            reservation: None,
            batch_size: usize::MAX,
            imported: Imported::default(),
        }
    }
}

impl Import {
    /// Checks one line, and holds it until the next flush. A blank line is ignored.
    ///
    /// # Errors
    /// `InvalidArgument`, `InvalidName` or `TooLarge`, saying what is wrong with the line. The import can go on without
    /// that line.
    pub fn add(&mut self, line: &[u8]) -> Result<()> {
        let text = line.strip_prefix(BOM).unwrap_or(line).trim_ascii();
        if text.is_empty() {
            return Ok(());
        }
        let fingerprint = self.fingerprints.after(text);
        let (line, lacks_id) = parse(self.handle.client.context()?, text, fingerprint)?;
        self.backlog.push(text)?;
        self.fingerprints.0.push(fingerprint);
        self.lacks_end =
            matches!(line, ExportLine::Header { .. }) || self.lacks_end && !matches!(line, ExportLine::End);
        self.source.get_or_insert(QueueId::of(fingerprint));
        self.first_without_id = self.first_without_id.or(lacks_id.then_some(fingerprint));
        Ok(())
    }

    /// The counts for the lines that have been flushed so far.
    pub fn imported(&self) -> Imported {
        self.imported
    }

    /// Stores the lines that were added.
    ///
    /// While lines with no id repeat the lines of an unfinished import, they are held back until it is clear whether this
    /// import is a repeat of that one. `flush` can be called again after an error, or after its future is dropped.
    ///
    /// # Errors
    /// As for publishing, or `Conflict` if a later import of the same lines has taken this one over.
    pub async fn flush(&mut self) -> Result<()> {
        self.store_lines(false).await
    }

    /// Flushes, and then makes the queue forget the import. Importing the same lines after that would bring back messages
    /// that have left the queue, and would store the messages with no id again.
    ///
    /// # Errors
    /// `InvalidArgument` if the export's last line was never added. The queue then still remembers what was stored.
    pub async fn finish(mut self) -> Result<Imported> {
        self.store_lines(!self.lacks_end).await?;
        if self.lacks_end {
            return Err(Error::invalid("the export was cut short: its last line, {\"end\":true}, is missing"));
        }
        let ctx = self.handle.client.context()?;
        if let Some(reservation) = self.reservation {
            reservation.end(ctx).await;
        }
        if let Some(journal) = self.journal {
            self.handle.client.engine.chores.add(journal.queue, Chore::MoveWaiting);
            ctx.retry_transient(|| journal.forget(ctx)).await?;
        }
        if let Some(mut run) = self.run {
            run.forget(ctx).await?;
        }
        Ok(self.imported)
    }

    async fn store_lines(&mut self, has_all_lines: bool) -> Result<()> {
        if let Some(first) = self.first_without_id.filter(|_| self.run.is_none()) {
            let (ctx, queue) = (self.handle.client.context()?, self.handle.find_or_create().await?);
            let (holder, lines) = (*self.holder.get_or_insert_with(|| ctx.env.random()), &self.fingerprints);
            let choose = || ImportRun::choose(ctx, queue, holder, first, lines, has_all_lines);
            let Some(run) = ctx.retry_transient(choose).await? else { return Ok(()) };
            self.run = Some(run);
        }
        loop {
            if self.pending.is_empty() {
                self.take_from_backlog()?;
            }
            match self.pending.front().map(|pending| &pending.line) {
                None => return Ok(()),
                Some(ExportLine::Header { source, settings }) => {
                    (self.source, self.exported_settings) = (Some(*source), Some(settings.clone()));
                    self.take_settings(settings).await?;
                    self.record_source(*source).await?;
                }
                Some(ExportLine::Cron(schedule)) => drop(crate::api::publish::store(&self.handle, schedule).await?),
                Some(ExportLine::End) => {}
                Some(ExportLine::Message(_) | ExportLine::Digest(..)) => {
                    self.store_some().await?;
                    continue;
                }
            }
            self.pending.pop_front();
        }
    }

    fn take_from_backlog(&mut self) -> Result<()> {
        let ctx = self.handle.client.context()?;
        for text in self.backlog.take_some()? {
            let (index, fingerprint) = (self.lines_taken, self.fingerprints.0[self.lines_taken]);
            let spare_uid = self.run.as_ref().map_or(fingerprint, |run| run.uid_for(fingerprint));
            let (line, lacks_id) = parse(ctx, &text, spare_uid)?;
            self.pending.push_back(Pending { line, index, lacks_id });
            self.lines_taken += 1;
        }
        Ok(())
    }

    async fn record_source(&self, source: QueueId) -> Result<()> {
        let (ctx, queue) = (self.handle.client.context()?, self.handle.find_or_create().await?);
        // A conflict means that the source has been recorded before.
        let ops = [Op::exists(queue.wake()), Op::create_dir(queue.import_source(source))];
        ctx.retry_transient(|| ctx.store.try_commit(&ops)).await.map(drop)
    }

    async fn take_settings(&self, exported: &Settings) -> Result<()> {
        let is_new = self.handle.stats().await?.published == 0 && self.handle.settings().await? == Settings::default();
        if is_new {
            self.handle.configure(|settings| settings.clone_from(exported)).await?;
        }
        if is_new && exported.paused {
            tracing::warn!(queue = ?self.handle.name, "the queue is paused, as the exported one was");
        } else if self.handle.settings().await? != *exported {
            tracing::warn!(queue = ?self.handle.name, "the queue keeps its own settings, which are not the export's");
        }
        Ok(())
    }

    /// Stores or skips one batch of the pending lines. May return without doing either, as after a conflict, in which
    /// case the caller tries again.
    async fn store_some(&mut self) -> Result<()> {
        let client = self.handle.client.clone();
        let (ctx, queue) = (client.context()?, self.journal().await?.queue);
        let queue_counts = self.handle.queue_counts(queue).await?;
        if queue_counts.is_unsealed {
            return crate::audit::reseal(ctx, &self.handle.name, queue).await;
        }
        let mut survey = self.survey(ctx, queue_counts).await?;
        let mut batch = self.plan_batch(ctx, &mut survey).await?;
        let (Survey { queue_counts, guard, progress, given, tombstones, .. }, mut change) =
            (survey, std::mem::replace(&mut batch.change, Change::new(queue)));
        if !change.ops().is_empty() {
            match ctx
                .retry_transient(|| check_budget(ctx, queue, Some(&queue_counts), change.tally().footprint()))
                .await
            {
                // Fewer lines may still fit.
                Err(error) if error.is_for_want_of_room() && batch.taken > 1 => {
                    self.batch_size = batch.taken / 2;
                    return Ok(());
                }
                checked => checked?,
            }
            let entry = self.journal().await?.add_entry(ctx, guard, &batch.uids, &mut change);
            let lines_stored = self.pending[0].index + batch.taken;
            change.extend(self.run.as_ref().map(|run| run.advance(&progress, lines_stored, &self.fingerprints)));
            if commit(&client.engine, change).await? == Attempt::Conflict {
                return Ok(());
            }
            self.run.iter_mut().for_each(ImportRun::confirm);
            self.journal().await?.confirm(entry, &batch.uids);
        }
        self.count_as_done(&batch);
        let uids = BTreeSet::from_iter(batch.uids);
        tombstones.erase(ctx, &Vec::from_iter(given.into_iter().filter(|id| uids.contains(&id.uid)))).await
    }

    /// The import's journal. The first call creates the queue if it does not exist.
    async fn journal(&mut self) -> Result<&mut Journal> {
        Ok(match &mut self.journal {
            Some(journal) => journal,
            none => none.insert(Journal::new(self.handle.find_or_create().await?)),
        })
    }

    /// How many lines to try in one transaction. The lines must all be digests, or all be messages for the same log.
    fn lines_to_try(&self, ctx: &Context) -> usize {
        let log_of = |line: &ExportLine| match line {
            ExportLine::Message(message) => Some(Some(message.log)),
            ExportLine::Digest(..) => Some(None),
            ExportLine::Header { .. } | ExportLine::Cron(_) | ExportLine::End => None,
        };
        let alike = self.pending.iter().take_while(|next| log_of(&next.line) == log_of(&self.pending[0].line));
        alike.take(self.batch_size.min(ctx.bucket_size as usize)).count()
    }

    /// Reads what the queue already has of the first pending lines, and prepares the queue for those lines.
    async fn survey(&mut self, ctx: &Context, queue_counts: QueueCounts) -> Result<Survey> {
        let (count, queue) = (self.lines_to_try(ctx), self.journal().await?.queue);
        let journal = self.journal.get_or_insert_with(|| Journal::new(queue));
        let ids = Vec::from_iter(self.pending.range(..count).filter_map(|next| Some(message_of(&next.line)?.id)));
        let (stored, guard) = journal.recall(ctx, self.source.unwrap_or(queue), &ids).await?;
        let messages = self.pending.range_mut(..count).filter_map(|next| match &mut next.line {
            ExportLine::Message(message) => Some(&mut **message),
            _ => None,
        });
        record_missing_parents(ctx, journal, self.exported_settings.is_some(), messages).await?;
        // An id that this import has made up has never been in the queue.
        let given = self.pending.range(..count).filter(|next| !next.lacks_id);
        let given = Vec::from_iter(given.filter_map(|next| Some(message_of(&next.line)?.id)));
        let tombstones =
            ctx.retry_transient(|| Tombstones::read(&*ctx.store, queue, &given, Freshness::Monotonic)).await?;

        let lines = Vec::from_iter(self.pending.range(..count).map(|pending| &pending.line));
        let has_any = |picks: fn(&Portable) -> bool| lines.iter().filter_map(|line| message_of(line)).any(picks);
        match &mut self.reservation {
            Some(reservation) => reservation.renew_if_due(ctx).await?,
            None if has_any(|message| message.result.is_some()) => {
                self.reservation = Some(ResultReservation::for_all(ctx, queue).await?)
            }
            None => {}
        }
        // A child's result references go in a directory that is made with the waiting log.
        if has_any(|message| message.past.dependency.is_some()) {
            ctx.retry_transient(|| Tail::open(&*ctx.store, queue, Log::Waiting)).await?;
        }
        let held = held_digests(ctx, queue, &lines).await?;
        let progress = match &mut self.run {
            Some(run) => run.progress(ctx).await?,
            None => ImportProgress::default(),
        };
        Ok(Survey { queue, count, queue_counts, stored, guard, held, progress, given, tombstones })
    }

    /// Takes as many of the surveyed lines as fit one transaction and the queue's limits. Fails if not even the first
    /// line fits.
    async fn plan_batch(&self, ctx: &Context, survey: &mut Survey) -> Result<LineBatch> {
        let Survey { queue, count, queue_counts, stored, held, progress, .. } = survey;
        let (queue, journal) = (*queue, self.journal.as_ref());
        // Version 0.1.0 keeps no record of a run, and its journal entries list a line with no id by the line's
        // fingerprint.
        let was_stored = |&Pending { index, lacks_id, .. }: &Pending| {
            lacks_id
                && (index < progress.lines_stored
                    || journal.is_some_and(|journal| journal.has(self.fingerprints.0[index])))
        };
        let own_messages = journal.map_or(0, Journal::count).max(self.imported.stored + self.imported.skipped);
        let is_limited =
            !self.exported_settings.as_ref().is_some_and(|exported| is_restoring(queue_counts, exported, own_messages));
        let source = self.exported_settings.as_ref().and(self.source);
        let mut batch =
            LineBatch { change: Change::new(queue), taken: 0, skipped: 0, uids: Vec::new(), duplicates: Vec::new() };
        let mut size = TxnSize::new(&*ctx.store);
        for pending @ Pending { line, .. } in self.pending.range(..*count) {
            let message = message_of(line);
            let is_there = was_stored(pending) || message.is_some_and(|message| !stored.insert(message.id.uid));
            let has_equal = !is_there && digest_of(line).is_some_and(|digest| !held.insert(digest));
            if is_there {
                batch.skipped += 1;
            } else if let Some((next, ahead)) = restore(ctx, queue, source, line, has_equal) {
                let mut tally = *batch.change.tally();
                tally += *next.tally();
                size.add_change(&next);
                size.add_bytes(Uid::BYTES);
                let mut has_room = if is_limited {
                    check_limits(queue_counts, Need::of_tally(&tally), Need::default())
                } else {
                    Ok(())
                };
                if batch.taken > 0 && !size.fits() {
                    break;
                }
                if has_room.is_ok() && ahead.is_some() {
                    // Check the budget before the body is written. If the rest of the message were refused afterwards, no
                    // count would include the body.
                    has_room =
                        ctx.retry_transient(|| check_budget(ctx, queue, Some(queue_counts), tally.footprint())).await;
                }
                match has_room {
                    Err(error) if error.is_for_want_of_room() && batch.taken > 0 => break,
                    has_room => has_room?,
                }
                if let Some(ahead) = ahead {
                    commit(&self.handle.client.engine, ahead).await?;
                }
                batch.change.merge(next);
                batch.uids.extend(message.map(|message| message.id.uid));
                batch.duplicates.extend(message.filter(|_| has_equal).map(|message| message.id));
            }
            batch.taken += 1;
        }
        Ok(batch)
    }

    fn count_as_done(&mut self, batch: &LineBatch) {
        for id in &batch.duplicates {
            tracing::warn!(%id, "stored a message although an equal one is in the queue");
        }
        self.imported.stored += batch.uids.len() as u64;
        self.imported.skipped += batch.skipped;
        self.imported.duplicates += batch.duplicates.len() as u64;
        self.pending.drain(..batch.taken);
        self.batch_size = 2 * batch.taken;
    }
}

/// What the queue already has of the first `count` pending lines.
struct Survey {
    queue: QueueId,
    count: usize,
    queue_counts: QueueCounts,
    /// The messages that must not be stored again. `guard` is the condition that no other import has stored any since.
    stored: BTreeSet<Uid>,
    guard: JournalGuard,
    /// The lines' digests that are already taken in the queue.
    held: BTreeSet<Digest>,
    progress: ImportProgress,
    /// The ids that the lines give. `tombstones` holds the tombstones of those ids.
    given: Vec<MessageId>,
    tombstones: Tombstones,
}

/// The first `taken` pending lines, as one change.
struct LineBatch {
    change: Change,
    taken: usize,
    skipped: u64,
    /// The messages that the change stores. `duplicates` lists those that have an equal message in the queue.
    uids: Vec<Uid>,
    duplicates: Vec<MessageId>,
}

/// Parses a line, and also returns whether the line is a message with no id. Such a message gets `spare_uid`.
fn parse(ctx: &Context, text: &[u8], spare_uid: Uid) -> Result<(ExportLine, bool)> {
    let spare_id = MessageId { origin: Place { log: Log::any_ready(), bucket: 0 }, uid: spare_uid };
    let line = ExportLine::parse(text, spare_id, ctx.env.now_ms())?;
    let lacks_id = message_of(&line).is_some_and(|message| message.id == spare_id);
    Ok((line, lacks_id))
}

/// Whether the queue holds only the import's own messages, and has limits no lower than the export's. Such a queue must
/// accept everything that the exported queue held. That can be more than the limits allow, if the limits were lowered or
/// the messages grew.
fn is_restoring(queue_counts: &QueueCounts, exported: &Settings, own_messages: u64) -> bool {
    let limits = &queue_counts.control.settings;
    queue_counts.tally.total().0 <= own_messages
        && limits.max_messages >= exported.max_messages
        && limits.max_bytes >= exported.max_bytes
}

fn message_of(line: &ExportLine) -> Option<&Portable> {
    if let ExportLine::Message(message) = line { Some(message) } else { None }
}

fn digest_of(line: &ExportLine) -> Option<Digest> {
    if let ExportLine::Digest(digest, _) = line { Some(*digest) } else { message_of(line)?.digest() }
}

/// The change that stores a line, and any change that must commit before it. `has_equal` says that the line's digest is
/// taken.
fn restore(
    ctx: &Context,
    queue: QueueId,
    source: Option<QueueId>,
    line: &ExportLine,
    has_equal: bool,
) -> Option<(Change, Option<Change>)> {
    match line {
        ExportLine::Message(message) => {
            let message = if has_equal { &message.without_uniqueness() } else { &**message };
            let is_large =
                message.draft.payload.len() + message.result.as_ref().map_or(0, |result| result.len()) > BYTES_TOGETHER;
            Some(transition::restore(queue, source, message, ctx.env.random() as u16, is_large, ctx.env.now_ms()))
        }
        ExportLine::Digest(digest, pointer) if !has_equal && !pointer.has_expired(ctx.env.now_ms()) => {
            Some((transition::restore_digest(queue, *digest, pointer), None))
        }
        _ => None,
    }
}

/// The lines' digests that the queue already has. Any lapsed digest is reaped first.
async fn held_digests(ctx: &Context, queue: QueueId, lines: &[&ExportLine]) -> Result<BTreeSet<Digest>> {
    let digests: Vec<Digest> = lines.iter().filter_map(|line| digest_of(line)).collect();
    let paths: Vec<Path> = digests.iter().map(|&digest| queue.digest(digest)).collect();
    loop {
        let nodes = ctx.retry_transient(|| ctx.store.read_all(&paths, Freshness::Monotonic)).await?;
        let has_lapsed = |(path, node): (&Path, &Option<Node>)| {
            node.as_ref().is_some_and(|node| {
                Pointer::decode(path, node).is_ok_and(|(_, digest)| digest.has_expired(ctx.env.now_ms()))
            })
        };
        if !paths.iter().zip(&nodes).any(has_lapsed) {
            return Ok(digests.into_iter().zip(nodes).filter_map(|(digest, node)| node.map(|_| digest)).collect());
        }
        reap(ctx, queue, &ReapLimits::default()).await?;
    }
}

async fn commit(engine: &Engine, change: Change) -> Result<Attempt> {
    let ctx = &engine.ctx;
    ctx.retry_transient(|| {
        ctx.take_space_to_publish_all(change.ops().len(), change.largest_value(), change.stored_bytes())
    })
    .await?;
    match engine.owner().await?.publish(change, None).answer(ctx).await {
        Ok(_) => Ok(Attempt::Committed),
        Err(Rejection::Failed(error)) => Err(error),
        Err(_) => Ok(Attempt::Conflict),
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Import")
            .field("queue", &self.handle.name)
            .field("imported", &self.imported)
            .finish_non_exhaustive()
    }
}
