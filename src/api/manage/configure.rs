//! Reading and changing a queue's settings.

use crate::api::queue::Queue;
use crate::base::{Error, Result};
use crate::maintenance::Chore;
use crate::schema::{QueueControl, QueueId, Settings, SettingsRecord};
use crate::store::{Attempt, Op};

impl<T> Queue<T> {
    /// The queue's settings, or the defaults if the queue does not exist. Dropping the future has no effect.
    pub async fn settings(&self) -> Result<Settings> {
        Ok(self.stored_settings().await?.map(|(_, control)| control.settings).unwrap_or_default())
    }

    /// Changes the settings, creating the queue if it does not exist, and returns the new settings. They apply to every
    /// publish and claim that commits afterwards, in all clients. If the future is dropped, the settings may or may not be
    /// changed.
    ///
    /// `edit` is called again if someone else changes the settings at the same time, or if a reply is lost.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
    /// # let queue = coordq::Client::connect("memory://").await?.raw_queue("q")?;
    /// queue.configure(|settings| settings.max_attempts = 3).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if a limit is 0, or the back-off's bounds are the wrong way round.
    pub async fn configure(&self, edit: impl Fn(&mut Settings)) -> Result<Settings> {
        let settings = self.store_settings(edit).await?;
        if !settings.dead_blocks_key && self.stats().await?.blocked_keys > 0 {
            self.free_keys().await?;
        }
        Ok(settings)
    }

    async fn store_settings(&self, edit: impl Fn(&mut Settings)) -> Result<Settings> {
        let (ctx, mut sent, start) = (self.client.context()?, None, tokio::time::Instant::now());
        let mut backoff = ctx.env.backoff();
        loop {
            let stored = self.stored_settings().await;
            let stored = stored.map_err(|error| if sent.is_some() { Error::in_doubt(error) } else { error })?;
            let mut settings = stored.as_ref().map(|(_, control)| control.settings.clone()).unwrap_or_default();
            if stored.is_some() && sent == Some(SettingsRecord::from(&settings)) {
                return Ok(settings);
            }
            edit(&mut settings);
            settings.check()?;
            let Some((queue, control)) = stored else {
                self.find_or_create().await?;
                continue;
            };
            let ops = [QueueControl { settings: settings.clone(), ..control }.update(queue), Op::touch(queue.wake())];
            match ctx.store.try_commit(&ops).await {
                Ok(Attempt::Committed) => {
                    self.client.engine.chores.add(queue, Chore::EvictCompleted);
                    return Ok(settings);
                }
                Ok(Attempt::Conflict) => {}
                Err(error) if error.is_transient() && start.elapsed() < ctx.config.request_timeout => {
                    sent = Some(SettingsRecord::from(&settings));
                    backoff.wait().await;
                }
                Err(error) => return Err(error.in_doubt()),
            }
        }
    }

    /// Stops all consumers from claiming. Running messages finish, and publishing goes on.
    /// Otherwise like [`configure`](Self::configure).
    pub async fn pause(&self) -> Result<()> {
        self.configure(|settings| settings.paused = true).await.map(drop)
    }

    /// Undoes [`pause`](Self::pause).
    pub async fn resume(&self) -> Result<()> {
        self.configure(|settings| settings.paused = false).await.map(drop)
    }

    pub(super) async fn stored_settings(&self) -> Result<Option<(QueueId, QueueControl)>> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(None) };
        Ok(ctx.retry_transient(|| QueueControl::read(&*ctx.store, queue)).await?.map(|control| (queue, control)))
    }
}
