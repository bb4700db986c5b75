//! Programs that use the queue at random, through the public API, and record what they see.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use futures::{FutureExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::history::{Answer, Cause, Ending, Number, Process, Recorder, Style, What, has_result};
use crate::base::MutexExt;
use crate::{
    Client, Delivery, ErrorKind, Failure, Job, MessageInfo, Queue, ReapLimits, Receipt, Result, State, StreamExt,
    Unique,
};

/// The queues that the actors use. Only the first has messages with titles, and no message in it dies of crashes.
pub const QUEUES: [&str; 3] = ["sturdy", "brittle", "doomed"];
/// The queue that operators destroy.
pub const DOOMED: usize = 2;

const MS: Duration = Duration::from_millis(1);

/// What an actor does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Makes the queues, and ends.
    Founder,
    Publisher,
    Worker {
        slots: usize,
    },
    Subscriber,
    /// Polls a few times, and ends.
    Poller,
    Operator,
    /// Waits for the queues to finish, records what is in them, empties them, and ends.
    Inspector {
        not_before: Duration,
    },
}

/// The workload of a run, which all its actors share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Script {
    /// How many of [`QUEUES`] are in use.
    pub queues: usize,
    /// The longest pause between a publisher's calls.
    pub gap: Duration,
    /// The most messages in one call.
    pub burst: usize,
    /// The longest that a long job takes, which is more than the session timeout and the grace together.
    pub long_job: Duration,
    /// One job in this many is long. If this is 0, all jobs take no time.
    pub long_job_odds: u32,
    /// How many long jobs one process runs at the most.
    pub long_jobs: u32,
    pub max_messages: u64,
    pub pauses: bool,
    /// Whether there are keys and parents.
    pub waits: bool,
    /// Whether there are a schedule, a topic, transactions and an old queue.
    pub extras: bool,
    /// Whether some messages expire.
    pub expiries: bool,
    /// This and the next two fields are settings of the second queue.
    pub max_crashes: u32,
    pub max_running: Option<u32>,
    pub per_second: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Payload {
    pub number: Number,
    expires_at: Option<SystemTime>,
    padding: String,
}

/// One process's client and state, with which it plays a [`Role`].
pub struct Actor {
    pub client: Client,
    pub process: Process,
    pub script: Script,
    pub record: Recorder,
    pub dice: Mutex<fastrand::Rng>,
    pub stop: CancellationToken,
    pub long_jobs: AtomicU32,
    /// The last few plain messages that this actor has stored in the first queue. They become the parents of its next
    /// child.
    pub parents: Mutex<Vec<(Number, crate::MessageId)>>,
}

/// Records the end of a run, even if its future is dropped.
struct Run {
    record: Recorder,
    message: Number,
    token: u64,
    ending: Ending,
}

impl Drop for Run {
    fn drop(&mut self) {
        (self.record)(What::Stopped { message: self.message, token: self.token, ending: self.ending });
    }
}

/// How an actor settles a job.
enum Verb {
    Ack,
    AckWithResult,
    AckAndCount,
    Fail,
    Reject,
    Snooze,
    Release,
}

impl Actor {
    pub async fn play(self, role: Role) {
        let actor = Arc::new(self);
        let outcome = match role {
            Role::Founder => actor.found().await,
            Role::Publisher => actor.until_stopped(actor.publish()).await,
            Role::Worker { slots } => actor.work(slots).await,
            Role::Subscriber => actor.until_stopped(actor.subscribe()).await,
            Role::Poller => actor.until_stopped(actor.poll()).await,
            Role::Operator => actor.until_stopped(actor.operate()).await,
            Role::Inspector { not_before } => actor.inspect(Instant::now() + not_before).await,
        };
        actor.tolerate(outcome);
        (actor.record)(What::Leaving);
        actor.tolerate(actor.client.close().await);
    }

