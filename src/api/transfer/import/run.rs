//! Tells an import that is run again from the import of another file that begins with the same lines.
//!
//! A line with no id is known only by the lines up to it. So until it finishes, an import of such lines keeps a record of
//! how many it has read and stored. A later import takes that run over if it begins with all the lines that the run had
//! read. Otherwise it is a run of its own, and its messages get ids of their own.

use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Op, Path, Version};

const RECORDS_AT_ONCE: usize = 100;

/// For each line so far, a hash of it and all the lines before it.
#[derive(Default)]
pub(super) struct Fingerprints(pub Vec<Uid>);

#[derive(Clone, PartialEq, prost::Message)]
struct ImportRunRecord {
    /// Drawn by the import that writes it now.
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

pub(super) struct ImportRun {
    path: Path,
    holder: u64,
    /// Whether its record is known to have been written.
    is_recorded: bool,
}

/// A run's record as it was read.
#[derive(Default)]
pub(super) struct ImportProgress {
    pub lines_stored: usize,
    version: Option<Version>,
}

/// Line numbers, from 1. The powers of two let another file be told apart soon after it differs.
fn checkpoints(lines_read: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|power| 1 << power).take_while(move |&line| line < lines_read).chain([lines_read])
}

impl Fingerprints {
    pub(super) fn after(&self, line: &[u8]) -> Uid {
        Uid::digest(&[&self.0.last().map_or(0, |last| last.bits()).to_be_bytes(), line].concat())
    }

    fn at(&self, line: usize) -> Option<Uid> {
        self.0.get(line.checked_sub(1)?).copied()
    }

    /// Whether these lines are those that a run read, as far as they go.
    fn agree_with(&self, record: &ImportRunRecord) -> bool {
        checkpoints(record.lines_read as usize)
            .zip(Uid::unpack(&record.fingerprints))
            .all(|(line, theirs)| self.at(line).is_none_or(|ours| ours == theirs))
    }
}

impl ImportRun {
    /// The unfinished run that `lines` repeat, or else a new one. `None` if it takes more lines to tell.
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
        // Unlike the name of a note, this does not begin with a source, so nothing takes it for one.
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

    /// For the message of a line that has no id. It is the same each time that the run is taken up.
    pub(super) fn uid_for(&self, fingerprint: Uid) -> Uid {
        Uid::digest(&[self.path.split().1.as_bytes(), &fingerprint.bits().to_be_bytes()].concat())
    }

    /// Fails if a later import has taken the run over, since that one counts the stored lines as its own.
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

    /// The step that records the first `lines_stored` as stored, on condition that the record is as it was read.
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

    /// That step has committed.
    pub(super) fn confirm(&mut self) {
        self.is_recorded = true;
    }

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
            // A try whose reply was lost may have deleted it.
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
