//! The writing end of a log.

use crate::base::Result;
use crate::schema::layout::{Bucket, Log, Place};
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Node, Op, Path, Store, Version};

/// What a log's own node holds.
#[derive(Clone, PartialEq, prost::Message)]
struct Head {
    #[prost(uint64, tag = "1")]
    open_bucket: u64,
}

pub(crate) fn open_bucket(log: &Path, node: &Node) -> Result<u64> {
    let bucket = codec::decode::<Head>(log, node)?.open_bucket;
    if bucket < i64::MAX as u64 { Ok(bucket) } else { Err(codec::unreadable(log, "the number in it is out of range")) }
}

/// One writer's knowledge of a log's open bucket. If that knowledge is out of date, the condition from [`Tail::guard`]
/// fails.
#[derive(Clone, Debug)]
pub(crate) struct Tail {
    pub bucket: Bucket,
    log: Path,
    pub version: Version,
    /// A lower bound on how many nodes were ever appended to the bucket.
    pub filled: u64,
    /// Whether another writer has been seen appending to the bucket.
    pub is_shared: bool,
}

impl Tail {
    /// Reads the tail, making the log on first use. `None` means that the queue was destroyed.
    pub(crate) async fn open(store: &(dyn Store + 'static), queue: QueueId, log: Log) -> Result<Option<Self>> {
        let path = queue.log(log);
        let mut conflicts = 0;
        loop {
            match store.view([queue.wake(), path.clone()], [], Freshness::Monotonic).await?.0 {
                [None, _] => return Ok(None),
                [_, Some(head)] => {
                    let bucket = queue.bucket(Place { log, bucket: open_bucket(&path, &head)? });
                    return Ok(Some(Self { bucket, log: path, version: head.version, filled: 0, is_shared: false }));
                }
                [_, None] if conflicts > 1 => return Err(codec::unreadable(&path, "it is missing and cannot be made")),
                [_, None] => {
                    let bucket = queue.bucket(Place { log, bucket: 0 });
                    let mut create = vec![
                        Op::touch(queue.wake()),
                        Op::Create { path: path.clone(), data: codec::encode(&Head::default()) },
                        Op::create_dir(bucket.messages),
                        Op::create_dir(bucket.locks),
                    ];
                    create.extend(queue.waiting_dirs().map(Op::create_dir).into_iter().filter(|_| log == Log::Waiting));
                    conflicts += u32::from(!store.try_commit(&create).await?.is_committed());
                }
            }
        }
    }

    /// A condition that holds only while the bucket is still open.
    pub(crate) fn guard(&self) -> Op {
        Op::Check { path: self.log.clone(), version: Some(self.version) }
    }

    /// The steps that close this bucket and open the next, and the tail that results. The caller must set the new tail's
    /// version once the steps have committed.
    pub(crate) fn roll(&self) -> ([Op; 3], Self) {
        let place = Place { bucket: self.bucket.place.bucket + 1, ..self.bucket.place };
        let bucket = self.bucket.queue.bucket(place);
        let head = codec::encode(&Head { open_bucket: place.bucket });
        let ops = [
            Op::Update { path: self.log.clone(), data: head, version: Some(self.version) },
            Op::create_dir(bucket.messages.clone()),
            Op::create_dir(bucket.locks.clone()),
        ];
        (ops, Self { bucket, filled: 0, is_shared: false, ..self.clone() })
    }

    /// Records the store's count of all appends to the bucket, after a commit by this writer. A count other than the
    /// expected `self.filled` shows that the bucket has another writer.
    pub(crate) fn counted(&mut self, filled: u64) {
        self.is_shared |= filled != self.filled;
        self.filled = filled;
    }
}
