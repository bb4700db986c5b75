//! The [`Store`] trait, which is what ZooKeeper and etcd have in common: a tree of small nodes with transactions,
//! snapshots, watches and sessions.

#[cfg(any(feature = "zookeeper", feature = "etcd"))]
mod connect;
#[cfg(any(feature = "zookeeper", feature = "etcd"))]
mod credentials;
#[cfg(feature = "etcd")]
mod etcd;
mod host;
mod load;
pub(crate) mod memory;
mod open;
mod path;
#[cfg(any(feature = "zookeeper", feature = "etcd"))]
mod probe;
mod session;
#[cfg(any(feature = "zookeeper", feature = "etcd"))]
mod shared_connection;
mod txn;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::base::{Error, ErrorKind, Result};

pub(crate) use self::host::Host;
pub(crate) use self::load::Load;
pub(crate) use self::open::{open, open_on};
pub(crate) use self::path::Path;
pub(crate) use self::session::{QuorumProofGuard, Session};
pub(crate) use self::txn::{Attempt, CommitError, Committed, Op};

/// A connection to one store. All paths are below one root, except for [outside](Path::outside) paths. Every call ends
/// within the request timeout, and no call is retried.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// Applies all of `ops` or none. A path may appear only once, and a directory must come before the nodes that are
    /// created in it. The nodes in `then_read` are read as of the commit or later, without waiting for a second round trip.
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError>;

    /// Whether a transaction of this size is within the store's limits.
    fn fits(&self, load: Load) -> bool;

    /// The version that a node at `version` will have after one update, if the store's versions can be predicted.
    fn next_version(&self, version: Version) -> Option<Version>;

    /// Whether a node that is deleted and created again can have a version that it had before.
    fn reuses_versions(&self) -> bool {
        true
    }

    /// Reads `nodes` and lists `dirs`, all as of one instant. The caller keeps the reply small.
    async fn snapshot(&self, nodes: &[Path], dirs: &[Path], freshness: Freshness) -> Result<Snapshot>;

    /// How many children each of `dirs` has, as of one instant. The reply is small however many there are.
    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>>;

    /// Starts a watch. Returns once the server has registered the watch, so a read that is made afterwards misses no
    /// change.
    async fn watch(&self, target: Target) -> Result<Watch>;

    /// Creates the stamp node `path` if it is missing, and returns whether the node has existed for `age` by the store's
    /// own clock. Returns `false` if the parent is missing.
    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool>;

    /// How long until the stamp at `path` has existed for `age`, or `None` if there is no stamp. This call writes nothing,
    /// so its result is only an estimate.
    async fn stamp_left(&self, path: &Path, age: Duration) -> Result<Option<Duration>>;

    /// Asks the first host about itself. Fails if the host would refuse all work, with the reason. To read the host's
    /// clock, this call may touch `spare`, which must be a node that nobody reads or watches.
    async fn describe(&self, _spare: &Path) -> Result<Description> {
        Ok(Description::default())
    }

    /// How full the store is, or `None` if it has no quota. [`Freshness::Latest`] is slow, and may cost a write.
    async fn space(&self, _: Freshness) -> Result<Option<Space>> {
        Ok(None)
    }

    /// Waits for a moment if the store has fallen behind in freeing the memory of deleted nodes. A client calls this between
    /// bursts of heavy publishing.
    async fn let_catch_up(&self) {}

    /// Whether the store is sure to be under half full. This is cheaper than [`space`](Self::space), and `false` proves nothing.
    async fn is_far_from_full(&self) -> Result<bool> {
        Ok(false)
    }

    /// The root's budget in bytes, unless an operator sets another. Only a store that has no other protection against
    /// filling up has a default budget.
    async fn default_budget(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Whether a node outside the root can be created only if its parent exists.
    fn has_directories(&self) -> bool {
        false
    }

    /// Fails if a user's key is not a valid key on this store.
    fn check_key(&self, _: &str) -> Result<()> {
        Ok(())
    }

    /// Creates the root, with its ancestors, unless it exists.
    async fn create_root(&self) -> Result<()>;

    /// The current session. The store reconnects, and replaces an expired session, by itself.
    fn session(&self) -> watch::Receiver<Session>;

    /// Ends the session and begins another.
    fn replace_session(&self);

    /// While the returned guard is held, only a request that a quorum has seen counts as proof that the session is alive.
    fn require_quorum_proofs(&self) -> QuorumProofGuard {
        QuorumProofGuard::default()
    }

    /// Ends the session, which removes its ephemeral nodes.
    async fn close(&self);

    /// Gives access to what only the memory store can do: follow a paused clock, and lose its session on demand.
    fn as_memory(&self) -> Option<&memory::Memory> {
        None
    }
}

