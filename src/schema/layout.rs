//! Every path under the root.
//!
//! ```text
//! queues/NAME                       the id of the queue with that name
//! q/QUEUE_ID/
//!     wake                          exists until the queue is destroyed; touched to rewind its consumers
//!     settings                      what `configure` sets, and which running messages are cancelled;
//!                                   also exists until the queue is destroyed
//!     totals                        the counts of lanes that are gone
//!     totals/GROUP-TIME-RANDOM      tombstones: messages removed before they completed, or whose results are gone
//!     totals/allowance              the queue's part of the root's budget
//!     totals/seats/CLIENT_N_KINDS-… ephemeral: a consumer's registration, with the kinds that it takes
//!     totals/horizon                up to which buckets the tombstones have been forgotten
//!     totals/source-QUEUE_ID        an export of that queue has been imported
//!     reaper                        where the last pass over the digests stopped
//!     LOG                           rN (ready, priority N), scheduled, retrying, held, dead, completed or waiting;
//!                                   holds the number of its open bucket
//!         BUCKET                    in a timed log, may hold a time before which nothing in it is due
//!             LABEL.N               a message
//!     locks                         touched when a permit comes free, under `max_running`
//!     locks/LOG-BUCKET/LABEL.N      the owner that has claimed that message
//!     running                       the gate: changed by each claim under a limit, and holds the last start
//!     running/DIGEST                a run lock, for a message that must not run beside its equals
//!     bodies/SHARD/UID[-PART]       a payload too large to go in its message, a `result`, or a list of `parents`
//!     moved/SHARD/UID               where a message is that has left the bucket that its id names
//!     digests/SHARD/DIGEST          the id of a unique message
//!     imports/SOURCE-RANDOM         the messages of one transaction of an import that is not finished
//!     imports/run-FIRST-RANDOM      how far an unfinished import of lines with no ids has read and stored
//!     ends                          guards the wait lists and the waiting messages
//!     ends/TIME-RANDOM              the finished events of one transaction
//!     lines                         how far the waiting log has been sorted into wait lists
//!     lines/SHARD/LIST[-PAGE]       a wait list: the messages that wait for one key, or for one parent
//!     pins/SHARD/LOG-BUCKET-UID     a result reference: that message has parents from that bucket
//!     pins/reserved-SINCE-UNTIL-…   keeps results for a child whose parents are still being published
//!     cron/NAME                     a schedule, and its last tick
//! q/00000000/SHARD                  changed by each transaction that deletes a user's key of that shard
//!     budget                        the most that the root may take, and the sum of the queues' allowances
//!     crowd                         there are very many owners, and all are indexed
//!     indexed/OWNER                 that owner lists its lanes in `open`
//!     open/OWNER-N                  that lane has counts which are not in the totals
//!     lookouts/CLIENT-…             ephemeral: in a crowd, a consumer that looks for dead owners on behalf of all
//! topics/NAME                       the queues that are bound to it
//! trash/QUEUE_ID                    a destroyed queue whose nodes are still being removed
//! owners/OWNER                      who it is, its grace, and the queues that it claims from
//!     stamp-REVISION                since when it has been seen without its ephemeral node
//! alive/OWNER-REVISION              ephemeral
//! lanes/OWNER-N                     its last transaction, and its share of the counts
//! ```
//!
//! The names on the way to a message are short, because ZooKeeper's work grows with the length and depth of a path.

use std::fmt;

use super::name::{Name, Priority};
use super::token::{Digest, OwnerId, QueueId, Uid};
use crate::store::Path;

/// Nodes that are looked up by name are spread over this many directories, called shards, which are created on first use.
/// At a queue's default limit on messages, a shard is about as large as a bucket.
const SHARDS: u128 = 256;
/// The number of shards for nodes that one transaction writes in many random shards, since etcd must check each
/// directory.
const FEW_SHARDS: u128 = 32;
const SHARDED: [&str; 5] = ["bodies", "moved", "digests", "lines", "pins"];

pub(crate) fn is_shard(dir: &Path) -> bool {
    dir.split().0.rsplit('/').next().is_some_and(|parent| SHARDED.contains(&parent))
}

/// All the shards that `parent` can have.
pub(crate) fn shards(parent: &Path) -> impl Iterator<Item = Path> {
    let count = if matches!(parent.split().1, "lines" | "pins") { FEW_SHARDS } else { SHARDS };
    (0..count).map(|shard| parent.join(&format!("{shard:02x}")))
}

