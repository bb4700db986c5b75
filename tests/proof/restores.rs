//! Checks the promises that still hold when the store is restored from a backup.

use std::time::Duration;

use super::checker::{Breaches, Checker};
use super::history::{Event, What};
use super::story::Run;

/// How long a client may take to stop its handlers, counted from the store's return or from the end of the client's own
/// disconnection.
const TIME_TO_NOTICE: Duration = Duration::from_millis(2500);

#[derive(Clone, Debug)]
pub struct Restore {
    /// When the store went down.
    pub at: Duration,
    /// The number of the last commit in the backup.
    pub last_commit: u64,
}

impl Checker<'_> {
    pub fn restore(&self) -> Option<Restore> {
        self.events.iter().find_map(|event| match event.what {
            What::Restored { last_commit } => Some(Restore { at: event.at, last_commit }),
            _ => None,
        })
    }

    /// Messages from before the restore may be lost or run again, but none may be stuck. Later messages get every promise
    /// that does not depend on other messages.
    pub fn breaches_around(&self, restore: &Restore, later: &Checker<'_>) -> Vec<(&'static str, Breaches)> {
        let is_miscounted =
            |what: &What| matches!(what, What::Counted { counts, .. } if counts.iter().any(|(a, b)| a != b));
        vec![
            ("restore", self.undone_claims_are_given_up(restore)),
            ("restore", self.reported(|what| matches!(what, What::Found { is_finished: false, .. }))),
            ("restore", self.reported(|what| is_miscounted(what) || matches!(what, What::Misplaced { .. }))),
            ("P1", later.nothing_is_lost()),
            ("P2", later.nothing_is_stored_twice()),
            ("P3", later.one_claim_is_valid()),
            ("P6", later.runs_do_not_overlap()),
        ]
    }

    /// The history of only those messages that were published after the restore.
    pub fn events_after(&self, restore: &Restore) -> Vec<Event> {
        let is_later = |number| self.story.messages[&number].published > restore.at;
        let is_kept = |what: &What| !matches!(what, What::Counted { .. }) && what.message().is_none_or(is_later);
        self.events.iter().filter(|event| is_kept(&event.what)).cloned().collect()
    }

    fn undone_claims_are_given_up(&self, restore: &Restore) -> Breaches {
        let down = restore.at;
        let is_late = |run: &&Run| {
            let troubles = self.story.troubles(run.process, TIME_TO_NOTICE);
            let back = troubles.iter().find(|trouble| trouble.contains(&down)).map_or(down, |trouble| trouble.end);
            let is_undone = run.token > restore.last_commit && run.time.start < down;
            is_undone && run.time.end > back + TIME_TO_NOTICE
        };
        let runs = self.story.messages.values().flat_map(|message| &message.runs);
        runs.filter(is_late).map(|run| format!("{run:?} went on after the restore at {down:?}")).collect()
    }
}