impl dyn Store {
    pub(crate) async fn commit(&self, ops: &[Op]) -> Result<Committed, CommitError> {
        self.transact(ops, &[]).await
    }

    pub(crate) async fn read(&self, path: &Path, freshness: Freshness) -> Result<Option<Node>> {
        Ok(self.snapshot(std::slice::from_ref(path), &[], freshness).await?.nodes.pop().flatten())
    }

    /// Reads all of `paths`. They are read as of one instant if they [fit in one request](fitting_one_request), as 2,000 of
    /// a queue's nodes do.
    pub(crate) async fn read_all(&self, mut paths: &[Path], freshness: Freshness) -> Result<Vec<Option<Node>>> {
        let mut nodes = Vec::new();
        while !paths.is_empty() {
            let (piece, rest) = paths.split_at(fitting_one_request(paths));
            nodes.extend(self.snapshot(piece, &[], freshness).await?.nodes);
            paths = rest;
        }
        Ok(nodes)
    }

    pub(crate) async fn counts<const D: usize>(&self, dirs: [Path; D]) -> Result<[usize; D]> {
        let counts = self.count(&dirs).await?;
        Ok(std::array::from_fn(|index| counts.get(index).copied().unwrap_or_default()))
    }

    pub(crate) async fn list(&self, dir: &Path, freshness: Freshness) -> Result<Vec<Child>> {
        Ok(self.snapshot(&[], std::slice::from_ref(dir), freshness).await?.dirs.pop().unwrap_or_default())
    }

    /// Takes a snapshot of a fixed number of nodes and directories, and returns arrays that the caller can destructure.
    pub(crate) async fn view<const N: usize, const D: usize>(
        &self,
        nodes: [Path; N],
        dirs: [Path; D],
        freshness: Freshness,
    ) -> Result<([Option<Node>; N], [Vec<Child>; D])> {
        let snapshot = self.snapshot(&nodes, &dirs, freshness).await?;
        let (mut nodes, mut dirs) = (snapshot.nodes.into_iter(), snapshot.dirs.into_iter());
        Ok((std::array::from_fn(|_| nodes.next().flatten()), std::array::from_fn(|_| dirs.next().unwrap_or_default())))
    }

    /// Commits a transaction that is safe to plan again whether or not it was applied. The error does not say which
    /// happened.
    pub(crate) async fn try_commit(&self, ops: &[Op]) -> Result<Attempt> {
        match self.commit(ops).await {
            Ok(_) => Ok(Attempt::Committed),
            Err(CommitError::Conflict) => Ok(Attempt::Conflict),
            Err(CommitError::NotApplied(error) | CommitError::Unknown(error)) => Err(error),
        }
    }
}

/// How many of the leading `paths` fit in one read request, even under the longest root. ZooKeeper closes the connection on
/// a request of 1 MiB.
pub(crate) fn fitting_one_request(paths: &[Path]) -> usize {
    const MAX_BYTES: usize = 900 * 1024;
    let mut bytes = 0;
    let fits = |path: &&Path| {
        bytes += Load::of_reads(std::slice::from_ref(path)).bytes;
        bytes <= MAX_BYTES
    };
    paths.iter().take_while(fits).count().max(1).min(paths.len())
}

/// How up to date a read must be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Freshness {
    /// The read may be behind the leader, but is never older than anything that this connection has read or written.
    Monotonic,
    /// The read includes everything that was committed before the call.
    Latest,
}

/// What a server reports about itself, for a checkup. A field is `None` if it is unknown or does not apply to the store.
#[derive(Debug, Default)]
pub(crate) struct Description {
    pub version: Option<String>,
    pub is_leader: Option<bool>,
    pub clock_ahead_s: Option<f64>,
    pub is_compacted: Option<bool>,
    pub may_compact: Option<bool>,
}