pub(crate) fn top_dirs() -> [Path; 6] {
    [queues(), queue_ids(), trash(), owners(), alive(), lanes()]
}

fn top(name: &str) -> Path {
    Path::root().join(name)
}

pub(crate) fn queues() -> Path {
    top("queues")
}

pub(crate) fn queue(name: &Name) -> Path {
    queues().join(&name.escaped())
}

/// The directory of topics, which is created with the first binding.
pub(crate) fn topics() -> Path {
    top("topics")
}

pub(crate) fn topic(name: &Name) -> Path {
    topics().join(&name.escaped())
}

pub(crate) fn queue_ids() -> Path {
    top("q")
}

/// The directory for nodes that belong to the whole root. It is named like a queue's directory, because the audits of
/// earlier releases report any other new name as foreign.
pub(crate) fn common_dir() -> Path {
    QueueId(0).dir()
}

pub(crate) fn common_dirs() -> [Path; 4] {
    [common_dir(), indexed_owners(), open_lanes(), lookouts()]
}

pub(crate) fn indexed_owners() -> Path {
    common_dir().join("indexed")
}

pub(crate) fn open_lanes() -> Path {
    common_dir().join("open")
}

/// The node that marks `lane` as open, which means that the lane has counts that are not in the totals.
pub(crate) fn open_mark(lane: &Path) -> Path {
    open_lanes().join(lane.split().1)
}

pub(crate) fn lookouts() -> Path {
    common_dir().join("lookouts")
}

pub(crate) fn crowd() -> Path {
    common_dir().join("crowd")
}

pub(crate) fn budget() -> Path {
    common_dir().join("budget")
}

/// The guard of a user's key: the node that is changed by every transaction that deletes a key of the same shard.
pub(crate) fn key_guard(key: &Path) -> Path {
    nth_key_guard(Digest::digest(key.outside_key().unwrap_or_default().as_bytes()).bits() % FEW_SHARDS)
}

pub(crate) fn key_guard_nodes() -> impl Iterator<Item = Path> {
    (0..FEW_SHARDS).map(nth_key_guard)
}

fn nth_key_guard(shard: u128) -> Path {
    common_dir().join(&format!("{shard:02x}"))
}

pub(crate) fn lanes() -> Path {
    top("lanes")
}

pub(crate) fn trash() -> Path {
    top("trash")
}

pub(crate) fn owners() -> Path {
    top("owners")
}

pub(crate) fn alive() -> Path {
    top("alive")
}

impl OwnerId {
    pub(crate) fn record(self) -> Path {
        owners().join(&self.to_string())
    }

    pub(crate) fn index_mark(self) -> Path {
        indexed_owners().join(&self.to_string())
    }

    pub(crate) fn stamp(self, revision: u64) -> Path {
        self.record().join(&format!("stamp-{revision}"))
    }

    pub(crate) fn is_stamp(name: &str) -> bool {
        name.strip_prefix("stamp-").is_some_and(|revision| revision.parse::<u64>().is_ok())
    }

    pub(crate) fn alive(self, revision: u64) -> Path {
        alive().join(&format!("{self}-{revision}"))
    }

    /// The owner and revision in the name of an ephemeral node.
    pub(crate) fn parse_alive(name: &str) -> Option<(Self, u64)> {
        let (owner, revision) = name.split_once('-')?;
        Some((Self::parse(owner)?, revision.parse().ok()?))
    }

    pub(crate) fn lane(self, number: u32) -> Path {
        lanes().join(&format!("{self}-{number}"))
    }
}

/// One of a queue's sequences of messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Log {
    Ready(Priority),
    Scheduled,
    Retrying,
    Held,
    Dead,
    /// The completed messages that are kept.
    Completed,
    /// The messages that wait for their turn on a key, or for their parents.
    Waiting,
}

/// A log, and the number of one of its buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub log: Log,
    pub bucket: u64,
}

impl Log {
    /// A ready log that stands for all priorities, where they are counted or named together.
    pub(crate) fn any_ready() -> Self {
        Self::Ready(Priority::default())
    }

