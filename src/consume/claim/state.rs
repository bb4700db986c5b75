//! The life of a claim, as a state machine. It reads no clock and touches no store: an [`Event`] goes in, and the
//! [`Action`] that the event calls for comes out. `tests/transcripts/claim.txt` has examples.
//!
//! ```text
//! Prefetched ⇄ Started ⇄ InTransaction
//!      │          │            │
//!      └─→ Settling ─→ Done ←──┘
//!             └──────→ Lost
//! ```

use tokio::time::Instant;

use crate::message::transition::Verdict;

#[derive(Debug, Default)]
pub(super) struct ClaimState {
    phase: Phase,
    notes: LockNotes,
    /// The handler's latest report, until it is written to the lock.
    unsent_progress: Option<String>,
    /// Whether a task is writing the handler's reports.
    is_reporting: bool,
}

#[derive(Debug, Default)]
enum Phase {
    /// The message is locked and read, and waits in the consumer's inbox.
    #[default]
    Prefetched,
    /// The message is with a handler or a subscriber.
    Started { since: Instant },
    /// A transaction is trying to ack the message. A settle that comes meanwhile is deferred, and is sent only if the
    /// transaction fails.
    InTransaction { since: Instant, deferred: Option<Settle> },
    /// The write that removes the lock is on its way.
    Settling,
    /// The write that removes the lock has committed.
    Done,
    /// The write that removes the lock was refused, or its outcome is unknown. Recovery removes the lock if it is still
    /// there.
    Lost,
}

/// How a claim is to end.
#[derive(Clone, Debug)]
pub(super) struct Settle {
    pub verdict: Verdict,
    /// Whether nobody waits for the outcome, so that the write may wait a moment to share a transaction.
    pub can_wait: bool,
}

/// What the owner has written in the lock since it claimed the message.
#[derive(Clone, Debug, Default)]
pub(super) struct LockNotes {
    pub progress: Option<String>,
    pub is_alone: bool,
}

#[derive(Debug)]
pub(super) enum Event {
    /// The consumer takes the message from its inbox.
    HandedOut {
        at: Instant,
    },
    /// The message was handed out, and will not run after all.
    TakenBack,
    /// The message starts, and recovery must be able to see that in the lock.
    StartNoted {
        is_alone: bool,
    },
    /// The handler reports its progress.
    Reported(String),
    /// The task that writes the reports is ready for the next one.
    ReportDue,
    Settled(Settle),
    /// Whoever held the claim has dropped it. `was_delivered` means that the holder was the user's code.
    Dropped {
        is_valid: bool,
        is_panicking: bool,
        was_delivered: bool,
    },
    TransactionBegan,
    TransactionEnded {
        is_committed: bool,
    },
    /// The store has answered the settle.
    Answered {
        is_committed: bool,
    },
}

#[derive(Debug)]
pub(super) enum Action {
    Nothing,
    /// Tell the inbox that the message counts neither as a run nor towards the consumer's limit.
    CountAsUnused {
        since: Instant,
    },
    StartReporting,
    WriteLock(LockNotes),
    /// Send the write that removes the lock. `since` is when the message was handed out, if it was.
    SendSettle {
        settle: Settle,
        since: Option<Instant>,
    },
    /// Let the transaction include the ack.
    Lend {
        since: Instant,
    },
    /// Count the run that a transaction has acked. If a result was given during the transaction, it cannot be stored.
    CountAsAcked {
        since: Instant,
        has_late_result: bool,
    },
    WarnOfLateResult,
}

impl ClaimState {
    /// The state of a job that a test has built, which has no lock.
    pub(super) fn without_lock() -> Self {
        Self { phase: Phase::Done, ..Self::default() }
    }

    /// Whether the lock is still this claim's to settle.
    pub(super) fn is_unsettled(&self) -> bool {
        matches!(self.phase, Phase::Prefetched | Phase::Started { .. } | Phase::InTransaction { .. })
    }

    pub(super) fn handle(&mut self, event: Event) -> Action {
        use Phase::{Done, InTransaction, Lost, Prefetched, Settling, Started};
        let may_write_lock = matches!(self.phase, Prefetched | Started { .. });
        let (phase, action) = match (std::mem::take(&mut self.phase), event) {
            (Prefetched, Event::HandedOut { at }) => (Started { since: at }, Action::Nothing),
            (Started { since }, Event::TakenBack) => (Prefetched, Action::CountAsUnused { since }),

            (phase, Event::StartNoted { is_alone }) if may_write_lock => {
                self.notes.is_alone = is_alone;
                (phase, Action::WriteLock(self.notes.clone()))
            }
            (phase, Event::Reported(progress)) => (phase, self.queue_report(progress, may_write_lock)),
            (phase, Event::ReportDue) => (phase, self.next_report(may_write_lock)),

            (phase, Event::Settled(settle)) => settled(phase, settle),
            (phase, Event::Dropped { is_valid, is_panicking, was_delivered }) => match phase {
                Settling | Done | Lost => (phase, Action::Nothing),
                _ => settled(phase, on_drop(is_valid, is_panicking, was_delivered)),
            },

            (Started { since }, Event::TransactionBegan) => {
                (InTransaction { since, deferred: None }, Action::Lend { since })
            }
            (InTransaction { since, deferred }, Event::TransactionEnded { is_committed: true }) => {
                let has_late_result = deferred.is_some_and(|settle| settle.has_result());
                (Done, Action::CountAsAcked { since, has_late_result })
            }
            (InTransaction { since, deferred }, Event::TransactionEnded { is_committed: false }) => match deferred {
                Some(settle) => settled(Started { since }, settle),
                None => (Started { since }, Action::Nothing),
            },

            (Settling, Event::Answered { is_committed: true }) => (Done, Action::Nothing),
            (Settling, Event::Answered { is_committed: false }) => (Lost, Action::Nothing),

            // Clones of a job can outlive its run, so any event can come too late.
            (phase, _) => (phase, Action::Nothing),
        };
        self.phase = phase;
        action
    }

