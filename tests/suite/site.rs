//! The setting of a test: a fresh root on one of the stores, clients that the test can break, and common helpers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::common::proxy::{Mode, Proxy};
use super::common::{Counts, fresh_root, hosts, soon};
use super::faulty::Faulty;
use crate::base::MutexExt;
use crate::base::env::Env;
use crate::config::Config;
use crate::context::Context;
use crate::schema::layout;
use crate::store::memory::{Memory, MemoryServer};
use crate::store::{self, Freshness, Path, Store};
use crate::{Client, Delivery, Error, ErrorKind, Queue, Raw, StreamExt, Subscription};

/// The messages in a bucket. The number is small so that every test crosses bucket boundaries.
pub const BUCKET_SIZE: u64 = 16;
/// The URL option that keeps a client from losing its session by accident, even on a machine that is very busy.
const LONG_SESSION: &str = "session_timeout=30s";

/// The store that a test runs on.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Memory,
    #[cfg_attr(not(feature = "zookeeper"), allow(dead_code))]
    ZooKeeper,
    #[cfg_attr(not(feature = "etcd"), allow(dead_code))]
    Etcd,
}

/// A root that belongs to one test. It makes the test's clients, and lets the test look at the stored tree.
pub struct Site {
    pub kind: Kind,
    pub root: String,
    pub bucket_size: u64,
    /// The test's own connection, for reading and changing nodes directly.
    pub store: Arc<dyn Store>,
}

/// A client whose writes a test can disturb through `faults`, and whose connection the test can cut and heal.
pub struct Rig {
    pub client: Client,
    pub faults: Arc<Faulty>,
    link: Link,
}

/// The means by which a [`Rig`] is cut off from its store.
enum Link {
    /// A connection to the memory store, and the timer that expires its session while it is cut off.
    Memory(Arc<Memory>, Mutex<Option<AbortOnDropHandle<()>>>),
    /// A proxy in front of each server.
    Proxies(Vec<Proxy>),
}

impl Kind {
    pub fn scheme(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::ZooKeeper => "zk",
            Self::Etcd => "etcd",
        }
    }

    fn url(self, via: Option<&[Proxy]>, root: &str, options: &str) -> String {
        let hosts = match via {
            _ if self == Self::Memory => Vec::new(),
            Some(proxies) => proxies.iter().map(|proxy| proxy.address.clone()).collect(),
            None => hosts(self.scheme()),
        };
        format!("{}://{}/{root}?{LONG_SESSION}&{options}", self.scheme(), hosts.join(","))
    }
}

impl Site {
    pub async fn new(kind: Kind) -> Self {
        let root = fresh_root();
        let store = store::open(&Config::parse(&kind.url(None, &root, "")).unwrap()).await.unwrap();
        Self { kind, root, bucket_size: BUCKET_SIZE, store }
    }

    /// A site with a fresh root on the same kind of store.
    pub async fn another(&self) -> Self {
        Self::new(self.kind).await
    }

    pub async fn client(&self) -> Client {
        self.client_on(self.session().await, "")
    }

    /// A new connection to the root.
    pub async fn session(&self) -> Arc<dyn Store> {
        store::open(&Config::parse(&self.kind.url(None, &self.root, "")).unwrap()).await.unwrap()
    }

    /// A client that uses the connection `session`. `options` is a URL's query string.
    pub fn client_on(&self, session: Arc<dyn Store>, options: &str) -> Client {
        self.start(session, Config::parse(&self.kind.url(None, &self.root, options)).unwrap())
    }

    /// A client whose wall clock is ahead of the true time by `error`.
    pub async fn client_ahead_by(&self, error: Duration) -> Client {
        struct Ahead(Arc<dyn Env>, Duration);
        impl Env for Ahead {
            fn now(&self) -> std::time::SystemTime {
                self.0.now() + self.1
            }

            fn random(&self) -> u64 {
                self.0.random()
            }
        }
        let config = Config::parse(&self.kind.url(None, &self.root, "")).unwrap();
        let ctx = Context::new(store::open(&config).await.unwrap(), config, String::new());
        Client::start(Context { env: Arc::new(Ahead(ctx.env.clone(), error)), ..ctx })
    }

