//! The login and the certificates that a URL points to, read from files and the environment.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::base::{Error, ErrorKind, Result};
use crate::config::{Secret, Security};

#[derive(Clone)]
pub(super) struct Credentials {
    pub security: Security,
    pub login: Option<Login>,
    pub tls: Option<Tls>,
}

#[derive(Clone)]
pub(super) struct Login {
    pub user: String,
    pub password: Secret,
    /// Whether the password was read from a file, and so can change while the client runs.
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub is_from_file: bool,
    /// Where the password came from, worded as the end of an error message.
    source: &'static str,
}

/// The TLS settings. The certificates and the key are kept as PEM, which is what both client libraries take.
#[derive(Clone)]
pub(super) struct Tls {
    pub ca: String,
    /// The certificate chain and its key.
    pub identity: Option<(String, Secret)>,
    pub config: Arc<ClientConfig>,
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidUrl, cause)
}

impl Credentials {
    pub(super) fn load(security: &Security) -> Result<Self> {
        let (login, tls) = (login(security)?, security.uses_tls().then(|| tls(security)).transpose()?);
        let credentials = Self { security: security.clone(), login, tls };
        if security.uses_sasl && credentials.login.is_none() {
            return Err(invalid("auth=sasl needs a user and a password"));
        }
        if !credentials.has_identity() && security.share.iter().any(|(scheme, _)| scheme != "world") {
            return Err(invalid("share needs a login or a client certificate; without one, nodes are open to anyone"));
        }
        Ok(credentials)
    }

    /// Reads the files again before a new connection or login, since they may have been rotated. If that fails, as when a
    /// file is only half written, the old credentials are kept.
    pub(super) fn reload(&mut self) {
        match Self::load(&self.security) {
            Ok(fresh) => *self = fresh,
            Err(error) => {
                tracing::warn!(%error, "cannot read the credentials again; using those that were read before")
            }
        }
    }

    pub(super) fn has_identity(&self) -> bool {
        self.login.is_some() || self.security.cert.is_some()
    }

    pub(super) fn wrong_login(&self) -> String {
        format!("wrong user or password{}", self.login.as_ref().map_or("", |login| login.source))
    }

    /// Describes this client's identity, for error messages.
    pub(super) fn who(&self) -> String {
        match &self.login {
            Some(login) => format!("the user {:?}", login.user),
            None if self.has_identity() => "this client certificate".into(),
            None => "a client with no login".into(),
        }
    }
}

fn variable(name: &str) -> Result<Option<String>> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(|value| value.into_string().map_err(|_| invalid(format_args!("{name} is not UTF-8")))).transpose()
}

fn read(what: &str, path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| invalid(format_args!("cannot read {what} {path:?}, which must be UTF-8: {cause}")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn login(security: &Security) -> Result<Option<Login>> {
    let in_file = |path: &Path| {
        let password = read("the password file", path)?.lines().find(|line| !line.is_empty()).map(str::to_owned);
        password.map(Secret).ok_or_else(|| invalid(format_args!("the password file {path:?} is empty")))
    };
    let (password, is_from_file, source) = match (&security.password, &security.password_file) {
        (Some(password), _) => (Some(password.clone()), false, ""),
        (None, Some(path)) => (Some(in_file(path)?), true, " (from password_file)"),
        (None, None) => match (variable("COORDQ_PASSWORD")?, variable("COORDQ_PASSWORD_FILE")?) {
            (Some(password), _) => (Some(Secret(password)), false, " (from COORDQ_PASSWORD)"),
            (None, path) => {
                (path.map(|path| in_file(path.as_ref())).transpose()?, true, " (from COORDQ_PASSWORD_FILE)")
            }
        },
    };
    match (security.user.clone().or(variable("COORDQ_USER")?), password) {
        (Some(user), Some(password)) => Ok(Some(Login { user, password, is_from_file, source })),
        (None, None) => Ok(None),
        (None, Some(_)) => Err(invalid("there is a password but no user: put USER@ in the URL, or set COORDQ_USER")),
        (Some(_), None) => Err(invalid(
            "there is a user but no password: put it in the URL or in password_file, or set COORDQ_PASSWORD",
        )),
    }
}

fn tls(security: &Security) -> Result<Tls> {
    let ca_path: PathBuf = (security
        .ca
        .clone()
        .or(variable("SSL_CERT_FILE")?.map(PathBuf::from))
        .or_else(|| openssl_probe::probe().cert_file))
    .ok_or_else(|| invalid("this system has no file of trusted certificates; name one with ca="))?;
    let (ca, mut roots) = (read("the PEM file", &ca_path)?, RootCertStore::empty());
    if roots.add_parsable_certificates(certificates(&ca, &ca_path)?).0 == 0 {
        return Err(invalid(format_args!("no certificate in {ca_path:?} is valid")));
    }
    let builder = config_builder().with_root_certificates(roots);
    let Some((cert_path, key_path)) = security.cert.as_ref().zip(security.key.as_ref()) else {
        return Ok(Tls { ca, identity: None, config: Arc::new(builder.with_no_client_auth()) });
    };
    let (cert, key) = (read("the PEM file", cert_path)?, read("the PEM file", key_path)?);
    let private = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| invalid(format_args!("{key_path:?} holds no private key in PEM format, or an encrypted one")))?;
    let config = builder.with_client_auth_cert(certificates(&cert, cert_path)?, private).map_err(|cause| {
        invalid(format_args!(
            "cannot use the key {key_path:?} with {cert_path:?}, which must be its X.509 v3 certificate: {cause}"
        ))
    })?;
    Ok(Tls { ca, identity: Some((cert, Secret(key))), config: Arc::new(config) })
}

fn certificates(pem: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let parsed: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::ok).collect();
    parsed
        .filter(|all| !all.is_empty())
        .ok_or_else(|| invalid(format_args!("{path:?} holds no certificate in PEM format")))
}

pub(super) fn config_builder() -> tokio_rustls::rustls::ConfigBuilder<ClientConfig, tokio_rustls::rustls::WantsVerifier>
{
    // The ZooKeeper client library uses the process's default crypto provider. It would panic in a program that is built
    // with two providers and has not chosen a default.
    let _ = aws_lc_rs::default_provider().install_default();
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    builder.with_safe_default_protocol_versions().expect("the provider has the default versions")
}