    async fn until_stopped(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            () = self.leaving() => Ok(()),
            outcome = work => outcome,
        }
    }

    async fn leaving(&self) {
        self.stop.cancelled().await;
        (self.record)(What::Leaving);
    }

    /// Returns the value, if there is one. An error that the injected faults cannot explain is recorded as a surprise.
    pub fn tolerate<T>(&self, outcome: Result<T>) -> Option<T> {
        use ErrorKind::{
            Cancelled, ClaimLost, Duplicate, OutcomeUnknown, QueueDestroyed, QueueFull, Running, StoreFull, Unavailable,
        };
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let expected = [
            Unavailable,
            OutcomeUnknown,
            Cancelled,
            ClaimLost,
            Running,
            Duplicate,
            QueueFull,
            StoreFull,
            QueueDestroyed,
        ];
        if !expected.contains(&error.kind()) {
            (self.record)(What::Surprised { error: format!("{error:?}") });
        }
        None
    }

    fn now(&self) -> SystemTime {
        self.client.engine.ctx.env.now()
    }

    fn below(&self, limit: usize) -> usize {
        self.dice.locked().usize(..limit)
    }

    fn up_to(&self, longest: Duration) -> Duration {
        MS * self.dice.locked().u32(..=longest.as_millis() as u32)
    }

    fn queue(&self, index: usize) -> Queue<Payload> {
        self.client.queue(QUEUES[index]).unwrap()
    }

    fn any_queue(&self) -> Queue<Payload> {
        self.queue(self.below(self.script.queues))
    }

    /// Creates and configures the queues, as the founder.
    async fn found(&self) -> Result<()> {
        for (index, max_crashes) in [(0, u32::MAX), (1, self.script.max_crashes)] {
            let configure = |settings: &mut crate::Settings| {
                (settings.min_backoff, settings.max_backoff) = (20 * MS, 300 * MS);
                (settings.max_attempts, settings.max_crashes) = (3, max_crashes);
                (settings.max_messages, settings.max_completed) = (self.script.max_messages, 3);
                settings.max_running = self.script.max_running.filter(|_| index == 1);
                settings.rate = self.script.per_second.filter(|_| index == 1).map(crate::Rate::per_second);
            };
            self.queue(index).configure(configure).await?;
        }
        if self.script.extras { self.found_extras().await } else { Ok(()) }
    }

    async fn publish(&self) -> Result<()> {
        let mut numbers = u64::from(self.process) << 32..;
        loop {
            let calls: Vec<_> = (0..=self.below(3))
                .map(|_| {
                    let queue = self.below(self.script.queues);
                    let style = self.style(queue);
                    let count = if matches!(style, Style::Plain { .. } | Style::Keyed(_)) {
                        1 + self.below(self.script.burst)
                    } else {
                        1
                    };
                    self.publish_call(queue, style, numbers.by_ref().take(count).collect())
                })
                .collect();
            // A call that is dropped is never answered.
            let patience = if self.below(16) == 0 { self.up_to(20 * MS) } else { Duration::MAX };
            let _ = timeout(patience, join_all(calls)).await;
            match numbers.next().filter(|_| self.script.extras).map(|number| (number, self.below(3))) {
                Some((number, 0)) => self.publish_to_topic(number).await,
                Some((number, 1)) => self.add_old_item(number).await,
                _ => {}
            }
            sleep(self.up_to(self.script.gap)).await;
        }
    }

    fn style(&self, queue: usize) -> Style {
        match self.below(16) {
            0 | 1 => Style::Delayed,
            2 => Style::Held,
            3 | 4 if queue == 0 => Style::Titled(self.below(2) as u8),
            5 | 6 if queue == 0 => Style::Contested(self.below(2) as u8),
            7 | 8 if queue == 0 => Style::Exclusive(self.below(2) as u8),
            10..=12 if self.script.waits && queue != DOOMED => Style::Keyed(self.below(2) as u8),
            13 if self.script.waits && queue == 0 => Style::Dependent,
            9 => Style::Plain { priority: 7 },
            _ => Style::Plain { priority: 4 },
        }
    }

    async fn publish_call(&self, index: usize, style: Style, numbers: Vec<Number>) {
        let may_expire =
            self.script.expiries && matches!(style, Style::Plain { .. } | Style::Keyed(_) | Style::Contested(_));
        let expires_at = (may_expire && self.below(4) == 0).then(|| self.now() + 100 * MS + self.up_to(1000 * MS));
        // Some payloads are large enough to need a body node.
        let payload =
            |&number| Payload { number, expires_at, padding: "x".repeat(if self.below(8) == 0 { 1100 } else { 0 }) };
        let (queue, payloads): (_, Vec<Payload>) = (self.queue(index), numbers.iter().map(payload).collect());
        numbers.iter().for_each(|&message| (self.record)(What::Publishing { message, queue: index, style }));
        let (mut one, mut all, title) =
            (queue.publish(&payloads[0]), queue.publish_all(&payloads), format!("{style:?}"));
        if let Some(time) = expires_at {
            numbers.iter().for_each(|&message| (self.record)(What::Expires { message }));
            (one, all) = (one.expires_at(time), all.expires_at(time));
        }
        let outcomes: Vec<_> = match style {
            Style::Plain { priority } => all.priority(priority).await.into(),
            Style::Delayed => vec![one.delay(self.up_to(1500 * MS)).await],
            Style::Keyed(_) => all.key(&title).await.into(),
            Style::Dependent => {
                let (parents, ids): (Vec<_>, Vec<_>) = self.parents.locked().iter().copied().unzip();
                (self.record)(What::Depends { message: numbers[0], parents });
                vec![one.after(ids).await]
            }
            Style::Held => vec![one.hold().await],
            Style::Titled(_) => vec![one.title(&title).await],
            Style::Exclusive(_) => vec![one.title(&title).unique(Unique::WhileRunning).await],
            Style::Contested(_) => {
                let one = one.title(&title).unique([Unique::UntilStarted, Unique::For(500 * MS)][self.below(2)]);
                vec![if self.below(2) == 0 { one.replace().await } else { one.await }]
            }
        };
        for (message, outcome) in numbers.into_iter().zip(outcomes) {
            (self.record)(What::Published { message, answer: answer(&outcome) });
            if let Some(receipt) = self.tolerate(outcome).filter(|_| index == 0 && matches!(style, Style::Plain { .. }))
            {
                let parents = &mut *self.parents.locked();
                parents.insert(0, (message, receipt.id()));
                parents.truncate(3);
            }
        }
    }

    /// Runs a job for a random time, and chooses how to settle it.
    async fn run(&self, job: &Job<Payload>) -> Verb {
        let (message, token) = (job.payload().number, job.token());
        (self.record)(What::Started { message, id: job.id(), token, crashes: job.crashes() });
        let mut run = Run { record: self.record.clone(), message, token, ending: Ending::Cancelled };
        if let Some(by) = job.payload().expires_at.and_then(|expiry| self.now().duration_since(expiry).ok()) {
            (self.record)(What::StartedLate { message, by });
        }
        if job.claim.message.parents().is_some() {
            let results = job.parent_results().map_ok(|(_, result)| result.is_some()).try_collect().await;
            // The queue keeps so few results that many are evicted before their child is published.
            if let Ok(are_there) = results {
                (self.record)(What::ReadResults { message, are_there });
            }
        }
        let odds = self.script.long_job_odds as usize;
        let is_long = odds > 0 && self.below(odds) == 0 && job.crashes() == 0;
        if is_long && self.long_jobs.fetch_add(1, Relaxed) < self.script.long_jobs {
            sleep(self.up_to(self.script.long_job)).await;
        } else if odds > 0 && self.below(2) == 0 {
            sleep(self.up_to(100 * MS)).await;
        }
        let verb = match self.below(24) {
            0..=2 => Verb::Fail,
            3 => Verb::Reject,
            4 => Verb::Snooze,
            5 => Verb::Release,
            _ if has_result(message) => Verb::AckWithResult,
            9..=12 if self.script.extras => Verb::AckAndCount,
            _ => Verb::Ack,
        };
        run.ending = if matches!(verb, Verb::Ack | Verb::AckWithResult | Verb::AckAndCount) {
            Ending::Acked
        } else {
            Ending::PutBack
        };
        verb
    }

    async fn work(self: &Arc<Self>, slots: usize) -> Result<()> {
        let mut worker = self.client.worker().concurrency(slots).shutdown_timeout(500 * MS);
        // Destroying the doomed queue would stop the whole worker, so that queue is left to the other consumers.
        for index in 0..self.script.queues.min(DOOMED) {
            let actor = self.clone();
            worker = worker.handle(&self.queue(index), move |job| {
                let actor = actor.clone();
                async move {
                    match actor.run(&job).await {
                        Verb::Ack => Ok(None),
                        Verb::AckWithResult => Ok(Some("a result")),
                        // If the transaction fails, the worker's plain ack settles the job instead.
                        Verb::AckAndCount => Ok(actor.tolerate(actor.ack_and_count(&job).await).and(None)),
                        Verb::Fail => Err("failed".into()),
                        Verb::Reject => Err(Failure::permanent("rejected")),
                        Verb::Snooze => Err(Failure::snooze(200 * MS)),
                        Verb::Release => Err(Failure::release()),
                    }
                }
            });
        }
        if self.script.extras {
            worker = worker.handle(&self.extra(0), |_| async { Ok(()) });
        }
        worker.run_until(self.leaving()).await.map(drop)
    }

    async fn subscribe(&self) -> Result<()> {
        let mut deliveries = self.any_queue().subscribe().await?;
        while let Some(delivery) = deliveries.next().await {
            self.handle(delivery?).await;
        }
        Ok(())
    }

    async fn poll(&self) -> Result<()> {
        for _ in 0..=self.below(4) {
            let queue = self.any_queue();
            let polled = match self.below(8) {
                0 => queue.poll_timeout(self.up_to(500 * MS)).await?,
                1 => timeout(self.up_to(50 * MS), queue.poll()).await.unwrap_or(Ok(None))?,
                _ => queue.poll().await?,
            };
            match polled {
                Some(delivery) => self.handle(delivery).await,
                None => sleep(self.up_to(self.script.gap)).await,
            }
        }
        Ok(())
    }

    async fn handle(&self, delivery: Delivery<Payload>) {
        let (message, token) = (delivery.payload().number, delivery.token());
        let verb = tokio::select! {
            biased;
            () = delivery.lost() => None,
            verb = self.run(&delivery) => Some(verb),
        };
        // A program may be slow to notice a lost claim, and may settle after another consumer has started the message.
        let verb = match verb {
            Some(verb) => verb,
            None if self.below(2) == 0 => return,
            None => sleep(self.up_to(1000 * MS)).map(|()| Verb::Fail).await,
        };
        (self.record)(What::Settling { message, token });
        let outcome = match verb {
            Verb::Ack => delivery.ack().await,
            Verb::AckWithResult => delivery.ack_with("a result").await,
            Verb::AckAndCount => match self.tolerate(self.ack_and_count(&delivery).await) {
                Some(()) => Ok(()),
                None => delivery.ack().await,
            },
            Verb::Fail => delivery.fail("failed").await,
            Verb::Reject => delivery.reject("rejected").await,
            Verb::Snooze => delivery.snooze(200 * MS).await,
            Verb::Release => delivery.release().await,
        };
        if self.tolerate(outcome).is_some() {
            (self.record)(What::Settled { message, token });
        }
    }

    async fn operate(&self) -> Result<()> {
        loop {
            sleep(self.up_to(self.script.gap)).await;
            let queue = self.any_queue();
            let outcome = match self.below(16) {
                0 if self.script.pauses => queue.pause().await,
                1 | 2 if self.script.pauses => queue.resume().await,
                3 if self.script.queues > DOOMED => self.queue(DOOMED).destroy().await.map(drop),
                4 => {
                    queue.reap_digests(&ReapLimits { min_age: Duration::ZERO, ..ReapLimits::default() }).await.map(drop)
                }
                5 => self.audit().await,
                6 | 7 if self.script.extras => self.move_in().await,
                _ => self.amend(&queue).await,
            };
            self.tolerate(outcome);
        }
    }

    /// Runs a repair, which must find no damage however busy the queues are.
    async fn audit(&self) -> Result<()> {
        for finding in self.client.repair().await?.into_iter().filter(|finding| finding.is_harmful) {
            (self.record)(What::Surprised { error: format!("{finding:?}") });
        }
        Ok(())
    }

    async fn amend(&self, queue: &Queue<Payload>) -> Result<()> {
        let state = [
            State::Ready,
            State::Ready,
            State::Running,
            State::Scheduled,
            State::Held,
            State::Dead,
            State::Running,
            State::Waiting,
        ];
        let mut listing = queue.list().state(state[self.below(state.len())]).stream().skip(self.below(2));
        let Some(info) = listing.next().await.transpose()? else { return Ok(()) };
        let verb = self.below(8);
        let message = number_in(&info);
        (self.record)(What::Amending { message, deletes: verb < 2 });
        let amended = match (verb, info.state) {
            (0 | 1, _) => queue.delete(info.id).await,
            (2, _) | (4.., State::Running) => {
                (self.record)(What::Cancelling { message });
                let cancelled = queue.cancel(info.id, "cancelled").await;
                matches!(cancelled, Ok(crate::Amended::Done)).then(|| (self.record)(What::Cancelled { message }));
                cancelled
            }
            (3, _) => queue.merge(info.id, &serde_json::json!({ "note": self.below(100) })).await,
            (_, State::Held) => queue.unhold(info.id).await,
            (_, State::Dead | State::Scheduled) => {
                (self.record)(What::Retrying { message });
                queue.retry(info.id).await
            }
            _ => queue.hold(info.id).await,
        };
        amended.map(drop)
    }

    async fn inspect(&self, not_before: Instant) -> Result<()> {
        let queues = [self.queue(0), self.queue(1)];
        // The deadline allows for a lost watch, and for several long jobs in a row.
        let deadline = not_before + Duration::from_secs(60) + 4 * self.script.long_job;
        loop {
            let is_late = Instant::now() >= not_before;
            let unfinished = self.hurry(&queues[0]).await? + self.hurry(&queues[1]).await?;
            if is_late && unfinished == 0 || Instant::now() > deadline {
                break;
            }
            sleep((not_before - Instant::now()).max(1000 * MS)).await;
        }
        // Completed messages are evicted shortly after the last one completes. If one is evicted between the count and the
        // listing, both are repeated.
        sleep(2000 * MS).await;
        for (index, queue) in queues.iter().enumerate() {
            let (mut stats, mut found) = (queue.stats().await?, queue.list().await?);
            while let later = queue.stats().await?
                && later.kept < stats.kept
            {
                (stats, found) = (later, queue.list().await?);
            }
            for info in &found {
                let is_completed = info.state == State::Completed;
                let is_finished = is_completed || info.state == State::Dead;
                self.record_death(info);
                (self.record)(What::Found { message: number_in(info), id: info.id, is_finished, is_completed });
            }
            let recount = |state| found.iter().filter(|info| info.state == state).count() as u64;
            let mut counts: Vec<_> = State::ALL.iter().map(|&state| (stats.count(state), recount(state))).collect();
            queue.clear_all().await?;
            counts.push((queue.stats().await?.bytes, 0));
            (self.record)(What::Counted { queue: index, counts, completed: stats.completed });
        }
        if self.script.extras {
            self.inspect_extras().await?;
        }
        self.queue(DOOMED).destroy().await.map(drop)
    }

    fn record_death(&self, info: &MessageInfo) {
        let Some(reason) = info.errors.last().filter(|_| info.state == State::Dead) else { return };
        let causes = [
            ("crashed", Cause::Crashes(info.crashes)),
            ("expired", Cause::Expiry),
            ("was removed", Cause::RemovedParent),
        ];
        if let Some((_, of)) = causes.into_iter().find(|(word, _)| reason.text.contains(word)) {
            (self.record)(What::Died { message: number_in(info), of, blocks_key: info.blocks_key });
        }
    }

    /// Releases the messages that would otherwise wait for ever, or for a due time that was set by a wrong clock. Returns
    /// how many messages are unfinished.
    async fn hurry(&self, queue: &Queue<Payload>) -> Result<u64> {
        let stats = queue.stats().await?;
        if stats.paused {
            queue.resume().await?;
        }
        let soon = self.now() + 2000 * MS;
        for state in [State::Held, State::Scheduled, State::Retrying].into_iter().filter(|&s| stats.count(s) > 0) {
            for info in queue.list().state(state).await? {
                if state == State::Held {
                    self.tolerate(queue.unhold(info.id).await);
                } else if info.due_at.is_some_and(|due| due > soon) {
                    self.tolerate(queue.retry(info.id).await);
                }
            }
        }
        if stats.waiting > 0 {
            let mut awaited = Vec::new();
            for info in queue.list().state(State::Waiting).await?.iter().filter(|info| info.key.is_none()) {
                awaited.extend(queue.waits_for(info.id).await?);
            }
            for info in queue.list().state(State::Dead).await? {
                self.record_death(&info);
                if info.blocks_key || awaited.contains(&(info.id, State::Dead)) {
                    (self.record)(What::Retrying { message: number_in(&info) });
                    self.tolerate(queue.retry(info.id).await);
                }
            }
        }
        Ok(stats.waiting
            + stats.ready
            + stats.running
            + stats.scheduled
            + stats.retrying
            + stats.held
            + u64::from(stats.paused))
    }
}

fn answer(outcome: &Result<Receipt>) -> Answer {
    match outcome {
        Ok(receipt) if !receipt.is_duplicate() => Answer::Stored(receipt.id()),
        Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Answer::Unknown,
        _ => Answer::NotStored,
    }
}

fn number_in(info: &MessageInfo) -> Number {
    serde_json::from_slice::<Payload>(&info.payload).unwrap().number
}