    /// A key that is outside the root, and that no other test uses.
    pub fn outside(&self, name: &str) -> String {
        format!("/{}-keys/{name}", self.root)
    }

    /// The queue `q` through a new client.
    pub async fn queue(&self) -> Queue<Raw> {
        self.client().await.raw_queue("q").unwrap()
    }

    /// A new client that the test can break. `options` is a URL's query string.
    pub async fn rig(&self, options: &str) -> Rig {
        let mut proxies = Vec::new();
        for host in if self.kind == Kind::Memory { Vec::new() } else { hosts(self.kind.scheme()) } {
            proxies.push(Proxy::to(host).await);
        }
        let config = Config::parse(&self.kind.url(Some(&proxies), &self.root, options)).unwrap();
        let (store, link): (Arc<dyn Store>, _) = if self.kind == Kind::Memory {
            let memory = Arc::new(Memory::connect(MemoryServer::named(Some(&format!("/{}", self.root))), &config));
            (memory.clone(), Link::Memory(memory, Mutex::default()))
        } else {
            (store::open(&config).await.unwrap(), Link::Proxies(proxies))
        };
        let faults = Arc::new(Faulty::new(store));
        Rig { client: self.start(faults.clone(), config), faults, link }
    }

    fn start(&self, store: Arc<dyn Store>, config: Config) -> Client {
        let ctx = Context {
            bucket_size: self.bucket_size,
            quarantine: Arc::default(),
            ..Context::new(store, config, "tester".into())
        };
        Client::start(ctx)
    }

    pub async fn children(&self, dir: &Path) -> Vec<Path> {
        let listing = self.store.list(dir, Freshness::Latest).await.unwrap();
        listing.iter().map(|child| dir.join(&child.name)).collect()
    }

    pub async fn tree(&self) -> Vec<Path> {
        tree(&*self.store).await
    }

    /// The paths that are `depth` names long and pass through a directory called `dir`.
    pub async fn nodes(&self, dir: &str, depth: usize) -> Vec<Path> {
        let is_wanted =
            |path: &Path| path.as_str().contains(&format!("/{dir}/")) && path.as_str().matches('/').count() == depth;
        self.tree().await.into_iter().filter(is_wanted).collect()
    }

    pub async fn locks(&self) -> Vec<Path> {
        self.nodes("locks", 5).await
    }

    /// The number of owners that have an ephemeral node.
    pub async fn alive(&self) -> usize {
        self.children(&layout::alive()).await.len()
    }

    /// Asserts that only the root's own nodes are left. Call it once every queue is destroyed and every client is closed.
    pub async fn assert_has_no_queue(&self) {
        let of_root = [&layout::top_dirs()[..], &layout::common_dirs(), &[layout::budget()]].concat();
        let tree = self.tree().await;
        assert!(tree.iter().all(|path| of_root.contains(path)), "{tree:#?}");
    }

    /// Asserts that no node has leaked. Call it once every message is gone and every client is closed.
    pub async fn assert_tidy(&self) {
        let tree = self.tree().await;
        assert_eq!(leftovers(&tree), [] as [&Path; 0], "in {tree:#?}");
    }
}