    fn queue_report(&mut self, progress: String, may_write_lock: bool) -> Action {
        self.unsent_progress = Some(progress);
        if self.is_reporting || !may_write_lock {
            return Action::Nothing;
        }
        self.is_reporting = true;
        Action::StartReporting
    }

    fn next_report(&mut self, may_write_lock: bool) -> Action {
        let progress = self.unsent_progress.take().filter(|_| may_write_lock);
        self.is_reporting = progress.is_some();
        if !self.is_reporting {
            return Action::Nothing;
        }
        self.notes.progress = progress;
        Action::WriteLock(self.notes.clone())
    }
}

/// Applies a settle to `phase`. Only the first settle of a claim counts.
fn settled(phase: Phase, settle: Settle) -> (Phase, Action) {
    match phase {
        Phase::Prefetched => (Phase::Settling, Action::SendSettle { settle, since: None }),
        Phase::Started { since } => (Phase::Settling, Action::SendSettle { settle, since: Some(since) }),
        Phase::InTransaction { since, deferred } => {
            (Phase::InTransaction { since, deferred: deferred.or(Some(settle)) }, Action::Nothing)
        }
        Phase::Settling | Phase::Done | Phase::Lost if settle.has_result() => (phase, Action::WarnOfLateResult),
        Phase::Settling | Phase::Done | Phase::Lost => (phase, Action::Nothing),
    }
}

fn on_drop(is_valid: bool, is_panicking: bool, was_delivered: bool) -> Settle {
    let fail = |error: &str| Verdict::Fail { error: error.into(), backoff: None };
    let verdict = if !is_valid {
        // The message was stopped because its claim is in doubt, which is not the message's fault.
        Verdict::Release
    } else if is_panicking {
        // If the message were released, it would cause the same panic again at once, and for ever.
        fail("its consumer panicked")
    } else if was_delivered {
        fail("the delivery was dropped without being settled")
    } else {
        Verdict::Release
    };
    Settle { verdict, can_wait: false }
}

impl Settle {
    fn has_result(&self) -> bool {
        matches!(self.verdict, Verdict::Complete { result: Some(_) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transcripts::{self, Command};

    fn event(command: &Command<'_>) -> Event {
        let settle = |verdict| Event::Settled(Settle { verdict, can_wait: false });
        match command.verb {
            "hand-out" => Event::HandedOut { at: Instant::now() },
            "take-back" => Event::TakenBack,
            "note-start" => Event::StartNoted { is_alone: command.has("alone") },
            "report" => Event::Reported(command.words[0].to_owned()),
            "report-due" => Event::ReportDue,
            "ack" => settle(Verdict::Complete { result: command.has("with-result").then(Default::default) }),
            "release" => settle(Verdict::Release),
            "drop" => Event::Dropped {
                is_valid: !command.has("in-doubt"),
                is_panicking: command.has("panicking"),
                was_delivered: command.has("delivered"),
            },
            "begin-transaction" => Event::TransactionBegan,
            "end-transaction" => Event::TransactionEnded { is_committed: command.has("committed") },
            "answer" => Event::Answered { is_committed: command.has("committed") },
            verb => panic!("unknown command {verb}"),
        }
    }

    fn describe(action: &Action) -> String {
        match action {
            Action::Nothing => String::new(),
            Action::SendSettle { settle: Settle { verdict: Verdict::Fail { error, .. }, .. }, .. } => {
                format!(", send Fail: {error}")
            }
            Action::SendSettle { settle, .. } => format!(", send {}", transcripts::variant(&settle.verdict)),
            Action::WriteLock(LockNotes { progress, is_alone }) => {
                format!(", write the lock (progress={} alone={is_alone})", progress.as_deref().unwrap_or("none"))
            }
            Action::CountAsAcked { has_late_result: true, .. } => ", CountAsAcked, WarnOfLateResult".to_owned(),
            other => format!(", {}", transcripts::variant(other)),
        }
    }

    #[test]
    fn transcript() {
        transcripts::check("claim", ClaimState::default, |state, command| {
            let action = state.handle(event(command));
            transcripts::variant(&state.phase) + &describe(&action)
        });
    }
}
