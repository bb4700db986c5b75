//! The faults that strike processes and the store, and the course of one run.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;

use super::plan::{Fault, Plan};
use super::world::World;
use crate::base::MutexExt;
use crate::message::{Tally, TallyRecord};
use crate::proof::actors::Role;
use crate::proof::checker::Setup;
use crate::proof::history::{EVERYONE, Event, What};
use crate::schema::codec;
use crate::store::{Path, Space};
use crate::suite::site::leftovers;

const DAY_MS: i64 = 24 * 3600 * 1000;
/// A little more than the fallback timer, after which a waiting client reads again even if no watch has fired.
const LOOK_MS: u64 = 16_000;

/// Runs one seed, and returns its history. A run has three phases: a storm of faults, a calm in which all messages finish,
/// and an idle period.
pub fn simulate(seed: u64, is_verbose: bool) -> (Vec<Event>, Setup) {
    let mut dice = Rng::with_seed(seed);
    let mut world = World::new(Plan::draw(&mut dice), dice, is_verbose);
    world.run_to_its_end(Role::Founder);
    world.storm();
    world.calm();
    world.idle();

    // A full bucket is closed only by the next append, and by then each writer can have a transaction in flight.
    let allowed = 4 * (world.plan.bucket_size as usize + world.plan.cast.len() * world.plan.script.burst) + 16;
    world.record(EVERYONE, What::LongestListing { names: world.longest_listing, allowed });
    let tree = world.leader.paths();
    let is_miscounted = |path: &&Path| {
        let totals = codec::decode::<TallyRecord>(path, &world.leader.server.tree.read(path).unwrap()).unwrap();
        !Tally::from(totals).is_empty()
    };
    let totals = tree.iter().filter(|path| path.split().1 == "totals").filter(is_miscounted);
    for path in leftovers(&tree).into_iter().chain(totals) {
        world.record(EVERYONE, What::LeftBehind { path: path.as_str().to_owned() });
    }
    let mut events = std::mem::take(&mut *world.journal.locked());
    events.sort_by_key(|event| event.at);
    (events, world.plan.setup)
}

impl World {
    fn storm(&mut self) {
        self.is_stormy = true;
        self.plan.cast.clone().into_iter().for_each(|role| _ = self.start(role));
        self.strike_now_and_then();
        if let Some((backup_ms, restore_ms)) = self.plan.restore_ms {
            self.after(backup_ms, move |world| world.back_up_and_restore_after(restore_ms - backup_ms));
        }
        self.run(self.plan.storm_ms, |_| false);
        self.is_stormy = false;
    }

    fn back_up_and_restore_after(&mut self, delay_ms: u64) {
        let (position, sessions) = (self.leader.position(), self.sessions.clone());
        self.after(delay_ms, move |world| {
            let length_ms = [50, 1000, 5000][world.dice.usize(..3)];
            world.down_until_ms = world.down_until_ms.max(world.now_ms + length_ms);
            world.disturb(EVERYONE, length_ms);
            world.restore(position, sessions);
        });
    }

    fn calm(&mut self) {
        // Waits for the longest time that a fault from the storm can last.
        self.run(6000, |_| false);
        *self.space.locked() = None;
        for machine in &mut self.machines {
            machine.follower.lag_ms = 0;
            machine.occupant.iter().for_each(|(process, _)| process.clock.error_ms.store(0, Relaxed));
        }
        self.stop(|role| !matches!(role, Role::Worker { .. }));
        if !self.plan.setup.is_orderly {
            let machine = self.dice.usize(..self.machines.len());
            self.strike(Fault::Kill, machine);
            self.start(Role::Worker { slots: 64 });
        }
        self.record(EVERYONE, What::Calm);
        let Setup { session_timeout, grace, .. } = self.plan.setup;
        self.run_to_its_end(Role::Inspector { not_before: session_timeout + grace + Duration::from_secs(3) });
    }

    fn idle(&mut self) {
        self.start_worker_two_days_ahead();
        self.run(if self.plan.script.pauses { 2 * LOOK_MS } else { 4000 }, |_| false);
        if self.plan.script.pauses && self.last_write.1 + LOOK_MS > self.now_ms {
            self.record(EVERYONE, What::WroteWhileIdle { path: self.last_write.0.clone() });
        }
        self.stop(|_| true);
        // Only a queue's first consumer removes lapsed digests, so a worker to which they have lapsed must also run alone.
        self.start_worker_two_days_ahead();
        self.run(4000, |_| false);
        self.stop(|_| true);
    }

