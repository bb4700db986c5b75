//! Which queues exist, and which generation each name stands for.

use bytes::Bytes;

use crate::codec;
use crate::context::Context;
use crate::error::Result;
use crate::layout;
use crate::message::TallyRecord;
use crate::name::Name;
use crate::owner::create_top_dirs;
use crate::rules::Rules;
use crate::store::{Freshness, Op, Version};
use crate::token::Generation;
use crate::upkeep::budget::admit_queue;

/// What a queue's named node holds.
#[derive(Clone, PartialEq, prost::Message)]
struct QueueRecord {
    #[prost(fixed64, tag = "1")]
    generation: u64,
}

/// Reads the latest state, so whatever this client reads afterwards is at least as new as the call.
pub(super) async fn find(ctx: &Context, name: &Name) -> Result<Option<Generation>> {
    Ok(read(ctx, name).await?.map(|(queue, _)| queue))
}

async fn read(ctx: &Context, name: &Name) -> Result<Option<(Generation, Version)>> {
    let path = layout::queue(name);
    let Some(node) = ctx.store.read(&path, Freshness::Latest).await? else { return Ok(None) };
    Ok(Some((Generation(codec::decode::<QueueRecord>(&path, &node)?.generation), node.version)))
}

/// Fails with `StoreFull` if the queue is new, and the root's budget has no room for it.
pub(super) async fn find_or_create(ctx: &Context, name: &Name) -> Result<Generation> {
    find_or_create_with(ctx, name, |queue| admit_queue(ctx, queue)).await
}

/// Whatever the budget, or a worker of several queues could not start, and so could not drain those that are full.
pub(super) async fn find_or_create_for_consumer(ctx: &Context, name: &Name) -> Result<Generation> {
    find_or_create_with(ctx, name, |_| std::future::ready(Ok(Vec::new()))).await
}

/// `admit` gives further steps for the transaction that makes the queue, or refuses that.
async fn find_or_create_with<F>(ctx: &Context, name: &Name, admit: impl Fn(Generation) -> F) -> Result<Generation>
where
    F: Future<Output = Result<Vec<Op>>>,
{
    loop {
        if let Some(queue) = find(ctx, name).await? {
            return Ok(queue);
        }
        let queue = Generation::random(&*ctx.env);
        let mut ops = vec![
            Op::Create { path: layout::queue(name), data: codec::encode(&QueueRecord { generation: queue.0 }) },
            Op::create_dir(queue.dir()),
            Op::Create { path: queue.wake(), data: Bytes::new() },
            Op::Create { path: queue.totals(), data: codec::encode(&TallyRecord::default()) },
            Op::Create { path: queue.settings(), data: Rules::default().encode() },
        ];
        ops.extend(queue.fixed_dirs().map(Op::create_dir));
        ops.extend(admit(queue).await?);
        create_top_dirs(&*ctx.store).await?;
        if ctx.store.try_commit(&ops).await? {
            tracing::info!(queue = ?name, "created the queue");
            return Ok(queue);
        }
    }
}

/// Frees the name and closes the generation to all writes, in one step. Its nodes are left, and are
/// named in the trash unless the store `takes_only_deletes`.
pub(super) async fn discard(ctx: &Context, name: &Name, queue: Generation, takes_only_deletes: bool) -> Result<()> {
    while let Some((_, version)) = read(ctx, name).await?.filter(|&(current, _)| current == queue) {
        // The generation's own node is what shows that the name has not been given to another since.
        let mut ops = vec![
            Op::Delete { path: layout::queue(name), version: Some(version) },
            Op::Delete { path: queue.wake(), version: None },
            Op::Delete { path: queue.settings(), version: None },
        ];
        ops.extend((!takes_only_deletes).then(|| Op::create_dir(queue.trash())));
        if !ctx.store.try_commit(&ops).await? && find(ctx, name).await? == Some(queue) {
            return Err(codec::unreadable(&queue.wake(), "it is missing"));
        }
    }
    Ok(())
}

/// Each queue that can be read, in the order of the names.
pub(super) async fn all(ctx: &Context) -> Result<Vec<(Name, Generation)>> {
    let mut queues = Vec::new();
    for names in names(ctx).await?.chunks(1000) {
        let paths: Vec<_> = names.iter().map(layout::queue).collect();
        for ((name, path), node) in
            names.iter().zip(&paths).zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?)
        {
            let record = node.and_then(|node| codec::or_report(codec::decode::<QueueRecord>(path, &node)));
            queues.extend(record.map(|record| (name.clone(), Generation(record.generation))));
        }
    }
    Ok(queues)
}

pub(super) async fn names(ctx: &Context) -> Result<Vec<Name>> {
    let listing = ctx.store.list(&layout::queues(), Freshness::Latest).await?;
    let mut names = codec::parse_names(&layout::queues(), &listing, Name::from_escaped);
    names.sort();
    Ok(names)
}
