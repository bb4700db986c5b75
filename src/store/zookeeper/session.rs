//! The background task that keeps a ZooKeeper session alive. The client library fails over within a session, and this task
//! replaces a session that has expired.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use zookeeper_client as zk;

use super::access::Access;
use super::multi::write_nothing;
use super::reach::unconfined;
use super::route::ServerAddresses;
use crate::base::Error;
use crate::store::credentials::Credentials;
use crate::store::host::Host;
use crate::store::session::QuorumProofGuard;
use crate::store::shared_connection::{GOODBYE_TIMEOUT, Reporter, pause_after};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How many clones of the [`QuorumProofGuard`] exist when no caller holds one: the store's and the prover's.
const OWN_HOLDERS: usize = 2;

/// The task that opens sessions, and regularly proves that the current session is alive.
pub(super) struct Prover {
    pub access: Arc<Access>,
    pub quorum_proofs: QuorumProofGuard,
    pub reporter: Reporter<zk::Client>,
}

impl Prover {
    pub(super) async fn keep(self, hosts: Vec<Host>, root: String, mut credentials: Credentials, asked: Duration) {
        let Self { access, reporter, .. } = &self;
        // Declared outside the loop, so that any tunnels are still open while the last session is closed.
        let mut route = None;
        let sessions = async {
            loop {
                let connector = zk::Client::connector().with_session_timeout(asked).with_fail_eagerly();
                let connected = match ServerAddresses::find(&hosts, &root, credentials.tls.as_ref()).await {
                    Ok(found) => access.connect(connector, route.insert(found), &credentials).await,
                    Err(error) => Err(error),
                };
                let cause = match connected {
                    Ok(client) => tokio::select! {
                        biased;
                        () = reporter.replace.notified() => None,
                        cause = self.serve(&client) => Some(cause),
                    },
                    Err(error) => Some(error),
                };
                let Some(cause) = cause else {
                    self.say_goodbye().await;
                    continue;
                };
                let pause = pause_after(&cause, RETRY_PAUSE);
                reporter.disconnected(cause);
                sleep(pause).await;
                credentials.reload();
            }
        };
        reporter.stop.run_until_cancelled(sessions).await;
        self.say_goodbye().await;
    }

    async fn say_goodbye(&self) {
        if let Some(client) = self.reporter.withdraw() {
            // Dropping the last handle closes the session in the background.
            let mut state = client.state_watcher();
            drop(client);
            let _ = timeout(GOODBYE_TIMEOUT, async { while !state.changed().await.is_terminated() {} }).await;
        }
    }

    /// Proves the session alive at regular intervals until it ends, and returns why it ended.
    async fn serve(&self, client: &zk::Client) -> Error {
        let (Self { access, reporter, .. }, granted) = (self, client.session_timeout());
        reporter.session.send_modify(|session| session.begin(granted));
        let mut state = client.state_watcher();
        let (mut is_shared, mut hops) = (false, MOST_HOPS);
        while !state.state().is_terminated() {
            let sent = Instant::now();
            let mut lost = None;
            let count_hops = async { if is_shared { hops } else { hops_to_leader(client).await } };
            let proof;
            (proof, hops) = tokio::join!(self.prove(client), count_hops);
            match proof {
                Ok(()) => {
                    // Each server on the way to the leader passes on its sessions' activity every half tick, and a timeout
                    // is at least two ticks. So for each hop, the leader may have last heard of this session a quarter of
                    // the timeout before the proof.
                    let relay_lag = granted / 4 * hops;
                    reporter.session.send_modify(|session| session.alive_until = Some(sent + granted - relay_lag));
                    if !std::mem::replace(&mut is_shared, true) {
                        reporter.connected(client.clone());
                    }
                    // The proof may have waited through a reconnect. Reading the state first keeps that reconnect from
                    // counting as another break.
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
                is_shared = false;
                reporter.disconnected(cause);
                sleep(RETRY_PAUSE / 10).await;
            }
        }
        tracing::warn!("the ZooKeeper session has ended; starting a new one");
        access.translate(zk::Error::SessionExpired)
    }

    /// Sends one proof of life. A follower that is cut off still answers reads and pings, but not `sync`. A leader that is
    /// cut off answers `sync` too, but cannot commit a write. Either request also brings this member up to date before
    /// anything is read from it.
    async fn prove(&self, client: &zk::Client) -> Result<(), zk::Error> {
        if self.quorum_proofs.holders() > OWN_HOLDERS { write_nothing(client).await } else { client.sync("/").await }
    }
}

/// The most hops between a client's server and the leader. An observer can reach the leader through a follower.
const MOST_HOPS: u32 = 2;

/// How many hops may lie between this client's server and the leader. A client is not told which member it has reached, so
/// if the ensemble has any observer, the client assumes that it is connected to an observer.
async fn hops_to_leader(client: &zk::Client) -> u32 {
    match unconfined(client.clone()).get_data("/zookeeper/config").await {
        Ok((members, _)) if !String::from_utf8_lossy(&members).contains(":observer") => 1,
        _ => MOST_HOPS,
    }
}
