//! Checks a history against the promises of docs/guarantees.md, with one function for each promise.

use std::collections::BTreeMap;
use std::time::Duration;

use super::actors::DOOMED;
use super::history::{Answer, Ending, Event, Number, Style, What};
use super::story::{Message, Run, Story};
use crate::MessageId;

/// How the clients of a run were set up.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub session_timeout: Duration,
    pub grace: Duration,
    /// A client that is disconnected for less than this time must keep its claims.
    pub tolerated: Duration,
    /// Whether there was only one consumer, which had one slot and never lost its session.
    pub is_orderly: bool,
    /// Whether the second queue has limits, under which a recovered message may have to wait.
    pub is_limited: bool,
    /// The `max_crashes` setting of the second queue.
    pub max_crashes: u32,
}

pub struct Checker<'a> {
    pub events: &'a [Event],
    pub story: Story,
    setup: Setup,
}

/// A description of each violation of a promise.
pub type Breaches = Vec<String>;

impl<'a> Checker<'a> {
    pub fn new(events: &'a [Event], setup: Setup) -> Self {
        Self { events, story: Story::of(events), setup }
    }

    /// Checks all the promises. Each breach begins with the name of its promise.
    pub fn breaches(&self) -> Breaches {
        let mut promises = match self.restore() {
            Some(restore) => self.breaches_around(&restore, &Checker::new(&self.events_after(&restore), self.setup)),
            None => self.breaches_of_an_unbroken_store(),
        };
        promises.extend([
            ("P9", self.listings_are_bounded()),
            ("P10", self.nothing_is_left_or_written_needlessly()),
            ("errors", self.unexplained_errors()),
        ]);
        promises.into_iter().flat_map(|(name, all)| all.into_iter().map(move |one| format!("{name}: {one}"))).collect()
    }

    fn breaches_of_an_unbroken_store(&self) -> Vec<(&'static str, Breaches)> {
        vec![
            ("P1", self.nothing_is_lost()),
            ("P2", self.nothing_is_stored_twice()),
            ("P3", self.one_claim_is_valid()),
            ("P4", self.the_healthy_keep_their_claims()),
            ("P5", self.the_dead_are_recovered_in_time()),
            ("P6", self.runs_do_not_overlap()),
            ("P7", self.order_is_kept()),
            ("P8", self.each_message_has_one_state()),
            ("uniqueness", self.equals_exclude_each_other()),
            ("keys", self.keys_run_in_order_and_alone()),
            ("parents", self.children_run_after_their_parents()),
            ("crashes", self.none_dies_for_anothers_crash()),
            ("expiry", self.the_expired_never_start_or_hold_keys()),
            ("cancels", self.the_cancelled_stay_dead()),
            ("limits", self.limits_are_kept()),
            ("tags", self.each_tag_commits_once()),
        ]
    }

    /// Describes each event for which `is_breach` holds.
    pub fn reported(&self, is_breach: impl Fn(&What) -> bool) -> Breaches {
        self.events.iter().filter(|event| is_breach(&event.what)).map(|event| format!("{event:?}")).collect()
    }

    /// A restore undoes a queue that was made since the backup. The queue of that name then rightly refuses the old queue's
    /// ids as parents.
    fn unexplained_errors(&self) -> Breaches {
        let restored_at =
            self.events.iter().find(|event| matches!(event.what, What::Restored { .. })).map(|event| event.at);
        let is_unexplained = |event: &&Event| match &event.what {
            What::Surprised { error } => {
                !(restored_at.is_some_and(|at| at <= event.at) && error.contains("which is not an id of this queue"))
            }
            _ => false,
        };
        self.events.iter().filter(is_unexplained).map(|event| format!("{event:?}")).collect()
    }

    /// Describes each message in which `breach` finds a violation.
    pub fn each(&self, breach: impl Fn(&Message) -> Option<String>) -> Breaches {
        let describe = |(number, message)| Some(format!("message {number} {}", breach(message)?));
        self.story.messages.iter().filter_map(describe).collect()
    }

    pub fn nothing_is_lost(&self) -> Breaches {
        self.each(|message| {
            let is_accounted_for = message.was_acked() || message.may_be_deleted || !message.found.is_empty();
            if message.found.iter().any(|&(is_finished, _)| !is_finished) {
                Some("never finished".into())
            } else {
                (!message.ids.is_empty() && !is_accounted_for).then(|| "is gone, and nobody acked it".into())
            }
        })
    }

    pub fn nothing_is_stored_twice(&self) -> Breaches {
        let mut breaches = self.each(|message| {
            let copies = message.commits.max(message.found.len());
            if copies > 1 || message.ids.iter().any(|id| *id != message.ids[0]) {
                Some("was stored twice".into())
            } else {
                let is_stored = copies > 0 || !message.ids.is_empty();
                (is_stored && message.answer == Answer::NotStored).then(|| "was stored, and said not to be".into())
            }
        });
        breaches.extend(
            self.completions()
                .filter(|(counted, range)| counted > range.end())
                .map(|(counted, range)| format!("{counted} messages were completed, and only {} acked", range.end())),
        );
        breaches
    }

