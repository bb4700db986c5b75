//! The simulated cluster: a memory store as the leader, and others that follow it at a distance.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use crate::message::{Label, MessageRecord};
use crate::proof::actors::Payload;
use crate::proof::history::What;
use crate::schema::layout::Log;
use crate::schema::{QueueControl, QueueId, Uid, codec};
use crate::store::memory::MemoryServer;
use crate::store::{Child, Committed, Node, Op, Path, Target, Version};
use crate::suite::site::text;

pub struct Leader {
    pub server: MemoryServer,
    /// Each commit with its time, for the followers.
    log: Vec<(u64, Vec<Op>, u64)>,
    pub last_commit: u64,
    /// How many nodes each message has.
    places: BTreeMap<Uid, i32>,
    /// When the claims under a rate were made.
    starts: Vec<u64>,
    /// What the commits have shown, for the history.
    pub news: Vec<What>,
}

pub struct Follower {
    pub server: MemoryServer,
    applied: usize,
    pub lag_ms: u64,
    watches: Vec<Armed>,
    /// Events on their way to the client.
    pub fired: Vec<(oneshot::Sender<Vec<Child>>, Vec<Child>)>,
}

struct Armed {
    trigger: oneshot::Receiver<()>,
    client: oneshot::Sender<Vec<Child>>,
    /// If the event is to name what was added: the directory, and what it held.
    before: Option<(Path, Vec<Child>)>,
}

impl Leader {
    pub fn new() -> Self {
        Self {
            server: MemoryServer::new(),
            log: Vec::new(),
            last_commit: 0,
            places: BTreeMap::new(),
            starts: Vec::new(),
            news: Vec::new(),
        }
    }

    pub fn position(&self) -> usize {
        self.log.len()
    }

    /// The leader as it was after so many commits.
    pub fn as_of(&self, position: usize) -> Self {
        let mut earlier = Self::new();
        for (at_ms, ops, session) in &self.log[..position] {
            earlier.commit(ops.clone(), *session, *at_ms);
        }
        earlier.news.clone_from(&self.news);
        earlier
    }

    pub fn commit(&mut self, ops: Vec<Op>, session: u64, now_ms: u64) -> Option<Committed> {
        let committed = self.server.commit(&ops, session)?;
        self.audit(&ops);
        self.audit_claim(&ops, now_ms);
        self.log.push((now_ms, ops, session));
        self.last_commit = committed.number;
        Some(committed)
    }

    /// As etcd takes them: a step that another is meant to guard cannot fail.
    pub fn unguarded(&self, mut ops: Vec<Op>) -> Vec<Op> {
        ops.retain_mut(|op| match op {
            Op::DeleteOwned { path } => self.server.tree.read(path).is_some(),
            Op::WriteOwned { path, is_new, .. } => {
                *is_new = self.server.tree.read(path).is_none();
                true
            }
            _ => true,
        });
        ops
    }

    pub fn end_session(&mut self, session: u64, now_ms: u64) {
        let deletes = self.server.tree.ephemerals(session).into_iter().map(|path| Op::DeleteOwned { path }).collect();
        self.commit(deletes, session, now_ms);
    }

    pub fn stamp(&mut self, path: &Path, age: Duration, now_ms: u64) -> bool {
        self.commit(vec![Op::Create { path: path.clone(), data: now_ms.to_be_bytes().to_vec().into() }], 0, now_ms);
        self.server.stamp_left(path, age, now_ms).is_some_and(|left| left.is_zero())
    }

    pub fn paths(&self) -> Vec<Path> {
        let (mut paths, mut visited) = (vec![Path::root()], 0);
        while let Some(dir) = paths.get(visited).cloned() {
            paths.extend(self.server.tree.list(&dir).iter().map(|child| dir.join(&child.name)));
            visited += 1;
        }
        paths.split_off(1)
    }

    fn audit_claim(&mut self, ops: &[Op], now_ms: u64) {
        let taken: Vec<&Path> =
            ops.iter().filter(|op| matches!(op, Op::CreateRun { .. })).flat_map(Op::paths).collect();
        // The gate is written alone to take back a claim that starts nothing.
        if matches!(ops, [Op::Update { path, .. }] if path.split().1 == "running") {
            self.starts.pop();
        }
        let (queues, tree) =
            (taken.iter().filter_map(|lock| QueueId::parse(lock.as_str().split('/').nth(2)?)), &self.server.tree);
        for queue in BTreeSet::from_iter(queues) {
            let settings = QueueControl::decode(queue, &tree.read(&queue.settings()).unwrap()).unwrap().settings;
            let locks: usize =
                tree.list(&queue.locks()).iter().map(|dir| tree.list(&queue.locks().join(&dir.name)).len()).sum();
            let own = taken.iter().filter(|lock| lock.as_str().starts_with(queue.dir().as_str()));
            self.starts.extend(own.filter(|_| settings.rate.is_some()).map(|_| now_ms));
            // A claim may be delayed until just before the next, but the one after that was planned later still.
            let is_too_fast =
                |rate: crate::Rate| matches!(self.starts[..], [.., a, _, c] if (c - a + 3) * 1000 < rate.interval_us());
            if settings.max_running.is_some_and(|most| locks > most as usize) || settings.rate.is_some_and(is_too_fast)
            {
                self.news.push(What::OverLimit { claims: format!("{locks} locks, taken at {:?}", self.starts) });
            }
        }
    }

