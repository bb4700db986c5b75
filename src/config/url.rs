//! Parsing a URL into the store's location, the timeouts and the other options.

use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::security::Security;
use crate::base::{Error, ErrorKind, Result, parse_duration};

/// A parsed URL, with defaults for the options that it leaves out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub location: Location,
    pub security: Security,
    pub session_timeout: Duration,
    pub orphan_grace: Duration,
    pub connect_timeout: Duration,
    pub request_timeout: Duration,
    /// etcd's `--max-txn-ops`, which a client cannot ask the server for.
    pub max_txn_ops: usize,
    /// etcd's `--quota-backend-bytes`.
    pub quota: Option<u64>,
    /// How much of etcd's history to keep, if coordq is to compact it.
    pub compact: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Location {
    Memory { name: Option<String> },
    Cluster(Cluster),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cluster {
    pub server: Server,
    /// Each is `host:port`.
    pub hosts: Vec<String>,
    pub root: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Server {
    ZooKeeper,
    Etcd,
}

impl Server {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ZooKeeper => "ZooKeeper",
            Self::Etcd => "etcd",
        }
    }

    pub(crate) fn scheme(self) -> &'static str {
        match self {
            Self::ZooKeeper => "zk",
            Self::Etcd => "etcd",
        }
    }

    fn default_port(self) -> u16 {
        match self {
            Self::ZooKeeper => 2181,
            Self::Etcd => 2379,
        }
    }
}

const OPTIONS: &str = "session_timeout, orphan_grace, connect_timeout, request_timeout; for a server, tls, ca, cert, \
                       key, password_file; for ZooKeeper, auth, share; for etcd, compact, quota, max_txn_ops";
const EXAMPLES: &str = "use zk://host:2181/root, etcd://host:2379/root or memory://";
/// The root is part of every path, and so of the size of every request.
pub(crate) const MAX_ROOT_BYTES: usize = 200;
/// Far past any sensible setting, and small enough to add to an `Instant` or to send as 32-bit milliseconds.
const LONGEST: Duration = Duration::from_secs(14 * 24 * 3600);

/// Errors quote only the part at fault, and nothing that could be a misplaced password.
fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidUrl, format_args!("invalid URL: {cause}"))
}

impl Config {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) =
            url.trim().split_once("://").ok_or_else(|| invalid(format_args!("it has no scheme; {EXAMPLES}")))?;
        check_one_scheme(scheme, rest)?;
        let (userinfo, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let security = Security::of_userinfo(userinfo).map_err(invalid)?;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let address = address.trim_end_matches('/');
        let location = match scheme.to_ascii_lowercase().as_str() {
            "memory" if !userinfo.is_empty() => return Err(invalid("memory:// takes no login")),
            "memory" => Location::Memory { name: (!address.is_empty()).then(|| address.to_owned()) },
            "zk" | "zookeeper" => Location::Cluster(Cluster::parse(Server::ZooKeeper, address)?),
            "etcd" => Location::Cluster(Cluster::parse(Server::Etcd, address)?),
            _ if scheme.contains([':', '@']) => {
                return Err(invalid(format_args!("it must begin with a scheme; {EXAMPLES}")));
            }
            _ => return Err(invalid(format_args!("unknown scheme {scheme:?}; {EXAMPLES}"))),
        };
        let mut config = Self {
            location,
            security,
            session_timeout: Duration::from_secs(6),
            orphan_grace: Duration::from_secs(6),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            max_txn_ops: 128,
            quota: None,
            compact: None,
        };
        for (option, value) in url::form_urlencoded::parse(query.as_bytes()) {
            config.set(&option, &value)?;
        }
        config.security.check().map_err(invalid)?;
        Ok(config)
    }

    fn set(&mut self, option: &str, value: &str) -> Result<()> {
        let duration = |shortest: Duration| match parse_duration(value) {
            Ok(duration) if (shortest..=LONGEST).contains(&duration) => Ok(duration),
            Ok(_) => Err(invalid(format_args!("{option} must be from {shortest:?} to 14 days, not {value:?}"))),
            Err(cause) => Err(invalid(format_args!("{option} takes a duration such as 6s, not {value:?}: {cause}"))),
        };
        let is_etcd = matches!(self.location, Location::Cluster(Cluster { server: Server::Etcd, .. }));
        if matches!(self.location, Location::Cluster(_))
            && self.security.set(option, value, !is_etcd).map_err(invalid)?
        {
            return Ok(());
        }
        match option {
            "session_timeout" => self.session_timeout = duration(Duration::from_millis(100))?,
            "orphan_grace" => self.orphan_grace = duration(Duration::ZERO)?,
            "connect_timeout" => self.connect_timeout = duration(Duration::from_millis(1))?,
            "request_timeout" => self.request_timeout = duration(Duration::from_millis(1))?,
            "compact" if is_etcd => self.compact = Some(duration(Duration::from_secs(1))?),
            "quota" if is_etcd => {
                let bytes = value.parse().ok().map(|size: bytesize::ByteSize| size.0).filter(|&bytes| bytes >= 1 << 20);
                self.quota = Some(bytes.ok_or_else(|| {
                    invalid(format_args!("quota takes a size from 1MiB, such as 8GiB, not {value:?}"))
                })?);
            }
            "max_txn_ops" if is_etcd => {
                let ops = value.parse().ok().filter(|ops| (128..=65_536).contains(ops));
                self.max_txn_ops =
                    ops.ok_or_else(|| invalid(format_args!("max_txn_ops must be from 128 to 65536, not {value:?}")))?;
            }
            "compact" | "quota" | "max_txn_ops" => return Err(invalid(format_args!("{option} is only for etcd"))),
            "auth" | "share" => return Err(invalid(format_args!("{option} is only for ZooKeeper"))),
            _ => {
                let option = option.split(':').next().unwrap_or_default();
                return Err(invalid(format_args!("unknown option {option:?}; the options are {OPTIONS}")));
            }
        }
        Ok(())
    }
}

