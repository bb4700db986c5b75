//! The library's metrics as Prometheus text, and a health check.

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use coordq::Client;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::output::exit::{Exit, Result};

const SECONDS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0, 1800.0, 7200.0];
const SIZES: &[f64] = &[1.0, 4.0, 16.0, 64.0, 256.0, 1024.0];
const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);

static RECORDER: OnceLock<PrometheusHandle> = OnceLock::new();

/// Installs the metrics recorder. Call this before connecting, because a client gets its metric handles when it
/// connects.
pub fn record() -> Result {
    let builder = PrometheusBuilder::new().set_buckets(SECONDS);
    let builder = builder.and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_size".into()), SIZES));
    let handle = builder.and_then(PrometheusBuilder::install_recorder).map_err(Exit::failed)?;
    let handle = RECORDER.get_or_init(|| handle);
    // Histogram samples accumulate in memory until `run_upkeep` sorts them into buckets.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            handle.run_upkeep();
        }
    });
    Ok(())
}

/// A response with the library's metrics, followed by the Prometheus text in `more`.
pub fn metrics(more: String) -> impl IntoResponse {
    let text = RECORDER.get().map(PrometheusHandle::render).unwrap_or_default() + &more;
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

pub fn health(is_healthy: bool) -> impl IntoResponse {
    if is_healthy {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the store cannot be reached\n")
    }
}

/// Checks that the store can be reached. The error says why it cannot.
pub async fn check(client: &Client) -> Result<(), String> {
    let answer = tokio::time::timeout(HEALTH_TIMEOUT, client.health()).await;
    answer.map_err(|_| "it did not answer within 2 s".to_owned())?.map(drop).map_err(|error| error.to_string())
}

pub async fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bind = async {
        TcpListener::bind(address).await.and_then(|listener| listener.local_addr().map(|bound| (listener, bound)))
    };
    bind.await.map_err(|error| Exit::io(&format!("cannot listen on {address}"), error))
}

/// Serves a worker's `/metrics` and `/health` in the background.
pub async fn serve(address: SocketAddr, client: Client) -> Result {
    let (listener, address) = listen(address).await?;
    let health = get(async move || health(check(&client).await.is_ok()));
    let routes = Router::new()
        .route("/metrics", get(async || metrics(String::new())))
        .route("/health", health)
        .route("/", get(async || "See /metrics and /health.\n"));
    tracing::info!("serving http://{address}/metrics");
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