    pub(crate) const NOT_READY: [Self; 6] =
        [Self::Scheduled, Self::Retrying, Self::Held, Self::Dead, Self::Completed, Self::Waiting];
    /// The logs whose messages become ready when they are due.
    pub(crate) const TIMED: [Self; 2] = [Self::Scheduled, Self::Retrying];

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let named = Self::NOT_READY.into_iter().find(|log| log.state() == text);
        named.or_else(|| Priority::parse(text.strip_prefix('r')?).map(Self::Ready))
    }

    pub(crate) fn state(self) -> &'static str {
        match self {
            Self::Ready(_) => "ready",
            Self::Scheduled => "scheduled",
            Self::Retrying => "retrying",
            Self::Held => "held",
            Self::Dead => "dead",
            Self::Completed => "completed",
            Self::Waiting => "waiting",
        }
    }

    pub(crate) fn is_ready(self) -> bool {
        matches!(self, Self::Ready(_))
    }

    pub(crate) fn is_timed(self) -> bool {
        Self::TIMED.contains(&self)
    }

    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Self::Dead | Self::Completed)
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready(priority) => write!(f, "r{}", priority.level()),
            _ => f.write_str(self.state()),
        }
    }
}

impl Place {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (log, bucket) = text.split_once('-')?;
        Some(Self { log: Log::parse(log)?, bucket: parse_bucket(bucket)? })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.log, self.bucket)
    }
}

/// Parses a bucket's number. Accepts only the spelling that coordq writes, and only numbers that can be incremented
/// without overflow.
pub(crate) fn parse_bucket(name: &str) -> Option<u64> {
    name.parse::<i64>().ok().filter(|bucket| bucket.to_string() == name)?.try_into().ok()
}

impl QueueId {
    /// Parses the name of a node in a queue's directory. Returns `Some(Some(log))` for a log, `Some(None)` for any other
    /// node that coordq creates there, and `None` for a foreign name.
    pub(crate) fn parse_child(name: &str) -> Option<Option<Log>> {
        let others = [
            "wake", "settings", "totals", "reaper", "locks", "running", "bodies", "moved", "digests", "imports",
            "ends", "lines", "pins", "cron",
        ];
        Log::parse(name).map(Some).or(others.contains(&name).then_some(None))
    }

    pub(crate) fn dir(self) -> Path {
        queue_ids().join(&self.to_string())
    }

    pub(crate) fn trash(self) -> Path {
        trash().join(&self.to_string())
    }

    pub(crate) fn wake(self) -> Path {
        self.dir().join("wake")
    }

    pub(crate) fn settings(self) -> Path {
        self.dir().join("settings")
    }

    pub(crate) fn reaper(self) -> Path {
        self.dir().join("reaper")
    }

    pub(crate) fn totals(self) -> Path {
        self.dir().join("totals")
    }

    /// The directory of tombstones. Every queue has the `totals` node and no earlier release lists it, so no release
    /// reports the tombstones as foreign.
    pub(crate) fn tombstones(self) -> Path {
        self.totals()
    }

    /// The node which records that the queue has imported an export of `source`, and so may have had ids with the check
    /// of `source`.
    pub(crate) fn import_source(self, source: QueueId) -> Path {
        self.totals().join(&format!("source-{source}"))
    }

    pub(crate) fn parse_import_source(name: &str) -> Option<Self> {
        Self::parse(name.strip_prefix("source-")?)
    }

    pub(crate) fn horizon(self) -> Path {
        self.tombstones().join("horizon")
    }

    pub(crate) fn allowance(self) -> Path {
        self.totals().join("allowance")
    }

    pub(crate) fn registrations(self) -> Path {
        self.totals().join("seats")
    }

    /// The directories that are created together with a queue.
    pub(crate) fn fixed_dirs(self) -> [Path; 6] {
        [self.locks(), self.run_locks(), self.digests(), self.bodies(), self.indexes(), self.registrations()]
    }

    /// The directories whose children use some of the budget but are not in the queue's counts. The directory of
    /// schedules comes first, and the children of the others are shards.
    pub(crate) fn uncounted_dirs(self) -> Vec<Path> {
        std::iter::once(self.crons()).chain(SHARDED.map(|name| self.dir().join(name))).collect()
    }

    /// The node whose absence shows that the queue's counts and tombstones are incomplete.
    ///
    /// Under etcd's alarm only deletions commit, so a `clear` can write neither counts nor tombstones. The `clear`
    /// deletes this node instead, and a repair creates the node again. `digests` serves because every queue has it, and
    /// on etcd it can be missing without harm to the nodes under it.
    pub(crate) fn seal(self) -> Path {
        self.digests()
    }

