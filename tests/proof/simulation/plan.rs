//! The plan that a seed draws before its run. Each plan leaves out some kinds of fault, so that the others combine more
//! often.

use std::time::Duration;

use fastrand::Rng;

use crate::proof::actors::{Role, Script};
use crate::proof::checker::Setup;

#[derive(Debug)]
pub struct Plan {
    /// The role of each process that runs during the storm, which is the phase in which faults are injected.
    pub cast: Vec<Role>,
    pub script: Script,
    pub setup: Setup,
    pub habits: Habits,
    pub request_timeout: Duration,
    pub bucket_size: u64,
    /// How many owners are a crowd.
    pub crowd: usize,
    /// When in the storm a backup is taken, and when it is restored.
    pub restore_ms: Option<(u64, u64)>,
    /// The longest that a request or a reply ordinarily takes.
    pub latency_ms: u64,
    pub storm_ms: u64,
    /// The mishaps that a request may suffer. One request in `mishap_odds` suffers one.
    pub mishaps: Vec<Mishap>,
    pub mishap_odds: u32,
    /// The faults that may strike, at any time or at a write. They come about `fault_gap_ms` apart.
    pub faults: Vec<Fault>,
    pub fault_gap_ms: u64,
}

/// The behaviour of the simulated store, in the respects in which ZooKeeper and etcd differ.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// As on etcd, steps that another step guards are not checked, watches name the added children, and versions cannot be
    /// predicted.
    pub is_like_etcd: bool,
    pub max_conditions: usize,
    pub budget: Option<u64>,
}

/// What can go wrong with one request, reply or watch event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Delayed,
    ReplyDelayed,
    RequestLost,
    ReplyLost,
    /// The client is told that the reply was lost, and the request arrives after that.
    LandsLate,
    WatchDropped,
}

/// What can go wrong with a process or with the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Freeze,
    /// The process is disconnected. That may last long enough for it to lose its session, its claims, or neither.
    Cut,
    Outage,
    StaleReads,
    SpuriousWatches,
    ClockStep,
    Shutdown,
    FullStore,
}

impl Plan {
    pub fn draw(dice: &mut Rng) -> Self {
        use Fault::{ClockStep, Cut, Freeze, FullStore, Kill, Outage, Shutdown, SpuriousWatches, StaleReads};
        use Mishap::{Delayed, LandsLate, ReplyDelayed, ReplyLost, RequestLost, WatchDropped};
        let ms = Duration::from_millis;
        let (session_timeout, grace) = (ms(1600), ms([0, 800, 2400, 2400][dice.usize(..4)]));
        let is_orderly = dice.u8(..6) == 0;

        let mut cast = vec![Role::Publisher];
        cast.extend([Role::Publisher, Role::Operator].into_iter().filter(|_| dice.bool()));
        if is_orderly {
            cast.push(Role::Worker { slots: 1 });
        } else {
            let consumers = [Role::Worker { slots: 1 }, Role::Worker { slots: 4 }, Role::Subscriber, Role::Poller];
            cast.extend((0..dice.usize(1..=4)).map(|_| consumers[dice.usize(..4)]));
        }
        let mishaps = [Delayed, ReplyDelayed, RequestLost, ReplyLost, LandsLate, WatchDropped];
        let faults =
            [Kill, Kill, Freeze, Freeze, Cut, Cut, Outage, StaleReads, SpuriousWatches, ClockStep, Shutdown, FullStore];
        let faults: Vec<Fault> = faults.into_iter().filter(|_| dice.bool()).collect();
        let max_running = (dice.u8(..4) == 0).then(|| dice.u32(1..=3));
        // A clock that steps forward may start one more message.
        let per_second = (dice.u8(..4) == 0 && !faults.contains(&ClockStep)).then_some(20);
        let (is_limited, max_crashes) = (max_running.or(per_second).is_some(), dice.u32(1..=3));
        let storm_ms = dice.u64(2000..12_000);
        let restore_ms = dice.u64(1..storm_ms);
        let budget = [None, Some(160 << 20), Some(80 << 10)][dice.usize(..3)];
        Self {
            cast,
            script: Script {
                queues: dice.usize(1..=3),
                gap: ms([500, 1500, 2500][dice.usize(..3)]),
                burst: [1, 3, 8][dice.usize(..3)],
                long_job: ms(7000),
                long_job_odds: [0, 3, 8, 30][dice.usize(..4)],
                long_jobs: 3,
                max_messages: [12, 40, 1000][dice.usize(..3)],
                pauses: dice.bool(),
                waits: dice.bool(),
                expiries: dice.bool(),
                max_crashes,
                extras: dice.u8(..3) == 0,
                max_running,
                per_second,
            },
            // `tolerated` leaves out the time between proofs of life, the safe period's margin, and the time to reconnect.
            setup: Setup {
                session_timeout,
                grace,
                tolerated: (session_timeout + grace) - ms(1300),
                is_orderly,
                is_limited,
                max_crashes,
            },
            habits: Habits { is_like_etcd: dice.bool(), max_conditions: [24, 112][dice.usize(..2)], budget },
            request_timeout: ms([2000, 30_000][dice.usize(..2)]),
            bucket_size: dice.u64(2..=6),
            latency_ms: [1, 4, 12][dice.usize(..3)],
            crowd: [1, 3, 64, 64][dice.usize(..4)],
            restore_ms: (!is_orderly && dice.u8(..6) == 0).then(|| (dice.u64(..restore_ms), restore_ms)),
            storm_ms,
            mishaps: mishaps.into_iter().filter(|_| dice.bool()).collect(),
            mishap_odds: [5, 15, 60][dice.usize(..3)],
            faults,
            fault_gap_ms: [600, 1500, 4000][dice.usize(..3)],
        }
    }
}
