//! Fault injection at the `Store` trait.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::base::{Error, MutexExt, Result};
use crate::store::{
    CommitError, Committed, Freshness, Load, Op, Path, QuorumProofGuard, Session, Snapshot, Space, Store, Target,
    Version, Watch,
};

/// What happens to the write that springs a trap.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The write is applied, and the client is told that the reply was lost.
    LoseReply,
    /// The write is applied. The client waits until the token is cancelled, and is then told that the reply was lost.
    LoseReplyUntil(CancellationToken),
    /// The client is told that the reply was lost, and the write is applied just before the client's next write.
    LandNext,
    /// The client is told that the reply was lost, and the write is applied by [`Faulty::land_late_write`].
    LandLate,
    /// The write waits until the token is cancelled.
    Stall(CancellationToken),
    /// The client is killed, and the write is never applied.
    DieBefore,
    /// The write is applied, and the client is killed before it gets the reply.
    DieAfter,
}

type Trigger = Box<dyn FnMut(&[Op]) -> bool + Send>;

/// A store that counts requests and passes them on to a real store, except where a test has set a trap.
pub struct Faulty {
    pub inner: Arc<dyn Store>,
    trap: Mutex<Option<(Trigger, Fault)>>,
    /// Cancelled when the trap springs.
    pub sprung: CancellationToken,
    next: Mutex<Option<Vec<Op>>>,
    late: Mutex<Option<Vec<Op>>>,
    is_dead: AtomicBool,
    /// If set, this is reported as the store's space, in place of the true figure.
    pub space: Mutex<Option<Space>>,
    pub writes: AtomicUsize,
    pub reads: AtomicUsize,
    /// How many nodes all reads have asked for or listed.
    pub nodes_read: AtomicUsize,
    /// The size of the largest reply to a read, in bytes of names and data.
    pub largest_reply: AtomicUsize,
}

impl Faulty {
    pub fn new(inner: Arc<dyn Store>) -> Self {
        Self {
            inner,
            trap: Mutex::default(),
            sprung: CancellationToken::new(),
            next: Mutex::default(),
            late: Mutex::default(),
            is_dead: AtomicBool::new(false),
            space: Mutex::default(),
            writes: AtomicUsize::new(0),
            reads: AtomicUsize::new(0),
            nodes_read: AtomicUsize::new(0),
            largest_reply: AtomicUsize::new(0),
        }
    }

    /// Applies `fault` to the first write that `trigger` picks.
    pub fn trap(&self, trigger: impl FnMut(&[Op]) -> bool + Send + 'static, fault: Fault) {
        *self.trap.locked() = Some((Box::new(trigger), fault));
    }

    /// Applies `fault` to a later write, where `nth` is 0 for the very next write.
    pub fn trap_nth(&self, mut nth: usize, fault: Fault) {
        self.trap(move |_| nth.checked_sub(1).map(|left| nth = left).is_none(), fault);
    }

    pub async fn land_late_write(&self) {
        let ops = self.late.locked().take();
        if let Some(ops) = ops {
            let _ = self.inner.commit(&ops).await;
        }
    }

    /// Stops the client as `kill -9` would, except that its session ends at once instead of timing out.
    pub async fn kill(&self) {
        self.go_dead();
        self.inner.close().await;
    }

    /// Fails every further request.
    pub fn go_dead(&self) {
        self.is_dead.store(true, SeqCst);
    }

    fn alive(&self) -> Result<&dyn Store> {
        if self.is_dead.load(SeqCst) { Err(Error::unavailable("killed")) } else { Ok(&*self.inner) }
    }
}

