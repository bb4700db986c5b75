//! The store in memory. It follows the stricter rule of ZooKeeper and etcd, so that what works here works on both.

mod server;
mod tree;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldhash::{HashSet, HashSetExt};
use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;

use super::load::Load;
use super::path::Path;
use super::session::Session;
use super::txn::{CommitError, Committed, Op};
use super::{Freshness, Snapshot, Store, Target, Version, Watch};
use crate::base::env::TokioClock;
use crate::base::{Error, ErrorKind, MutexExt, Result};
use crate::config::Config;

pub(crate) use self::server::MemoryServer;

/// The limits of a transaction, which are no higher than those of either server.
const MAX_STEPS: usize = 1200;
const MAX_CONDITIONS: usize = 112;
const MAX_BYTES: usize = 900 * 1024;
/// How long a connected session stays proved alive. Such a session cannot expire, so it needs no timer to renew it.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// One connection to a [`MemoryServer`].
pub(crate) struct Memory {
    server: Arc<Mutex<MemoryServer>>,
    /// The server's number for the session, or `None` once the session has ended.
    session_id: Mutex<Option<u64>>,
    session: watch::Sender<Session>,
}

impl Memory {
    pub(crate) fn connect(server: Arc<Mutex<MemoryServer>>, config: &Config) -> Self {
        let session = Session { timeout: config.session_timeout, ..Session::default() };
        let memory = Self { server, session_id: Mutex::new(None), session: watch::Sender::new(session) };
        memory.reconnect();
        memory
    }

    /// Connects, with a new session if the last one has ended.
    pub(crate) fn reconnect(&self) {
        let mut session_id = self.session_id.locked();
        self.session.send_modify(|session| {
            session.connected();
            if session_id.is_none() {
                *session_id = Some(self.server.locked().open_session());
                session.begin(session.timeout);
            }
            session.alive_until = Some(Instant::now() + FOREVER);
        });
    }

    /// Makes every later call fail with `cause`. The session stays open until [`expire`](Self::expire).
    pub(crate) fn disconnect(&self, cause: Error) {
        self.session.send_modify(|session| {
            session.alive_until = Some(Instant::now() + session.timeout);
            if cause.kind() == ErrorKind::Closed {
                (session.trouble, session.link) = (Some(cause), session.link + 1);
            } else {
                session.disconnected(cause);
            }
        });
    }

    pub(crate) fn expire(&self) {
        if let Some(session) = self.session_id.locked().take() {
            self.session.send_modify(|session| session.alive_until = Some(Instant::now()));
            self.server.locked().end_session(session);
        }
    }

    pub(crate) fn clock(&self) -> TokioClock {
        TokioClock { started: self.server.locked().started }
    }

    /// Serves a request at once, so that the requests of one connection keep their order. It then yields, so that other
    /// tasks run as they would while a real reply is on its way.
    async fn serve<T>(&self, request: impl FnOnce(&mut MemoryServer, u64) -> T) -> Result<T> {
        let (trouble, session) = (self.session.borrow().trouble.clone(), *self.session_id.locked());
        let session = trouble.map_or_else(|| session.ok_or_else(|| Error::unavailable("the session has expired")), Err);
        let reply = session.map(|session| request(&mut self.server.locked(), session));
        tokio::task::yield_now().await;
        reply
    }
}

#[async_trait]
impl Store for Memory {
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError> {
        let transact = |server: &mut MemoryServer, session| {
            let mut paths = HashSet::with_capacity(ops.len());
            let is_valid = ops
                .iter()
                .all(|op| matches!(op, Op::Append { .. }) || op.paths().iter().all(|path| paths.insert(path)));
            if !is_valid || !self.fits(Load::of(ops) + Load::of_reads(then_read)) {
                let cause = "the memory store refused a transaction that is too large or names a node twice";
                return Err(CommitError::NotApplied(Error::new(ErrorKind::Refused, cause)));
            }
            let committed = server.commit(ops, session).ok_or(CommitError::Conflict)?;
            Ok(Committed { read: Some(then_read.iter().map(|path| server.tree.read(path)).collect()), ..committed })
        };
        self.serve(transact).await.map_err(CommitError::NotApplied)?
    }

    fn fits(&self, load: Load) -> bool {
        load.steps <= MAX_STEPS && load.conditions <= MAX_CONDITIONS && load.bytes <= MAX_BYTES
    }

    fn next_version(&self, version: Version) -> Option<Version> {
        Some(next_version(version))
    }

    async fn snapshot(&self, nodes: &[Path], dirs: &[Path], _: Freshness) -> Result<Snapshot> {
        self.serve(|server, _| server.snapshot(nodes, dirs)).await
    }

    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>> {
        self.serve(|server, _| dirs.iter().map(|dir| server.tree.count(dir)).collect()).await
    }

    async fn watch(&self, target: Target) -> Result<Watch> {
        let link = self.session.borrow().link;
        let event = self.serve(|server, _| server.watch(target)).await?;
        Ok(Session::or_link_changed(self.session(), link, Box::pin(event.map(|_| Vec::new()))))
    }

    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool> {
        let stamp = |server: &mut MemoryServer, session| {
            let now_ms = server.clock_ms();
            server.commit(&[Op::Create { path: path.clone(), data: now_ms.to_be_bytes().to_vec().into() }], session);
            server.stamp_left(path, age, now_ms).is_some_and(|left| left.is_zero())
        };
        self.serve(stamp).await
    }

    async fn stamp_left(&self, path: &Path, age: Duration) -> Result<Option<Duration>> {
        self.serve(|server, _| server.stamp_left(path, age, server.clock_ms())).await
    }

    async fn create_root(&self) -> Result<()> {
        self.serve(|_, _| ()).await
    }

    fn session(&self) -> watch::Receiver<Session> {
        self.session.subscribe()
    }

    fn replace_session(&self) {
        self.expire();
        if self.session.borrow().trouble.is_none() {
            self.reconnect();
        }
    }

    async fn close(&self) {
        self.disconnect(Error::closed());
        self.expire();
    }

    fn as_memory(&self) -> Option<&Memory> {
        Some(self)
    }
}

pub(crate) fn next_version(version: Version) -> Version {
    Version((version.0 as i32).wrapping_add(1).into())
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.expire();
    }
}
