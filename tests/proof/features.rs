//! Checks a history against the promises of keys, parents, crashes, expiry, cancels, limits, schedules, topics,
//! transactions and moving in.

use std::collections::BTreeMap;
use std::time::Duration;

use super::checker::{Breaches, Checker, pairs};
use super::history::{Cause, Number, Style, What, has_result};
use super::story::{Message, NEVER, Run};

impl Checker<'_> {
    /// Whether `later` ran only after `earlier` had ended. Fencing tokens are commit numbers, so they order the claims of
    /// all messages.
    fn runs_after(later: &Message, earlier: &Message) -> bool {
        let is_over = earlier.was_acked() || earlier.may_be_deleted;
        later
            .runs
            .first()
            .is_none_or(|first| is_over && earlier.runs.last().is_none_or(|last| last.token < first.token))
    }

    pub fn keys_run_in_order_and_alone(&self) -> Breaches {
        let (mut by_key, mut breaches) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (number, message) in self.story.commits.iter().map(|number| (number, &self.story.messages[number])) {
            if matches!(message.style, Style::Keyed(_)) {
                by_key.entry((message.queue, message.style)).or_default().push((number, message));
            }
        }
        for same_key in by_key.values() {
            // A message that expires, or is cancelled while it waits, gives up its position in the key's order.
            let overtaken = pairs(same_key)
                .filter(|(a, b)| !a.1.may_be_cancelled && !a.1.may_expire && !Self::runs_after(b.1, a.1));
            breaches.extend(overtaken.map(|(a, b)| format!("message {} did not wait for {}", b.0, a.0)));
            let mut runs = Vec::from_iter(same_key.iter().flat_map(|(_, message)| message.runs.clone()));
            runs.sort_by_key(|run| run.token);
            let overlaps = self.overlaps(&runs).filter(|&(.., was_frozen)| !was_frozen);
            breaches.extend(
                overlaps.map(|(earlier, later, _)| format!("one key ran twice at once: {earlier:?}, {later:?}")),
            );
        }
        breaches
    }

    pub fn children_run_after_their_parents(&self) -> Breaches {
        let mut breaches = self.each(|child| {
            // Only an operator's retry lets a child run without a parent that was removed.
            let may_be_let_go = |parent: &Message| parent.may_be_deleted && child.may_be_retried;
            let is_awaited = |parent| Self::runs_after(child, parent) && (parent.was_acked() || may_be_let_go(parent));
            let parent = child
                .parents
                .iter()
                .find(|&parent| !child.runs.is_empty() && !is_awaited(&self.story.messages[parent]))?;
            Some(format!("ran though its parent {parent} had not completed"))
        });
        let parents = |child: &Number| self.story.messages[child].parents.iter();
        breaches.extend(self.reported(|what| match what {
            What::ReadResults { message, are_there } => {
                !parents(message).map(|&parent| has_result(parent)).eq(are_there.iter().copied())
            }
            What::Died { message, of: Cause::RemovedParent, .. } => {
                !parents(message).any(|parent| self.story.messages[parent].may_be_deleted)
            }
            _ => false,
        }));
        breaches
    }

    /// Checks that no message dies of a crash that another message may have caused. A start is recorded in the lock just
    /// before it happens, so a message can be blamed for a crash that came in between. But that requires an earlier crash,
    /// which made the message a suspect.
    pub fn none_dies_for_anothers_crash(&self) -> Breaches {
        let all_runs = || self.story.messages.values().flat_map(|message| &message.runs);
        self.reported(|what| {
            let &What::Died { message, of: Cause::Crashes(crashes), .. } = what else { return false };
            let message = &self.story.messages[&message];
            let was_crowded = |run: &Run| {
                run.ending.is_none()
                    && all_runs().any(|other| {
                        other.process == run.process && other.ending.is_none() && other.message != run.message
                    })
            };
            let fatal = message.runs.last().filter(|run| run.crashes + 1 == crashes);
            !message.may_be_retried && fatal.map_or(crashes == 1, was_crowded)
        })
    }

    pub fn the_expired_never_start_or_hold_keys(&self) -> Breaches {
        /// On a real cluster, time passes between the library's last check of the clock and the handler's first.
        const LAG: Duration = Duration::from_millis(100);
        self.reported(|what| match what {
            What::StartedLate { message, by } => *by > LAG && !self.story.messages[message].may_be_retried,
            What::Died { message, of: Cause::Expiry, blocks_key } => {
                *blocks_key || !self.story.messages[message].may_expire
            }
            _ => false,
        })
    }

    pub fn the_cancelled_stay_dead(&self) -> Breaches {
        self.each(|message| {
            let is_settled_later = message.runs.iter().any(|run| run.is_confirmed && run.settling > message.cancelled);
            let is_dead = message.found == [(true, false)] || message.may_be_deleted;
            let has_escaped = message.cancelled < NEVER && !message.may_be_retried && (is_settled_later || !is_dead);
            has_escaped.then(|| "was cancelled, and is not dead".into())
        })
    }

    pub fn limits_are_kept(&self) -> Breaches {
        self.reported(|what| matches!(what, What::OverLimit { .. }))
    }

    /// Checks that a tick, a publish to a topic, a transaction and an item of the old queue each commit at most once, in
    /// full, and as the library reported.
    pub fn each_tag_commits_once(&self) -> Breaches {
        let mut commits = BTreeMap::<&str, Vec<usize>>::new();
        for event in self.events {
            if let What::Tagged { tag, copies } = &event.what {
                commits.entry(tag).or_default().push(*copies);
            }
        }
        let count = |kind| commits.keys().filter(|tag| tag.starts_with(kind)).count();
        let mut breaches = self.reported(|what| match what {
            What::Tagged { tag, copies } => commits[&**tag].len() > 1 || tag.starts_with("topic") && *copies != 2,
            What::Promised { tag, copies, is_kept: Some(is_kept) } => {
                commits.get(&**tag) != is_kept.then_some(&vec![*copies])
            }
            What::Counter { count: counted } => *counted != count("counted") || count("tick") == 0,
            _ => false,
        });
        breaches.dedup();
        breaches
    }
}
