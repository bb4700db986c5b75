//! Actors in real processes on three-node clusters, under one fault after another.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::partition::Partition;
use super::troupe::{Player, Stage, plays_a_part};
use crate::config::{Config, Server};
use crate::proof::actors::{Role, Script};
use crate::proof::checker::{Checker, Setup};
use crate::proof::history::{EVERYONE, What};
use crate::store::Op;
use crate::suite::common::proxy::{Mode, Proxy};
use crate::suite::site::{leftovers, seconds, tree};

on_own_clusters!(each_fault_once, a_restore_from_a_backup, long_half_an_hour_of_faults);

async fn each_fault_once(server: Server) {
    run(server, "session_timeout=4s&orphan_grace=2s", Duration::ZERO).await;
}

/// A restore has a test of its own, because few promises hold for the messages from before the restore.
async fn a_restore_from_a_backup(server: Server) {
    if plays_a_part().await {
        return;
    }
    let options = "session_timeout=4s&orphan_grace=2s";
    let mut chaos = Chaos::start(server, options).await;
    chaos.carry_on(seconds(3)).await;
    chaos.restore_after(seconds(4)).await;
    chaos.carry_on(seconds(10)).await;
    chaos.finish(options).await;
    chaos.check(&format!("{}: a restore", server.name()));
}

async fn long_half_an_hour_of_faults(server: Server) {
    run(server, "", seconds(30 * 60)).await;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillWorker,
    FreezeWorker,
    DropReplies,
    GoSilent,
    KillFollower,
    FreezeFollower,
    KillLeader,
    FreezeLeader,
    /// The first member, which is the only one that the first worker knows, is cut off from the other members.
    CutOffMember,
    RestartCluster,
    CompactAndDefragment,
}

const WORKER: Role = Role::Worker { slots: 16 };
/// The workers come first. The first of them knows only the first member.
const CAST: [Role; 8] =
    [WORKER, WORKER, WORKER, Role::Subscriber, Role::Publisher, Role::Publisher, Role::Poller, Role::Operator];

struct Chaos {
    players: Vec<Player>,
    /// For each player, its proxy to each member.
    proxies: Vec<Vec<Proxy>>,
    stage: Stage,
    setup: Setup,
    partition: Partition,
    cluster: Cluster,
}

async fn run(server: Server, options: &str, length: Duration) {
    if plays_a_part().await {
        return;
    }
    let mut chaos = Chaos::start(server, options).await;
    let (end, mut struck) = (Instant::now() + length, BTreeMap::<Fault, u32>::new());
    let recovery = chaos.setup.session_timeout + chaos.setup.grace;
    chaos.carry_on(seconds(3)).await;
    while struck.is_empty() || Instant::now() < end {
        use Fault::*;
        let mut faults =
            vec![KillWorker, FreezeWorker, DropReplies, GoSilent, KillFollower, FreezeFollower, KillLeader];
        faults.extend([FreezeLeader, CutOffMember, RestartCluster]);
        faults.extend((server == Server::Etcd).then_some(CompactAndDefragment));
        fastrand::shuffle(&mut faults);
        for fault in faults {
            let longest = recovery + seconds(2);
            let lasts = match fault {
                _ if !length.is_zero() => longest.mul_f64(fastrand::f64() * 1.3),
                FreezeWorker | FreezeFollower | CutOffMember => longest,
                _ => seconds(2),
            };
            chaos.strike(fault, lasts).await;
            *struck.entry(fault).or_default() += 1;
            chaos
                .carry_on(if fault == KillWorker {
                    recovery + seconds(4)
                } else if length.is_zero() {
                    seconds(1)
                } else {
                    recovery.mul_f64(fastrand::f64())
                })
                .await;
        }
    }
    chaos.finish(options).await;

    chaos.check(&format!("{}: {} faults {struck:?}", server.name(), struck.values().sum::<u32>()));
}

