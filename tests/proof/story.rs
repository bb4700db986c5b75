//! A history grouped by message and by process, for the checker to read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::history::{Answer, EVERYONE, Ending, Event, Number, Process, Style, What};
use crate::MessageId;

/// The time of an event that did not happen.
pub const NEVER: Duration = Duration::from_secs(1 << 40);

#[derive(Default)]
pub struct Story {
    pub messages: BTreeMap<Number, Message>,
    pub lives: BTreeMap<Process, Life>,
    /// The periods in which no faults were injected.
    pub calms: Vec<Range<Duration>>,
    /// The messages, in the order of their first appends.
    pub commits: Vec<Number>,
}

/// All that the history says about one message.
pub struct Message {
    pub queue: usize,
    pub style: Style,
    pub published: Duration,
    pub answer: Answer,
    pub answered: Duration,
    /// Every id under which the message was seen.
    pub ids: Vec<MessageId>,
    pub commits: usize,
    /// The message's runs, in the order of their fencing tokens.
    pub runs: Vec<Run>,
    pub first_amended: Duration,
    pub may_be_deleted: bool,
    pub may_be_cancelled: bool,
    pub may_be_retried: bool,
    pub may_expire: bool,
    /// When a cancel was confirmed.
    pub cancelled: Duration,
    pub parents: Vec<Number>,
    /// For each copy of the message that the inspector found, whether the copy was finished and whether it was completed.
    pub found: Vec<(bool, bool)>,
}

/// One run of a handler on a message.
#[derive(Clone, Debug)]
pub struct Run {
    pub message: Number,
    pub process: Process,
    pub token: u64,
    pub crashes: u32,
    pub time: Range<Duration>,
    /// `None` if the process was killed before the run ended.
    pub ending: Option<Ending>,
    /// When the run's settle was sent, or [`NEVER`] if that was not recorded.
    pub settling: Duration,
    pub is_confirmed: bool,
}

/// What happened to one process.
#[derive(Default)]
pub struct Life {
    pub killed: Option<Duration>,
    pub leaving: Option<Duration>,
    pub freezes: Vec<Range<Duration>>,
    /// The periods in which the process may have been out of touch with the store, including its freezes.
    pub troubles: Vec<Range<Duration>>,
}

impl Story {
    /// `events` must be sorted by time.
    pub fn of(events: &[Event]) -> Self {
        let mut story = Self::default();
        story.lives.insert(EVERYONE, Life::default());
        // The messages are added first. On a real cluster, a message's run can be recorded before its publish, by a clock
        // that is slightly behind.
        for event in events {
            if let What::Publishing { message, queue, style } = event.what {
                story.messages.insert(message, Message::new(queue, style, event.at));
            }
        }
        events.iter().for_each(|event| story.add(event));
        for message in story.messages.values_mut() {
            message.runs.sort_by_key(|run| run.token);
            for run in message.runs.iter_mut().filter(|run| run.ending.is_none()) {
                run.time.end = story.lives[&run.process].killed.unwrap_or(NEVER);
            }
        }
        story
    }