/// Refuses endpoints that are written as etcd's own tools take them, such as `http://h1,http://h2`.
fn check_one_scheme(scheme: &str, rest: &str) -> Result<()> {
    let scheme = scheme.to_ascii_lowercase();
    let (server, is_http) = match &*scheme {
        "zk" | "zookeeper" => (Server::ZooKeeper, false),
        "etcd" => (Server::Etcd, false),
        "http" | "https" => (Server::Etcd, true),
        _ => return Ok(()),
    };
    let before_options = rest.split('?').next().unwrap_or(rest).to_ascii_lowercase();
    if !is_http && !before_options.contains("://") {
        return Ok(());
    }
    // The error repeats the hosts only if they all parse, and only if no part of a login could be mistaken for a host.
    let host = |endpoint: &str| parse_host(endpoint.rsplit("://").next()?.split('/').next()?.trim(), server).ok();
    let hosts = before_options.split(',').map(host).collect::<Option<Vec<_>>>().filter(|_| !rest.contains('@'));
    let hosts = hosts.map_or_else(|| format!("host:{}", server.default_port()), |hosts| hosts.join(","));
    let tls = if scheme == "https" || before_options.contains("https://") { "?tls=true" } else { "" };
    let cause = match is_http {
        true => format!("the scheme names the store, so it cannot be {scheme}"),
        false => "it has a second scheme, and hosts take none of their own".to_owned(),
    };
    Err(invalid(format_args!("{cause}; write {}://{hosts}{tls}", server.scheme())))
}

impl Cluster {
    fn parse(server: Server, address: &str) -> Result<Self> {
        let (hosts, root) = address.split_once('/').unwrap_or((address, "coordq"));
        let hosts = hosts.split(',').map(|host| parse_host(host.trim(), server)).collect::<Result<_>>()?;
        Ok(Self { server, hosts, root: parse_root(root, server)? })
    }
}

fn parse_host(text: &str, server: Server) -> Result<String> {
    if text.is_empty() {
        return Err(invalid(format_args!("a host is missing; {EXAMPLES}")));
    }
    if text.contains(';') {
        return Err(invalid("separate the hosts with commas, as in h1,h2"));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok().filter(|&port| port != 0)),
        _ => (text, Some(server.default_port())),
    };
    let name = host.split(':').next().unwrap_or(host);
    let port = port.ok_or_else(|| invalid(format_args!("the port after {name:?} is not a number from 1 to 65535")))?;
    let host = url::Host::parse(host).map_err(|cause| invalid(format_args!("bad host {name:?}: {cause}")))?;
    Ok(format!("{host}:{port}"))
}

