//! The simulated cluster: one memory store is the leader, and others are followers that may lag behind it.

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
    /// The time of each claim in a queue that has a `rate`.
    starts: Vec<u64>,
    /// The events that the commits have given rise to, which are not in the history yet.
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

/// A watch that has not fired yet.
struct Armed {
    trigger: oneshot::Receiver<()>,
    client: oneshot::Sender<Vec<Child>>,
    /// If the event is to name the added children: the directory, and its children when the watch began.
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

    /// The leader as it was after `position` commits.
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

    /// Rewrites `ops` to behave as on etcd, where a step that another step is meant to guard cannot fail.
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

    /// Reports a claim that exceeds its queue's `max_running` or `rate`.
    fn audit_claim(&mut self, ops: &[Op], now_ms: u64) {
        let taken: Vec<&Path> =
            ops.iter().filter(|op| matches!(op, Op::CreateRun { .. })).flat_map(Op::paths).collect();
        // A write to the gate alone takes back a claim that started nothing.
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
            // One claim may be delayed until just before the next. So the rate is checked between a claim and the second
            // claim after it, which was planned after the first had committed.
            let is_too_fast =
                |rate: crate::Rate| matches!(self.starts[..], [.., a, _, c] if (c - a + 3) * 1000 < rate.interval_us());
            if settings.max_running.is_some_and(|most| locks > most as usize) || settings.rate.is_some_and(is_too_fast)
            {
                self.news.push(What::OverLimit { claims: format!("{locks} locks, taken at {:?}", self.starts) });
            }
        }
    }

    /// Records the messages and tags that a commit stores, and reports a message that is in two places or that comes back.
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
