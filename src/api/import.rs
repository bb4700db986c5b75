//! Reading an export into a queue.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;

use super::Queue;
use super::commit::answer;
use super::import_backlog::Backlog;
use super::import_notes::Notes;
use super::import_parents::note_missing_parents;
use super::import_run::{Fingerprints, Progress, Run};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::layout::{Log, Place};
use crate::log::Tail;
use crate::message::portable::{Line, Portable};
use crate::message::{Change, MessageId, Pointer, transition};
use crate::owner::{Census, Rejection};
use crate::settings::Settings;
use crate::store::{Freshness, Node, Op, Path};
use crate::token::{Digest, Generation, Uid};
use crate::tombstones::Tombstones;
use crate::upkeep::budget::check_budget;
use crate::upkeep::room::check_limits;
use crate::upkeep::{ReapLimits, Reservation, reap};

/// With more, a payload and a result do not fit one transaction.
const BYTES_TOGETHER: usize = 768 * 1024;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// An import under way: [`add`](Self::add) lines, [`flush`](Self::flush) now and then, and [`finish`](Self::finish).
///
/// Messages keep their ids, states and histories, and those that were running are ready. A message whose id is in the
/// queue is skipped. Until an import is finished the queue remembers what it stored, so one that was cut off can be made
/// again from the start, even from a fresh export and with consumers at work, and doubles nothing.
///
/// A line with no id is a new message, unless the import begins with all the lines that an unfinished one had read.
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
    /// Of all lines so far.
    fingerprints: Fingerprints,
    /// The lines to be stored next. The backlog has those after them.
    pending: VecDeque<Pending>,
    backlog: Backlog,
    /// How many lines have left the backlog.
    lines_taken: usize,
    /// The fingerprint of the first line that has no id. From that line on, the import needs a run.
    first_without_id: Option<Uid>,
    run: Option<Run>,
    /// Tells this import from another that takes its run over.
    holder: Option<u64>,
    /// What the lines come from: the last header's queue or, with none, the first line.
    source: Option<Generation>,
    exported_settings: Option<Settings>,
    lacks_end: bool,
    memory: Option<Notes>,
    /// Keeps the results that have come, for children that are still to come.
    reservation: Option<Reservation>,
    /// How many lines to try in the next transaction.
    batch: usize,
    imported: Imported,
}

struct Pending {
    line: Line,
    /// From 0.
    index: usize,
    lacks_id: bool,
}

/// What an import has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// Messages that it stored.
    pub stored: u64,
    /// Those that are in the queue already, or that an earlier try stored.
    pub skipped: u64,
    /// Those of the stored that have an equal in the queue, such as a message with the same title. The equal stays the
    /// one that keeps further equals from being published. `tracing` names each.
    pub duplicates: u64,
}

impl<T> Queue<T> {
    /// Begins an import of what [`export`](Self::export) gave. The queue is made if need be, and takes the export's settings
    /// if it is unused and has the defaults. An export that is over its own limits still goes whole into an empty queue
    /// whose limits are no lower.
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
            memory: None,
            reservation: None,
            batch: usize::MAX,
            imported: Imported::default(),
        }
    }
}

impl Import {
    /// Checks one line, and holds it until the next flush. A blank line is passed over.
    ///
    /// # Errors
    /// `InvalidArgument`, `InvalidName` or `TooLarge`, saying what is wrong with it. The import can go on without it.
    pub fn add(&mut self, line: &[u8]) -> Result<()> {
        let text = line.strip_prefix(BOM).unwrap_or(line).trim_ascii();
        if text.is_empty() {
            return Ok(());
        }
        let fingerprint = self.fingerprints.after(text);
        let (line, lacks_id) = parse(self.handle.client.context()?, text, fingerprint)?;
        self.backlog.push(text)?;
        self.fingerprints.0.push(fingerprint);
        self.lacks_end = matches!(line, Line::Header { .. }) || self.lacks_end && !matches!(line, Line::End);
        self.source.get_or_insert(Generation::of(fingerprint));
        self.first_without_id = self.first_without_id.or(lacks_id.then_some(fingerprint));
        Ok(())
    }

