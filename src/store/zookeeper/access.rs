//! Logging in to ZooKeeper, the ACLs of new nodes, and the translation of ZooKeeper's errors.

use std::sync::OnceLock;

use futures::future::join_all;
use zookeeper_client as zk;

use super::route::ServerAddresses;
use super::sasl::refuses_digest_md5;
use crate::base::{Error, ErrorKind, Result};
use crate::store::credentials::Credentials;
use crate::store::host::Host;
use crate::store::probe::DirectHost;

/// The bytes to allow for the creator's identities in each new node's ACL. The server's transaction log holds those
/// identities in full, and a certificate's name can be long.
const CREATOR_BYTES: usize = 300;
/// The client library has no name for this error.
pub(super) const EPHEMERAL_ON_LOCAL_SESSION: zk::Error = zk::Error::UnexpectedErrorCode(-120);

/// How this client logs in, and which ACL it gives to the nodes that it creates.
pub(super) struct Access {
    /// The ACL that the URL asks for.
    asked: Vec<zk::Acl>,
    /// The same ACL with the entries of the root's ACL added, once those are known.
    inherited: OnceLock<Vec<zk::Acl>>,
    is_open: bool,
    who: String,
    wrong_login: String,
    is_digest: bool,
    uses_sasl: bool,
}

impl Access {
    pub(super) fn new(credentials: &Credentials) -> Self {
        let (security, grant) = (&credentials.security, |id| zk::Acl::new(zk::Permission::ALL, id));
        let is_open = !credentials.has_identity() || security.share.iter().any(|(scheme, _)| scheme == "world");
        let others = security.share.iter().map(|(scheme, id)| zk::AuthId::new(scheme, id));
        Self {
            asked: if is_open {
                vec![grant(zk::AuthId::anyone())]
            } else {
                others.chain([zk::AuthId::authed()]).map(grant).collect()
            },
            inherited: OnceLock::new(),
            is_open,
            who: credentials.who(),
            wrong_login: credentials.wrong_login(),
            is_digest: credentials.login.is_some() && !security.uses_sasl,
            uses_sasl: security.uses_sasl,
        }
    }

    /// Reads the root's ACL, so that everyone whom it names gets the same rights to each new node. A client that leaves out
    /// `share` then does not shut the other clients out of the queue. The read also reveals a wrong login.
    pub(super) async fn inherit(&self, client: &zk::Client) -> Result<(), zk::Error> {
        if self.is_open {
            return Ok(());
        }
        let root = match client.get_acl("/").await {
            Err(zk::Error::NoNode) => return Ok(()),
            root => root?.0,
        };
        // The server masks a digest's hash as `x` for a client that may not administer the node.
        let is_usable =
            |acl: &zk::Acl| acl.scheme() != "world" && !acl.id().ends_with(":x") && !self.asked.contains(acl);
        self.inherited.get_or_init(|| root.into_iter().filter(is_usable).chain(self.asked.clone()).collect());
        Ok(())
    }

    fn acls(&self) -> &[zk::Acl] {
        self.inherited.get().unwrap_or(&self.asked)
    }

    /// The bytes that the ACL adds to each node that is created.
    pub(super) fn acl_bytes(&self) -> usize {
        let named = || self.acls().iter().map(|acl| 12 + acl.scheme().len() + acl.id().len()).sum::<usize>();
        if self.is_open { 0 } else { CREATOR_BYTES + named() }
    }

    pub(super) fn create(&self, mode: zk::CreateMode) -> zk::CreateOptions<'_> {
        mode.with_acls(zk::Acls::new(self.acls()))
    }

    pub(super) fn translate(&self, error: zk::Error) -> Error {
        use zk::Error::{AuthFailed, BadArguments, InvalidAcl, NoAuth, QuotaExceeded, Unimplemented};
        let who = &self.who;
        let (kind, cause) = match &error {
            // The server accepts any digest login. A wrong password only gives the client a different identity.
            NoAuth if self.is_digest => (
                ErrorKind::PermissionDenied,
                format!("denies {who} permission: the password is wrong, or the nodes are not shared with that user"),
            ),
            NoAuth => {
                (ErrorKind::PermissionDenied, format!("denies {who} permission: the nodes are not shared with it"))
            }
            AuthFailed if self.uses_sasl => (ErrorKind::LoginFailed, format!("refused {who}: {}", self.wrong_login)),
            AuthFailed => {
                (ErrorKind::LoginFailed, format!("does not admit {who}: it needs USER:PASSWORD@ and auth=sasl"))
            }
            InvalidAcl => (
                ErrorKind::Refused,
                format!(
                    "did not authenticate {who}, or refused an identity in share=; check that the servers have SASL enabled or ask for client certificates"
                ),
            ),
            _ if error == EPHEMERAL_ON_LOCAL_SESSION => (
                ErrorKind::Refused,
                "gives local sessions, which may not make the ephemeral nodes that coordq needs; set \
                 localSessionsUpgradingEnabled=true on the servers"
                    .into(),
            ),
            QuotaExceeded => (ErrorKind::StoreFull, "has a quota on the root path, and it is used up".into()),
            Unimplemented | BadArguments(_) => (ErrorKind::Refused, format!("refused the request: {error}")),
            _ => return Error::unavailable(format_args!("ZooKeeper: {error}")).caused_by(error),
        };
        Error::new(kind, format_args!("ZooKeeper {cause}")).caused_by(error)
    }

    pub(super) async fn connect(
        &self,
        connector: zk::Connector,
        route: &ServerAddresses,
        credentials: &Credentials,
    ) -> Result<zk::Client> {
        let connect = async {
            let connector = match credentials.login.clone() {
                Some(login) if self.is_digest => {
                    connector.with_auth("digest", format!("{}:{}", login.user, login.password.0).as_bytes())
                }
                Some(login) => connector.with_sasl(zk::SaslOptions::digest_md5(login.user, login.password.0)),
                None => connector,
            };
            let client = route.connect(connector).await?;
            self.inherit(&client).await?;
            Ok(client)
        };
        match connect.await {
            Err(zk::Error::AuthFailed) if self.uses_sasl => {
                Err(self.why_sasl_failed(&route.members, credentials).await)
            }
            outcome => outcome.map_err(|error| self.translate(error)),
        }
    }

    /// Explains a failed SASL login. All hosts are probed, since the client library does not say which of them refused.
    async fn why_sasl_failed(&self, hosts: &[Host], credentials: &Credentials) -> Error {
        let ask = async |host: &Host| {
            refuses_digest_md5(&DirectHost { host: host.clone(), tls: credentials.tls.clone() }).await
        };
        if !join_all(hosts.iter().map(ask)).await.contains(&true) {
            return self.translate(zk::Error::AuthFailed);
        }
        let cause = "ZooKeeper refuses SASL with DIGEST-MD5 whatever the password, as 3.9 does in its default FIPS mode; \
                     start the servers with -Dzookeeper.fips-mode=false, or use a client certificate";
        Error::new(ErrorKind::Refused, cause).caused_by(zk::Error::AuthFailed)
    }
}