    /// Each queue's count of completed messages, with the range that the history allows for that count.
    fn completions(&self) -> impl Iterator<Item = (u64, std::ops::RangeInclusive<u64>)> {
        self.events.iter().filter_map(|event| {
            let What::Counted { queue, completed, .. } = event.what else { return None };
            let acked = || self.story.messages.values().filter(|message| message.queue == queue && message.was_acked());
            let is_sure = |m: &&Message| !m.may_be_deleted && m.found.iter().all(|&(_, is_completed)| is_completed);
            Some((completed, acked().filter(is_sure).count() as u64..=acked().count() as u64))
        })
    }

    pub fn one_claim_is_valid(&self) -> Breaches {
        self.each(|message| {
            pairs(&message.runs).find_map(|(earlier, later)| {
                let is_late = earlier.time.start > later.time.start;
                if earlier.token == later.token
                    || is_late && !self.story.was_frozen(earlier.process, later.time.start..earlier.time.start)
                {
                    Some(format!("has a token that did not rise: {earlier:?}, {later:?}"))
                } else {
                    let was_final = earlier.ending == Some(Ending::Acked) || earlier.settling > later.time.start;
                    (earlier.is_confirmed && was_final).then(|| format!("was settled by {earlier:?} despite {later:?}"))
                }
            })
        })
    }

    fn the_healthy_keep_their_claims(&self) -> Breaches {
        let Setup { session_timeout, tolerated, .. } = self.setup;
        let is_excused = |run: &Run| {
            let troubles = self.story.troubles(run.process, session_timeout);
            self.story.lives[&run.process].leaving.is_some_and(|leaving| leaving <= run.time.end)
                || troubles.iter().any(|trouble| {
                    trouble.end - trouble.start >= tolerated
                        && (trouble.start..trouble.end + session_timeout).contains(&run.time.end)
                })
        };
        self.each(|message| {
            let mut cancelled = message.runs.iter().filter(|run| run.ending == Some(Ending::Cancelled));
            let run = cancelled.find(|run| message.queue != DOOMED && !message.may_be_cancelled && !is_excused(run))?;
            Some(format!("was taken from a healthy worker: {run:?}"))
        })
    }

    /// Each run that was cut short by a kill, and when its message next started.
    fn recoveries(&self) -> impl Iterator<Item = (&Run, Duration)> {
        let runs = self
            .story
            .messages
            .values()
            .filter(|message| message.is_plain() && !(self.setup.is_limited && message.queue == 1))
            .flat_map(|m| m.runs.windows(2));
        runs.filter(|pair| pair[0].ending.is_none()).map(|pair| (&pair[0], pair[1].time.start))
    }

    fn the_dead_are_recovered_in_time(&self) -> Breaches {
        let limit = self.setup.session_timeout + self.setup.grace + Duration::from_secs(3);
        // A process starts nothing else while it runs a message that one more crash would make dead.
        let brittle =
            self.story.messages.values().filter(|message| message.queue == 1).flat_map(|message| &message.runs);
        let lone_runs =
            Vec::from_iter(brittle.filter(|run| run.crashes > 0 && run.crashes + 1 >= self.setup.max_crashes));
        let is_late = |&(run, again): &(&Run, Duration)| {
            let was_paused = lone_runs
                .iter()
                .any(|lone| lone.time.start <= again && run.time.end <= lone.time.end && lone.process != run.process);
            !was_paused
                && self.story.calms.iter().any(|calm| calm.start.max(run.time.end) + limit < calm.end.min(again))
        };
        self.recoveries()
            .filter(is_late)
            .map(|(run, again)| format!("{run:?} did not run again until {again:?}"))
            .collect()
    }

