//! A simulated process. Each has a runtime and a paused clock of its own, so it can be frozen or killed whole.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{Instant, advance, sleep_until};
use tokio_util::sync::CancellationToken;

use super::link::Link;
use super::plan::Plan;
use crate::Client;
use crate::base::MutexExt;
use crate::base::env::Env;
use crate::config::Config;
use crate::context::{Context, Crowd};
use crate::proof::actors::{Actor, Role};
use crate::proof::history::{self, Event};

pub type Journal = Arc<Mutex<Vec<Event>>>;

pub struct Process {
    pub id: history::Process,
    pub role: Role,
    pub stop: CancellationToken,
    pub clock: Arc<Clock>,
    pub frozen_until_ms: u64,
    /// The world time up to which the process's runtime has run.
    ran_until_ms: u64,
    is_dead: Arc<AtomicBool>,
    main: JoinHandle<()>,
    runtime: Runtime,
}

/// A process's wall clock, which can be set wrong, and its source of randomness.
pub struct Clock {
    /// When the process started, by its runtime's clock and in the world's time.
    born: (Instant, u64),
    pub error_ms: AtomicI64,
    dice: Mutex<Rng>,
}

impl Clock {
    pub fn instant(&self, world_ms: u64) -> Instant {
        self.born.0 + Duration::from_millis(world_ms - self.born.1)
    }

    fn world_time(&self) -> Duration {
        self.born.0.elapsed() + Duration::from_millis(self.born.1)
    }
}

impl Env for Clock {
    fn now(&self) -> SystemTime {
        let start_ms = 1_900_000_000_000_u64.saturating_add_signed(self.error_ms.load(Relaxed));
        SystemTime::UNIX_EPOCH + Duration::from_millis(start_ms) + self.world_time()
    }

    fn random(&self) -> u64 {
        self.dice.locked().u64(..)
    }
}

/// What a process is started with.
pub struct Birth<'a> {
    pub id: history::Process,
    pub role: Role,
    pub now_ms: u64,
    pub plan: &'a Plan,
    pub link: Arc<Link>,
    pub journal: Journal,
    pub dice: Rng,
}

impl Process {
    pub fn start(Birth { id, role, now_ms, plan, link, journal, mut dice }: Birth<'_>) -> Self {
        let mut builder = Builder::new_current_thread();
        builder.enable_time().start_paused(true);
        // Tokio wakes the receivers of a watch in a random order, and only its unstable API can seed that.
        #[cfg(tokio_unstable)]
        builder
            .rng_seed(tokio::runtime::RngSeed::from_bytes(&dice.u64(..).to_le_bytes()))
            .unhandled_panic(tokio::runtime::UnhandledPanic::ShutdownRuntime);
        let runtime = builder.build().unwrap();
        let _entered = runtime.enter();

        let born = (Instant::now(), now_ms);
        let clock = Arc::new(Clock { born, error_ms: AtomicI64::new(0), dice: Mutex::new(dice.fork()) });
        let config = Config {
            session_timeout: plan.setup.session_timeout,
            orphan_grace: plan.setup.grace,
            request_timeout: plan.request_timeout,
            ..Config::parse("memory://").unwrap()
        };
        let ctx = Context {
            env: clock.clone(),
            bucket_size: plan.bucket_size,
            crowd: Crowd::new(plan.crowd, 1),
            quarantine: Arc::default(),
            ..Context::new(link, config, String::new())
        };
        let (stop, is_dead) = (CancellationToken::new(), Arc::new(AtomicBool::new(false)));
        let record = Arc::new({
            let (clock, is_dead) = (clock.clone(), is_dead.clone());
            move |what| {
                if !is_dead.load(Relaxed) {
                    journal.locked().push(Event { at: clock.world_time(), process: id, what });
                }
            }
        });
        let (client, dice) = (Client::start(ctx), Mutex::new(dice));
        let actor = Actor {
            client,
            process: id,
            script: plan.script,
            record,
            dice,
            stop: stop.clone(),
            long_jobs: 0.into(),
            parents: Default::default(),
        };
        let main = tokio::spawn(actor.play(role));
        drop(_entered);
        Self { id, role, stop, clock, frozen_until_ms: 0, ran_until_ms: now_ms, is_dead, main, runtime }
    }

    /// Runs the process from one world time to another. A process that was frozen finds that its clock has jumped ahead
    /// before any of its timers has fired.
    pub fn run(&mut self, from_ms: u64, to_ms: u64) {
        if self.frozen_until_ms > from_ms {
            return;
        }
        let (missed, until) = (Duration::from_millis(from_ms - self.ran_until_ms), self.clock.instant(to_ms));
        self.runtime.block_on(async {
            if !missed.is_zero() {
                advance(missed).await;
            }
            sleep_until(until).await;
        });
        self.ran_until_ms = to_ms;
    }

    pub fn has_ended(&self) -> bool {
        self.main.is_finished()
    }
}

/// The process's tasks are dropped after this runs. Whatever they then record or send is ignored, as it would be after a
/// kill.
impl Drop for Process {
    fn drop(&mut self) {
        self.is_dead.store(true, Relaxed);
    }
}
