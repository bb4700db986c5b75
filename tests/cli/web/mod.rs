//! The dashboard, metrics and traces.

mod actions;
mod browser;
mod guards;
mod http;
mod login;
mod pages;
mod telemetry;

use url::{Position, Url};

use self::http::Reply;
use crate::shell::{Running, Shell};

const DEMO: &str = "coordq web --demo";

/// A running dashboard, as the link that it printed describes it.
struct Site {
    link: String,
    address: String,
    /// The link's token, which is empty if the link has none.
    token: String,
}

/// Starts a line that runs `coordq web`, on a free port.
async fn serve(shell: &Shell, line: &str) -> (Running, Site) {
    let (running, link) = first_line(shell, &format!("{line} --listen 0")).await;
    (running, Site::at(&link))
}

/// Starts a command line, and waits for the first line that it prints.
async fn first_line(shell: &Shell, line: &str) -> (Running, String) {
    let file = format!("printed-{}", fastrand::u64(..));
    let running = shell.start(&format!("{line} > {file}"));
    (running, shell.await_lines(&file, 1).await.remove(0))
}

impl Site {
    fn at(link: &str) -> Self {
        let url = Url::parse(link).unwrap();
        let token = url.query_pairs().find(|(name, _)| name == "token").unwrap_or_default().1.into_owned();
        Self { link: link.to_owned(), address: url[Position::BeforeHost..Position::AfterPort].to_owned(), token }
    }

    async fn get(&self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), &[], "").await
    }

    /// Sends a request with the link's token, as a script would.
    async fn send(&self, request: &str, headers: &[&str], body: &str) -> Reply {
        let bearer = format!("Authorization: Bearer {}", self.token);
        http::send(&self.address, request, &[headers, &[&bearer]].concat(), body).await
    }

    /// The header that a browser sends with the dashboard's own forms.
    fn origin(&self) -> String {
        format!("Origin: http://{}", self.address)
    }
}
