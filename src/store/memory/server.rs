//! What the connections to one memory store share: the tree and the watches on it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::tree::{Tree, TreeEvent};
use crate::base::MutexExt;
use crate::store::path::Path;
use crate::store::txn::{Committed, Op};
use crate::store::{Snapshot, Target};

/// The named stores. Each lasts as long as the process, just as a real server outlasts its clients.
static NAMED: Mutex<BTreeMap<String, Arc<Mutex<MemoryServer>>>> = Mutex::new(BTreeMap::new());

pub(crate) struct MemoryServer {
    pub(crate) tree: Tree,
    watches: BTreeMap<Path, Vec<(Target, oneshot::Sender<()>)>>,
    sessions: u64,
    pub(super) started: (SystemTime, Instant),
}

impl MemoryServer {
    pub(crate) fn new() -> Self {
        Self {
            tree: Tree::default(),
            watches: BTreeMap::new(),
            sessions: 0,
            started: (SystemTime::now(), Instant::now()),
        }
    }

    /// The store with that name, which is created on first use. With no name, a new private store.
    pub(crate) fn named(name: Option<&str>) -> Arc<Mutex<Self>> {
        let new = || Arc::new(Mutex::new(Self::new()));
        name.map_or_else(new, |name| NAMED.locked().entry(name.to_owned()).or_insert_with(new).clone())
    }

    pub(super) fn clock_ms(&self) -> u64 {
        self.started.1.elapsed().as_millis() as u64
    }

    /// How long until the stamp at `path` has existed for `age`. A stamp's data is the time at which it was created.
    pub(crate) fn stamp_left(&self, path: &Path, age: Duration, now_ms: u64) -> Option<Duration> {
        let made_ms = self.tree.read(path)?.data.as_ref().try_into().map_or(0, u64::from_be_bytes);
        Some(age.saturating_sub(Duration::from_millis(now_ms.saturating_sub(made_ms))))
    }

    pub(super) fn open_session(&mut self) -> u64 {
        self.sessions += 1;
        self.sessions
    }

    pub(super) fn end_session(&mut self, session: u64) {
        let deletes: Vec<Op> = self.tree.ephemerals(session).into_iter().map(|path| Op::DeleteOwned { path }).collect();
        self.commit(&deletes, session);
    }

    pub(crate) fn commit(&mut self, ops: &[Op], session: u64) -> Option<Committed> {
        let watches = &mut self.watches;
        let mut fire = |path: &str, wanted: &dyn Fn(&Target) -> bool| {
            let Some(waiting) = watches.get_mut(path) else { return };
            // Dropping a sender is what completes its watch.
            waiting.retain(|(target, _)| !wanted(target));
            if waiting.is_empty() {
                watches.remove(path);
            }
        };
        self.tree.commit(ops, session, |path, event| {
            fire(path.as_str(), &|target| event == TreeEvent::Deleted || matches!(target, Target::Node(_)));
            if event != TreeEvent::Updated {
                // As on ZooKeeper, a watch for additions also fires when a child is deleted.
                fire(path.split().0, &|target| !matches!(target, Target::Node(_)));
            }
        })
    }

    pub(crate) fn snapshot(&self, nodes: &[Path], dirs: &[Path]) -> Snapshot {
        Snapshot {
            nodes: nodes.iter().map(|path| self.tree.read(path)).collect(),
            dirs: dirs.iter().map(|dir| self.tree.list(dir)).collect(),
        }
    }

    pub(crate) fn watch(&mut self, target: Target) -> oneshot::Receiver<()> {
        let (Target::Node(path) | Target::Children(path) | Target::Additions(path)) = &target;
        let waiting = self.watches.entry(path.clone()).or_default();
        waiting.retain(|(_, sender)| !sender.is_closed());
        let (sender, receiver) = oneshot::channel();
        waiting.push((target, sender));
        receiver
    }
}