    fn add(&mut self, &Event { at, process, ref what }: &Event) {
        let life = self.lives.entry(process).or_default();
        match *what {
            What::Killed => life.killed = Some(at),
            What::Leaving => life.leaving = life.leaving.or(Some(at)),
            What::Frozen { until } => {
                [&mut life.freezes, &mut life.troubles].into_iter().for_each(|l| l.push(at..until))
            }
            What::Disturbed { until } => life.troubles.push(at..until),
            What::Calm => self.calms.push(at..NEVER),
            What::Storm => self.calms.last_mut().into_iter().for_each(|calm| calm.end = calm.end.min(at)),
            What::Published { message, answer } => {
                let message = self.message(message);
                (message.answer, message.answered) = (answer, at);
                if let Answer::Stored(id) = answer {
                    message.ids.push(id);
                }
            }
            What::Started { message, id, token, crashes } => {
                let run = Run {
                    message,
                    process,
                    token,
                    crashes,
                    time: at..NEVER,
                    ending: None,
                    settling: NEVER,
                    is_confirmed: false,
                };
                self.message(message).runs.push(run);
                self.message(message).ids.push(id);
            }
            What::Stopped { message, token, ending } => {
                let run = self.run(message, process, token).unwrap();
                (run.time.end, run.ending) = (at, Some(ending));
            }
            What::Settling { message, token } => {
                self.run(message, process, token).into_iter().for_each(|run| run.settling = at)
            }
            What::Settled { message, token } => {
                self.run(message, process, token).into_iter().for_each(|run| run.is_confirmed = true)
            }
            What::Amending { message, deletes } => {
                let message = self.message(message);
                message.first_amended = message.first_amended.min(at);
                message.may_be_deleted |= deletes;
            }
            What::Cancelling { message } => self.message(message).may_be_cancelled = true,
            What::Cancelled { message } => self.message(message).cancelled = at,
            What::Expires { message } => self.message(message).may_expire = true,
            What::Retrying { message } => self.message(message).may_be_retried = true,
            What::Depends { message, ref parents } => self.message(message).parents.clone_from(parents),
            What::Committed { message } => {
                self.commits.push(message);
                self.message(message).commits += 1;
            }
            What::Found { message, id, is_finished, is_completed } => {
                self.message(message).found.push((is_finished, is_completed));
                self.message(message).ids.push(id);
            }
            _ => {}
        }
    }

    fn message(&mut self, number: Number) -> &mut Message {
        self.messages.get_mut(&number).unwrap_or_else(|| panic!("message {number} came from nowhere"))
    }

    fn run(&mut self, message: Number, process: Process, token: u64) -> Option<&mut Run> {
        self.message(message).runs.iter_mut().rfind(|run| (run.process, run.token) == (process, token))
    }

    /// Whether the process was frozen at some time in `span`, or has only just thawed.
    pub fn was_frozen(&self, process: Process, span: Range<Duration>) -> bool {
        const THAWING: Duration = Duration::from_secs(1);
        self.lives[&process].freezes.iter().any(|freeze| freeze.start <= span.end && span.start <= freeze.end + THAWING)
    }

    /// The periods in which the process may have been out of touch with the store. Periods that are less than `gap` apart
    /// are merged.
    pub fn troubles(&self, process: Process, gap: Duration) -> Vec<Range<Duration>> {
        let mut all = [&self.lives[&process].troubles[..], &self.lives[&EVERYONE].troubles].concat();
        all.sort_by_key(|trouble| trouble.start);
        let mut joined: Vec<Range<Duration>> = Vec::new();
        for trouble in all {
            match joined.last_mut() {
                Some(last) if trouble.start < last.end + gap => last.end = last.end.max(trouble.end),
                _ => joined.push(trouble),
            }
        }
        joined
    }
}

impl Message {
    fn new(queue: usize, style: Style, published: Duration) -> Self {
        Self {
            queue,
            style,
            published,
            answer: Answer::Unknown,
            answered: NEVER,
            ids: Vec::new(),
            commits: 0,
            runs: Vec::new(),
            first_amended: NEVER,
            may_be_deleted: matches!(style, Style::Contested(_)) || queue == super::actors::DOOMED,
            may_be_cancelled: false,
            may_be_retried: false,
            may_expire: false,
            cancelled: NEVER,
            parents: Vec::new(),
            found: Vec::new(),
        }
    }

    pub fn was_acked(&self) -> bool {
        self.runs.iter().any(|run| run.ending == Some(Ending::Acked))
    }

    /// Whether nothing but its consumers decides when it runs.
    pub fn is_plain(&self) -> bool {
        matches!(self.style, Style::Plain { .. })
            && self.first_amended == NEVER
            && !self.may_be_deleted
            && !self.may_expire
    }
}
