//! Reading an export into a queue.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;

use super::Queue;
use super::commit::answer;
use super::import_notes::Notes;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::layout::{Log, Place};
use crate::log::Tail;
use crate::message::portable::{Line, Portable};
use crate::message::{Change, MessageId, Pointer, transition};
use crate::owner::Rejection;
use crate::settings::Settings;
use crate::store::{Freshness, Node, Path};
use crate::token::{Digest, Generation, Uid};
use crate::upkeep::room::check_limits;
use crate::upkeep::{ReapLimits, reap};

/// With more, a payload and a result do not fit one transaction.
const BYTES_TOGETHER: usize = 768 * 1024;

/// An import under way: [`add`](Self::add) lines, [`flush`](Self::flush) now and then, and [`finish`](Self::finish).
///
/// Messages keep their ids, states and histories, and those that were running are ready. One that is already in the queue
/// is skipped. Until an import is finished the queue remembers what it stored, so one that was cut off can be made again
/// from the start, even from a fresh export and with consumers at work, and doubles nothing.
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
    pending: VecDeque<Line>,
    /// Of all lines so far, so that a message with no id gets the same one each time.
    fingerprint: Uid,
    /// What the lines come from: the last header's queue or, with none, the first line.
    source: Option<Generation>,
    lacks_end: bool,
    memory: Option<Notes>,
    /// How many lines to try in the next transaction.
    batch: usize,
    imported: Imported,
}

/// What an import has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Imported {
    /// Messages that it stored.
    pub stored: u64,
    /// Those that are in the queue already, or that an earlier try stored.
    pub skipped: u64,
    /// Those left out because an equal message is in the queue. `tracing` names each.
    pub duplicates: u64,
}

impl<T> Queue<T> {
    /// Begins an import of what [`export`](Self::export) gave. The queue is made if need be, and takes the export's settings
    /// if it is unused and has the defaults.
    pub fn import(&self) -> Import {
        Import {
            handle: self.untyped(),
            pending: VecDeque::new(),
            fingerprint: Uid::new(0_u8),
            source: None,
            lacks_end: false,
            memory: None,
            batch: usize::MAX,
            imported: Imported::default(),
        }
    }
}

impl Import {
    /// Checks one line, and holds it until the next flush.
    ///
    /// # Errors
    /// `InvalidArgument`, `InvalidName` or `TooLarge`, saying what is wrong with it. The import can go on without it.
    pub fn add(&mut self, line: &[u8]) -> Result<()> {
        let fingerprint = Uid::digest(&[&self.fingerprint.bits().to_be_bytes(), line.trim_ascii()].concat());
        let spare_id = MessageId { origin: Place { log: Log::any_ready(), bucket: 0 }, uid: fingerprint };
        let line = Line::parse(line, spare_id, self.handle.client.context()?.env.now_ms())?;
        self.lacks_end = matches!(line, Line::Header { .. }) || self.lacks_end && !matches!(line, Line::End);
        self.source.get_or_insert(Generation::of(fingerprint));
        self.fingerprint = fingerprint;
        self.pending.push_back(line);
        Ok(())
    }

    /// What has been flushed so far.
    pub fn imported(&self) -> Imported {
        self.imported
    }

    /// Stores the lines that were added. After an error, or if the future is dropped, it can be called again.
    ///
    /// # Errors
    /// As for publishing.
    pub async fn flush(&mut self) -> Result<()> {
        while let Some(line) = self.pending.front() {
            match line {
                Line::Header { source, settings } => {
                    self.source = Some(*source);
                    self.take_settings(settings).await?;
                }
                Line::Cron(schedule) => drop(super::cron::store(&self.handle, schedule).await?),
                Line::End => {}
                Line::Message(_) | Line::Digest(..) => {
                    self.store_some().await?;
                    continue;
                }
            }
            self.pending.pop_front();
        }
        Ok(())
    }

