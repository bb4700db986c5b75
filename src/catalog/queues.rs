//! Finding, creating and discarding queues: the mapping from each queue's name to its queue id.

use bytes::Bytes;

use crate::base::Result;
use crate::context::Context;
use crate::maintenance::budget::admit_queue;
use crate::message::TallyRecord;
use crate::schema::{Name, QueueControl, QueueId, codec, create_top_dirs, layout};
use crate::store::{Freshness, Op, Version};

/// The value of the node `queues/NAME`.
#[derive(Clone, PartialEq, prost::Message)]
struct QueueRecord {
    #[prost(fixed64, tag = "1")]
    queue_id: u64,
}

/// Returns the id of the queue with this name. This reads the latest state, so whatever this client reads afterwards is at
/// least as new as the call.
pub(crate) async fn find(ctx: &Context, name: &Name) -> Result<Option<QueueId>> {
    Ok(read(ctx, name).await?.map(|(queue, _)| queue))
}

async fn read(ctx: &Context, name: &Name) -> Result<Option<(QueueId, Version)>> {
    let path = layout::queue(name);
    let Some(node) = ctx.store.read(&path, Freshness::Latest).await? else { return Ok(None) };
    Ok(Some((QueueId(codec::decode::<QueueRecord>(&path, &node)?.queue_id), node.version)))
}

/// Fails with `StoreFull` if the queue is new, and the root's budget has no room for it.
pub(crate) async fn find_or_create(ctx: &Context, name: &Name) -> Result<QueueId> {
    find_or_create_with(ctx, name, |queue| admit_queue(ctx, queue)).await
}

/// Like [`find_or_create`], but ignores the budget. Otherwise a worker of several queues could fail to start, and so could
/// not drain the queues that are full.
pub(crate) async fn find_or_create_for_consumer(ctx: &Context, name: &Name) -> Result<QueueId> {
    find_or_create_with(ctx, name, |_| std::future::ready(Ok(Vec::new()))).await
}

/// `admit` returns further operations for the transaction that creates the queue, or an error to refuse the new queue.
async fn find_or_create_with<F>(ctx: &Context, name: &Name, admit: impl Fn(QueueId) -> F) -> Result<QueueId>
where
    F: Future<Output = Result<Vec<Op>>>,
{
    loop {
        if let Some(queue) = find(ctx, name).await? {
            return Ok(queue);
        }
        let queue = QueueId::random(&*ctx.env);
        let mut ops = vec![
            Op::Create { path: layout::queue(name), data: codec::encode(&QueueRecord { queue_id: queue.0 }) },
            Op::create_dir(queue.dir()),
            Op::Create { path: queue.wake(), data: Bytes::new() },
            Op::Create { path: queue.totals(), data: codec::encode(&TallyRecord::default()) },
            Op::Create { path: queue.settings(), data: QueueControl::default().encode() },
        ];
        ops.extend(queue.fixed_dirs().map(Op::create_dir));
        ops.extend(admit(queue).await?);
        create_top_dirs(&*ctx.store).await?;
        if ctx.store.try_commit(&ops).await?.is_committed() {
            tracing::info!(queue = ?name, "created the queue");
            return Ok(queue);
        }
    }
}

/// Frees the name and closes the queue id to all writes, in one transaction. The queue's other nodes are left, and its id is
/// recorded in the trash unless the store `takes_only_deletes`.
pub(crate) async fn discard(ctx: &Context, name: &Name, queue: QueueId, takes_only_deletes: bool) -> Result<()> {
    while let Some((_, version)) = read(ctx, name).await?.filter(|&(current, _)| current == queue) {
        // Deleting the nodes under the queue id also proves that the name has not been given to another queue since.
        let mut ops = vec![
            Op::Delete { path: layout::queue(name), version: Some(version) },
            Op::Delete { path: queue.wake(), version: None },
            Op::Delete { path: queue.settings(), version: None },
        ];
        ops.extend((!takes_only_deletes).then(|| Op::create_dir(queue.trash())));
        if !ctx.store.try_commit(&ops).await?.is_committed() && find(ctx, name).await? == Some(queue) {
            return Err(codec::unreadable(&queue.wake(), "it is missing"));
        }
    }
    Ok(())
}

/// The name and id of each queue that can be read, sorted by name.
pub(crate) async fn all(ctx: &Context) -> Result<Vec<(Name, QueueId)>> {
    let mut queues = Vec::new();
    for names in names(ctx).await?.chunks(1000) {
        let paths: Vec<_> = names.iter().map(layout::queue).collect();
        for ((name, path), node) in
            names.iter().zip(&paths).zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?)
        {
            let record = node.and_then(|node| codec::or_report(codec::decode::<QueueRecord>(path, &node)));
            queues.extend(record.map(|record| (name.clone(), QueueId(record.queue_id))));
        }
    }
    Ok(queues)
}

pub(crate) async fn names(ctx: &Context) -> Result<Vec<Name>> {
    let listing = ctx.store.list(&layout::queues(), Freshness::Latest).await?;
    let mut names = codec::parse_names(&layout::queues(), &listing, Name::from_escaped);
    names.sort();
    Ok(names)
}
