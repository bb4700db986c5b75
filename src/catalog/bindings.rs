//! Which queues are bound to each topic.
//!
//! A topic's node that is deleted and created again can be back at its first version. So every change to a topic also
//! changes the directory of topics, and a publish is conditional on the directory's version.

use bytes::Bytes;

use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::schema::{Name, codec, layout};
use crate::store::{Freshness, Op, Version};

/// The most queues that one transaction publishes to, and so the most that a topic can have. This many fit in a transaction
/// on every store.
pub(crate) const MAX_BUNDLED_QUEUES: usize = 32;

#[derive(Clone, PartialEq, prost::Message)]
struct TopicRecord {
    #[prost(string, repeated, tag = "1")]
    queues: Vec<String>,
}

/// The queues that were bound to one topic when it was read.
#[derive(Clone, Default)]
pub(crate) struct Bindings {
    /// Sorted.
    pub queues: Vec<Name>,
    /// The version of the directory of topics, if that directory exists.
    version: Option<Version>,
}

impl Bindings {
    pub(crate) async fn read(ctx: &Context, topic: &Name) -> Result<Self> {
        let path = layout::topic(topic);
        let ([dir, node], []) = ctx.store.view([layout::topics(), path.clone()], [], Freshness::Latest).await?;
        let record: TopicRecord = node.map(|node| codec::decode(&path, &node)).transpose()?.unwrap_or_default();
        let name = |queue: &String| Name::new("queue name", queue).map_err(|cause| codec::unreadable(&path, cause));
        Ok(Self { queues: record.queues.iter().map(name).collect::<Result<_>>()?, version: dir.map(|dir| dir.version) })
    }

    /// A condition that holds as long as no topic has changed since these bindings were read.
    pub(crate) fn guard(&self) -> Op {
        Op::Check { path: layout::topics(), version: self.version }
    }
}

pub(crate) async fn topics(ctx: &Context) -> Result<Vec<Name>> {
    let listing = ctx.store.list(&layout::topics(), Freshness::Latest).await?;
    let mut names = codec::parse_names(&layout::topics(), &listing, Name::from_escaped);
    names.sort();
    Ok(names)
}

/// Binds or unbinds a queue. Returns whether the binding changed.
pub(crate) async fn set(ctx: &Context, topic: &Name, queue: &Name, is_bound: bool) -> Result<bool> {
    loop {
        let Bindings { mut queues, version } = Bindings::read(ctx, topic).await?;
        let (path, is_new) = (layout::topic(topic), queues.is_empty());
        match queues.binary_search(queue) {
            Ok(index) if !is_bound => drop(queues.remove(index)),
            Err(_) if is_bound && queues.len() >= MAX_BUNDLED_QUEUES => {
                return Err(Error::new(
                    ErrorKind::TooLarge,
                    format_args!("a topic has at most {MAX_BUNDLED_QUEUES} queues"),
                ));
            }
            Err(index) if is_bound => queues.insert(index, queue.clone()),
            _ => return Ok(false),
        }
        let data =
            codec::encode(&TopicRecord { queues: queues.iter().map(|queue| queue.as_str().to_owned()).collect() });
        let dir = match version {
            Some(_) => Op::Update { path: layout::topics(), data: Bytes::new(), version },
            None => Op::create_dir(layout::topics()),
        };
        let write = match (is_new, queues.is_empty()) {
            (true, _) => Op::Create { path, data },
            (_, true) => Op::Delete { path, version: None },
            _ => Op::Update { path, data, version: None },
        };
        if ctx.store.try_commit(&[dir, write]).await?.is_committed() {
            return Ok(true);
        }
    }
}

/// Warns of each topic that `queue` is bound to. A queue that is destroyed while the store takes nothing but deletions
/// cannot be unbound.
pub(crate) async fn warn_if_bound(ctx: &Context, queue: &Name) -> Result<()> {
    for topic in topics(ctx).await? {
        if codec::unless_unreadable(Bindings::read(ctx, &topic).await)?
            .is_some_and(|bound| bound.queues.contains(queue))
        {
            tracing::warn!(
                ?queue,
                ?topic,
                "the queue stays bound to this topic; unbind it once etcd's alarm is disarmed"
            );
        }
    }
    Ok(())
}

/// Unbinds a queue that is being destroyed from every topic, so that no publish to a topic creates the queue again.
pub(crate) async fn unbind_from_all(ctx: &Context, queue: &Name) -> Result<()> {
    for topic in topics(ctx).await? {
        codec::unless_unreadable(set(ctx, &topic, queue, false).await)?;
    }
    Ok(())
}
