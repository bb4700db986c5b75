//! Looks through the tree for what coordq itself never leaves, and mends it if asked.
//!
//! The queues may be busy. So a first pass only finds candidates, and each is read again before it is believed.

use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::budget::RootBudget;
use crate::maintenance::{destroyed_queues, empty_trash, forget_all};
use crate::schema::{Name, OwnerId, OwnerRecord, QueueId, codec, layout};
use crate::store::{Freshness, Node, Op, Path};

const READS_AT_ONCE: usize = 256;
const SHOWN_PATHS: usize = 3;
/// How often the check of one queue is begun, if the connection keeps breaking during it.
const MAX_PASSES: usize = 8;

/// Something that an [audit](crate::Client::audit) found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// One word for what was checked: `counts`, `locks`, `digests`, `payloads`, `waiting`, `nodes`, `imports` or `trash`.
    pub check: &'static str,
    /// The queue that it is in.
    pub queue: Option<String>,
    /// What is wrong.
    pub problem: String,
    /// What to do about it.
    pub advice: &'static str,
    /// `false` for what does no harm.
    pub is_harmful: bool,
    /// Whether it has now been mended.
    pub is_repaired: bool,
}

pub(crate) struct Auditor<'a> {
    pub(super) ctx: &'a Context,
    pub(super) repairs: bool,
    pub findings: Vec<Finding>,
    /// The connection on which the check of the queue in hand began. Across a break, part of what was read may be from a
    /// state that a restore from a backup has undone, so nothing is repaired or reported on the strength of it.
    link: u64,
    /// The queue in hand, and the nodes in it that coordq did not make or cannot read.
    queue: Option<String>,
    pub(super) foreign: Vec<Path>,
    pub(super) unreadable: Vec<Path>,
}

enum Checked {
    Whole,
    /// What was found in the queue no longer matters.
    DestroyedMeanwhile,
}

pub(super) const REPAIR: &str = "a repair mends this";

impl<'a> Auditor<'a> {
    pub(crate) fn new(ctx: &'a Context, repairs: bool) -> Self {
        Self { ctx, repairs, findings: Vec::new(), link: 0, queue: None, foreign: Vec::new(), unreadable: Vec::new() }
    }

    pub(crate) async fn check_root(&mut self) -> Result<()> {
        let top = layout::top_dirs();
        self.names(&Path::root(), |name| {
            top.iter().chain([&layout::topics()]).any(|dir| dir.split().1 == name).then_some(())
        })
        .await?;
        self.names(&layout::queues(), Name::from_escaped).await?;
        self.names(&layout::queue_ids(), QueueId::parse).await?;
        self.names(&layout::alive(), OwnerId::parse_alive).await?;
        self.names(&layout::lanes(), OwnerId::parse_alive).await?;
        let records: Vec<Path> =
            self.names(&layout::owners(), OwnerId::parse).await?.iter().map(|id| id.record()).collect();
        for (path, node) in records.iter().zip(self.read(&records).await?) {
            match node.map(|node| codec::decode::<OwnerRecord>(path, &node)) {
                Some(Ok(record)) if record.is_husk() => self.foreign.push(path.clone()),
                Some(Err(_)) => self.unreadable.push(path.clone()),
                _ => {}
            }
        }
        self.names(&layout::trash(), QueueId::parse).await?;
        self.names(&layout::indexed_owners(), OwnerId::parse).await?;
        self.names(&layout::open_lanes(), OwnerId::parse_alive).await?;
        self.names(&layout::lookouts(), OwnerId::parse_alive).await?;
        if self.ctx.retry_transient(|| RootBudget::read(self.ctx)).await?.is_unreadable {
            let advice = "the store's default applies, and publishing is slower, until `coordq config max_bytes=SIZE` sets it again";
            self.note("nodes", "the root's budget is damaged or in a newer format".into(), advice, false);
        }
        let trash = self.ctx.retry_transient(|| destroyed_queues(&*self.ctx.store)).await?.len();
        if trash > 0 {
            let is_repaired = self.repairs && empty_trash(&*self.ctx.store).await.is_ok();
            self.note(
                "trash",
                format!("{trash} destroyed queues still take room"),
                "unless a destroy is under way, a repair mends this",
                is_repaired,
            )
            .is_harmful = false;
        }
        self.note_nodes();
        Ok(())
    }