    /// Flushes, and has the queue forget the import. The same lines would then bring back messages that have left it.
    ///
    /// # Errors
    /// `InvalidArgument` if the export's last line never came. What came is stored, and remembered.
    pub async fn finish(mut self) -> Result<Imported> {
        self.flush().await?;
        if self.lacks_end {
            return Err(Error::invalid("the export was cut short: its last line, {\"end\":true}, is missing"));
        }
        if let Some(memory) = self.memory {
            self.handle.client.engine.trimmer.note_waiting(memory.queue);
            let ctx = self.handle.client.context()?;
            ctx.patiently(|| memory.forget(ctx)).await?;
        }
        Ok(self.imported)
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
            none => none.insert(Notes::new(self.handle.find_or_create().await?.queue)),
        };
        let (queue, census) = (memory.queue, self.handle.census(memory.queue).await?);
        let log_of = |line: &Line| match line {
            Line::Message(message) => Some(Some(message.log)),
            Line::Digest(..) => Some(None),
            Line::Header { .. } | Line::Cron(_) | Line::End => None,
        };
        let alike = self.pending.iter().take_while(|line| log_of(line) == log_of(&self.pending[0]));
        let lines: Vec<&Line> = alike.take(self.batch.min(ctx.bucket_size as usize)).collect();

        // Pins go in a directory that is made with the waiting log.
        if lines.iter().filter_map(|line| message_of(line)).any(|message| message.past.dependency.is_some()) {
            ctx.patiently(|| Tail::open(&*ctx.store, queue, Log::Waiting)).await?;
        }
        let ids: Vec<MessageId> = lines.iter().filter_map(|line| Some(message_of(line)?.id)).collect();
        let (mut stored, guard) = memory.recall(ctx, self.source.unwrap_or(queue), &ids).await?;
        let mut held = held_digests(ctx, queue, &lines).await?;

        let (mut change, mut counts, mut taken) = (Change::new(queue), self.imported, 0);
        let (mut uids, mut duplicates, mut load) = (Vec::new(), Vec::new(), Notes::LOAD);
        let mut dirs = BTreeSet::new();
        for line in &lines {
            let (message, digest) = (message_of(line), digest_of(line));
            if message.is_some_and(|message| !stored.insert(message.id.uid)) {
                counts.skipped += 1;
            } else if digest.is_some_and(|digest| !held.insert(digest)) {
                duplicates.extend(message.map(|message| message.id));
            } else if let Some((next, ahead)) = restore(ctx, queue, line) {
                let new_dirs =
                    next.ops.iter().filter_map(|op| op.needed_dir()).filter(|dir| dirs.insert(dir.to_string()));
                load = load + crate::store::Load::DIR * new_dirs.count() + next.load(&queue.dir());
                let mut tally = census.tally;
                tally += change.tally;
                tally += next.tally;
                match check_limits(&census, &tally) {
                    _ if taken > 0 && !ctx.store.fits(load) => break,
                    Err(_) if taken > 0 => break,
                    within => within?,
                }
                if let Some(ahead) = ahead {
                    commit(ctx, &engine.presence, ahead).await?;
                }
                change.absorb(next);
                uids.extend(message.map(|message| message.id.uid));
            }
            taken += 1;
        }

        if !change.ops.is_empty() {
            let note = memory.note(ctx, guard, &uids, &mut change);
            if !commit(ctx, &engine.presence, change).await? {
                return Ok(());
            }
            memory.confirm(note, &uids);
        }
        duplicates
            .iter()
            .for_each(|id| tracing::warn!(%id, "leaving out a message, because an equal one is in the queue"));
        self.imported = Imported {
            stored: counts.stored + uids.len() as u64,
            duplicates: counts.duplicates + duplicates.len() as u64,
            ..counts
        };
        self.pending.drain(..taken);
        self.batch = 2 * taken;
        Ok(())
    }
}

fn message_of(line: &Line) -> Option<&Portable> {
    if let Line::Message(message) = line { Some(message) } else { None }
}

fn digest_of(line: &Line) -> Option<Digest> {
    if let Line::Digest(digest, _) = line { Some(*digest) } else { message_of(line)?.digest() }
}

/// The change that stores a line, and one that must go ahead of it.
fn restore(ctx: &Context, queue: Generation, line: &Line) -> Option<(Change, Option<Change>)> {
    match line {
        Line::Message(message) => {
            let is_large =
                message.draft.payload.len() + message.result.as_ref().map_or(0, |result| result.len()) > BYTES_TOGETHER;
            Some(transition::restore(queue, message, ctx.env.random() as u16, is_large, ctx.env.now_ms()))
        }
        Line::Digest(digest, pointer) if !pointer.has_expired(ctx.env.now_ms()) => {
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
    ctx.patiently(|| ctx.room_to_publish.open(&*ctx.store)).await?;
    ctx.room_to_publish.spend(change.ops.len(), change.tally.total().1 as usize);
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