/// How full a store is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Space {
    /// The bytes in use.
    pub used: u64,
    /// The most bytes that the store may use. Publishing stops at [a percentage](Self::MOST_USED_PERCENT) of this quota.
    pub quota: u64,
    /// The size of the store's file, including the free pages that a defragmentation would give back. etcd raises its
    /// NOSPACE alarm when this size reaches the quota.
    pub allocated: u64,
    /// Whether the store has reached its quota, and refuses writes until an operator disarms its alarm.
    pub is_alarmed: bool,
    /// Whether `quota` is an assumption, because neither the store nor the URL gives the quota. The assumed value is the
    /// smallest quota on which coordq is safe.
    pub is_quota_assumed: bool,
    /// Whether `used` is an estimate, because the store does not report how full it is. The estimate counts only what this
    /// client has written.
    pub is_use_estimated: bool,
}

impl Space {
    /// Publishing is refused while more than this percentage of the quota is [in use](Self::used).
    pub const MOST_USED_PERCENT: u64 = 70;
    /// Values of over 2 KiB are refused while more than this percentage of the quota is [allocated](Self::allocated).
    pub const MOST_ALLOCATED_PERCENT: u64 = 94;

    /// If a figure is assumed or estimated, a message that says what the store does not report and how to fix that.
    pub fn doubt(&self) -> Option<&'static str> {
        if self.is_use_estimated {
            Some(
                "etcd does not tell this client how full it is, so the client can count only its own writes against the \
                 quota. Let it reach /metrics on etcd's client port",
            )
        } else if self.is_quota_assumed {
            Some(
                "etcd does not tell this client its quota, so 64MiB is assumed. Put the servers' --quota-backend-bytes in \
                 the URL, as in quota=2GiB, or let the client reach /metrics on etcd's client port",
            )
        } else {
            None
        }
    }

    pub(crate) fn known(used: u64, quota: u64) -> Self {
        Self { used, quota, allocated: used, is_alarmed: false, is_quota_assumed: false, is_use_estimated: false }
    }

    /// The error for a write that etcd refuses because of its NOSPACE alarm.
    pub(crate) fn alarm() -> Error {
        let cause = "etcd has raised its NOSPACE alarm, and takes no writes from anyone. If a backlog fills it, clear or \
                     destroy that queue first. Then compact and defragment etcd, and run `etcdctl alarm disarm`";
        Error::new(ErrorKind::StoreFull, cause)
    }
}

/// The nodes and listings that were read as of one instant, in the order in which they were asked for.
#[derive(Debug, Default)]
pub(crate) struct Snapshot {
    pub nodes: Vec<Option<Node>>,
    /// Appended nodes are in commit order. A missing directory is empty.
    pub dirs: Vec<Vec<Child>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub data: Bytes,
    pub version: Version,
    /// The number of the commit that last wrote the node. Commit numbers only ever rise.
    pub commit: u64,
}

/// A value that changes with each write to a node. It may start over when the node is deleted and created again, so
/// versions can be compared only for equality.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Version(i64);

/// An entry in the listing of a directory.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Child {
    pub name: String,
    /// The sort key of an appended node. It is the same in every listing, and is higher for a node that was appended later.
    pub order: u64,
}

/// The number that the store has put at the end of an appended node's name, after the last dot.
fn appended_number(name: &str) -> u64 {
    name.rsplit_once('.').and_then(|(_, number)| number.parse().ok()).unwrap_or(0)
}

fn in_order(children: impl IntoIterator<Item = Child>) -> Vec<Child> {
    let mut children: Vec<Child> = children.into_iter().collect();
    children.sort_unstable_by(|a, b| (a.order, &a.name).cmp(&(b.order, &b.name)));
    children
}

/// The changes that a watch waits for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    /// The node is created, updated or deleted.
    Node(Path),
    /// A child of the directory is created or deleted.
    Children(Path),
    /// A child of the directory is created.
    Additions(Path),
}

/// A future that completes when its target may have changed, which includes any break in the connection. It is only a hint
/// to read again.
///
/// For [`Target::Additions`], the output may list the first children that were created, in order.
pub(crate) type Watch = BoxFuture<'static, Vec<Child>>;
