//! Connects to a cluster: waits for its first answer, or for a probe to find out why no answer will come.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::credentials::Credentials;
use super::host::Host;
use super::session::Session;
use super::{Store, probe};
use crate::base::{Error, Result};
use crate::config::{Cluster, Config};

/// How long to wait before probing the hosts. A healthy cluster answers well within this time, and so is never probed.
const PROBE_AFTER: Duration = Duration::from_secs(1);

pub(super) async fn connect<S: Store + 'static>(
    hosts: &[Host],
    cluster: &Cluster,
    config: &Config,
    start: fn(&[Host], &Cluster, &Config, Credentials) -> S,
) -> Result<Arc<dyn Store>> {
    let credentials = Credentials::load(&config.security)?;
    let (tls, store) = (credentials.tls.clone(), start(hosts, cluster, config, credentials));
    let is_decided = |session: &Session| session.link > 0 && !session.trouble.as_ref().is_some_and(Error::is_transient);
    let mut session = store.session();
    let decided = async { session.wait_for(is_decided).await.map(|session| session.trouble.clone()) };
    let hopeless = async {
        sleep(PROBE_AFTER.min(config.connect_timeout / 2)).await;
        match probe::why_hopeless(hosts, cluster.server, tls.as_ref()).await {
            Some(cause) => cause,
            None => std::future::pending().await,
        }
    };
    let cause = tokio::select! {
        biased;
        outcome = timeout(config.connect_timeout, decided) => match outcome {
            Ok(Ok(None)) => return Ok(Arc::new(store)),
            Ok(Ok(Some(refusal))) => refusal,
            _ => {
                let waited = humantime::format_duration(config.connect_timeout);
                let trouble = store.session().borrow().trouble.clone();
                let detail = trouble.map(|cause| format!(" ({cause})")).unwrap_or_default();
                Error::unavailable(format_args!("no server was ready within {waited}{detail}"))
            }
        },
        cause = hopeless => cause,
    };
    let hosts: Vec<String> = hosts.iter().map(Host::to_string).collect();
    Err(cause.during(format_args!("cannot connect to {} at {}", cluster.server.name(), hosts.join(","))))
}