    /// The directories that are created together with the queue's waiting log.
    pub(crate) fn waiting_dirs(self) -> [Path; 3] {
        [self.finished_events(), self.wait_lists(), self.result_refs()]
    }

    pub(crate) fn finished_events(self) -> Path {
        self.dir().join("ends")
    }

    pub(crate) fn wait_lists(self) -> Path {
        self.dir().join("lines")
    }

    /// One page of a wait list. Page 0 is the wait list's own node, and all pages of a list are in the same shard.
    pub(crate) fn wait_list(self, wait_list: impl fmt::Display, page: u64) -> Path {
        let (wait_list, page) = (wait_list.to_string(), if page > 0 { format!("-{page}") } else { String::new() });
        top(&format!("q/{self}/lines/{}/{wait_list}{page}", one_of_few_shards(&wait_list)))
    }

    pub(crate) fn result_refs(self) -> Path {
        self.dir().join("pins")
    }

    pub(crate) fn result_refs_of(self, place: Place) -> Path {
        self.result_refs().join(&one_of_few_shards(&place.to_string()))
    }

    pub(crate) fn result_ref(self, place: Place, child: Uid) -> Path {
        self.result_refs_of(place).join(&format!("{place}-{child}"))
    }

    pub(crate) fn parents(self, uid: Uid) -> Path {
        self.by_uid("bodies", uid, "-parents")
    }

    pub(crate) fn crons(self) -> Path {
        self.dir().join("cron")
    }

    pub(crate) fn cron(self, name: &Name) -> Path {
        self.crons().join(&name.escaped())
    }

    pub(crate) fn gate(self) -> Path {
        self.run_locks()
    }

    /// The node that is touched when a permit comes free under `max_running`.
    pub(crate) fn vacancy(self) -> Path {
        self.locks()
    }

    pub(crate) fn log(self, log: Log) -> Path {
        self.dir().join(&log.to_string())
    }

    pub(crate) fn locks(self) -> Path {
        self.dir().join("locks")
    }

    pub(crate) fn bucket(self, place: Place) -> Bucket {
        Bucket {
            queue: self,
            place,
            messages: self.log(place.log).join(&place.bucket.to_string()),
            locks: self.locks().join(&place.to_string()),
        }
    }

    pub(crate) fn imports(self) -> Path {
        self.dir().join("imports")
    }

    pub(crate) fn bodies(self) -> Path {
        self.dir().join("bodies")
    }

    pub(crate) fn indexes(self) -> Path {
        self.dir().join("moved")
    }

    pub(crate) fn body(self, uid: Uid) -> Path {
        self.by_uid("bodies", uid, "")
    }

    pub(crate) fn result(self, uid: Uid) -> Path {
        self.by_uid("bodies", uid, "-result")
    }

    pub(crate) fn index(self, uid: Uid) -> Path {
        self.by_uid("moved", uid, "")
    }

    fn by_uid(self, dir: &str, uid: Uid, suffix: &str) -> Path {
        // Messages published together share a shard, so that their transaction checks one directory.
        let shard = ((uid.bits() >> 8) + (uid.bits() >> 20)) % SHARDS;
        top(&format!("q/{self}/{dir}/{shard:02x}/{uid}{suffix}"))
    }

    pub(crate) fn digests(self) -> Path {
        self.dir().join("digests")
    }

    pub(crate) fn digest(self, digest: Digest) -> Path {
        top(&format!("q/{self}/digests/{:02x}/{digest}", digest.bits() % SHARDS))
    }

    pub(crate) fn run_locks(self) -> Path {
        self.dir().join("running")
    }

    pub(crate) fn run_lock(self, digest: Digest) -> Path {
        self.run_locks().join(&digest.to_string())
    }
}

fn one_of_few_shards(name: &str) -> String {
    let sum = name.bytes().fold(0_u128, |sum, byte| (sum * 31 + u128::from(byte)) % FEW_SHARDS);
    format!("{sum:02x}")
}

/// The two directories of a bucket: one for messages and one for their locks. A message and its lock have the same name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub queue: QueueId,
    pub place: Place,
    pub messages: Path,
    pub locks: Path,
}
