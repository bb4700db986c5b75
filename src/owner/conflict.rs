//! Finds out which changes a conflict was about. A store names one failed step at most, and shedding members one at
//! a time would cost a write for each, so this reads everything that they depend on at once.

use std::collections::{BTreeMap, BTreeSet};

use super::batch::LogKey;
use super::lane::Lane;
use super::ticket::{Member, Rejection};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{is_shard, shards};
use crate::message::Change;
use crate::rules::Rules;
use crate::store::{Freshness, Node, Op, Path, Store};
use crate::token::Generation;

/// After this many conflicts with no cause found, a member goes alone, and even what it owns is checked.
pub(super) const STRIKES_TO_GO_ALONE: u8 = 2;
/// How many waiting members are examined after a conflict, so that a run of duplicates is shed at once.
const EXAMINED: usize = 1024;
const STRIKES_TO_FAIL: u8 = 12;
const DIRS_AT_ONCE: usize = 64;

impl Lane {
    /// Deals with the causes of a conflict in a transaction of the first `sent` members, which appended to `logs`.
    pub(super) async fn diagnose(&mut self, writer: usize, sent: usize, logs: Vec<LogKey>) -> Result<()> {
        let guards: Vec<(LogKey, Op)> =
            logs.into_iter().filter_map(|key| Some((key, self.tails.get(&key)?.guard()))).collect();
        let extra: Vec<Path> =
            guards.iter().map(|(_, op)| op.path()).chain([&self.writers[writer].path]).cloned().collect();
        let is_last_resort = self.waiting.front().is_some_and(|member| member.strikes >= STRIKES_TO_GO_ALONE);
        let examined = if is_last_resort { sent } else { EXAMINED.min(self.waiting.len()) };
        let findings = Findings::read(&*self.ctx.store, self.waiting.iter().take(examined), extra).await?;
        if !self.writers[writer].owns(findings.node(&self.writers[writer].path)) {
            self.fenced.cancel();
            return Ok(());
        }

        let mut is_explained = false;
        for (key, _) in guards.iter().filter(|(_, guard)| !findings.holds(guard)) {
            self.tails.remove(key);
            is_explained = true;
        }
        let (mut kept, mut dirs) = (Vec::new(), BTreeSet::new());
        for (position, mut member) in self.waiting.drain(..examined).enumerate() {
            let finding = findings.judge(&mut member);
            is_explained |= position < sent && !matches!(finding, Finding::Sound);
            match finding {
                Finding::Rejected(rejection) => member.finish(Err(rejection)),
                Finding::NeedsDirs(missing) => {
                    dirs.extend(missing);
                    kept.push(member);
                }
                Finding::Sound | Finding::Mended => kept.push(member),
            }
        }
        kept.into_iter().rev().for_each(|member| self.waiting.push_front(member));
        let has_made_dirs = self.make_dirs(dirs).await?;
        if !is_explained || !has_made_dirs {
            self.strike(sent);
        }
        Ok(())
    }

    /// `false` if not even one could be made.
    async fn make_dirs(&mut self, mut dirs: BTreeSet<(Generation, Path)>) -> Result<bool> {
        // Each discovery costs a failed transaction, so a load that needs several shards at once gets them all.
        let mut missing: BTreeMap<(Generation, Path), usize> = BTreeMap::new();
        for (queue, dir) in dirs.iter().filter(|(_, dir)| is_shard(dir)) {
            self.known_shards.remove(dir);
            *missing.entry((*queue, dir.parent())).or_default() += 1;
        }
        for ((queue, parent), _) in missing.into_iter().filter(|&(_, count)| count > 1) {
            let made: BTreeSet<Path> = self
                .ctx
                .store
                .list(&parent, Freshness::Monotonic)
                .await?
                .iter()
                .map(|shard| parent.join(&shard.name))
                .collect();
            dirs.extend(shards(&parent).map(|shard| (queue, shard)));
            dirs.retain(|(_, dir)| !made.contains(dir));
        }
        let dirs = Vec::from_iter(dirs);
        let mut has_progressed = dirs.is_empty();
        for dirs in dirs.chunk_by(|a, b| a.0 == b.0).flat_map(|dirs| dirs.chunks(DIRS_AT_ONCE)) {
            let creates = dirs.iter().map(|(_, dir)| Op::create_dir(dir.clone()));
            let ops: Vec<Op> = creates.chain([Op::exists(dirs[0].0.wake())]).collect();
            has_progressed |= self.ctx.store.try_commit(&ops).await?;
        }
        Ok(has_progressed)
    }

    /// A cause can vanish before it is read. One that is never found must not hold up the lane for ever.
    fn strike(&mut self, sent: usize) {
        tracing::debug!("a conflict's cause was gone before it could be read");
        self.waiting.iter_mut().take(sent).for_each(|member| member.strikes += 1);
        if let Some(member) = self.take_first_if(|member| member.strikes >= STRIKES_TO_FAIL) {
            let cause = "the store keeps refusing this change; were the queue's nodes changed by hand?";
            tracing::error!(queue = %member.change.queue, "{cause}");
            member.finish(Err(Rejection::Failed(Error::new(ErrorKind::Unreadable, cause))));
        }
    }
}