    /// What has been flushed so far.
    pub fn imported(&self) -> Imported {
        self.imported
    }

    /// Stores the lines that were added. While lines with no id repeat those of an unfinished import, they are held back
    /// until it is known whether this is that import again. After an error, or if the future is dropped, it can be called
    /// again.
    ///
    /// # Errors
    /// As for publishing, or `Conflict` if a later import of the same lines has taken this one over.
    pub async fn flush(&mut self) -> Result<()> {
        self.store_lines(false).await
    }

    /// Flushes, and has the queue forget the import. The same lines would then bring back messages that have left it, and
    /// those with no id would be stored again.
    ///
    /// # Errors
    /// `InvalidArgument` if the export's last line never came. What was stored is remembered.
    pub async fn finish(mut self) -> Result<Imported> {
        self.store_lines(!self.lacks_end).await?;
        if self.lacks_end {
            return Err(Error::invalid("the export was cut short: its last line, {\"end\":true}, is missing"));
        }
        let ctx = self.handle.client.context()?;
        if let Some(reservation) = self.reservation {
            reservation.end(ctx).await;
        }
        if let Some(memory) = self.memory {
            self.handle.client.engine.trimmer.note_waiting(memory.queue);
            ctx.patiently(|| memory.forget(ctx)).await?;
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
            let choose = || Run::choose(ctx, queue, holder, first, lines, has_all_lines);
            let Some(run) = ctx.patiently(choose).await? else { return Ok(()) };
            self.run = Some(run);
        }
        loop {
            if self.pending.is_empty() {
                self.take_from_backlog()?;
            }
            match self.pending.front().map(|pending| &pending.line) {
                None => return Ok(()),
                Some(Line::Header { source, settings }) => {
                    (self.source, self.exported_settings) = (Some(*source), Some(settings.clone()));
                    self.take_settings(settings).await?;
                    self.note_source(*source).await?;
                }
                Some(Line::Cron(schedule)) => drop(super::cron::store(&self.handle, schedule).await?),
                Some(Line::End) => {}
                Some(Line::Message(_) | Line::Digest(..)) => {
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

    async fn note_source(&self, source: Generation) -> Result<()> {
        let (ctx, queue) = (self.handle.client.context()?, self.handle.find_or_create().await?);
        // A conflict means that it has been noted before.
        let ops = [Op::exists(queue.wake()), Op::create_dir(queue.import_source(source))];
        ctx.patiently(|| ctx.store.try_commit(&ops)).await.map(drop)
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

    /// Stores or skips some lines from the front, or finds that it must look again.
    async fn store_some(&mut self) -> Result<()> {
        let engine = self.handle.client.engine.clone();
        let ctx = self.handle.client.context()?;
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => none.insert(Notes::new(self.handle.find_or_create().await?)),
        };
        let (queue, census) = (memory.queue, self.handle.census(memory.queue).await?);
        if census.is_unsealed {
            return crate::audit::reseal(ctx, &self.handle.name, queue).await;
        }
        let log_of = |line: &Line| match line {
            Line::Message(message) => Some(Some(message.log)),
            Line::Digest(..) => Some(None),
            Line::Header { .. } | Line::Cron(_) | Line::End => None,
        };
        let alike = self.pending.iter().take_while(|next| log_of(&next.line) == log_of(&self.pending[0].line));
        let count = alike.take(self.batch.min(ctx.bucket_size as usize)).count();
        let ids: Vec<MessageId> =
            self.pending.range(..count).filter_map(|next| Some(message_of(&next.line)?.id)).collect();
        let (mut stored, guard) = memory.recall(ctx, self.source.unwrap_or(queue), &ids).await?;
        let messages = self.pending.range_mut(..count).filter_map(|next| match &mut next.line {
            Line::Message(message) => Some(&mut **message),
            _ => None,
        });
        note_missing_parents(ctx, memory, self.exported_settings.is_some(), messages).await?;
        // An id that this import has made up has never been in the queue.
        let given = self.pending.range(..count).filter(|next| !next.lacks_id);
        let given = Vec::from_iter(given.filter_map(|next| Some(message_of(&next.line)?.id)));
        let tombstones = ctx.patiently(|| Tombstones::read(&*ctx.store, queue, &given, Freshness::Monotonic)).await?;
        let has_result =
            self.pending.range(..count).any(|next| message_of(&next.line).is_some_and(|it| it.result.is_some()));
        match &mut self.reservation {
            Some(reservation) => reservation.renew_if_due(ctx).await?,
            None if has_result => self.reservation = Some(Reservation::for_all(ctx, queue).await?),
            None => {}
        }
        let batch: Vec<&Pending> = self.pending.range(..count).collect();
        let lines: Vec<&Line> = batch.iter().map(|pending| &pending.line).collect();

        // Pins go in a directory that is made with the waiting log.
        if lines.iter().filter_map(|line| message_of(line)).any(|message| message.past.dependency.is_some()) {
            ctx.patiently(|| Tail::open(&*ctx.store, queue, Log::Waiting)).await?;
        }
        let mut held = held_digests(ctx, queue, &lines).await?;
        let progress = match &mut self.run {
            Some(run) => run.progress(ctx).await?,
            None => Progress::default(),
        };
        // Version 0.1.0 keeps no record of a run, and its notes name such a line by its fingerprint.
        let was_stored = |&Pending { index, lacks_id, .. }: &Pending| {
            lacks_id && (index < progress.lines_stored || memory.has(self.fingerprints.0[index]))
        };
        let own_messages = memory.count().max(self.imported.stored + self.imported.skipped);
        let is_limited = !self.exported_settings.as_ref().is_some_and(|its| restores(&census, its, own_messages));

        let (mut change, mut skipped, mut taken) = (Change::new(queue), 0, 0);
        let (mut uids, mut duplicates, mut load) = (Vec::new(), Vec::new(), Notes::LOAD);
        let mut dirs = BTreeSet::new();
        for pending @ Pending { line, .. } in &batch {
            let message = message_of(line);
            let is_there = was_stored(pending) || message.is_some_and(|message| !stored.insert(message.id.uid));
            let has_equal = !is_there && digest_of(line).is_some_and(|digest| !held.insert(digest));
            if is_there {
                skipped += 1;
            } else if let Some((mut next, ahead)) = restore(ctx, queue, line, has_equal) {
                let source = self.exported_settings.as_ref().and(self.source);
                next.tally.checked =
                    message.zip(source).is_some_and(|(message, source)| message.id.was_issued_by(source)).into();
                let new_dirs =
                    next.ops.iter().filter_map(|op| op.needed_dir()).filter(|dir| dirs.insert(dir.to_string()));
                load = load + crate::store::Load::DIR * new_dirs.count() + next.load(&queue.dir());
                let mut tally = census.tally;
                tally += change.tally;
                tally += next.tally;
                match if is_limited { check_limits(&census, &tally) } else { Ok(()) } {
                    _ if taken > 0 && !ctx.store.fits(load) => break,
                    Err(_) if taken > 0 => break,
                    within => within?,
                }
                if let Some(ahead) = ahead {
                    // No count would include this part, if the rest of its message were then refused.
                    let need = change.tally.footprint() + next.tally.footprint();
                    match ctx.patiently(|| check_budget(ctx, queue, Some(&census), need)).await {
                        Err(error) if error.is_for_want_of_room() && taken > 0 => break,
                        checked => checked?,
                    }
                    commit(ctx, &engine.presence, ahead).await?;
                }
                change.absorb(next);
                uids.extend(message.map(|message| message.id.uid));
                duplicates.extend(message.filter(|_| has_equal).map(|message| message.id));
            }
            taken += 1;
        }

        if !change.ops.is_empty() {
            match ctx.patiently(|| check_budget(ctx, queue, Some(&census), change.tally.footprint())).await {
                // Fewer lines may still fit.
                Err(error) if error.is_for_want_of_room() && taken > 1 => {
                    self.batch = taken / 2;
                    return Ok(());
                }
                checked => checked?,
            }
            let note = memory.note(ctx, guard, &uids, &mut change);
            let lines_stored = batch[0].index + taken;
            change.ops.extend(self.run.as_ref().map(|run| run.advance(&progress, lines_stored, &self.fingerprints)));
            if !commit(ctx, &engine.presence, change).await? {
                return Ok(());
            }
            self.run.iter_mut().for_each(Run::confirm);
            memory.confirm(note, &uids);
        }
        for id in &duplicates {
            tracing::warn!(%id, "stored a message although an equal one is in the queue");
        }
        self.imported.stored += uids.len() as u64;
        self.imported.skipped += skipped;
        self.imported.duplicates += duplicates.len() as u64;
        self.pending.drain(..taken);
        self.batch = 2 * taken;
        let uids = BTreeSet::from_iter(uids);
        tombstones.erase(ctx, &Vec::from_iter(given.into_iter().filter(|id| uids.contains(&id.uid)))).await
    }
}

/// Also says whether it is a message with no id, which then gets `spare_uid`.
fn parse(ctx: &Context, text: &[u8], spare_uid: Uid) -> Result<(Line, bool)> {
    let spare_id = MessageId { origin: Place { log: Log::any_ready(), bucket: 0 }, uid: spare_uid };
    let line = Line::parse(text, spare_id, ctx.env.now_ms())?;
    let lacks_id = message_of(&line).is_some_and(|message| message.id == spare_id);
    Ok((line, lacks_id))
}

/// Whether the queue holds nothing but the import's own messages, under limits no lower than the export's. It must then
/// take all that the exported queue held, which is over the limits if they were lowered or its messages grew.
fn restores(census: &Census, exported: &Settings, own_messages: u64) -> bool {
    let limits = &census.rules.settings;
    census.tally.total().0 <= own_messages
        && limits.max_messages >= exported.max_messages
        && limits.max_bytes >= exported.max_bytes
}

fn message_of(line: &Line) -> Option<&Portable> {
    if let Line::Message(message) = line { Some(message) } else { None }
}

fn digest_of(line: &Line) -> Option<Digest> {
    if let Line::Digest(digest, _) = line { Some(*digest) } else { message_of(line)?.digest() }
}

/// The change that stores a line, and one that must go ahead of it. `has_equal` says that its digest is taken.
fn restore(ctx: &Context, queue: Generation, line: &Line, has_equal: bool) -> Option<(Change, Option<Change>)> {
    match line {
        Line::Message(message) => {
            let message = if has_equal { &message.without_uniqueness() } else { &**message };
            let is_large =
                message.draft.payload.len() + message.result.as_ref().map_or(0, |result| result.len()) > BYTES_TOGETHER;
            Some(transition::restore(queue, message, ctx.env.random() as u16, is_large, ctx.env.now_ms()))
        }
        Line::Digest(digest, pointer) if !has_equal && !pointer.has_expired(ctx.env.now_ms()) => {
            Some((transition::restore_digest(queue, *digest, pointer), None))
        }
        _ => None,
    }
}

/// Those of the lines' digests that the queue has. Any that has lapsed is reaped first.
async fn held_digests(ctx: &Context, queue: Generation, lines: &[&Line]) -> Result<BTreeSet<Digest>> {
    let digests: Vec<Digest> = lines.iter().filter_map(|line| digest_of(line)).collect();
    let paths: Vec<Path> = digests.iter().map(|&digest| queue.digest(digest)).collect();
    loop {
        let nodes = ctx.patiently(|| ctx.store.read_all(&paths, Freshness::Monotonic)).await?;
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

/// `false` if it must be planned again.
async fn commit(ctx: &Context, presence: &crate::owner::Presence, change: Change) -> Result<bool> {
    for gauge in ctx.gauges_to_publish(change.largest_value()) {
        ctx.patiently(|| gauge.open(&*ctx.store)).await?;
        gauge.spend(change.ops.len(), change.stored_bytes());
    }
    match answer(ctx, ctx.in_time(presence.owner()).await??.publish(change, None)).await {
        Err(Rejection::Failed(error)) => Err(error),
        outcome => Ok(outcome.is_ok()),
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
