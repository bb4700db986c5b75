//! `coordq web`: a dashboard, rendered on the server from the library's public API.

mod actions;
mod cache;
mod chart;
mod demo;
mod fleet;
mod gauges;
mod guard;
mod links;
mod login;
mod message;
mod overview;
mod page;
mod queue;
mod sampler;
mod selection;
mod show;
mod site;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use coordq::Client;
use serde_json::json;

use self::cache::Cache;
pub use self::demo::URL as DEMO_URL;
use self::guard::Guard;
use self::login::Login;
use self::sampler::Sampler;
use self::site::{Shared, Site};
use crate::input::parse;
use crate::output::exit::{Exit, Result};
use crate::output::stdout::Output;
use crate::process::telemetry;

/// Serve a dashboard, with Prometheus metrics at /metrics and a health check at /health
#[derive(clap::Args)]
#[command(after_help = "The dashboard uses plain HTTP. On an untrusted network, put it behind a proxy with TLS.")]
pub struct Args {
    /// The address to listen on, or just a port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8420", value_parser = parse::address)]
    listen: SocketAddr,
    /// The token that clients must give, as a bearer token or as the password of any user; by default, a new token is
    /// generated and printed in a link
    #[arg(long, visible_alias = "password", env = "COORDQ_WEB_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Read the token from this file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Also answer to this host name, such as a proxy's; can be given more than once
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Disable all actions that change messages or queues
    #[arg(long)]
    read_only: bool,
    /// Show sample traffic in an in-memory store, with no need for a cluster
    #[arg(long)]
    pub demo: bool,
}

impl Args {
    pub async fn run(&self, url: &str, output: &mut Output) -> Result {
        let (guard, token) = (Guard::new(self.listen, &self.allow_host)?, self.token()?);
        let (listener, address) = telemetry::listen(self.listen).await?;
        if token.is_none() && !guard::is_loopback(address) {
            tracing::warn!(
                "{address} is not loopback, so the token crosses the network in plain HTTP, and /metrics needs it too; \
                 for a token that lasts, set COORDQ_WEB_TOKEN or give --token-file"
            );
        }
        let login = Arc::new(Login::new(address, token)?);
        telemetry::record()?;
        let client = Client::connect(url).name("dashboard").await?;
        if self.demo {
            demo::start().await?;
        }
        page::WHEREABOUTS.get_or_init(|| self.whereabouts(url));
        let sampler = Sampler::start(client.clone()).await;
        let site =
            Arc::new(Site { client: client.clone(), sampler, cache: Cache::default(), is_read_only: self.read_only });
        // The last layer runs first, so the guard also covers signing in.
        let routes = routes()
            .with_state(site)
            .layer(from_fn_with_state(login.clone(), login::check))
            .layer(from_fn_with_state(Arc::new(guard), guard::check));

        let url = login.link();
        output.result(&url, || json!({ "url": url }));
        output.flush().await?;
        let served = tokio::select! {
            served = axum::serve(listener, routes) => served.map_err(|error| Exit::io("cannot serve", error)),
            () = crate::process::signal::shutdown_signal() => Ok(()),
        };
        let _ = client.close().await.inspect_err(|error| tracing::warn!("{error}"));
        served
    }

    /// Describes the store for the page header. Leaves out the URL's login and options, which may hold secrets.
    fn whereabouts(&self, url: &str) -> String {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let place = rest.rsplit('@').next().and_then(|rest| rest.split('?').next()).unwrap_or_default();
        let (hosts, root) = place.split_at(place.find('/').unwrap_or(place.len()));
        let hosts = hosts.split_once(',').map_or(hosts.to_owned(), |(first, _)| format!("{first},…"));
        format!("{scheme}://{hosts}{root}{}", if self.read_only { " · read-only" } else { "" })
    }

    /// The token that the user gave, if any.
    fn token(&self) -> Result<Option<String>> {
        let mut token = self.token.clone();
        if let Some(path) = &self.token_file {
            let text =
                std::fs::read_to_string(path).map_err(|error| Exit::io(&format!("cannot read {path:?}"), error))?;
            token = Some(text.trim_start_matches('\u{feff}').trim().to_owned());
        }
        if token.as_ref().is_some_and(|token| token.trim().is_empty()) {
            return Err(Exit::usage("the token is empty"));
        }
        Ok(token)
    }
}

/// All routes are at the top level, so that the pages' links can be relative and work under any path of a proxy.
fn routes() -> Router<Arc<Site>> {
    let asset = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(overview::show))
        .route("/queue", get(queue::show))
        .route("/message", get(message::show))
        .route("/download", get(message::download))
        .route("/workers", get(fleet::workers))
        .route("/schedules", get(fleet::schedules))
        .route("/topics", get(fleet::topics))
        .route("/act", post(actions::act))
        .route(
            "/metrics",
            get(async |site: Shared| telemetry::metrics(gauges::render(site.sampler.latest().ok().as_deref()))),
        )
        .route("/health", get(async |site: Shared| telemetry::health(site.sampler.latest().is_ok())))
        .route("/style.css", asset("text/css; charset=utf-8", include_str!("assets/style.css")))
        .route("/live.js", asset("text/javascript; charset=utf-8", include_str!("assets/live.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .fallback(fallback)
}

/// Handles unknown paths. Redirects `/page/` to `/page`, because relative links would break below the top level.
async fn fallback(uri: Uri) -> Response {
    match uri.path().strip_suffix('/').and_then(|path| path.strip_prefix('/')) {
        Some(page) if page.chars().all(char::is_alphabetic) => Redirect::to(&format!("../{page}")).into_response(),
        _ => page::Fault::missing("There is no such page.").into_response(),
    }
}
