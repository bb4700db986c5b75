//! The dashboard, metrics and traces.

mod actions;
mod browser;
mod guards;
mod http;
mod pages;
mod telemetry;

use crate::shell::{Running, Shell};

/// Starts a line that runs `coordq web`, and gives its address.
async fn serve(shell: &Shell, line: &str) -> (Running, String) {
    let file = format!("address-{}", fastrand::u64(..));
    let running = shell.start(&format!("{line} --listen 0 > {file}"));
    let url = shell.await_lines(&file, 1).await.remove(0);
    (running, url.trim_start_matches("http://").trim_end_matches('/').to_owned())
}
