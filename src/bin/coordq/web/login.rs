//! Authentication: the token, the link that holds it, and the cookie that a browser gets in exchange for the link.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};
use url::form_urlencoded;

use super::guard::is_loopback;
use super::links;
use super::page::Fault;
use crate::output::exit::{Exit, Result};

/// The name of the token in a link's query.
const PARAMETER: &str = "token";
const AFTER_A_WRONG_TOKEN: Duration = Duration::from_millis(500);

pub struct Login {
    address: SocketAddr,
    token: Secret,
    /// Whether the dashboard made the token itself, because the user gave none.
    is_generated: bool,
    /// The cookie's value. Browsers send a cookie to every port of a host, so it must not reveal the token.
    session: Secret,
}

struct Secret(String);

/// The page that explains how to sign in. Unlike other pages, it does not name the store.
#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage {
    is_generated: bool,
    is_wrong: bool,
    /// The relative address of the first page.
    top: String,
}

impl Login {
    /// Makes a token if none is `given`. `address` is where the dashboard listens.
    pub fn new(address: SocketAddr, given: Option<String>) -> Result<Self> {
        let is_generated = given.is_none();
        let token = given.map_or_else(Secret::random, |given| Ok(Secret(given)))?;
        Ok(Self { address, token, is_generated, session: Secret::random()? })
    }

    /// The address to print. It leaves out a token that the user gave, which outlives the process and must stay out of logs.
    pub fn link(&self) -> String {
        let mut address = self.address;
        if !self.is_generated {
            return format!("http://{address}/");
        }
        // Browsers refuse to open 0.0.0.0.
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        links::to(&format!("http://{address}/"), [(PARAMETER, &*self.token.0)])
    }

    fn is_public(&self, path: &str) -> bool {
        match path {
            // The login page needs the style sheet and the icon.
            "/health" | "/style.css" | "/icon.svg" => true,
            // A scraper cannot know a token that changes with every start.
            "/metrics" => self.is_generated && is_loopback(self.address),
            _ => false,
        }
    }

    fn has_cookie(&self, headers: &HeaderMap) -> bool {
        let prefix = format!("{}=", cookie_name(headers));
        // Bytes, because the cookies of other programs on this host need not be text.
        let cookies =
            headers.get_all(header::COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        cookies
            .filter_map(|cookie| cookie.trim_ascii().strip_prefix(prefix.as_bytes()))
            .any(|value| self.session.is(value))
    }

    /// Gives a browser the cookie, and sends it on to the same page with no token in the address.
    fn sign_in(&self, request: &Request) -> Response {
        let headers = request.headers();
        let is_behind_tls = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
        let secure = if is_behind_tls { "; Secure" } else { "" };
        // With no `Path`, the cookie covers the folder of the link, which is right under any path of a proxy.
        // With `SameSite=Strict`, the link would fail when it is clicked on another site, such as a web terminal.
        let cookie = format!("{}={}; HttpOnly; SameSite=Lax{secure}", cookie_name(headers), self.session.0);
        ([(header::SET_COOKIE, cookie)], Redirect::to(&without_token(request.uri()))).into_response()
    }

    fn refuse(&self, request: &Request, is_wrong: bool) -> Response {
        // A browser answers `Basic` with a password dialog, which would hide the page that tells of the link.
        let challenge = if self.is_generated && is_from_browser(request.headers()) {
            r#"Bearer realm="coordq""#
        } else {
            r#"Basic realm="coordq", charset="UTF-8""#
        };
        let depth = request.uri().path().matches('/').skip(1).count();
        let page = LoginPage { is_generated: self.is_generated, is_wrong, top: format!("./{}", "../".repeat(depth)) };
        let page = page.render().map(Html).map_err(Fault::from);
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)], page).into_response()
    }
}

impl Secret {
    fn random() -> Result<Self> {
        let mut bytes = [0; 24];
        getrandom::fill(&mut bytes).map_err(|error| Exit::failed(format_args!("cannot make a token: {error}")))?;
        Ok(Self(bytes.map(|byte| format!("{byte:02x}")).concat()))
    }

    /// Compares hashes, so that the time taken reveals nothing about the secret.
    fn is(&self, given: &[u8]) -> bool {
        Sha256::digest(given) == Sha256::digest(&self.0)
    }
}

pub async fn check(State(login): State<Arc<Login>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let (in_link, in_header) = (token_in_link(request.uri()), token_in_header(headers));
    let is_known = in_link.iter().chain(&in_header).any(|given| login.token.is(given)) || login.has_cookie(headers);
    if is_known && in_link.is_some() && request.method().is_safe() && is_from_browser(headers) {
        return login.sign_in(&request);
    }
    if is_known || login.is_public(request.uri().path()) {
        return next.run(request).await;
    }
    let is_wrong = in_link.is_some() || in_header.is_some();
    if is_wrong {
        tokio::time::sleep(AFTER_A_WRONG_TOKEN).await;
    }
    login.refuse(&request, is_wrong)
}

/// Only browsers are redirected with a cookie. Other clients have no address bar to clear, and may keep no cookies.
fn is_from_browser(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).and_then(|kinds| kinds.to_str().ok()).is_some_and(|kinds| kinds.contains("text/html"))
}

/// The ports of a host share their cookies, so the name holds the port. It is the port that the browser asked for,
/// because two tunnels can lead to dashboards that listen on the same port of different machines.
fn cookie_name(headers: &HeaderMap) -> String {
    let port = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()?.port_u16());
    port.map_or("coordq".to_owned(), |port| format!("coordq-{port}"))
}

fn token_in_header(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, given) = std::str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(given.into()),
        "basic" => Some(BASE64_STANDARD.decode(given).ok()?.splitn(2, |&byte| byte == b':').nth(1)?.into()),
        _ => None,
    }
}

fn token_in_link(uri: &Uri) -> Option<Vec<u8>> {
    query(uri).find(|(name, _)| name == PARAMETER).map(|(_, token)| token.as_bytes().into())
}

/// The requested URL without its token. The URL is relative, so it works behind a proxy and cannot lead to another
/// site.
fn without_token(uri: &Uri) -> String {
    let page = uri.path().rsplit('/').next().unwrap_or_default();
    let rest = query(uri).filter(|(name, _)| name != PARAMETER);
    let rest = form_urlencoded::Serializer::new(String::new()).extend_pairs(rest).finish();
    if rest.is_empty() { format!("./{page}") } else { format!("./{page}?{rest}") }
}

fn query(uri: &Uri) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
}