impl Chaos {
    fn check(&self, title: &str) {
        let history = self.stage.history();
        let checker = Checker::new(&history, self.setup);
        println!("{title}\n{}", checker.summary());
        let breaches = checker.breaches();
        if !breaches.is_empty() {
            let kept = format!("coordq-chaos-{}-{}.jsonl", std::process::id(), self.cluster.port);
            let kept = std::env::temp_dir().join(kept);
            std::fs::copy(&self.stage.journal, &kept).unwrap();
            panic!("{:#?}\nThe history is in {kept:?}", &breaches[..breaches.len().min(20)]);
        }
        let runs = history.iter().filter(|event| matches!(event.what, What::Stopped { .. })).count();
        assert!(runs > 200, "little was done");
    }

    /// Takes a backup, and restores it after `delay`.
    async fn restore_after(&mut self, delay: Duration) {
        self.cluster.back_up().await;
        let store = crate::store::open(&Config::parse(&self.cluster.url("")).unwrap()).await.unwrap();
        // This commit is no earlier than the backup's last commit, so the restore undoes every claim after it.
        let last_commit = store.commit(&[Op::touch(crate::schema::layout::queues())]).await.unwrap().number;
        store.close().await;
        self.carry_on(delay).await;
        let since = self.stage.now();
        self.cluster.restore().await;
        self.stage.record(self.stage.now(), EVERYONE, What::Restored { last_commit });
        self.cluster.leader().await;
        // ZooKeeper turns away a client that has seen more than it has, until that client gives its session up.
        let until = self.stage.now() + 2 * self.setup.session_timeout;
        self.stage.record(since, EVERYONE, What::Disturbed { until });
    }

    async fn start(server: Server, options: &str) -> Self {
        let mut cluster = Cluster::new(server, 3);
        let partition = Partition::prepare(&mut cluster).await;
        let cluster = cluster.start(&[]).await;
        let Config { session_timeout, orphan_grace: grace, .. } = Config::parse(&cluster.url(options)).unwrap();
        let setup = Setup {
            session_timeout,
            grace,
            tolerated: session_timeout / 2,
            is_orderly: false,
            is_limited: false,
            max_crashes: 3,
        };
        let script = Script {
            queues: 2,
            gap: Duration::from_millis(300),
            burst: 10,
            long_job: 2 * (session_timeout + grace),
            long_job_odds: 100,
            long_jobs: u32::MAX,
            max_messages: 250_000,
            pauses: false,
            waits: false,
            expiries: false,
            max_crashes: setup.max_crashes,
            extras: false,
            max_running: None,
            per_second: None,
        };
        let stage = Stage { script, start: SystemTime::now(), journal: cluster.dir.path().join("journal") };
        stage.cast(Role::Founder, &cluster.url(options)).finish().await;

        let (mut players, mut proxies) = (Vec::new(), Vec::new());
        for (index, role) in CAST.into_iter().enumerate() {
            let mut hosts = cluster.hosts();
            hosts.rotate_left(index % 3);
            hosts.truncate(if index == 0 { 1 } else { 3 });
            let own = futures::future::join_all(hosts.into_iter().map(Proxy::to)).await;
            let via: Vec<&str> = own.iter().map(|proxy| proxy.address.as_str()).collect();
            players.push(stage.cast(role, &cluster.url(options).replace(&cluster.hosts().join(","), &via.join(","))));
            proxies.push(own);
        }
        stage.record(stage.now(), EVERYONE, What::Calm);
        Self { players, proxies, stage, setup, partition, cluster }
    }

