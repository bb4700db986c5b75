//! A simulated client's side of its connection: a [`Store`] that puts each request in an outbox, from which the world
//! delivers it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::{oneshot, watch};

use super::plan::Habits;
use crate::base::{Error, MutexExt, Result};
use crate::store::{
    Child, CommitError, Committed, Freshness, Load, Op, Path, Session, Snapshot, Space, Store, Target, Version, Watch,
};

pub struct Link {
    pub outbox: Mutex<Vec<Request>>,
    pub session: watch::Sender<Session>,
    pub wants_new_session: AtomicBool,
    pub habits: Habits,
    pub request_timeout: Duration,
    pub space: Arc<Mutex<Option<Space>>>,
}

pub enum Request {
    Transact { ops: Vec<Op>, then_read: Vec<Path>, reply: oneshot::Sender<Result<Committed, CommitError>> },
    Read { nodes: Vec<Path>, dirs: Vec<Path>, freshness: Freshness, reply: oneshot::Sender<Snapshot> },
    Count { dirs: Vec<Path>, reply: oneshot::Sender<Vec<usize>> },
    Watch { target: Target, reply: oneshot::Sender<oneshot::Receiver<Vec<Child>>> },
    Stamp { path: Path, age: Duration, reply: oneshot::Sender<bool> },
    Close { reply: oneshot::Sender<()> },
}

impl Link {
    /// The outer error means that nothing was sent.
    async fn call<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Result<Result<T>> {
        self.session.borrow().trouble.clone().map_or(Ok(()), Err)?;
        let (sender, reply) = oneshot::channel();
        self.outbox.locked().push(request(sender));
        Ok(tokio::select! {
            biased;
            reply = reply => reply.map_err(|_| Error::unavailable("the reply was lost")),
            () = self.broken() => Err(Error::unavailable("the connection broke")),
            () = tokio::time::sleep(self.request_timeout) => Err(Error::unavailable("no answer")),
        })
    }

    fn broken(&self) -> impl Future<Output = ()> + use<> {
        let mut session = self.session.subscribe();
        let link = session.borrow().link;
        async move { drop(session.wait_for(|session| session.link != link).await) }
    }
}

#[async_trait]
impl Store for Link {
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError> {
        let request = |reply| Request::Transact { ops: ops.to_vec(), then_read: then_read.to_vec(), reply };
        self.call(request).await.map_err(CommitError::NotApplied)?.map_err(CommitError::Unknown)?
    }

    fn fits(&self, load: Load) -> bool {
        load.conditions <= self.habits.max_conditions
    }

    fn next_version(&self, version: Version) -> Option<Version> {
        (!self.habits.is_like_etcd).then(|| crate::store::memory::next_version(version))
    }

    async fn snapshot(&self, nodes: &[Path], dirs: &[Path], freshness: Freshness) -> Result<Snapshot> {
        self.call(|reply| Request::Read { nodes: nodes.to_vec(), dirs: dirs.to_vec(), freshness, reply }).await?
    }

    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>> {
        self.call(|reply| Request::Count { dirs: dirs.to_vec(), reply }).await?
    }

    async fn watch(&self, target: Target) -> Result<Watch> {
        let broken = self.broken();
        let event = self.call(|reply| Request::Watch { target, reply }).await??;
        Ok(async {
            tokio::select! {
                biased;
                Ok(added) = event => added,
                () = broken => Vec::new(),
            }
        }
        .boxed())
    }

    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool> {
        self.call(|reply| Request::Stamp { path: path.clone(), age, reply }).await?
    }

    async fn stamp_left(&self, _: &Path, _: Duration) -> Result<Option<Duration>> {
        unimplemented!("no actor asks")
    }

    async fn space(&self, _: Freshness) -> Result<Option<Space>> {
        Ok(*self.space.locked())
    }

    async fn default_budget(&self) -> Result<Option<u64>> {
        Ok(self.habits.budget)
    }

    async fn create_root(&self) -> Result<()> {
        Ok(())
    }

    fn session(&self) -> watch::Receiver<Session> {
        self.session.subscribe()
    }

    fn replace_session(&self) {
        self.wants_new_session.store(true, Relaxed);
    }

    async fn close(&self) {
        let _ = self.call(|reply| Request::Close { reply }).await;
        self.session.send_modify(|session| (session.trouble, session.link) = (Some(Error::closed()), session.link + 1));
    }
}