fn parse_root(text: &str, server: Server) -> Result<String> {
    let root = percent_decode_str(text).decode_utf8().map_err(|_| invalid("the root path is not UTF-8"))?;
    let is_plain = |c: char| c.is_alphanumeric() && c < '\u{d7ff}' || "-_.~+=".contains(c);
    let is_part = |part: &str| !matches!(part, "" | "." | "..") && part.chars().all(is_plain);
    if root.len() > MAX_ROOT_BYTES {
        Err(invalid(format_args!("the root path is over {MAX_ROOT_BYTES} bytes")))
    } else if !root.split('/').all(is_part) {
        Err(invalid(format_args!("each part of the root path {root:?} must be a name of letters, digits and -_.~+=")))
    } else if server == Server::ZooKeeper && root.split('/').next() == Some("zookeeper") {
        Err(invalid("the path /zookeeper belongs to the server; choose another root"))
    } else {
        Ok(format!("/{root}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(url: &str) -> Cluster {
        match Config::parse(url).unwrap().location {
            Location::Cluster(cluster) => cluster,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn spellings_of_one_address_are_equal() {
        for url in ["ZK://h1", "zookeeper://H1:2181/", "zk://h1/coordq/", " zk://h1:2181/coordq\r\n"] {
            assert_eq!(cluster(url), cluster("zk://h1:2181/coordq"), "{url:?}");
        }
    }

    #[test]
    fn hosts_root_and_options_are_read() {
        let url = "etcd://a,b:1,[::1],[::2]:9/apps/q?session_timeout=2s&orphan_grace=0&max_txn_ops=512";
        assert_eq!(cluster(url).hosts, ["a:2379", "b:1", "[::1]:2379", "[::2]:9"]);
        assert_eq!(cluster(url).root, "/apps/q");
        let config = Config::parse(url).unwrap();
        assert_eq!((config.session_timeout.as_secs(), config.orphan_grace.as_secs(), config.max_txn_ops), (2, 0, 512));
    }

    #[test]
    fn errors_name_the_part_at_fault() {
        for (url, cause) in [
            ("localhost:2181", "no scheme"),
            ("redis://h", "\"redis\""),
            ("zk://", "host is missing"),
            ("zk://a,,b", "host is missing"),
            ("zk://h:99999", "the port after \"h\""),
            ("zk://h?cert=me.pem", "together"),
            ("zk://h?tls=false&ca=ca.pem", "tls is false"),
            ("zk://h?tls=yes", "true or false"),
            ("zk://h?share=bob", "sasl:bob"),
            ("zk://h?share=digest:bob:secret", "not the password"),
            ("etcd://h?auth=sasl", "only for ZooKeeper"),
            ("etcd://h?quota=8", "8GiB"),
            ("etcd://me:a/b@h", "%2F"),
            ("memory://?tls=true", "unknown option"),
            ("zk://h h", "bad host"),
            ("zk://h/a/../b", "root path"),
            ("zk://h/zookeeper/q", "belongs to the server"),
            ("zk://h?grace=1s", "orphan_grace"),
            ("zk://h?max_txn_ops=200", "only for etcd"),
            ("zk://h?session_timeout=6", "such as 6s"),
            ("zk://h?orphan_grace=1M", "m for minutes"),
            ("zk://h?orphan_grace=PT5M", "write 5m"),
            ("zk://h?orphan_grace=", "empty"),
            ("etcd://http://h:1", "second scheme, and hosts take none of their own; write etcd://h:1"),
            ("etcd://https://h1,HTTPS://h2/", "write etcd://h1:2379,h2:2379?tls=true"),
            ("etcd://h1,etcd://h2", "write etcd://h1:2379,h2:2379"),
            ("etcd://http://me:secret@h", "second scheme"),
            ("etcd://me:secret@http://h", "second scheme"),
            ("zk://zk://", "write zk://host:2181"),
            ("http://h:2379", "cannot be http; write etcd://h:2379"),
            ("https://h", "write etcd://h:2379?tls=true"),
            ("zk://h1:2181;h2:2181", "commas"),
            ("zk://h?request_timeout=0s", "from 1ms"),
            ("memory://?orphan_grace=900years", "14 days"),
        ] {
            let error = Config::parse(url).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidUrl, "{url}");
            assert!(error.to_string().contains(cause), "{url}: {error}");
        }
    }

    #[test]
    fn a_login_is_decoded_and_may_hold_an_at_sign() {
        let security = Config::parse("etcd://m%C3%A9:p@ss:%2F@h?ca=a%40b.pem").unwrap().security;
        assert!(security.uses_tls());
        assert_eq!((security.user.unwrap(), security.password.unwrap().0), ("mé".into(), "p@ss:/".into()));
    }

    #[test]
    fn a_password_is_never_repeated() {
        let urls = "etcd://me:hunter2@h etcd://me:hunter2/x?y@h me:hunter2@h me:hunter2@zk://h zk://h?password=hunter2 \
                    zk://me:hunter2 zk://me:hunter2:2181 zk://me:hunter2@h?x=y zk://h?auth=me:hunter2 zk://h?password:hunter2 \
                    http://me:hunter2@h etcd://http://me:hunter2 etcd://me:x://hunter2/@h";
        for url in urls.split_whitespace() {
            assert!(!format!("{:?}", Config::parse(url)).contains("hunter2"), "{url}");
        }
    }
}
