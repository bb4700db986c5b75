//! Looking at the digests that make messages unique, and reaping them on demand.

use std::time::SystemTime;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::api::queue::Queue;
use crate::base::Result;
use crate::base::env::time_from_ms;
use crate::context::Context;
use crate::maintenance::{ReapLimits, Reaped, reap, sorted_names};
use crate::message::{MessageId, Pointer};
use crate::schema::codec;
use crate::store::{Freshness, Path};

/// A digest: the record of a unique message, which keeps equal messages from being published.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DigestInfo {
    /// A hash of the title, or of the kind, payload, key and parents.
    pub digest: String,
    /// The message that the digest belongs to.
    pub id: MessageId,
    /// When the digest was created.
    pub made_at: SystemTime,
    /// When the digest expires, if the message is unique [for a period](crate::Unique::For).
    pub expires_at: Option<SystemTime>,
    pub(crate) is_scoped: bool,
}

impl<T> Queue<T> {
    /// The queue's digests, read as they are needed. Dropping the stream has no effect.
    pub fn digests(&self) -> BoxStream<'static, Result<DigestInfo>> {
        let (queue, client) = (self.untyped(), self.client.clone());
        let shards = async move {
            let (ctx, Some(queue_id)) = (queue.client.context()?, queue.find().await?) else { return Ok(Vec::new()) };
            let dir = queue_id.digests();
            Ok(ctx.retry_transient(|| sorted_names(ctx, &dir)).await?.iter().map(|shard| dir.join(shard)).collect())
                as Result<Vec<Path>>
        };
        let read = move |shard: Path| {
            let client = client.clone();
            async move { client.context()?.retry_transient(|| read_shard(&client.engine.ctx, &shard)).await }
        };
        let shards = stream::once(shards).map_ok(|shards| stream::iter(shards).map(Ok)).try_flatten();
        shards.and_then(read).map_ok(|digests| stream::iter(digests).map(Ok)).try_flatten().boxed()
    }

    /// Makes one pass of the reaper, which removes digests that have expired, and digests and run locks whose message was
    /// removed by hand. The pass continues from where the last call, by any client, stopped. Consumers also reap by
    /// themselves, about once a minute. If the future is dropped, the next pass goes over the same digests.
    pub async fn reap_digests(&self, limits: &ReapLimits) -> Result<Reaped> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(Reaped { is_finished: true, ..Reaped::default() }) };
        reap(ctx, queue, limits).await
    }
}

async fn read_shard(ctx: &Context, shard: &Path) -> Result<Vec<DigestInfo>> {
    let mut digests = Vec::new();
    for names in sorted_names(ctx, shard).await?.chunks(1000) {
        let paths: Vec<Path> = names.iter().map(|name| shard.join(name)).collect();
        let nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
        for ((name, path), node) in names.iter().zip(&paths).zip(nodes) {
            let Some((id, pointer)) = node.and_then(|node| codec::or_report(Pointer::decode(path, &node))) else {
                continue;
            };
            let (made_at, expires_at) = (time_from_ms(pointer.made_at_ms), pointer.expires_at_ms.map(time_from_ms));
            digests.push(DigestInfo { digest: name.clone(), id, made_at, expires_at, is_scoped: pointer.is_scoped });
        }
    }
    Ok(digests)
}
