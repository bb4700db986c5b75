//! Every path under the root.
//!
//! ```text
//! queues/NAME                       the queue's generation
//! q/GENERATION/
//!     wake                          exists until the queue is destroyed; touched to rewind its consumers
//!     totals                        the counts of lanes that are gone
//!     LOG                           rN for the ready messages of priority N; holds the number of its open bucket
//!         BUCKET/LABEL.N            a message
//!     locks/LOG-BUCKET/LABEL.N      the owner that has claimed that message
//!     bodies/SHARD/UID              a payload too large to go in its message
//!     titles/SHARD/DIGEST           the id of the message that has this title
//! trash/GENERATION                  a destroyed queue whose nodes are still being removed
//! owners/OWNER                      who it is, its grace, and the queues that it claims from
//!     stamp-REVISION                since when it has been seen without its ephemeral node
//! alive/OWNER-REVISION              ephemeral
//! lanes/OWNER-N                     its last transaction, and its share of the counts
//! ```
//!
//! The names on the way to a message are short, because ZooKeeper's work grows with the length and depth of a path.

use std::fmt;

use crate::name::{Name, Priority};
use crate::store::Path;
use crate::token::{Generation, OwnerId, Token, Uid};

/// Nodes that are looked up by name are spread over this many directories, made on first use. At the default limit
/// on a queue, each is then about as large as a bucket.
const SHARDS: u128 = 256;

pub(crate) fn top_dirs() -> [Path; 6] {
    [queues(), top("q"), trash(), owners(), alive(), top("lanes")]
}

fn top(name: &str) -> Path {
    Path::root().join(name)
}

pub(crate) fn queues() -> Path {
    top("queues")
}

pub(crate) fn queue(name: &Name) -> Path {
    queues().join(&name.escaped())
}

pub(crate) fn trash() -> Path {
    top("trash")
}

pub(crate) fn owners() -> Path {
    top("owners")
}

pub(crate) fn alive() -> Path {
    top("alive")
}

impl OwnerId {
    pub(crate) fn record(self) -> Path {
        owners().join(&self.to_string())
    }

    pub(crate) fn stamp(self, revision: u64) -> Path {
        self.record().join(&format!("stamp-{revision}"))
    }

    pub(crate) fn alive(self, revision: u64) -> Path {
        alive().join(&format!("{self}-{revision}"))
    }

    /// The owner and revision in the name of an ephemeral node.
    pub(crate) fn parse_alive(name: &str) -> Option<(Self, u64)> {
        let (owner, revision) = name.split_once('-')?;
        Some((Self::parse(owner)?, revision.parse().ok()?))
    }

    pub(crate) fn lane(self, number: u32) -> Path {
        top("lanes").join(&format!("{self}-{number}"))
    }
}

/// One of a queue's sequences of messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Log {
    Ready(Priority),
}

/// A bucket of a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub log: Log,
    pub bucket: u64,
}

impl Log {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        Priority::parse(text.strip_prefix('r')?).map(Self::Ready)
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready(priority) => write!(f, "r{}", priority.level()),
        }
    }
}

impl Place {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (log, bucket) = text.split_once('-')?;
        Some(Self { log: Log::parse(log)?, bucket: parse_bucket(bucket)? })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.log, self.bucket)
    }
}

/// Only the spelling that coordq writes, and only numbers that leave room for the next.
pub(crate) fn parse_bucket(name: &str) -> Option<u64> {
    name.parse::<i64>().ok().filter(|bucket| bucket.to_string() == name)?.try_into().ok()
}

impl Generation {
    pub(crate) fn dir(self) -> Path {
        top("q").join(&self.to_string())
    }

    pub(crate) fn trash(self) -> Path {
        trash().join(&self.to_string())
    }

    pub(crate) fn wake(self) -> Path {
        self.dir().join("wake")
    }

    pub(crate) fn totals(self) -> Path {
        self.dir().join("totals")
    }

    /// The directories that a queue is made with. Like its logs, each holds directories of nodes.
    pub(crate) fn fixed_dirs(self) -> [Path; 3] {
        [self.locks(), self.dir().join("bodies"), self.dir().join("titles")]
    }

    pub(crate) fn log(self, log: Log) -> Path {
        self.dir().join(&log.to_string())
    }

    pub(crate) fn locks(self) -> Path {
        self.dir().join("locks")
    }

    pub(crate) fn bucket(self, place: Place) -> Bucket {
        Bucket {
            queue: self,
            place,
            messages: self.log(place.log).join(&place.bucket.to_string()),
            locks: self.locks().join(&place.to_string()),
        }
    }

    pub(crate) fn body(self, uid: Uid) -> Path {
        // Messages published together share a shard, so that their transaction checks one directory.
        let shard = ((uid.bits() >> 8) + (uid.bits() >> 20)) % SHARDS;
        self.dir().join(&format!("bodies/{shard:02x}/{uid}"))
    }

    pub(crate) fn title(self, title: &str) -> Path {
        let digest = Token::<25>::digest(title.as_bytes());
        self.dir().join(&format!("titles/{:02x}/{digest}", digest.bits() % SHARDS))
    }
}

/// The two directories of a bucket. A message and its lock have the same name, one in each.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub queue: Generation,
    pub place: Place,
    pub messages: Path,
    pub locks: Path,
}
