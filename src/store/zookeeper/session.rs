//! Keeps a ZooKeeper session. The client library fails over within a session; this replaces one that has expired.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use zookeeper_client as zk;

use super::access::Access;
use super::route::Route;
use crate::error::Error;
use crate::store::Host;
use crate::store::credentials::Credentials;
use crate::store::keeper::{GOODBYE_TIMEOUT, Reporter, pause_after};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn keep(
    hosts: Vec<Host>,
    root: String,
    access: Arc<Access>,
    mut credentials: Credentials,
    session_timeout: Duration,
    reporter: Reporter<zk::Client>,
) {
    // Kept out here for the goodbye.
    let mut route = None;
    let sessions = async {
        loop {
            let connector = zk::Client::connector().with_session_timeout(session_timeout).with_fail_eagerly();
            let connected = match Route::find(&hosts, &root, credentials.tls.as_ref()).await {
                Ok(found) => access.connect(connector, route.insert(found), &credentials).await,
                Err(error) => Err(error),
            };
            let cause = match connected {
                Ok(client) => serve(&client, &access, &reporter).await,
                Err(error) => error,
            };
            let pause = pause_after(&cause, RETRY_PAUSE);
            reporter.disconnected(cause);
            sleep(pause).await;
            credentials.reload();
        }
    };
    reporter.stop.run_until_cancelled(sessions).await;
    if let Some(client) = reporter.withdraw() {
        // Dropping the last handle closes the session in the background.
        let mut state = client.state_watcher();
        drop(client);
        let _ = timeout(GOODBYE_TIMEOUT, async { while !state.changed().await.is_terminated() {} }).await;
    }
}

/// Proves the session alive again and again, and returns why it ended.
async fn serve(client: &zk::Client, access: &Access, reporter: &Reporter<zk::Client>) -> Error {
    let granted = client.session_timeout();
    // A follower reports a session to the leader every half tick, and a timeout is at least two ticks. So the leader
    // may have last heard of us this long before a `sync`.
    let relay_lag = granted / 4;
    reporter.session.send_modify(|session| session.begin(granted));
    let mut state = client.state_watcher();
    let mut is_lent = false;
    while !state.state().is_terminated() {
        // A follower that is cut off still answers reads and pings, but not `sync`. It also brings this member up to
        // date before anything is read from it.
        let sent = Instant::now();
        let mut lost = None;
        match client.sync("/").await {
            Ok(()) => {
                reporter.session.send_modify(|session| session.alive_until = Some(sent + granted - relay_lag));
                if !std::mem::replace(&mut is_lent, true) {
                    reporter.connected(client.clone());
                }
                // The answer may have waited through a reconnect, which is no further break.
                if state.state() != zk::SessionState::SyncConnected
                    || timeout(granted / 8, state.changed()).await.is_ok()
                {
                    lost = Some(Error::unavailable("ZooKeeper: the connection broke"));
                }
            }
            Err(error) => match access.translate(error) {
                cause if cause.is_transient() => lost = Some(cause),
                refusal => return refusal,
            },
        }
        if let Some(cause) = lost {
            is_lent = false;
            reporter.disconnected(cause);
            sleep(RETRY_PAUSE / 10).await;
        }
    }
    tracing::warn!("the ZooKeeper session has ended; starting a new one");
    access.translate(zk::Error::SessionExpired)
}