    /// `found` is what came of looking its name up.
    pub(crate) async fn check_queue(&mut self, name: &Name, found: Result<Option<QueueId>>) -> Result<()> {
        let first = self.findings.len();
        self.queue = Some(name.as_str().to_owned());
        let checked = match found {
            Ok(Some(queue)) => self.check_on_one_link(queue).await,
            other => other.map(|_| Checked::Whole),
        };
        self.note_nodes();
        match checked {
            Ok(Checked::Whole) => {}
            Ok(Checked::DestroyedMeanwhile) => self.findings.truncate(first),
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                self.note(
                    "nodes",
                    error.to_string(),
                    "upgrade coordq if a newer one wrote it, and otherwise restore that node",
                    false,
                );
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Checks the queue again if the connection broke during the check.
    async fn check_on_one_link(&mut self, queue: QueueId) -> Result<Checked> {
        let first_finding = self.findings.len();
        for _ in 0..MAX_PASSES {
            self.link = self.ctx.link();
            let checked = self.check_queue_id(queue).await?;
            if self.ctx.link() == self.link {
                return Ok(checked);
            }
            self.retain_findings_since(first_finding, |finding| finding.is_repaired);
            self.foreign.clear();
            self.unreadable.clear();
        }
        Err(Error::unavailable("the connection kept breaking while a queue was being checked"))
    }

    fn retain_findings_since(&mut self, first: usize, keeps: impl Fn(&Finding) -> bool) {
        let recent = self.findings.split_off(first);
        self.findings.extend(recent.into_iter().filter(keeps));
    }

    async fn check_queue_id(&mut self, queue: QueueId) -> Result<Checked> {
        let is_unsealed = self.read(&[queue.seal()]).await?[0].is_none();
        let first_finding = self.findings.len();
        while is_unsealed
            && self.repairs
            && !self.ctx.retry_transient(|| forget_all(self.ctx, queue)).await?.is_committed()
        {
            if self.read(&[queue.wake()]).await?[0].is_none() {
                return Ok(Checked::DestroyedMeanwhile);
            }
        }
        self.check_locks(queue).await?;
        // Before the messages, so that each is older than the pass that may miss its message.
        let parts = self.list_parts(queue).await?;
        let wait_lists = self.list_wait_lists(queue).await?;
        let Some(recount) = self.recount(queue, &parts, &wait_lists).await? else {
            return Ok(Checked::DestroyedMeanwhile);
        };
        let is_all_known = recount.is_whole && self.unreadable.is_empty();
        if recount.is_whole {
            self.check_counts(queue, &recount).await?;
            self.check_parts(queue, &parts, &recount.uids).await?;
            self.check_digests(queue, recount.uids).await?;
        }
        if is_all_known {
            self.check_wait_lists(queue, wait_lists.difference(&recount.awaited).copied().collect()).await?;
        }
        if is_unsealed {
            let ops = [Op::create_dir(queue.seal()), Op::exists(queue.wake())];
            let is_repaired = self.is_repaired_by(&ops).await? || self.read(&[queue.seal()]).await?[0].is_some();
            // Wrong counts and stuck waiters follow from the clearing, and would read as a loss.
            if is_repaired || !self.repairs {
                self.retain_findings_since(first_finding, |finding| !matches!(finding.check, "counts" | "waiting"));
            }
            let advice = "once the alarm is disarmed, a repair mends this, and so does the next publish or consumer";
            self.note("counts", "messages were cleared under etcd's alarm".into(), advice, is_repaired);
        }
        if !self.names(&queue.imports(), |_| Some(())).await?.is_empty() {
            self.note("imports", "an import is not finished".into(), "unless it is under way, run it again", false)
                .is_harmful = false;
        }
        Ok(if self.read(&[queue.settings()]).await?[0].is_some() {
            Checked::Whole
        } else {
            Checked::DestroyedMeanwhile
        })
    }

    pub(super) fn note(
        &mut self,
        check: &'static str,
        problem: String,
        advice: &'static str,
        is_repaired: bool,
    ) -> &mut Finding {
        let index = self.findings.len();
        self.findings.push(Finding {
            check,
            queue: self.queue.clone(),
            problem,
            advice,
            is_harmful: true,
            is_repaired,
        });
        &mut self.findings[index]
    }

    /// Notes a finding about `paths`, if there are any.
    pub(super) fn note_all(
        &mut self,
        check: &'static str,
        what: &str,
        paths: &[impl std::fmt::Debug],
        advice: &'static str,
        is_repaired: bool,
    ) {
        if !paths.is_empty() {
            let shown: Vec<String> = paths.iter().take(SHOWN_PATHS).map(|path| format!("{path:?}")).collect();
            let more = if paths.len() > SHOWN_PATHS { ", …" } else { "" };
            self.note(check, format!("{what}: {} ({}{more})", paths.len(), shown.join(", ")), advice, is_repaired);
        }
    }

    fn note_nodes(&mut self) {
        let (unreadable, foreign) = (std::mem::take(&mut self.unreadable), std::mem::take(&mut self.foreign));
        let advice =
            "upgrade coordq if a newer one wrote them; otherwise delete them with the store's own tools, then repair";
        self.note_all("nodes", "nodes that are damaged or in a newer format", &unreadable, advice, false);
        let first = self.findings.len();
        self.note_all(
            "nodes",
            "nodes that this coordq does not know",
            &foreign,
            "move them out of the root, if they are yours",
            false,
        );
        self.findings[first..].iter_mut().for_each(|finding| finding.is_harmful = false);
    }

    /// What `parse` makes of the names in `dir`. The others are foreign.
    pub(super) async fn names<T>(&mut self, dir: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let listing = self.ctx.retry_transient(|| self.ctx.store.list(dir, Freshness::Monotonic)).await?;
        let known = |name: &str| parse(name).ok_or_else(|| self.foreign.push(dir.join(name))).ok();
        Ok(listing.iter().map(|child| child.name.as_str()).filter_map(known).collect())
    }

    pub(super) async fn read(&self, paths: &[Path]) -> Result<Vec<Option<Node>>> {
        let mut nodes = Vec::new();
        for paths in paths.chunks(READS_AT_ONCE) {
            nodes.extend(self.ctx.retry_transient(|| self.ctx.store.read_all(paths, Freshness::Monotonic)).await?);
        }
        Ok(nodes)
    }

    /// Commits `ops` if repairs were asked for, and says whether the fault is now repaired.
    pub(super) async fn is_repaired_by(&self, ops: &[Op]) -> Result<bool> {
        let commit =
            || async { Ok(self.ctx.link() == self.link && self.ctx.store.try_commit(ops).await?.is_committed()) };
        Ok(self.repairs && self.ctx.retry_transient(commit).await?)
    }
}

/// Repairs a queue that was cleared under the alarm.
pub(crate) async fn reseal(ctx: &Context, name: &Name, queue: QueueId) -> Result<()> {
    tracing::info!(queue = ?name, "repairing the queue, which was cleared under etcd's alarm");
    Auditor::new(ctx, true).check_queue(name, Ok(Some(queue))).await?;
    match ctx.retry_transient(|| ctx.store.view([queue.wake(), queue.seal()], [], Freshness::Monotonic)).await? {
        ([Some(_), None], []) => Err(codec::unreadable(&queue.seal(), "it is missing, and a repair did not make it")),
        _ => Ok(()),
    }
}