#[async_trait]
impl Store for Faulty {
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError> {
        let store = self.alive().map_err(CommitError::NotApplied)?;
        self.writes.fetch_add(1, SeqCst);
        let delayed = self.next.locked().take();
        if let Some(delayed) = delayed {
            let _ = store.transact(&delayed, &[]).await;
        }
        let Some((_, fault)) = self.trap.locked().take_if(|(trigger, _)| trigger(ops)) else {
            return store.transact(ops, then_read).await;
        };
        if matches!(fault, Fault::LoseReply | Fault::LoseReplyUntil(_) | Fault::DieAfter) {
            let _ = store.transact(ops, &[]).await;
        }
        match fault {
            Fault::LoseReply => {}
            Fault::LoseReplyUntil(gate) => {
                self.sprung.cancel();
                gate.cancelled().await;
            }
            Fault::LandNext => *self.next.locked() = Some(ops.to_vec()),
            Fault::LandLate => *self.late.locked() = Some(ops.to_vec()),
            Fault::DieBefore | Fault::DieAfter => self.kill().await,
            Fault::Stall(gate) => {
                self.sprung.cancel();
                gate.cancelled().await;
                return store.transact(ops, then_read).await;
            }
        }
        self.sprung.cancel();
        Err(CommitError::Unknown(Error::unavailable("the reply was lost")))
    }

    fn fits(&self, load: Load) -> bool {
        self.inner.fits(load)
    }

    fn next_version(&self, version: Version) -> Option<Version> {
        self.inner.next_version(version)
    }

    async fn snapshot(&self, nodes: &[Path], dirs: &[Path], freshness: Freshness) -> Result<Snapshot> {
        let snapshot = self.alive()?.snapshot(nodes, dirs, freshness).await?;
        let data = snapshot.nodes.iter().flatten().map(|node| node.data.len());
        let names = snapshot.dirs.iter().flatten().map(|child| child.name.len());
        self.reads.fetch_add(1, SeqCst);
        let bytes = data.chain(names).sum();
        self.largest_reply.fetch_max(bytes, SeqCst);
        self.nodes_read.fetch_add(nodes.len() + snapshot.dirs.iter().map(Vec::len).sum::<usize>(), SeqCst);
        Ok(snapshot)
    }

    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>> {
        self.reads.fetch_add(1, SeqCst);
        self.alive()?.count(dirs).await
    }

    async fn watch(&self, target: Target) -> Result<Watch> {
        self.alive()?.watch(target).await
    }

    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool> {
        self.writes.fetch_add(1, SeqCst);
        self.alive()?.stamp(path, age).await
    }

    async fn stamp_left(&self, path: &Path, age: Duration) -> Result<Option<Duration>> {
        self.alive()?.stamp_left(path, age).await
    }

    async fn space(&self, freshness: Freshness) -> Result<Option<Space>> {
        let space = *self.space.locked();
        if space.is_some() { Ok(space) } else { self.alive()?.space(freshness).await }
    }

    async fn let_catch_up(&self) {
        self.inner.let_catch_up().await;
    }

    async fn is_far_from_full(&self) -> Result<bool> {
        let is_simulated = self.space.locked().is_some();
        Ok(!is_simulated && self.alive()?.is_far_from_full().await?)
    }

    async fn default_budget(&self) -> Result<Option<u64>> {
        self.alive()?.default_budget().await
    }

    fn reuses_versions(&self) -> bool {
        self.inner.reuses_versions()
    }

    fn has_directories(&self) -> bool {
        self.inner.has_directories()
    }

    fn check_key(&self, key: &str) -> Result<()> {
        self.inner.check_key(key)
    }

    async fn create_root(&self) -> Result<()> {
        self.alive()?.create_root().await
    }

    fn session(&self) -> watch::Receiver<Session> {
        self.inner.session()
    }

    fn replace_session(&self) {
        self.inner.replace_session();
    }

    fn require_quorum_proofs(&self) -> QuorumProofGuard {
        self.inner.require_quorum_proofs()
    }

    fn as_memory(&self) -> Option<&crate::store::memory::Memory> {
        self.inner.as_memory()
    }

    async fn close(&self) {
        self.inner.close().await;
    }
}
