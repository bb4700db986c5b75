//! Import runs, which distinguish an import that is run again from the import of another file that begins with the same
//! lines.
//!
//! A line with no id is known only by a hash of the lines up to it. So until an import of such lines finishes, it keeps a
//! *run* record of how many lines it has read and stored. A later import takes the run over if it begins with all the
//! lines that the run had read. Otherwise the later import starts a new run, and its messages get new ids.

use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Op, Path, Version};

const RECORDS_AT_ONCE: usize = 100;

/// For each line so far, a hash of that line and all the lines before it.
#[derive(Default)]
pub(super) struct Fingerprints(pub Vec<Uid>);

#[derive(Clone, PartialEq, prost::Message)]
struct ImportRunRecord {
    /// A random number that identifies the import which holds the run.
    #[prost(fixed64, tag = "1")]
    holder: u64,
    #[prost(uint64, tag = "2")]
    lines_stored: u64,
    #[prost(uint64, tag = "3")]
    lines_read: u64,
    /// The fingerprints at the [`checkpoints`] of the lines read.
    #[prost(bytes = "vec", tag = "4")]
    fingerprints: Vec<u8>,
}

/// The run that this import has started or taken over.
pub(super) struct ImportRun {
    path: Path,
    holder: u64,
    /// Whether the run's record is known to have been written.
    is_recorded: bool,
}

/// A run's record as it was read.
#[derive(Default)]
pub(super) struct ImportProgress {
    pub lines_stored: usize,
    version: Option<Version>,
}

/// The numbers, counted from 1, of the lines whose fingerprints a run records: each power of two, and the last line. The
/// powers of two let a different file be recognised soon after its first difference.
fn checkpoints(lines_read: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|power| 1 << power).take_while(move |&line| line < lines_read).chain([lines_read])
}

impl Fingerprints {
    /// The fingerprint that `line` has if it comes next.
    pub(super) fn after(&self, line: &[u8]) -> Uid {
        Uid::digest(&[&self.0.last().map_or(0, |last| last.bits()).to_be_bytes(), line].concat())
    }

    fn at(&self, line: usize) -> Option<Uid> {
        self.0.get(line.checked_sub(1)?).copied()
    }

    /// Whether these lines match the lines that a run read, as far as these lines go.
    fn agree_with(&self, record: &ImportRunRecord) -> bool {
        checkpoints(record.lines_read as usize)
            .zip(Uid::unpack(&record.fingerprints))
            .all(|(line, theirs)| self.at(line).is_none_or(|ours| ours == theirs))
    }
}

impl ImportRun {
    /// Takes over the unfinished run that `lines` repeat, or else starts a new run. `None` if more lines are needed to
    /// decide.
    ///
    /// `first` is the fingerprint of the first line that has no id.
    pub(super) async fn choose(
        ctx: &Context,
        queue: QueueId,
        holder: u64,
        first: Uid,
        lines: &Fingerprints,
        has_all_lines: bool,
    ) -> Result<Option<Self>> {
        // Unlike a journal entry's name, this prefix does not begin with a source, so a run is never mistaken for an
        // entry.
        let (dir, prefix) = (queue.imports(), format!("run-{first}-"));
        loop {
            let mut runs = read_runs(ctx, &dir, &prefix).await?;
            let is_covered = |record: &ImportRunRecord| record.lines_read <= lines.0.len() as u64;
            runs.retain(|(_, record, _)| lines.agree_with(record) && (is_covered(record) || !has_all_lines));
            if !runs.iter().all(|(_, record, _)| is_covered(record)) {
                return Ok(None);
            }
            let furthest =
                runs.into_iter().max_by_key(|(_, run, _)| (run.holder == holder, run.lines_read, run.lines_stored));
            let Some((path, record, version)) = furthest else {
                let path = dir.join(&format!("{prefix}{}", Uid::random(&*ctx.env)));
                return Ok(Some(Self { path, holder, is_recorded: false }));
            };
            let run = Self { path, holder, is_recorded: true };
            let progress = ImportProgress { lines_stored: record.lines_stored as usize, version: Some(version) };
            if ctx.store.try_commit(&[run.advance(&progress, 0, lines)]).await?.is_committed() {
                return Ok(Some(run));
            }
        }
    }

    /// The UID for the message of a line that has no id. The UID is the same each time that the run is resumed.
    pub(super) fn uid_for(&self, fingerprint: Uid) -> Uid {
        Uid::digest(&[self.path.split().1.as_bytes(), &fingerprint.bits().to_be_bytes()].concat())
    }

    /// Reads the run's record. Fails if a later import has taken the run over, since that import counts the stored lines
    /// as its own.
    pub(super) async fn progress(&mut self, ctx: &Context) -> Result<ImportProgress> {
        let node = ctx.retry_transient(|| ctx.store.read(&self.path, Freshness::Monotonic)).await?;
        let record = node.as_ref().map(|node| codec::decode::<ImportRunRecord>(&self.path, node)).transpose()?;
        match record {
            None if !self.is_recorded => Ok(ImportProgress::default()),
            Some(record) if record.holder == self.holder => {
                self.is_recorded = true;
                Ok(ImportProgress {
                    lines_stored: record.lines_stored as usize,
                    version: node.map(|node| node.version),
                })
            }
            _ => Err(Error::new(
                ErrorKind::Conflict,
                "another import began with all the lines that this one had read, and has taken over what it stored",
            )),
        }
    }

    /// The step that records the first `lines_stored` lines as stored, on condition that the record has not changed since
    /// it was read.
    pub(super) fn advance(&self, from: &ImportProgress, lines_stored: usize, lines: &Fingerprints) -> Op {
        let data = codec::encode(&ImportRunRecord {
            holder: self.holder,
            lines_stored: lines_stored.max(from.lines_stored) as u64,
            lines_read: lines.0.len() as u64,
            fingerprints: Uid::pack(checkpoints(lines.0.len()).filter_map(|line| lines.at(line))),
        });
        match from.version {
            None => Op::Create { path: self.path.clone(), data },
            version => Op::Update { path: self.path.clone(), data, version },
        }
    }

    /// Records that the step from [`advance`](Self::advance) has committed.
    pub(super) fn confirm(&mut self) {
        self.is_recorded = true;
    }

    /// Deletes the run's record.
    pub(super) async fn forget(&mut self, ctx: &Context) -> Result<()> {
        while let version @ Some(_) = self.progress(ctx).await?.version {
            let (delete, mut tries) = ([Op::Delete { path: self.path.clone(), version }], 0);
            let try_delete = || {
                tries += 1;
                ctx.store.try_commit(&delete)
            };
            if ctx.retry_transient(try_delete).await.map_err(Error::in_doubt)?.is_committed() {
                break;
            }
            // An earlier try whose reply was lost may have deleted the record.
            self.is_recorded = tries == 1;
        }
        Ok(())
    }
}

async fn read_runs(ctx: &Context, dir: &Path, prefix: &str) -> Result<Vec<(Path, ImportRunRecord, Version)>> {
    let names = ctx.store.list(dir, Freshness::Latest).await?.into_iter().map(|child| child.name);
    let paths: Vec<Path> = names.filter(|name| name.starts_with(prefix)).map(|name| dir.join(&name)).collect();
    let mut runs = Vec::new();
    for paths in paths.chunks(RECORDS_AT_ONCE) {
        for (path, node) in paths.iter().zip(ctx.store.read_all(paths, Freshness::Monotonic).await?) {
            let Some(node) = node else { continue };
            runs.push((path.clone(), codec::decode(path, &node)?, node.version));
        }
    }
    Ok(runs)
}
