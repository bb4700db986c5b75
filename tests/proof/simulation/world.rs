//! The simulated world: time, and the network between the processes and the servers.
//!
//! In each round, all processes run for the same short time, one after another. The world then delivers what they sent.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::{oneshot, watch};

use super::link::{Link, Request};
use super::plan::{Mishap, Plan};
use super::process::{Birth, Journal, Process};
use super::servers::{Follower, Leader};
use crate::base::{Error, MutexExt};
use crate::proof::actors::Role;
use crate::proof::history::{self, EVERYONE, Event, What};
use crate::store::{CommitError, Committed, Freshness, Op, Session, Snapshot, Space};

type Action = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub plan: Plan,
    pub dice: Rng,
    pub now_ms: u64,
    pub is_stormy: bool,
    /// Whether each transaction goes in the history.
    is_verbose: bool,
    pub leader: Leader,
    /// The machines on which processes run. A machine has at most one process at a time.
    pub machines: Vec<Machine>,
    /// The open sessions, each with the time at which the store last heard from it.
    pub sessions: BTreeMap<u64, u64>,
    pub down_until_ms: u64,
    pub space: Arc<Mutex<Option<Space>>>,
    pub journal: Journal,
    pub longest_listing: usize,
    /// The first path of the latest write, and its time.
    pub last_write: (String, u64),
    /// The actions that are scheduled, by their time and then by their serial number.
    agenda: BTreeMap<(u64, u64), Action>,
    /// How many times the store has been restored. A restore drops all requests and replies that are in flight.
    era: u32,
    /// The counter that numbers processes, sessions and actions.
    serial: u64,
}

/// A place for one process to run, with the follower from which that process reads.
pub struct Machine {
    pub follower: Follower,
    pub occupant: Option<(Process, Connection)>,
}

pub struct Connection {
    link: Arc<Link>,
    session: u64,
    pub cut_until_ms: u64,
    /// How many of the leader's commits the replies so far have reflected.
    seen: usize,
    /// The world's `era` when the client was last connected.
    era: u32,
}

/// The process that sent a request, and the state of its connection at that time.
#[derive(Clone, Copy)]
struct Sender {
    machine: usize,
    process: history::Process,
    session: u64,
    seen: usize,
    era: u32,
    mishap: Option<Mishap>,
}

impl World {
    pub fn new(plan: Plan, dice: Rng, is_verbose: bool) -> Self {
        Self {
            plan,
            dice,
            now_ms: 0,
            is_stormy: false,
            is_verbose,
            leader: Leader::new(),
            machines: Vec::new(),
            sessions: BTreeMap::new(),
            down_until_ms: 0,
            space: Arc::default(),
            journal: Journal::default(),
            longest_listing: 0,
            last_write: Default::default(),
            agenda: BTreeMap::new(),
            era: 0,
            serial: 0,
        }
    }

