//! Middleware that checks each request's host name and origin, and adds security headers to the response.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::output::exit::{Exit, Result};

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    // With no-referrer, a browser would send its forms with the origin `null`.
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// The policy on which host names and origins the dashboard answers.
pub struct Guard {
    is_loopback: bool,
    /// The host names from `--allow-host`, in lower case.
    hosts: Vec<String>,
}

impl Guard {
    pub fn new(address: SocketAddr, hosts: &[String]) -> Result<Self> {
        let host = |name: &String| {
            let wrong = |_| Exit::usage(format_args!("{name:?} is not a host name, such as queues.example.com"));
            name.parse::<Authority>().map(|name| name.host().to_ascii_lowercase()).map_err(wrong)
        };
        Ok(Self { is_loopback: is_loopback(address), hosts: hosts.iter().map(host).collect::<Result<_>>()? })
    }

    /// Whether the dashboard answers to `host`. This prevents DNS rebinding, in which an attacker's name resolves to
    /// this machine and so gives the attacker's page the same origin.
    fn knows(&self, host: &str) -> bool {
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            _ if self.is_named(host) || host.eq_ignore_ascii_case("localhost") => true,
            Ok(ip) => ip.is_loopback() || !self.is_loopback,
            Err(_) => !self.is_loopback && gethostname::gethostname().eq_ignore_ascii_case(host),
        }
    }

    fn is_named(&self, host: &str) -> bool {
        self.hosts.iter().any(|named| named.eq_ignore_ascii_case(host))
    }

    fn refusal(&self, method: &Method, headers: &HeaderMap) -> Option<&'static str> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let Some(host) =
            text(header::HOST).and_then(|host| host.parse::<Authority>().ok()).filter(|host| self.knows(host.host()))
        else {
            return Some("The dashboard does not answer to that host name. Start it with --allow-host NAME.\n");
        };
        let origin = text(header::ORIGIN).map(|origin| origin.split_once("://")?.1.parse::<Authority>().ok());
        let is_own = match origin {
            Some(origin) => origin
                .is_some_and(|origin| origin == host || origin.host() != host.host() && self.is_named(origin.host())),
            None => method.is_safe(),
        };
        (!is_own).then_some("The dashboard takes changes only from its own pages.\n")
    }
}

pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.refusal(request.method(), request.headers()) {
        Some(refusal) => (StatusCode::FORBIDDEN, refusal).into_response(),
        None => next.run(request).await,
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
