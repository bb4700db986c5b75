//! The faults that strike processes and the store, and the course of one run.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;

use super::plan::{Fault, Plan};
use super::world::World;
use crate::base::MutexExt;
use crate::message::{Tally, TallyRecord};
use crate::proof::actors::Role;
use crate::proof::checker::Terms;
use crate::proof::history::{EVERYONE, Event, What};
use crate::schema::codec;
use crate::store::{Path, Space};
use crate::suite::site::leftovers;

const DAY_MS: i64 = 24 * 3600 * 1000;
/// A little over the time after which every wait looks anyway.
const LOOK_MS: u64 = 16_000;

/// The history of a seed: a storm, then calm until all is finished, and then idleness.
pub fn simulate(seed: u64, is_verbose: bool) -> (Vec<Event>, Terms) {
    let mut dice = Rng::with_seed(seed);
    let mut world = World::new(Plan::draw(&mut dice), dice, is_verbose);
    world.run_to_its_end(Role::Founder);
    world.storm();
    world.calm();
    world.idle();

    // Whoever appends next closes a bucket, and each writer can have a transaction on its way by then.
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
    (events, world.plan.terms)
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
        // The longest that anything from the storm goes on for.
        self.run(6000, |_| false);
        *self.space.locked() = None;
        for registration in &mut self.registrations {
            registration.follower.lag_ms = 0;
            registration.occupant.iter().for_each(|(process, _)| process.clock.error_ms.store(0, Relaxed));
        }
        self.stop(|role| !matches!(role, Role::Worker { .. }));
        if !self.plan.terms.is_orderly {
            let registration = self.dice.usize(..self.registrations.len());
            self.strike(Fault::Kill, registration);
            self.start(Role::Worker { slots: 64 });
        }
        self.record(EVERYONE, What::Calm);
        let Terms { session_timeout, grace, .. } = self.plan.terms;
        self.run_to_its_end(Role::Inspector { not_before: session_timeout + grace + Duration::from_secs(3) });
    }

    fn idle(&mut self) {
        // It comes by all that others left, at a time when every digest has lapsed.
        let registration = self.start(Role::Worker { slots: 1 });
        self.registrations[registration]
            .occupant
            .iter()
            .for_each(|(process, _)| process.clock.error_ms.store(2 * DAY_MS, Relaxed));
        self.run(if self.plan.script.pauses { 2 * LOOK_MS } else { 4000 }, |_| false);
        if self.plan.script.pauses && self.last_write.1 + LOOK_MS > self.now_ms {
            self.record(EVERYONE, What::WroteWhileIdle { path: self.last_write.0.clone() });
        }
        self.stop(|_| true);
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
                let registration = world.dice.usize(..world.registrations.len());
                world.strike(fault, registration);
                world.strike_now_and_then();
            }
        });
    }

    /// Chance alone would seldom strike while a write is on its way.
    pub fn tempt_fate(&mut self, registration: usize) {
        if self.is_stormy
            && self.dice.u64(..self.plan.fault_gap_ms / 30) == 0
            && let Some(&fault) = self.dice.choice(&self.plan.faults)
        {
            let delay_ms = self.dice.u64(..=4 * self.plan.latency_ms);
            self.after(delay_ms, move |world| world.strike(fault, registration));
        }
    }

    fn strike(&mut self, fault: Fault, registration: usize) {
        let Terms { session_timeout, grace, is_orderly, .. } = self.plan.terms;
        let Some((process, connection)) = &mut self.registrations[registration].occupant else { return };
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
                self.vacate(registration);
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
            Fault::StaleReads => {
                self.registrations[registration].follower.lag_ms = [30, 300, 3000][self.dice.usize(..3)]
            }
            Fault::SpuriousWatches => self.registrations[registration].follower.fire_all(),
            Fault::FullStore => {
                let used = [75, 95][self.dice.usize(..2)] << 20;
                *self.space.locked() = Some(Space::known(used, 100 << 20));
                self.after(length_ms, |world| *world.space.locked() = None);
            }
        }
    }
}
