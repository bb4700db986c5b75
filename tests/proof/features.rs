//! What keys, parents, cancels, limits, schedules, topics, transactions and moving in each promise, over a history.

use std::collections::BTreeMap;

use super::checker::{Breaches, Checker, pairs};
use super::history::{Style, What};
use super::story::{Message, NEVER};

impl Checker<'_> {
    /// Tokens are commit numbers, so they order the claims of all messages.
    fn runs_after(later: &Message, earlier: &Message) -> bool {
        let is_over = earlier.was_acked() || earlier.may_be_deleted;
        later
            .runs
            .first()
            .is_none_or(|first| is_over && earlier.runs.last().is_none_or(|last| last.token < first.token))
    }

    pub fn keys_run_in_order_and_alone(&self) -> Breaches {
        let (mut lines, mut breaches) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (number, message) in self.story.commits.iter().map(|number| (number, &self.story.messages[number])) {
            if matches!(message.style, Style::Keyed(_)) {
                lines.entry((message.queue, message.style)).or_default().push((number, message));
            }
        }
        for line in lines.values() {
            // One that is cancelled while it waits gives up its place.
            let overtaken = pairs(line).filter(|(a, b)| !a.1.may_be_cancelled && !Self::runs_after(b.1, a.1));
            breaches.extend(overtaken.map(|(a, b)| format!("message {} did not wait for {}", b.0, a.0)));
            let mut runs = Vec::from_iter(line.iter().flat_map(|(_, message)| message.runs.clone()));
            runs.sort_by_key(|run| run.token);
            let overlaps = self.overlaps(&runs).filter(|&(.., was_frozen)| !was_frozen);
            breaches.extend(
                overlaps.map(|(earlier, later, _)| format!("one key ran twice at once: {earlier:?}, {later:?}")),
            );
        }
        breaches
    }

    pub fn children_run_after_their_parents(&self) -> Breaches {
        self.each(|child| {
            let parent = child.parents.iter().find(|&parent| !Self::runs_after(child, &self.story.messages[parent]))?;
            Some(format!("did not wait for its parent {parent}"))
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

    /// A tick, a publish to a topic, a transaction and an old item each commit at most once, whole, and as was said.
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