    fn audit(&mut self, ops: &[Op]) {
        let (mut changes, mut appended) = (BTreeMap::<Uid, i32>::new(), BTreeSet::new());
        let mut tags = BTreeMap::<String, usize>::new();
        for op in ops {
            match op {
                Op::Append { dir, label, data } => {
                    let label = Label::parse(&format!("{label}.0")).unwrap();
                    *changes.entry(label.uid).or_default() += 1;
                    appended.insert(label.uid);
                    match (label.moves == 0).then(|| number_or_tag(dir, data, label, ops)) {
                        Some(Ok(message)) => self.news.push(What::Committed { message }),
                        Some(Err(tag)) => *tags.entry(tag).or_default() += 1,
                        None => {}
                    }
                }
                Op::Delete { path, .. } | Op::DeleteOwned { path } => {
                    let is_in_log = path.as_str().split('/').nth(3).and_then(Log::parse).is_some();
                    if let Some(label) = Label::parse(path.split().1).filter(|_| is_in_log) {
                        *changes.entry(label.uid).or_default() -= 1;
                    }
                }
                _ => {}
            }
        }
        self.news.extend(tags.into_iter().map(|(tag, copies)| What::Tagged { tag, copies }));
        for (uid, change) in changes {
            let before = self.places.get(&uid).copied();
            let places = before.unwrap_or(0) + change;
            self.places.insert(uid, places);
            if places > 1 || before == Some(0) && appended.contains(&uid) {
                self.news.push(What::Misplaced { uid: uid.to_string(), places });
            }
        }
    }
}

fn number_or_tag(dir: &Path, data: &bytes::Bytes, label: Label, ops: &[Op]) -> Result<u64, String> {
    let record: MessageRecord =
        codec::decode(dir, &Node { data: data.clone(), version: Version::default(), commit: 0 }).unwrap();
    let uid = label.uid.to_string();
    let body = ops.iter().find_map(|op| match op {
        Op::WriteOwned { path, data, .. } if label.has_body && path.split().1 == uid => Some(data),
        _ => None,
    });
    let tag = || record.headers.get("coordq-tick").map_or_else(|| text(&record.payload), |tick| format!("tick {tick}"));
    serde_json::from_slice::<Payload>(body.unwrap_or(&record.payload)).map(|payload| payload.number).map_err(|_| tag())
}

impl Follower {
    pub fn new() -> Self {
        Self { server: MemoryServer::new(), applied: 0, lag_ms: 0, watches: Vec::new(), fired: Vec::new() }
    }

    pub fn position(&self) -> usize {
        self.applied
    }

    /// Applies the commits before `position`, and any others that are old enough.
    pub fn catch_up(&mut self, leader: &Leader, position: usize, now_ms: u64) {
        while let Some((at_ms, ops, session)) = leader.log.get(self.applied) {
            if self.applied >= position && at_ms + self.lag_ms > now_ms {
                return;
            }
            self.server.commit(ops, *session).expect("a follower applies what the leader did");
            self.applied += 1;
            let is_over = |armed: &mut Armed| armed.trigger.try_recv() != Err(TryRecvError::Empty);
            for Armed { client, before, .. } in self.watches.extract_if(.., is_over) {
                let added = before.map(|(dir, before)| {
                    self.server.tree.list(&dir).into_iter().filter(|child| !before.contains(child)).collect()
                });
                self.fired.push((client, added.unwrap_or_default()));
            }
        }
    }

    pub fn watch(&mut self, target: Target, names_additions: bool) -> oneshot::Receiver<Vec<Child>> {
        let before = match &target {
            Target::Additions(dir) if names_additions => Some((dir.clone(), self.server.tree.list(dir))),
            _ => None,
        };
        let (client, event) = oneshot::channel();
        self.watches.retain(|armed| !armed.client.is_closed());
        self.watches.push(Armed { trigger: self.server.watch(target), client, before });
        event
    }

    pub fn fire_all(&mut self) {
        self.fired.extend(self.watches.drain(..).map(|armed| (armed.client, Vec::new())));
    }
}