struct Findings(BTreeMap<Path, Option<Node>>);

enum Finding {
    Sound,
    /// It could commit once the directories are made.
    NeedsDirs(Vec<(Generation, Path)>),
    /// It can commit, now that it goes by new rules, or allows for nodes that someone had changed by hand.
    Mended,
    Rejected(Rejection),
}

impl Findings {
    /// Reads `extra`, and whatever `members` depend on.
    async fn read(
        store: &(dyn Store + 'static),
        members: impl Iterator<Item = &Member>,
        extra: impl IntoIterator<Item = Path>,
    ) -> Result<Self> {
        let mut paths: BTreeSet<Path> = extra.into_iter().collect();
        for (member, part) in members.flat_map(|member| member.change.parts().map(move |part| (member, part))) {
            paths.insert(part.queue.settings());
            for op in part.ops.iter().filter(|op| is_checked(op, member.strikes)) {
                paths.extend(op.paths().iter().cloned());
                paths.extend(op.needed_dir().map(|_| op.path().parent()));
            }
        }
        let paths: Vec<Path> = paths.into_iter().collect();
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        Ok(Self(paths.into_iter().zip(nodes).collect()))
    }

    fn node(&self, path: &Path) -> Option<&Node> {
        self.0.get(path)?.as_ref()
    }

    fn holds(&self, op: &Op) -> bool {
        let found = self.node(op.path());
        match op {
            Op::Create { .. } | Op::Ephemeral { .. } | Op::Absent { .. } => found.is_none(),
            Op::CreateRun { paths, .. } => paths.iter().all(|path| self.node(path).is_none()),
            Op::WriteOwned { is_new, .. } => found.is_none() == *is_new,
            Op::Append { .. } | Op::Vouch { .. } | Op::DeleteOwned { .. } => found.is_some(),
            Op::Update { version, .. }
            | Op::Delete { version, .. }
            | Op::DeleteDir { version, .. }
            | Op::Check { version, .. } => found.is_some_and(|node| version.is_none_or(|v| v == node.version)),
        }
    }

    fn judge(&self, member: &mut Member) -> Finding {
        let mut outdated = None;
        for part in member.change.parts().filter(|part| part.queue != Generation::NONE) {
            match self.node(&part.queue.settings()) {
                None => return Finding::Rejected(Rejection::QueueGone),
                Some(node) if part.settings.is_some_and(|planned| planned != node.version) => {
                    outdated = Some((part.queue, node));
                }
                Some(_) => {}
            }
        }
        if let Some((queue, node)) = outdated {
            // Settings that cannot be read must not keep a settle from committing.
            let rules =
                Rules::decode(queue, node).unwrap_or_else(|_| Rules { version: node.version, ..Rules::default() });
            return if member.replan(&rules) { Finding::Mended } else { Finding::Rejected(Rejection::Outdated) };
        }
        let mut finding = self.judge_part(&mut member.change, member.strikes);
        for part in &mut member.change.also {
            finding = match (finding, self.judge_part(part, member.strikes)) {
                (Finding::Rejected(rejection), _) | (_, Finding::Rejected(rejection)) => Finding::Rejected(rejection),
                (Finding::NeedsDirs(some), Finding::NeedsDirs(more)) => Finding::NeedsDirs([some, more].concat()),
                (earlier, Finding::Sound) | (earlier @ Finding::NeedsDirs(_), _) => earlier,
                (_, later) => later,
            };
        }
        finding
    }

    fn judge_part(&self, change: &mut Change, strikes: u8) -> Finding {
        let conflict = |path: &Path| {
            Finding::Rejected(Rejection::Conflict { path: path.clone(), found: self.node(path).cloned() })
        };
        let (mut missing_dirs, mut meddled) = (Vec::new(), Vec::new());
        for op in change.ops.iter().filter(|op| is_checked(op, strikes)) {
            match op {
                // What stands in a run's way need not be one of its own nodes.
                Op::CreateRun { .. } if strikes >= STRIKES_TO_GO_ALONE => return conflict(op.path()),
                _ if self.holds(op) => {}
                Op::DeleteOwned { path } | Op::WriteOwned { path, .. } => meddled.push(path.clone()),
                _ => return conflict(op.path()),
            }
            missing_dirs.extend(op.needed_dir().map(|_| op.path().parent()).filter(|dir| self.node(dir).is_none()));
        }
        meddled.iter().for_each(|path| change.mend(path));
        match missing_dirs.first() {
            Some(_) if change.makes_dirs => {
                Finding::NeedsDirs(missing_dirs.into_iter().map(|dir| (change.queue, dir)).collect())
            }
            Some(dir) => conflict(dir),
            None if meddled.is_empty() => Finding::Sound,
            None => Finding::Mended,
        }
    }
}

/// What a member owns is there unless someone meddled, and may be large, so it is read only as a last resort.
fn is_checked(op: &Op, strikes: u8) -> bool {
    !matches!(op, Op::DeleteOwned { .. } | Op::WriteOwned { is_new: false, .. }) || strikes >= STRIKES_TO_GO_ALONE
}
