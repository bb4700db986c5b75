//! Who may ask, and what a browser may do with the answer.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use crate::exit::{Exit, Result};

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
const AFTER_A_WRONG_TOKEN: Duration = Duration::from_millis(500);

pub struct Guard {
    is_loopback: bool,
    /// Comparing digests tells a guesser nothing by its timing.
    token: Option<Vec<u8>>,
    /// Those that the user has named, in lower case.
    hosts: Vec<String>,
}

impl Guard {
    pub fn new(address: SocketAddr, token: Option<String>, hosts: &[String]) -> Result<Self> {
        let is_loopback = address.ip().to_canonical().is_loopback();
        if token.as_ref().is_some_and(|token| token.trim().is_empty()) {
            return Err(Exit::usage("the token is empty"));
        } else if token.is_none() && !is_loopback {
            return Err(Exit::usage(format_args!(
                "{address} is not loopback, so others could read and delete messages; set COORDQ_WEB_TOKEN, or give --token-file"
            )));
        }
        let host = |name: &String| {
            let wrong = |_| Exit::usage(format_args!("{name:?} is not a host name, such as queues.example.com"));
            name.parse::<Authority>().map(|name| name.host().to_ascii_lowercase()).map_err(wrong)
        };
        let token = token.map(|token| Sha256::digest(token).to_vec());
        Ok(Self { is_loopback, token, hosts: hosts.iter().map(host).collect::<Result<_>>()? })
    }

    /// Someone else's name can be made to resolve to this machine, and their page would then be of the same origin.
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

    /// `None` if there is no try at the token.
    fn has_token(&self, headers: &HeaderMap) -> Option<bool> {
        let Some(token) = &self.token else { return Some(true) };
        let (scheme, given) =
            std::str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
        let given = match &*scheme.to_ascii_lowercase() {
            "bearer" => given.as_bytes().to_vec(),
            "basic" => BASE64_STANDARD.decode(given).ok()?.splitn(2, |&byte| byte == b':').nth(1)?.to_vec(),
            _ => return None,
        };
        Some(Sha256::digest(given)[..] == token[..])
    }
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match (guard.refusal(request.method(), request.headers()), guard.has_token(request.headers())) {
        (Some(refusal), _) => (StatusCode::FORBIDDEN, refusal).into_response(),
        (None, has_token) if has_token == Some(true) || request.uri().path() == "/health" => next.run(request).await,
        (None, has_token) => {
            if has_token.is_some() {
                tokio::time::sleep(AFTER_A_WRONG_TOKEN).await;
            }
            let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="coordq", charset="UTF-8""#)];
            (StatusCode::UNAUTHORIZED, challenge, "Give the dashboard's token as the password.\n").into_response()
        }
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
