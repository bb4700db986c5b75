//! The real queue code on memory stores and paused clocks, under faults that one seed decides. Run `scripts/simulate`.

mod branches;
mod link;
mod plan;
mod process;
mod servers;
mod storm;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;

use self::storm::simulate;
use super::checker::Checker;
use crate::base::MutexExt;

const DEFAULT_SEEDS: Range<u64> = 0..300;
/// The end of the search for rare branches. Any change to the code changes what each seed does, so a default run goes on
/// past [`DEFAULT_SEEDS`] until every rare branch is reached.
const LAST_RESORT: u64 = 3000;
const MOST_FAILURES: usize = 10;

/// `COORDQ_SEEDS` is one seed, or a range such as `0..100000`.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("COORDQ_SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse().expect("COORDQ_SEEDS is a number, or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn breaches(seed: u64, shows_history: bool) -> Vec<String> {
    let Ok((events, setup)) = catch_unwind(|| simulate(seed, shows_history)) else {
        return vec!["a task panicked".into()];
    };
    if shows_history {
        println!("{:?}", plan::Plan::draw(&mut fastrand::Rng::with_seed(seed)));
        events.iter().for_each(|event| println!("{:>10.3?} {:>6} {:?}", event.at, event.process, event.what));
    }
    Checker::new(&events, setup).breaches()
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "needs a seeded Tokio: run scripts/simulate")]
fn every_seed_keeps_every_promise() {
    let (asked, count) = (seeds(), seeds().count());
    let (seeds, failures, reached) = (Mutex::new(asked.start..), Mutex::new(Vec::new()), Mutex::new(branches::take()));
    let lacks_any =
        || asked == DEFAULT_SEEDS && branches::RARE.iter().any(|branch| !reached.locked().contains_key(*branch));
    let is_wanted = |seed: &u64| asked.contains(seed) || *seed < LAST_RESORT && lacks_any();
    let next = || seeds.locked().next().filter(|seed| is_wanted(seed) && failures.locked().len() < MOST_FAILURES);
    let work = || {
        while let Some(seed) = next() {
            if let [first, others @ ..] = &breaches(seed, count == 1)[..] {
                println!("seed {seed} fails: {first} (and {} more)", others.len());
                failures.locked().push(seed);
            }
            branches::take().into_keys().for_each(|branch| *reached.locked().entry(branch).or_default() += 1);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let (failures, reached) = (failures.locked(), reached.locked());
    assert!(failures.is_empty(), "to see a history, run scripts/simulate with one of {failures:?}");
    println!("How many of {count} or more seeds reached each rare branch:");
    for &branch in branches::RARE {
        let seeds = reached.get(branch).copied().unwrap_or(0);
        println!("{seeds:>8} {branch}");
        assert!(seeds > 0 || count < DEFAULT_SEEDS.count(), "no seed reached {branch:?}");
    }
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "needs a seeded Tokio: run scripts/simulate")]
fn a_seed_replays_exactly() {
    for seed in seeds().take(20) {
        let elsewhere = std::thread::spawn(move || simulate(seed, true).0).join().unwrap();
        assert!(elsewhere == simulate(seed, true).0, "seed {seed} went another way");
        assert!(elsewhere != simulate(seed + 1, true).0);
    }
}
