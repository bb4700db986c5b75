//! The auditor, which runs each check on the root and its queues, collects the findings, and repairs the damage if asked.
//!
//! The queues may be busy. So a first pass only finds candidates, and each candidate is read again before it is reported.

use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::budget::RootBudget;
use crate::maintenance::{destroyed_queues, empty_trash, forget_all};
use crate::schema::{Name, OwnerId, OwnerRecord, QueueId, codec, layout};
use crate::store::{Freshness, Node, Op, Path};

const READS_AT_ONCE: usize = 256;
const SHOWN_PATHS: usize = 3;
/// How many times the check of one queue is started, if the connection keeps breaking during it.
const MAX_PASSES: usize = 8;

/// Something that an [audit](crate::Client::audit) found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// One word for what was checked: `counts`, `locks`, `digests`, `payloads`, `waiting`, `nodes`, `imports` or `trash`.
    pub check: &'static str,
    /// The queue that has the problem, or `None` if the problem is not in any one queue.
    pub queue: Option<String>,
    /// What is wrong.
    pub problem: String,
    /// What to do about it.
    pub advice: &'static str,
    /// Whether the problem does any harm.
    pub is_harmful: bool,
    /// Whether this audit has repaired the problem.
    pub is_repaired: bool,
}

pub(crate) struct Auditor<'a> {
    pub(super) ctx: &'a Context,
    pub(super) repairs: bool,
    pub findings: Vec<Finding>,
    /// The link on which the check of the current queue began. If the connection breaks, the store may have been restored
    /// from a backup, which undoes part of what was read. So nothing is repaired or reported from reads that span two
    /// links.
    link: u64,
    /// The name of the queue that is being checked.
    queue: Option<String>,
    /// The nodes that coordq did not make, and that are not yet in a finding.
    pub(super) foreign: Vec<Path>,
    /// The nodes that coordq cannot read, and that are not yet in a finding.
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
                Some(Ok(record)) if record.is_kept_by_foreign_node() => self.foreign.push(path.clone()),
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
            self.add_finding("nodes", "the root's budget is damaged or in a newer format".into(), advice, false);
        }
        let trash = self.ctx.retry_transient(|| destroyed_queues(&*self.ctx.store)).await?.len();
        if trash > 0 {
            let is_repaired = self.repairs && empty_trash(&*self.ctx.store).await.is_ok();
            self.add_finding(
                "trash",
                format!("{trash} destroyed queues still take room"),
                "unless a destroy is under way, a repair mends this",
                is_repaired,
            )
            .is_harmful = false;
        }
        self.add_node_findings();
        Ok(())
    }

    /// Checks one queue. `found` is the result of looking up its name.
    pub(crate) async fn check_queue(&mut self, name: &Name, found: Result<Option<QueueId>>) -> Result<()> {
        let first = self.findings.len();
        self.queue = Some(name.as_str().to_owned());
        let checked = match found {
            Ok(Some(queue)) => self.check_on_one_link(queue).await,
            other => other.map(|_| Checked::Whole),
        };
        self.add_node_findings();
        match checked {
            Ok(Checked::Whole) => {}
            Ok(Checked::DestroyedMeanwhile) => self.findings.truncate(first),
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                self.add_finding(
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
        // These are listed before the messages, so that each is older than the recount. Otherwise the recount could miss
        // a message only because the message is new.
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
            // Wrong counts and stuck waiting messages are expected after such a clear, and reporting them would suggest
            // that messages were lost.
            if is_repaired || !self.repairs {
                self.retain_findings_since(first_finding, |finding| !matches!(finding.check, "counts" | "waiting"));
            }
            let advice = "once the alarm is disarmed, a repair mends this, and so does the next publish or consumer";
            self.add_finding("counts", "messages were cleared under etcd's alarm".into(), advice, is_repaired);
        }
        if !self.names(&queue.imports(), |_| Some(())).await?.is_empty() {
            self.add_finding(
                "imports",
                "an import is not finished".into(),
                "unless the import is still running, run it again",
                false,
            )
            .is_harmful = false;
        }
        Ok(if self.read(&[queue.settings()]).await?[0].is_some() {
            Checked::Whole
        } else {
            Checked::DestroyedMeanwhile
        })
    }

    pub(super) fn add_finding(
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

    /// Adds one finding about all of `paths`, if there are any.
    pub(super) fn add_finding_for_paths(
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
            self.add_finding(
                check,
                format!("{what}: {} ({}{more})", paths.len(), shown.join(", ")),
                advice,
                is_repaired,
            );
        }
    }

    fn add_node_findings(&mut self) {
        let (unreadable, foreign) = (std::mem::take(&mut self.unreadable), std::mem::take(&mut self.foreign));
        let advice =
            "upgrade coordq if a newer one wrote them; otherwise delete them with the store's own tools, then repair";
        self.add_finding_for_paths("nodes", "nodes that are damaged or in a newer format", &unreadable, advice, false);
        let first = self.findings.len();
        self.add_finding_for_paths(
            "nodes",
            "nodes that this coordq does not know",
            &foreign,
            "move them out of the root, if they are yours",
            false,
        );
        self.findings[first..].iter_mut().for_each(|finding| finding.is_harmful = false);
    }

    /// Lists `dir`, and returns the names that `parse` accepts. The other names are recorded as foreign.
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

/// Repairs a queue that was cleared under etcd's alarm.
pub(crate) async fn reseal(ctx: &Context, name: &Name, queue: QueueId) -> Result<()> {
    tracing::info!(queue = ?name, "repairing the queue, which was cleared under etcd's alarm");
    Auditor::new(ctx, true).check_queue(name, Ok(Some(queue))).await?;
    match ctx.retry_transient(|| ctx.store.view([queue.wake(), queue.seal()], [], Freshness::Monotonic)).await? {
        ([Some(_), None], []) => Err(codec::unreadable(&queue.seal(), "it is missing, and a repair did not make it")),
        _ => Ok(()),
    }
}