    /// Waits, and meanwhile restarts the players that end.
    async fn carry_on(&mut self, length: Duration) {
        let end = Instant::now() + length;
        while Instant::now() < end {
            self.players.iter_mut().for_each(|player| player.revive(&self.stage));
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn strike(&mut self, fault: Fault, lasts: Duration) {
        let (worker, leader) = (fastrand::usize(..3), self.cluster.leader().await);
        let follower = (leader + fastrand::usize(1..3)) % 3;
        let member = if matches!(fault, Fault::KillLeader | Fault::FreezeLeader) { leader } else { follower };
        let since = self.stage.now();
        self.stage.record(since, EVERYONE, What::Storm);
        match fault {
            Fault::KillWorker => self.players[worker].kill(&self.stage).await,
            Fault::FreezeWorker => {
                self.players[worker].signal(Signal::STOP);
                self.carry_on(lasts).await;
                self.players[worker].signal(Signal::CONT);
                self.stage.record(since, self.players[worker].process, What::Frozen { until: self.stage.now() });
            }
            Fault::DropReplies | Fault::GoSilent => {
                // The fault hits one worker and one publisher.
                let (victims, mode) = ([worker, 4], if fault == Fault::GoSilent { Mode::Silent } else { Mode::Deaf });
                victims.iter().flat_map(|&index| &self.proxies[index]).for_each(|proxy| proxy.set(mode));
                self.carry_on(lasts).await;
                victims.iter().flat_map(|&index| &self.proxies[index]).for_each(|proxy| proxy.set(Mode::Open));
                self.stage.record(since, self.players[worker].process, What::Disturbed { until: self.stage.now() });
            }
            _ => {
                self.break_cluster(fault, member, lasts).await;
                self.cluster.leader().await;
                // Clients take a moment to reconnect.
                self.carry_on(seconds(1)).await;
                // A client that knows of another member must not be disturbed by the loss of a follower.
                let disturbed = match fault {
                    Fault::KillFollower | Fault::FreezeFollower if self.cluster.leader().await == leader => {
                        (member == 0).then_some(self.players[0].process)
                    }
                    _ => Some(EVERYONE),
                };
                disturbed
                    .into_iter()
                    .for_each(|who| self.stage.record(since, who, What::Disturbed { until: self.stage.now() }));
            }
        }
        self.stage.record(self.stage.now(), EVERYONE, What::Calm);
    }

    async fn break_cluster(&mut self, fault: Fault, member: usize, lasts: Duration) {
        match fault {
            Fault::FreezeFollower | Fault::FreezeLeader => {
                self.cluster.signal(member, Signal::STOP);
                self.carry_on(lasts).await;
                self.cluster.signal(member, Signal::CONT);
            }
            Fault::CutOffMember => {
                self.partition.set(0, Mode::Silent);
                self.carry_on(lasts).await;
                self.partition.set(0, Mode::Open);
            }
            Fault::CompactAndDefragment => {
                self.cluster.compact().await;
                for member in 0..3 {
                    self.cluster.etcd(member).await.defragment().await.unwrap();
                }
            }
            _ => {
                let victims = if fault == Fault::RestartCluster { 0..3 } else { member..member + 1 };
                victims.for_each(|victim| self.cluster.signal(victim, Signal::KILL));
                self.carry_on(lasts.max(seconds(1))).await;
                self.cluster.run("revive").await;
            }
        }
    }

    async fn finish(&mut self, options: &str) {
        let url = self.cluster.url(options);
        futures::future::join_all(self.players.drain(3..).map(Player::stop)).await;
        let not_before = self.setup.session_timeout + self.setup.grace + seconds(3);
        self.stage.cast(Role::Inspector { not_before }, &url).finish().await;
        futures::future::join_all(self.players.drain(..).map(Player::stop)).await;
        // A new consumer cleans up all that the other processes have left.
        let (last, store) =
            (self.stage.cast(WORKER, &url), crate::store::open(&Config::parse(&url).unwrap()).await.unwrap());
        sleep(seconds(3)).await;
        last.stop().await;
        for path in leftovers(&tree(&*store).await) {
            self.stage.record(self.stage.now(), EVERYONE, What::LeftBehind { path: path.as_str().to_owned() });
        }
    }
}