    pub fn record(&self, process: history::Process, what: What) {
        self.journal.locked().push(Event { at: Duration::from_millis(self.now_ms), process, what });
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn after(&mut self, delay_ms: u64, action: impl FnOnce(&mut Self) + 'static) {
        let key = (self.now_ms + delay_ms, self.next_serial());
        self.agenda.insert(key, Box::new(action));
    }

    /// Starts a process on a free machine, and returns the machine's index.
    pub fn start(&mut self, role: Role) -> usize {
        let link = Arc::new(Link {
            outbox: Mutex::default(),
            session: watch::Sender::new(Session { timeout: self.plan.setup.session_timeout, ..Session::default() }),
            wants_new_session: false.into(),
            habits: self.plan.habits,
            request_timeout: self.plan.request_timeout,
            space: self.space.clone(),
        });
        let (id, dice, journal) = (self.next_serial() as u32, self.dice.fork(), self.journal.clone());
        let birth = Birth { id, role, now_ms: self.now_ms, plan: &self.plan, link: link.clone(), journal, dice };
        let connection = Connection { link, session: 0, cut_until_ms: 0, seen: 0, era: self.era };
        let occupant = Some((Process::start(birth), connection));
        let machine = self.machines.iter().position(|machine| machine.occupant.is_none()).unwrap_or_else(|| {
            self.machines.push(Machine { follower: Follower::new(), occupant: None });
            self.machines.len() - 1
        });
        self.machines[machine].occupant = occupant;
        self.keep_session(machine);
        machine
    }

    /// Ends the process on a machine. While the storm lasts, a new process soon takes over its role.
    pub fn vacate(&mut self, machine: usize) {
        let Some((process, _)) = self.machines[machine].occupant.take() else { return };
        let (role, delay_ms) = (process.role, self.dice.u64(..1000));
        if self.is_stormy {
            self.after(delay_ms, move |world| _ = world.is_stormy.then(|| world.start(role)));
        }
    }

    /// Restores the store to its state after `position` commits, when `sessions` were open.
    pub fn restore(&mut self, position: usize, sessions: BTreeMap<u64, u64>) {
        (self.leader, self.sessions, self.era) = (self.leader.as_of(position), sessions, self.era + 1);
        self.machines.iter_mut().for_each(|machine| machine.follower = Follower::new());
        self.record(EVERYONE, What::Restored { last_commit: self.leader.last_commit });
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.machines.iter().filter_map(|machine| Some(&machine.occupant.as_ref()?.0))
    }

    /// Runs until `is_done` holds or `limit_ms` has passed, and returns whether `is_done` holds.
    pub fn run(&mut self, limit_ms: u64, is_done: impl Fn(&Self) -> bool) -> bool {
        let end_ms = self.now_ms + limit_ms;
        while !is_done(self) && self.now_ms < end_ms {
            self.round();
        }
        is_done(self)
    }

    fn round(&mut self) {
        let mut is_busy = false;
        while let Some(due) = self.agenda.first_entry().filter(|first| first.key().0 <= self.now_ms) {
            due.remove()(self);
            is_busy = true;
        }
        self.expire_sessions();
        for machine in 0..self.machines.len() {
            self.keep_session(machine);
            is_busy |= self.send_events(machine);
        }
        for what in std::mem::take(&mut self.leader.news) {
            self.record(EVERYONE, what);
        }

        // A request is collected at the end of the round, so a long round only adds to the request's latency.
        let quiet_ms = if self.is_stormy { 40 } else { 150 };
        let next_ms = self.agenda.first_key_value().map_or(u64::MAX, |(key, _)| key.0 - self.now_ms);
        let stretch_ms = if is_busy { 2 } else { next_ms.clamp(1, quiet_ms) };
        for (process, _) in self.machines.iter_mut().filter_map(|machine| machine.occupant.as_mut()) {
            process.run(self.now_ms, self.now_ms + stretch_ms);
        }
        self.now_ms += stretch_ms;
        for machine in 0..self.machines.len() {
            self.collect(machine);
        }
    }

    fn expire_sessions(&mut self) {
        if self.now_ms <= self.down_until_ms {
            // A new leader gives every session its full time again.
            self.sessions.values_mut().for_each(|heard_ms| *heard_ms = self.down_until_ms);
        }
        let timeout_ms = self.plan.setup.session_timeout.as_millis() as u64;
        self.sessions.retain(|&session, heard_ms| {
            let lives = self.now_ms < *heard_ms + timeout_ms;
            if !lives {
                self.leader.end_session(session, self.now_ms);
            }
            lives
        });
    }

    /// Does what a store's client does in the background: notices a break, reconnects, and proves its session alive.
    fn keep_session(&mut self, machine: usize) {
        let (now_ms, fresh) = (self.now_ms, self.next_serial());
        let Some((process, connection)) = &mut self.machines[machine].occupant else { return };
        let (session, timeout) = (&connection.link.session, self.plan.setup.session_timeout);
        let trouble = session.borrow().trouble.clone();
        if process.frozen_until_ms > now_ms || trouble.as_ref().is_some_and(|trouble| !trouble.is_transient()) {
            return;
        }
        if connection.cut_until_ms.max(self.down_until_ms) > now_ms {
            if trouble.is_none() {
                session.send_modify(|s| (s.trouble, s.link) = (Some(Error::unavailable("cut off")), s.link + 1));
            }
            return;
        }
        let is_restored = std::mem::replace(&mut connection.era, self.era) != self.era;
        if is_restored && connection.seen > self.leader.position() {
            // etcd shows the client a revision below one that it has seen. ZooKeeper turns such a client away.
            match self.plan.habits.is_like_etcd {
                true => session.send_modify(|session| session.rollbacks += 1),
                false => connection.session = 0,
            }
            connection.seen = self.leader.position();
        }
        if connection.link.wants_new_session.swap(false, Relaxed) && self.sessions.remove(&connection.session).is_some()
        {
            self.leader.end_session(connection.session, now_ms);
        }
        let heard_ms = self.sessions.get(&connection.session).copied();
        if heard_ms.is_none() {
            connection.session = fresh;
        }
        let is_new_link = trouble.is_some() || heard_ms.is_none() || is_restored;
        if is_new_link || heard_ms.is_some_and(|heard_ms| now_ms >= heard_ms + timeout.as_millis() as u64 / 8) {
            self.sessions.insert(connection.session, now_ms);
            session.send_modify(|session| {
                session.epoch += u64::from(heard_ms.is_none());
                session.link += u64::from(is_new_link);
                (session.trouble, session.alive_until) = (None, Some(process.clock.instant(now_ms) + timeout));
            });
        }
    }

    fn send_events(&mut self, machine: usize) -> bool {
        self.machines[machine].follower.catch_up(&self.leader, 0, self.now_ms);
        let fired = std::mem::take(&mut self.machines[machine].follower.fired);
        let has_any = !fired.is_empty();
        for (client, added) in fired {
            let delay_ms = self.dice.u64(..=self.plan.latency_ms);
            if self.draw_mishap() != Some(Mishap::WatchDropped) {
                self.after(delay_ms, |_| drop(client.send(added)));
            }
        }
        has_any
    }

    fn draw_mishap(&mut self) -> Option<Mishap> {
        let strikes = self.is_stormy && self.dice.u32(..self.plan.mishap_odds) == 0;
        strikes.then(|| self.dice.choice(&self.plan.mishaps).copied()).flatten()
    }

    fn collect(&mut self, machine: usize) {
        let Some((process, connection)) = &self.machines[machine].occupant else { return };
        let Connection { session, seen, era, .. } = *connection;
        let sender = Sender { machine, process: process.id, session, seen, era, mishap: None };
        let (has_ended, requests) = (process.has_ended(), std::mem::take(&mut *connection.link.outbox.locked()));
        for mut request in requests {
            let is_write = matches!(request, Request::Transact { .. });
            // Reads get fewer mishaps, because there are many reads and their failures reveal less.
            let mut mishap = self.draw_mishap().filter(|_| is_write || self.dice.u8(..4) == 0);
            // A recovery makes few writes, and other consumers step in only when those writes stall. So they are delayed
            // often.
            if let Request::Transact { ops, .. } = &request
                && ops.iter().any(|op| op.path().as_str().contains("/locks/"))
                && ops.iter().any(|op| op.path().split().1 == "totals")
                && self.is_stormy
                && self.dice.bool()
            {
                mishap = Some([Mishap::Delayed, Mishap::LandsLate][self.dice.usize(..2)]);
            }
            let mut delay_ms = self.dice.u64(..=self.plan.latency_ms);
            match (mishap, &mut request) {
                (Some(Mishap::RequestLost), _) => {
                    self.disturb(sender.process, 0);
                    continue;
                }
                (Some(Mishap::Delayed), _) => delay_ms = self.long_delay(sender),
                (Some(Mishap::LandsLate), Request::Transact { reply, .. }) => {
                    *reply = oneshot::channel().0;
                    self.disturb(sender.process, 0);
                    let longest_ms = [20, 300, 5000][self.dice.usize(..3)];
                    delay_ms = self.dice.u64(..longest_ms);
                }
                _ => {}
            }
            self.after(delay_ms, move |world| world.serve(Sender { mishap, ..sender }, request));
            if is_write {
                self.tempt_fate(machine);
            }
        }
        if has_ended {
            self.vacate(machine);
        }
    }

    fn long_delay(&mut self, sender: Sender) -> u64 {
        let is_spared = self.plan.setup.is_orderly;
        let longest_ms = if is_spared { 300 } else { [100, 1000, 5000][self.dice.usize(..3)] };
        let delay_ms = self.dice.u64(..longest_ms);
        self.disturb(sender.process, delay_ms);
        delay_ms
    }

    /// Records that the process may be out of touch for `length_ms`, and for the pause that a client makes before it
    /// retries.
    pub fn disturb(&self, process: history::Process, length_ms: u64) {
        self.record(process, What::Disturbed { until: Duration::from_millis(self.now_ms + length_ms + 100) });
    }

    fn serve(&mut self, sender: Sender, request: Request) {
        if sender.era != self.era {
            return;
        }
        let (now_ms, head) = (self.now_ms, self.leader.position());
        let follower = &mut self.machines[sender.machine].follower;
        match request {
            Request::Transact { mut ops, then_read, reply } => {
                self.last_write = (format!("{:?}", ops[0].path()), now_ms);
                let shown = self.is_verbose.then(|| ops.iter().map(describe).collect::<Vec<_>>().join(", "));
                if self.plan.habits.is_like_etcd {
                    ops = self.leader.unguarded(ops);
                }
                let needs_session = ops.iter().any(|op| matches!(op, Op::Ephemeral { .. }));
                let outcome = if needs_session && !self.sessions.contains_key(&sender.session) {
                    Err(CommitError::NotApplied(Error::unavailable("the session has expired")))
                } else {
                    self.leader.commit(ops, sender.session, now_ms).ok_or(CommitError::Conflict)
                };
                if let Some(steps) = shown {
                    self.record(sender.process, What::Wrote { steps, has_committed: outcome.is_ok() });
                }
                let read = Some(then_read.iter().map(|path| self.leader.server.tree.read(path)).collect());
                self.answer(sender, self.leader.position(), reply, outcome.map(|done| Committed { read, ..done }));
            }
            Request::Read { nodes, dirs, freshness, reply } => {
                follower.catch_up(
                    &self.leader,
                    if freshness == Freshness::Latest { head } else { sender.seen },
                    now_ms,
                );
                let (snapshot, position): (Snapshot, _) =
                    (follower.server.snapshot(&nodes, &dirs), follower.position());
                let buckets = dirs.iter().zip(&snapshot.dirs).filter(|(dir, _)| dir.as_str().matches('/').count() == 4);
                self.longest_listing = buckets.map(|(_, names)| names.len()).fold(self.longest_listing, usize::max);
                self.answer(sender, position, reply, snapshot);
            }
            Request::Count { dirs, reply } => {
                follower.catch_up(&self.leader, sender.seen, now_ms);
                let counts = dirs.iter().map(|dir| follower.server.tree.count(dir)).collect();
                let position = follower.position();
                self.answer(sender, position, reply, counts);
            }
            Request::Watch { target, reply } => {
                follower.catch_up(&self.leader, sender.seen, now_ms);
                let (event, position) = (follower.watch(target, self.plan.habits.is_like_etcd), follower.position());
                self.answer(sender, position, reply, event);
            }
            Request::Stamp { path, age, reply } => {
                self.last_write = (format!("{path:?}"), now_ms);
                let is_old = self.leader.stamp(&path, age, now_ms);
                self.answer(sender, self.leader.position(), reply, is_old);
            }
            Request::Close { reply } => {
                self.sessions.remove(&sender.session);
                self.leader.end_session(sender.session, now_ms);
                self.answer(sender, 0, reply, ());
            }
        }
    }

    fn answer<T: 'static>(&mut self, sender: Sender, position: usize, reply: oneshot::Sender<T>, value: T) {
        let delay_ms = match sender.mishap {
            Some(Mishap::ReplyLost) => return self.disturb(sender.process, 0),
            Some(Mishap::ReplyDelayed) => self.long_delay(sender),
            _ => self.dice.u64(..=self.plan.latency_ms / 2),
        };
        self.after(delay_ms, move |world| {
            if let Some((process, connection)) = &mut world.machines[sender.machine].occupant
                && process.id == sender.process
                && world.era == sender.era
                && reply.send(value).is_ok()
            {
                connection.seen = connection.seen.max(position);
            }
        });
    }
}

fn describe(op: &Op) -> String {
    let kind = format!("{op:?}").split(' ').next().unwrap_or_default().to_owned();
    match op {
        Op::Append { dir, label, .. } => format!("{kind} {}/{label}", dir.as_str()),
        Op::CreateRun { paths, .. } => format!("{kind} {} ×{}", paths[0].as_str(), paths.len()),
        _ => format!("{kind} {}", op.path().as_str()),
    }
}
