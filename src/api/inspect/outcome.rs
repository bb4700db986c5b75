//! Waiting for a message to end.

use super::info::MessageInfo;
use crate::api::queue::Queue;
use crate::base::Result;
use crate::context::LOOK_ANYWAY;
use crate::message::{MessageId, State};
use crate::store::{Freshness, Target};

/// How a message ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The message was completed. Its result, if it has one, is in [`MessageInfo::result`].
    Completed(MessageInfo),
    /// The message is dead. The last of [`MessageInfo::errors`] says why.
    Dead(MessageInfo),
    /// The message is not in the queue: it was completed and not kept, or was removed, or never existed. To tell a
    /// completion from the other cases, publish the message with [`keep`](crate::Publish::keep).
    Gone,
}

impl<T> Queue<T> {
    /// Waits, on a watch and through any outage, until the message is completed, dead or gone. Any client can ask.
    /// Dropping the future has no effect, so wrap it in a timeout to set a limit.
    pub async fn outcome(&self, id: MessageId) -> Result<Outcome> {
        loop {
            match self.outcome_or_move(id).await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error) if error.is_transient() => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the outcome if the message has ended. Otherwise waits until it is worth looking again, and returns `None`.
    async fn outcome_or_move(&self, id: MessageId) -> Result<Option<Outcome>> {
        let (store, path) = match self.get_with_place(id).await? {
            None => return Ok(Some(Outcome::Gone)),
            Some((info, _)) if info.state == State::Completed => return Ok(Some(Outcome::Completed(info))),
            Some((info, _)) if info.state == State::Dead => return Ok(Some(Outcome::Dead(info))),
            Some((_, found)) => (&self.client.context()?.store, found.message.address.path),
        };
        let moved = store.watch(Target::Node(path.clone())).await?;
        if store.read(&path, Freshness::Monotonic).await?.is_some() {
            let _ = tokio::time::timeout(LOOK_ANYWAY, moved).await;
        }
        Ok(None)
    }
}