/// Every path under the root.
pub async fn tree(store: &(dyn Store + 'static)) -> Vec<Path> {
    let (mut paths, mut visited) = (vec![Path::root()], 0);
    while visited < paths.len() {
        let dirs = paths[visited..paths.len().min(visited + 100)].to_vec();
        let listings = store.snapshot(&[], &dirs, Freshness::Latest).await.unwrap().dirs;
        paths.extend(
            dirs.iter().zip(&listings).flat_map(|(dir, names)| names.iter().map(|child| dir.join(&child.name))),
        );
        visited += dirs.len();
    }
    paths.split_off(1)
}

/// The paths in `tree` that empty queues do not need. An empty queue keeps its directories, and one bucket in each log.
pub fn leftovers(tree: &[Path]) -> Vec<&Path> {
    let mut logs = std::collections::HashSet::new();
    let mut is_fine = |path: &'_ Path| match path.as_str().split('/').skip(1).collect::<Vec<_>>()[..] {
        [_] | ["queues", _] | ["q", _] | ["q", _, _] => true,
        ["q", _, "bodies" | "digests" | "moved" | "lines" | "pins", shard] => shard.len() == 2,
        ["q", queue, "locks", bucket] => logs.insert(format!("{queue} locks {}", bucket.split('-').next().unwrap())),
        // These are the allowance, the directory of registrations, and tombstones, which have a bound of their own.
        ["q", _, "totals", _] => true,
        ["q", _, "running" | "ends" | "cron" | "indexed" | "open" | "lookouts", _] => false,
        ["q", queue, log, _] => logs.insert(format!("{queue} {log}")),
        _ => false,
    };
    tree.iter().filter(|path| !is_fine(path)).collect()
}

impl Rig {
    pub fn queue(&self) -> Queue<Raw> {
        self.client.raw_queue("q").unwrap()
    }

    /// Cuts the client off from the store. Its session expires unless [`Self::heal`] is called within the session timeout.
    pub fn cut(&self) {
        match &self.link {
            Link::Proxies(proxies) => proxies.iter().for_each(|proxy| proxy.set(Mode::Cut)),
            Link::Memory(memory, timer) => {
                memory.disconnect(Error::unavailable("cut off"));
                let (memory, timeout) = (memory.clone(), memory.session().borrow().timeout);
                let expire = tokio::spawn(async move {
                    tokio::time::sleep(timeout).await;
                    memory.expire();
                });
                *timer.locked() = Some(AbortOnDropHandle::new(expire));
            }
        }
    }

    pub fn heal(&self) {
        match &self.link {
            Link::Proxies(proxies) => proxies.iter().for_each(|proxy| proxy.set(Mode::Open)),
            Link::Memory(memory, timer) => {
                *timer.locked() = None;
                memory.reconnect();
            }
        }
    }

    #[cfg(all(feature = "zookeeper", feature = "etcd"))]
    pub fn proxies(&self) -> &[Proxy] {
        match &self.link {
            Link::Proxies(proxies) => proxies,
            Link::Memory(..) => &[],
        }
    }
}

pub async fn publish_numbers(queue: &Queue<Raw>, numbers: std::ops::Range<usize>) {
    for outcome in queue.publish_all(numbers.map(|number| number.to_string())).await {
        outcome.unwrap();
    }
}

pub fn text(payload: &[u8]) -> String {
    String::from_utf8(payload.to_vec()).unwrap()
}

pub fn number(payload: &[u8]) -> usize {
    text(payload).parse().unwrap()
}

pub async fn next(subscription: &mut Subscription<Raw>) -> Delivery<Raw> {
    soon(subscription.next()).await.unwrap().unwrap()
}

/// Acks messages until the queue is empty, and returns their payloads in the order of delivery.
pub async fn drain(queue: &Queue<Raw>) -> Vec<String> {
    let (mut subscription, mut payloads) = (queue.subscribe().until_empty().await.unwrap(), Vec::new());
    while let Some(delivery) = soon(subscription.next()).await.transpose().unwrap() {
        payloads.push(text(delivery.payload()));
        drop(delivery.ack());
    }
    payloads
}

pub async fn info<T>(queue: &Queue<T>, id: crate::MessageId) -> crate::MessageInfo {
    queue.get(id).await.unwrap().unwrap()
}

impl Counts {
    pub async fn of<T>(queue: &Queue<T>) -> Self {
        let stats = queue.stats().await.unwrap();
        Self { ready: stats.ready, running: stats.running, completed: stats.completed }
    }
}

/// Asserts that `error` is of the given kind, and that its message contains `words`.
#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &str) {
    assert_eq!(error.kind(), kind, "expected {words:?}, and got {error:?}");
    assert!(error.to_string().contains(words), "expected {words:?}, and got {error:?}");
}

/// Closes the queue's client.
pub async fn close<T>(queue: &Queue<T>) {
    queue.client.close().await.unwrap();
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
