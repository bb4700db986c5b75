//! What the actors do with schedules, topics, transactions and moving in from an old queue. The messages of these features
//! go to separate queues, and each is identified by a text, its *tag*.

use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::Instant;

use super::actors::{Actor, Payload};
use super::history::What;
use crate::context::LOOK_ANYWAY;
use crate::{Adopted, Budget, ErrorKind, Job, Queue, Raw, Recipe, Result, Topic};

pub const EXTRAS: [&str; 2] = ["extras", "copies"];
const COUNTER: &str = "/counter";
const OLD_QUEUE: &str = "/old";

impl Actor {
    pub fn extra(&self, index: usize) -> Queue<Raw> {
        self.client.raw_queue(EXTRAS[index]).unwrap()
    }

    fn topic(&self) -> Topic<Raw> {
        self.client.topic("both").unwrap()
    }

    pub async fn found_extras(&self) -> Result<()> {
        self.topic().bind(&self.extra(0)).await?;
        self.topic().bind(&self.extra(1)).await?;
        self.extra(0).publish("").cron("beat", "*/2 * * * * *").await.map(drop)
    }

    /// Records what the library reported about storing `copies` messages with this tag.
    fn promise<T>(&self, tag: String, copies: usize, outcome: &Result<T>) {
        let is_kept = match outcome {
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => None,
            outcome => Some(outcome.is_ok()),
        };
        (self.record)(What::Promised { tag, copies, is_kept });
    }

    pub async fn publish_to_topic(&self, number: u64) {
        let tag = format!("topic {number}");
        let outcome = self.topic().publish(&tag).await;
        self.promise(tag, 2, &outcome);
        self.tolerate(outcome);
    }

    pub async fn add_old_item(&self, number: u64) {
        let (tag, mut transaction) = (format!("old {number}"), self.client.transaction());
        transaction.set(&format!("{OLD_QUEUE}/entry-100-{:05}{:05}", (number >> 32) % 100_000, number as u32), &tag);
        let outcome = transaction.commit().await;
        self.promise(tag, 1, &outcome);
        self.tolerate(outcome);
    }

    pub async fn move_in(&self) -> Result<()> {
        let news: Vec<Adopted> = self.extra(0).adopt(Recipe::Kazoo, OLD_QUEUE).stream().try_collect().await?;
        for stayed in news.iter().filter(|news| !matches!(news, Adopted::Moved { .. })) {
            (self.record)(What::Surprised { error: format!("{stayed:?}") });
        }
        Ok(())
    }

    /// In one transaction, acks the job, increments the counter, and publishes a tag with the job's number.
    pub async fn ack_and_count(&self, job: &Job<Payload>) -> Result<()> {
        loop {
            let (tag, mut transaction) = (format!("counted {}", job.payload().number), self.client.transaction());
            let count = transaction.get(COUNTER).await?.map_or(0, |count| crate::suite::site::number(&count));
            transaction.set(COUNTER, (count + 1).to_string()).publish(self.extra(0).publish(&tag)).ack(job);
            match transaction.commit().await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok(_) => {
                    self.promise(tag, 1, &Ok(()));
                    return Ok(());
                }
            }
        }
    }

    pub async fn inspect_extras(&self) -> Result<()> {
        // Nothing consumes these queues, so they may have filled a small budget.
        self.client.set_budget(Some(Budget::UNLIMITED)).await?;
        self.move_in().await?;
        // A consumer whose clock was behind misses ticks until its fallback timer fires.
        let deadline = Instant::now() + 2 * LOOK_ANYWAY;
        while Instant::now() < deadline && self.extra(0).crons().await?.iter().any(|cron| cron.last_tick.is_none()) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        self.extra(0).remove_cron("beat").await?;
        let count = self.client.transaction().get(COUNTER).await?.map_or(0, |count| crate::suite::site::number(&count));
        (self.record)(What::Counter { count });
        for queue in [self.extra(0), self.extra(1)] {
            self.topic().unbind(&queue).await?;
            while queue.clear_all().await? + queue.stats().await?.running > 0 {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
        Ok(())
    }
}
