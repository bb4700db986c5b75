//! The client: connecting, checking the store's health, and closing.

use std::fmt;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::Instant;

use crate::base::Result;
use crate::catalog::queues;
use crate::config::{Config, Secret};
use crate::context::{Context, Propagator};
use crate::engine::Engine;
use crate::publish::{Bundler, Fanout, Publisher};
use crate::schema::{Name, layout};
use crate::store::{self, Freshness, Space};

/// A connection to a store, with one session however many queues and workers use it. Cheap to clone.
///
/// The client fails over between the URL's hosts and replaces an expired session by itself. Call [`close`](Self::close)
/// before the program exits. Dropping the last handle also closes the client, but in the background.
#[derive(Clone)]
pub struct Client {
    pub(crate) engine: Arc<Engine>,
    pub(super) publisher: Publisher,
    pub(super) bundler: Arc<Bundler>,
    pub(super) fanout: Arc<Fanout>,
    pub(super) deletions: Arc<super::key_guards::DeletionGate>,
}

/// A builder for a connection: add options, then await it. Dropping the future gives up and leaves nothing behind.
#[must_use = "nothing happens until this is awaited"]
#[derive(Debug)]
pub struct Connect {
    pub(super) config: Result<Config>,
    name: Option<Result<Name>>,
    propagator: Option<Arc<dyn Propagator>>,
}

/// What [`Client::health`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// How long a read through the cluster's leader took.
    pub round_trip: Duration,
    /// The session timeout that the server granted, which may differ from the one in the URL.
    pub session_timeout: Duration,
}

impl Client {
    /// Connects to the store at `url`, such as `zk://h1:2181,h2:2181/app`, `etcd://h1:2379` or `memory://`.
    /// Nothing is written until something is published or consumed.
    ///
    /// # Errors
    /// `InvalidUrl` or `Unsupported` at once; `Unavailable`, `WrongServer`, `Tls`, `LoginFailed` or `PermissionDenied`
    /// within the connect timeout.
    pub fn connect(url: impl AsRef<str>) -> Connect {
        Connect { config: Config::parse(url.as_ref()), name: None, propagator: None }
    }

    pub(crate) fn start(ctx: Context) -> Self {
        let (engine, bundler) = (Engine::start(ctx), Arc::<Bundler>::default());
        Self {
            publisher: Publisher::start(&engine),
            fanout: Arc::new(Fanout::new(engine.clone(), bundler.clone())),
            bundler,
            deletions: Arc::default(),
            engine,
        }
    }

    /// The names of all queues, sorted. Dropping the future has no effect.
    pub async fn queue_names(&self) -> Result<Vec<String>> {
        let ctx = self.context()?;
        let names = ctx.retry_transient(|| queues::names(ctx)).await?;
        Ok(names.iter().map(|name| name.as_str().to_owned()).collect())
    }

    /// Checks that the store answers and has a leader. The check writes nothing and is not retried, so during an outage it
    /// returns the cause at once. Dropping the future has no effect.
    pub async fn health(&self) -> Result<Health> {
        let (store, sent) = (&self.context()?.store, Instant::now());
        store.read(&layout::queues(), Freshness::Latest).await?;
        Ok(Health { round_trip: sent.elapsed(), session_timeout: store.session().borrow().timeout })
    }

    /// How full the store is, or `None` if the store does not report that. Only etcd does. Dropping the future has no
    /// effect.
    pub async fn space(&self) -> Result<Option<Space>> {
        let ctx = self.context()?;
        ctx.retry_transient(|| ctx.store.space(Freshness::Monotonic)).await
    }

    /// Closes this client and all its clones. Publishes and settles under way are finished, subscriptions and workers end,
    /// unsettled deliveries are released, and the client's own nodes are removed. If the future is dropped, closing
    /// continues in the background.
    ///
    /// # Errors
    /// `Unavailable` if the store is unreachable for 3 s, or if closing takes longer than the request timeout. The client is
    /// still closed, and other clients recover its messages as they would after a crash.
    pub async fn close(&self) -> Result<()> {
        self.engine.close().await
    }

    pub(super) fn context(&self) -> Result<&Context> {
        self.engine.ensure_open().map(|()| &*self.engine.ctx)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("location", &self.engine.ctx.config.location).finish_non_exhaustive()
    }
}

impl Connect {
    /// Names this client, so that operators can see who is running a message.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(Name::new("worker name", name));
        self
    }

    /// Uses `propagator` to carry trace context from each publish to the message's handler.
    pub fn propagate(mut self, propagator: impl Propagator) -> Self {
        self.propagator = Some(Arc::new(propagator));
        self
    }

    /// Logs in as this user, in place of any login in the URL or the environment.
    pub fn login(mut self, user: &str, password: &str) -> Self {
        if let Ok(Config { security, .. }) = &mut self.config {
            (security.user, security.password) = (Some(user.to_owned()), Some(Secret(password.to_owned())));
        }
        self
    }
}

impl IntoFuture for Connect {
    type Output = Result<Client>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let config = self.config?;
            let name = self.name.transpose()?.map(|name| name.as_str().to_owned()).unwrap_or_default();
            Ok(Client::start(Context {
                propagator: self.propagator,
                ..Context::new(store::open(&config).await?, config, name)
            }))
        })
    }
}