    /// Each pair of runs that overlap in time, and whether the earlier run's process was frozen meanwhile.
    pub fn overlaps<'r>(&'r self, runs: &'r [Run]) -> impl Iterator<Item = (&'r Run, &'r Run, bool)> {
        let overlapping = pairs(runs).filter(|(a, b)| a.time.end > b.time.start && b.time.end > a.time.start);
        overlapping.map(|(a, b)| (a, b, self.story.was_frozen(a.process, b.time.start..a.time.end)))
    }

    pub fn runs_do_not_overlap(&self) -> Breaches {
        self.each(|message| {
            let (earlier, later, _) = self.overlaps(&message.runs).find(|&(.., was_frozen)| !was_frozen)?;
            Some(format!("ran twice at once: {earlier:?}, {later:?}"))
        })
    }

    fn order_is_kept(&self) -> Breaches {
        let (mut breaches, mut last_of_publisher, mut last_of_log) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        for (&number, message) in self.story.commits.iter().map(|number| (number, &self.story.messages[number])) {
            if !matches!(message.style, Style::Contested(_))
                && let Some(last) =
                    last_of_publisher.insert(number >> 32, number).filter(|&last: &Number| last > number)
            {
                breaches.push(format!("message {last} committed before {number}"));
            }
            if let Some(run) = message.runs.first().filter(|_| self.setup.is_orderly && message.is_plain())
                && let Some(last) = last_of_log.insert((message.queue, message.style), run)
                && last.time.start > run.time.start
            {
                breaches.push(format!("{run:?} overtook {last:?}"));
            }
        }
        // A real cluster's history has no commits, but each receipt still names the message's bucket.
        let mut last_buckets = BTreeMap::new();
        for (number, message) in self.story.messages.iter().filter(|(_, message)| message.is_plain()) {
            if let Answer::Stored(MessageId { origin, .. }) = message.answer
                && last_buckets.insert((number >> 32, message.queue, origin.log), origin.bucket) > Some(origin.bucket)
            {
                breaches.push(format!("message {number} is in an earlier bucket than the one before it"));
            }
        }
        breaches
    }

    fn each_message_has_one_state(&self) -> Breaches {
        let mut breaches = self.reported(|what| match what {
            What::Counted { counts, .. } => counts.iter().any(|(counted, recounted)| counted != recounted),
            other => matches!(other, What::Misplaced { .. }),
        });
        breaches.extend(
            self.completions()
                .filter(|(counted, range)| counted < range.start())
                .map(|(counted, range)| format!("{counted} completions were counted, of at least {}", range.start())),
        );
        if self.completions().count() != DOOMED {
            breaches.push("the queues could not be counted".into());
        }
        breaches
    }

    fn listings_are_bounded(&self) -> Breaches {
        self.reported(|what| matches!(what, What::LongestListing { names, allowed } if names > allowed))
    }

    fn nothing_is_left_or_written_needlessly(&self) -> Breaches {
        self.reported(|what| matches!(what, What::LeftBehind { .. } | What::WroteWhileIdle { .. }))
    }

    fn equals_exclude_each_other(&self) -> Breaches {
        let (mut runs, mut lives) = (BTreeMap::<_, Vec<Run>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (number, message) in &self.story.messages {
            match (message.style, message.answer) {
                (Style::Exclusive(title), _) => runs.entry(title).or_default().extend(message.runs.iter().cloned()),
                (Style::Titled(title), Answer::Stored(_)) => {
                    let may_end =
                        message.runs.iter().map(|run| run.time.end).fold(message.first_amended, Duration::min);
                    lives.entry(title).or_default().push((message.answered, may_end, number));
                }
                _ => {}
            }
        }
        let mut breaches = Vec::new();
        for runs in runs.values_mut() {
            runs.sort_by_key(|run| run.token);
            let overlaps = self.overlaps(runs).filter(|&(.., was_frozen)| !was_frozen);
            breaches.extend(overlaps.map(|(earlier, later, _)| format!("equals ran at once: {earlier:?}, {later:?}")));
        }
        for (a, b) in lives.values().flat_map(|lives| pairs(lives)).filter(|(a, b)| a.0.max(b.0) < a.1.min(b.1)) {
            breaches.push(format!("messages {} and {} had one title at once", a.2, b.2));
        }
        breaches
    }

    /// Summarises a long run, for people to read.
    pub fn summary(&self) -> String {
        let messages = || self.story.messages.values();
        let is_undisturbed = |&(run, again): &(&Run, Duration)| {
            self.story.calms.iter().any(|calm| calm.start <= run.time.end + Duration::from_secs(1) && again <= calm.end)
        };
        let mut waits: Vec<_> =
            self.recoveries().filter(is_undisturbed).map(|(run, again)| again.saturating_sub(run.time.end)).collect();
        waits.sort();
        let overlaps: Vec<bool> = messages().flat_map(|m| self.overlaps(&m.runs)).map(|(.., frozen)| frozen).collect();
        format!(
            "{} messages stored, {} of unknown outcome, {} runs; {} lost, {} stored twice; {} overlapping runs, {} of them \
             after a freeze; {} recovered in calm, after a median of {:.1?} and at most {:.1?}",
            messages().filter(|message| !message.ids.is_empty()).count(),
            messages().filter(|message| message.answer == Answer::Unknown).count(),
            messages().map(|message| message.runs.len()).sum::<usize>(),
            self.nothing_is_lost().len(),
            self.nothing_is_stored_twice().len(),
            overlaps.len(),
            overlaps.iter().filter(|&&was_frozen| was_frozen).count(),
            waits.len(),
            waits.get(waits.len() / 2).copied().unwrap_or_default(),
            waits.last().copied().unwrap_or_default(),
        )
    }
}

/// Pairs each item with each later item.
pub fn pairs<T>(items: &[T]) -> impl Iterator<Item = (&T, &T)> {
    items.iter().enumerate().flat_map(|(index, a)| items[index + 1..].iter().map(move |b| (a, b)))
}
