//! The layout that all pages share, and the error page.

use std::sync::OnceLock;

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use coordq::ErrorKind;

use super::show::text;

pub type Rendered = Result<Html<String>, Fault>;

/// A description of the store, shown on every page so that nobody mistakes production for staging.
pub static WHEREABOUTS: OnceLock<String> = OnceLock::new();

const NAV: [(&str, &str); 4] =
    [("Queues", "."), ("Workers", "workers"), ("Schedules", "schedules"), ("Topics", "topics")];

#[derive(Default, Template)]
#[template(path = "page.html")]
pub struct Page {
    pub title: String,
    /// The page's entry in the navigation bar.
    pub section: &'static str,
    /// The outcome of the last action.
    pub notice: Option<String>,
    /// HTML that the browser keeps up to date, from the address `source` if there is one.
    pub live: String,
    pub source: Option<String>,
    /// HTML that is not refreshed, so that the user can tick and type in it.
    pub still: String,
}

/// An error, which is shown as a page.
#[derive(Clone, Debug, Template)]
#[template(path = "fault.html")]
pub struct Fault {
    status: StatusCode,
    heading: &'static str,
    detail: String,
}

impl Page {
    fn is_in(&self, section: &str) -> bool {
        self.section == section
    }

    fn whereabouts() -> &'static str {
        WHEREABOUTS.get().map_or("", String::as_str)
    }

    pub fn html(self) -> Rendered {
        Ok(Html(self.render()?))
    }
}

impl Fault {
    pub fn new(status: StatusCode, heading: &'static str, detail: impl std::fmt::Display) -> Self {
        Self { status, heading, detail: text(&detail.to_string()) }
    }

    pub fn unreachable(cause: impl std::fmt::Display) -> Self {
        let detail = format_args!("No figures are shown, since they would be old. The cause: {cause}.");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "The store cannot be reached", detail)
    }

    pub fn missing(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, "Not found", what)
    }

    pub fn wrong(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "The request is not valid", cause)
    }
}

impl From<coordq::Error> for Fault {
    fn from(error: coordq::Error) -> Self {
        match error.kind() {
            ErrorKind::Unavailable => Self::unreachable(error),
            ErrorKind::InvalidArgument | ErrorKind::InvalidName => Self::wrong(error),
            _ => Self::new(StatusCode::BAD_GATEWAY, "That did not work", error),
        }
    }
}

impl From<askama::Error> for Fault {
    fn from(error: askama::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "The page cannot be drawn", error)
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let page = Page { title: self.heading.to_owned(), live: self.render().unwrap_or_default(), ..Page::default() };
        (self.status, Html(page.render().unwrap_or(self.detail))).into_response()
    }
}