    /// Starts a worker that cleans up all that the other processes left. By its clock, every digest has lapsed.
    fn start_worker_two_days_ahead(&mut self) {
        let machine = self.start(Role::Worker { slots: 1 });
        let occupant = self.machines[machine].occupant.iter();
        occupant.for_each(|(process, _)| process.clock.error_ms.store(2 * DAY_MS, Relaxed));
    }

    fn run_to_its_end(&mut self, role: Role) {
        self.start(role);
        self.await_end_of(|other| other == role);
    }

    fn stop(&mut self, picks: impl Fn(Role) -> bool) {
        self.processes().filter(|process| picks(process.role)).for_each(|process| process.stop.cancel());
        self.await_end_of(picks);
    }

    fn await_end_of(&mut self, picks: impl Fn(Role) -> bool) {
        if !self.run(300_000, |world| !world.processes().any(|process| picks(process.role))) {
            self.record(EVERYONE, What::Surprised { error: "a process never ended".into() });
        }
    }

    fn strike_now_and_then(&mut self) {
        let gap_ms = self.dice.u64(..2 * self.plan.fault_gap_ms);
        self.after(gap_ms, |world| {
            if let Some(&fault) = world.dice.choice(&world.plan.faults).filter(|_| world.is_stormy) {
                let machine = world.dice.usize(..world.machines.len());
                world.strike(fault, machine);
                world.strike_now_and_then();
            }
        });
    }

    /// Sometimes injects a fault while a write is in flight, which faults at random times would seldom do.
    pub fn tempt_fate(&mut self, machine: usize) {
        if self.is_stormy
            && self.dice.u64(..self.plan.fault_gap_ms / 30) == 0
            && let Some(&fault) = self.dice.choice(&self.plan.faults)
        {
            let delay_ms = self.dice.u64(..=4 * self.plan.latency_ms);
            self.after(delay_ms, move |world| world.strike(fault, machine));
        }
    }

    fn strike(&mut self, fault: Fault, machine: usize) {
        let Setup { session_timeout, grace, is_orderly, .. } = self.plan.setup;
        let Some((process, connection)) = &mut self.machines[machine].occupant else { return };
        let (id, is_spared) = (process.id, is_orderly && matches!(process.role, Role::Worker { .. }));
        let (session_ms, grace_ms) = (session_timeout.as_millis() as u64, grace.as_millis() as u64);
        let length_ms = match self.dice.u8(..4) {
            0 => self.dice.u64(..300),
            1 => self.dice.u64(session_ms..=session_ms + grace_ms / 3),
            2 => self.dice.u64(session_ms + grace_ms - 300..session_ms + grace_ms + 300),
            _ => self.dice.u64(..5500),
        };
        let until_ms = self.now_ms + length_ms;
        match fault {
            Fault::Kill | Fault::Freeze | Fault::Cut | Fault::Shutdown if is_spared => {}
            Fault::Outage if is_orderly => {}
            Fault::Kill => {
                self.record(id, What::Killed);
                self.vacate(machine);
            }
            Fault::Freeze => {
                process.frozen_until_ms = process.frozen_until_ms.max(until_ms);
                self.record(id, What::Frozen { until: Duration::from_millis(until_ms) });
            }
            Fault::Cut => {
                connection.cut_until_ms = connection.cut_until_ms.max(until_ms);
                self.disturb(id, length_ms);
            }
            Fault::Outage => {
                self.down_until_ms = self.down_until_ms.max(until_ms);
                self.disturb(EVERYONE, length_ms);
            }
            Fault::Shutdown => process.stop.cancel(),
            Fault::ClockStep => {
                let longest_ms = [2000, DAY_MS][self.dice.usize(..2)];
                process.clock.error_ms.store(self.dice.i64(-longest_ms..longest_ms), Relaxed);
            }
            Fault::StaleReads => self.machines[machine].follower.lag_ms = [30, 300, 3000][self.dice.usize(..3)],
            Fault::SpuriousWatches => self.machines[machine].follower.fire_all(),
            Fault::FullStore => {
                let used = [75, 95][self.dice.usize(..2)] << 20;
                *self.space.locked() = Some(Space::known(used, 100 << 20));
                self.after(length_ms, |world| *world.space.locked() = None);
            }
        }
    }
}
