//! Logging in to ZooKeeper, who may use the nodes that are made, and what its refusals mean.

use zookeeper_client as zk;

use crate::error::{Error, ErrorKind, Result};
use crate::store::credentials::Credentials;

/// The server's log holds the creator's identities in full, and a certificate's name can be long.
const CREATOR_BYTES: usize = 300;

#[derive(Clone)]
pub(super) struct Access {
    acls: Vec<zk::Acl>,
    /// What they add to each node that is created.
    pub acl_bytes: usize,
    who: String,
    is_digest: bool,
    uses_sasl: bool,
}

impl Access {
    pub(super) fn new(credentials: &Credentials) -> Self {
        let (security, grant) = (&credentials.security, |id| zk::Acl::new(zk::Permission::ALL, id));
        let is_open = !credentials.has_identity() || security.share.iter().any(|(scheme, _)| scheme == "world");
        let others = security.share.iter().map(|(scheme, id)| zk::AuthId::new(scheme, id));
        let (acls, acl_bytes) = match is_open {
            true => (vec![grant(zk::AuthId::anyone())], 0),
            false => {
                (others.chain([zk::AuthId::authed()]).map(grant).collect(), CREATOR_BYTES + security.share_bytes())
            }
        };
        Self {
            acls,
            acl_bytes,
            who: credentials.who(),
            uses_sasl: security.uses_sasl,
            is_digest: credentials.login.is_some() && !security.uses_sasl,
        }
    }

    pub(super) fn create(&self, mode: zk::CreateMode) -> zk::CreateOptions<'_> {
        mode.with_acls(zk::Acls::new(&self.acls))
    }

    pub(super) fn translate(&self, error: zk::Error) -> Error {
        use zk::Error::{AuthFailed, BadArguments, InvalidAcl, NoAuth, QuotaExceeded, Unimplemented};
        let who = &self.who;
        let (kind, cause) = match error {
            // The server takes any digest login, and a wrong password is just another identity.
            NoAuth if self.is_digest => (
                ErrorKind::PermissionDenied,
                format!("denies {who} permission: the password is wrong, or the nodes are not shared with that user"),
            ),
            NoAuth => {
                (ErrorKind::PermissionDenied, format!("denies {who} permission: the nodes are not shared with it"))
            }
            AuthFailed if self.uses_sasl => (ErrorKind::LoginFailed, format!("refused {who}: wrong user or password")),
            AuthFailed => {
                (ErrorKind::LoginFailed, format!("does not admit {who}: it needs USER:PASSWORD@ and auth=sasl"))
            }
            InvalidAcl => (
                ErrorKind::Refused,
                format!("gave {who} no identity to own nodes, or does not know one in share=; share=anyone needs none"),
            ),
            QuotaExceeded => (ErrorKind::StoreFull, "has a quota on the root path, and it is used up".into()),
            Unimplemented | BadArguments(_) => (ErrorKind::Refused, format!("refused the request: {error}")),
            _ => return Error::unavailable(format_args!("ZooKeeper: {error}")),
        };
        Error::new(kind, format_args!("ZooKeeper {cause}"))
    }

    pub(super) async fn connect(
        &self,
        connector: zk::Connector,
        address: &str,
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
            let client = match &credentials.tls {
                None => connector.connect(address).await?,
                Some(tls) => {
                    let mut options = zk::TlsOptions::new().with_pem_ca(&tls.ca)?;
                    if let Some((cert, key)) = &tls.identity {
                        options = options.with_pem_identity(cert, &key.0)?;
                    }
                    connector.with_tls(options).secure_connect(address).await?
                }
            };
            // So that a wrong login shows now, and not at the first use.
            if credentials.has_identity() && matches!(client.get_data("/").await, Err(zk::Error::NoAuth)) {
                return Err(zk::Error::NoAuth);
            }
            Ok(client)
        };
        connect.await.map_err(|error| self.translate(error))
    }
}
