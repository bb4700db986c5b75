//! What a URL says about logging in and TLS.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

/// Every node carries the list of identities in `share`, so the list counts towards the size of every transaction.
const MAX_SHARE_BYTES: usize = 512;

/// A URL's login, TLS and access control options.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Security {
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    tls: Option<bool>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// ZooKeeper: whether the login is by SASL rather than by the `digest` scheme.
    pub uses_sasl: bool,
    /// ZooKeeper: the schemes and ids that get the same rights to a new node as its creator.
    pub share: Vec<(String, String)>,
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Each error of these methods is a text that names the cause, and never quotes anything that could be a password.
impl Security {
    /// Reads the login from `userinfo`, which is the part of a URL between `://` and the last `@`.
    pub(crate) fn of_userinfo(userinfo: &str) -> Result<Self, String> {
        if userinfo.contains(['/', '?']) {
            return Err("write / and ? in a password as %2F and %3F, and an @ after the hosts as %40".into());
        }
        let decode = |text| match percent_decode_str(text).decode_utf8() {
            Ok(text) => Ok(Some(text.into_owned()).filter(|text| !text.is_empty())),
            Err(_) => Err("the user or the password is not UTF-8"),
        };
        let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
        Ok(Self { user: decode(user)?, password: decode(password)?.map(Secret), ..Self::default() })
    }

    /// Sets a login or TLS option. Returns `false` if `option` is not one that this store has.
    pub(crate) fn set(&mut self, option: &str, value: &str, is_zookeeper: bool) -> Result<bool, String> {
        let path =
            || if value.is_empty() { Err(format!("{option} takes a file's path")) } else { Ok(Some(value.into())) };
        match (option, value.to_ascii_lowercase().as_str()) {
            ("tls", "true") => self.tls = Some(true),
            ("tls", "false") => self.tls = Some(false),
            ("tls", _) => return Err(format!("tls takes true or false, not {value:?}")),
            ("ca", _) => self.ca = path()?,
            ("cert", _) => self.cert = path()?,
            ("key", _) => self.key = path()?,
            ("password_file", _) => self.password_file = path()?,
            ("auth", scheme @ ("digest" | "sasl")) if is_zookeeper => self.uses_sasl = scheme == "sasl",
            ("auth", _) if is_zookeeper => return Err("auth takes digest or sasl".into()),
            ("share", "anyone") if is_zookeeper => self.share.push(("world".into(), "anyone".into())),
            ("share", _) if is_zookeeper => self.share.push(identity(value)?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let faults = [
            (self.cert.is_some() != self.key.is_some(), "cert and key must be given together"),
            (self.tls == Some(false) && self.uses_tls(), "ca and cert need TLS, and tls is false"),
            (self.password.is_some() && self.password_file.is_some(), "it has both a password and a password_file"),
            (self.share_bytes() > MAX_SHARE_BYTES, "the identities in share come to over 512 bytes"),
        ];
        faults.into_iter().find(|&(is_fault, _)| is_fault).map_or(Ok(()), |(_, cause)| Err(cause.into()))
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.tls == Some(true) || self.ca.is_some() || self.cert.is_some()
    }

    fn share_bytes(&self) -> usize {
        self.share.iter().map(|(scheme, id)| 12 + scheme.len() + id.len()).sum()
    }
}

/// Parses a value of `share` into a ZooKeeper scheme and id.
fn identity(text: &str) -> Result<(String, String), &'static str> {
    const HASH_DIGITS: usize = 28;
    let (scheme, id) = text.split_once(':').unwrap_or_default();
    let id = match (scheme, id.rsplit_once(':')) {
        // Decoding the URL's query has turned each + of the base 64 into a space.
        ("digest", Some((user, hash))) if hash.len() == HASH_DIGITS && hash.ends_with('=') => {
            format!("{user}:{}", hash.replace(' ', "+"))
        }
        ("digest", _) => {
            return Err("share=digest: takes USER:HASH, with a hash of 28 characters and not the password");
        }
        ("x509", _) if id.contains('=') => id.to_owned(),
        ("sasl" | "ip", _) if !id.is_empty() && !id.contains(',') => id.to_owned(),
        _ => return Err("share takes anyone, or one identity such as sasl:bob, x509:CN=bob or ip:10.0.0.0/8"),
    };
    Ok((scheme.to_owned(), id))
}
