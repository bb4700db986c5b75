//! Who is let in: the printed link, the cookie, and a token that the user gives.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::Value;

use super::browser::{Browser, ENTER};
use super::http::{Reply, get, send};
use super::{DEMO, Site, first_line, serve};
use crate::shell::Shell;

on_servers!(a_browser_stays_signed_in_to_two_dashboards_until_one_restarts);

const AS_A_BROWSER: &str = "Accept: text/html,*/*;q=0.8";
const PAUSE: &str = "POST /act?queue=reports";

/// The header that sends back the cookie of a reply.
fn cookie(reply: &Reply) -> String {
    format!("Cookie: {}", reply.header("set-cookie").unwrap().split(';').next().unwrap())
}

async fn open_link(site: &Site, headers: &[&str]) -> Reply {
    send(&site.address, &format!("GET /?token={}", site.token), &[headers, &[AS_A_BROWSER]].concat(), "").await
}

#[tokio::test]
async fn without_the_printed_token_only_metrics_and_health_answer() {
    let shell = Shell::with_url("");
    for flags in ["", "--read-only"] {
        let (_web, site) = serve(&shell, &format!("{DEMO} {flags}")).await;
        for path in ["/", "/queue?queue=reports", "/download", "/workers", "/nowhere", "/?token=", "/?token=wrong"] {
            let reply = get(&site.address, path).await;
            assert_eq!(reply.status, 401, "{path}");
            assert!(reply.body.contains("Open the link"), "{reply:?}");
            assert!(!reply.body.contains("memory://"), "{reply:?}");
            assert!(!reply.body.contains(&site.token), "{reply:?}");
        }
        assert_eq!(send(&site.address, PAUSE, &[&site.origin()], "action=Pause").await.status, 401);
        for path in ["/metrics", "/health"] {
            assert_eq!(get(&site.address, path).await.status, 200, "{path}");
        }
    }
}

#[tokio::test]
async fn a_script_takes_the_token_from_json_and_nothing_logs_it() {
    let shell = Shell::with_url("");
    let (web, line) = first_line(&shell, &format!("{DEMO} --json --listen 0")).await;
    let site = Site::at(serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap());
    let challenge = get(&site.address, "/").await;
    assert!(challenge.header("www-authenticate").unwrap().starts_with("basic"), "some clients wait to be asked");
    let password = format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("anyone:{}", site.token)));
    assert_eq!(send(&site.address, "GET /", &[&password], "").await.status, 200);
    let page = get(&site.address, &format!("/queue?queue=reports&token={}", site.token)).await;
    assert_eq!(page.status, 200);
    assert!(!page.body.contains(&site.token));
    assert_eq!(site.send(PAUSE, &[&site.origin()], "action=Pause").await.status, 303);

    web.signal(Signal::TERM);
    let log = web.finish().await.stderr;
    assert!(log.contains("an operator has acted"), "{log}");
    assert!(!log.contains(&site.token), "{log}");
}

#[tokio::test]
async fn the_link_is_exchanged_for_a_cookie_that_does_not_bypass_the_host_and_origin_checks() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, DEMO).await;
    let deep_link = format!("GET /queue?token={}&queue=a%26b", site.token);
    let reply = send(&site.address, &deep_link, &[AS_A_BROWSER], "").await;
    assert_eq!(reply.status, 303);
    assert_eq!(reply.header("location"), Some("./queue?queue=a%26b"));
    assert!(reply.header("set-cookie").unwrap().ends_with("; httponly; samesite=lax"));
    assert!(!reply.head.contains(&site.token));

    let cookie = cookie(&reply);
    let among_others = cookie.replace("Cookie: ", "Cookie: theme=café; ");
    assert_eq!(send(&site.address, "GET /", &[&among_others], "").await.status, 200);
    assert_eq!(send(&site.address, "GET /", &[&format!("{cookie}0")], "").await.status, 401);
    assert_eq!(send(&site.address, PAUSE, &[&cookie, "Origin: http://127.0.0.1:1"], "action=Pause").await.status, 403);
    assert_eq!(open_link(&site, &["Host: other.example"]).await.status, 403);
}

#[tokio::test]
async fn the_cookie_suits_a_tunnel_and_a_proxy_with_tls() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, DEMO).await;
    let tunnelled = open_link(&site, &["Host: localhost:9000"]).await;
    assert!(cookie(&tunnelled).starts_with("Cookie: coordq-9000="));
    let proxied = open_link(&site, &["X-Forwarded-Proto: https"]).await;
    assert!(proxied.header("set-cookie").unwrap().ends_with("; secure"));
}

#[tokio::test]
async fn off_loopback_the_printed_token_also_guards_the_metrics() {
    let shell = Shell::with_url("");
    let (_web, link) = first_line(&shell, &format!("{DEMO} --read-only --listen 0.0.0.0:0 2> log")).await;
    let site = Site::at(&link);
    assert!(site.address.starts_with("127.0.0.1:"), "{link}");
    shell.await_text("log", "plain HTTP").await;
    for (path, status) in [("/", 401), ("/metrics", 401), ("/health", 200)] {
        assert_eq!(get(&site.address, path).await.status, status, "{path}");
    }
    assert_eq!(site.get("/metrics").await.status, 200);
}

#[tokio::test]
async fn a_given_token_is_not_printed_and_guards_all_but_the_health_check() {
    let shell = Shell::with_url("");
    shell.fails(&format!("{DEMO} --token ' '"), 2, "empty").await;
    shell.write("token", "\u{feff}sesame\r\n");
    let (_web, Site { link, address, .. }) = serve(&shell, &format!("{DEMO} --token-file token")).await;
    assert_eq!(link, format!("http://{address}/"));
    for (path, status) in [("/", 401), ("/metrics", 401), ("/download", 401), ("/health", 200)] {
        assert_eq!(get(&address, path).await.status, status, "{path}");
    }
    for (given, status) in [("Bearer sesame", 200), ("Basic dXNlcjpzZXNhbWU=", 200), ("Bearer sesam", 401)] {
        assert_eq!(send(&address, "GET /", &[&format!("Authorization: {given}")], "").await.status, status, "{given}");
    }
    let challenge = send(&address, "GET /", &[AS_A_BROWSER], "").await;
    assert!(challenge.header("www-authenticate").unwrap().starts_with("basic"), "a browser asks for the password");
}

async fn a_browser_stays_signed_in_to_two_dashboards_until_one_restarts(shell: Shell) {
    shell.ok("coordq publish q precious").await;
    let ((web, site), (_demo, demo)) = (serve(&shell, "coordq web").await, serve(&shell, DEMO).await);
    let browser = Browser::on(&site).await;
    browser.shows("q has 1 message to run").await;
    assert_eq!(browser.value("location.href").await, format!("http://{}/", site.address));
    assert_eq!(browser.value("document.referrer + document.cookie").await, "");

    browser.visit(&format!("http://{}/", demo.address)).await;
    browser.shows("This dashboard needs its token").await;
    // A click on another site's page is held to stricter rules for cookies than a typed address.
    browser.visit(&format!("data:text/html,<a href='{}'>demo</a>", demo.link)).await;
    browser.click("a").await;
    browser.shows("thumbnails").await;
    browser.open("/queue?queue=q").await;
    browser.click("[value=Pause]").await;
    browser.shows("Paused the queue.").await;

    web.signal(Signal::TERM);
    web.finish().await;
    let (_web, link) = first_line(&shell, &format!("coordq web --listen {}", site.address)).await;
    browser.shows("Each start makes a new token.").await;
    assert!(!browser.text().await.contains("precious"));
    browser.visit(&site.link).await;
    browser.shows("The token is wrong").await;
    browser.type_in("[name=token]", &format!("{}{ENTER}", Site::at(&link).token)).await;
    browser.shows("Workers").await;
    assert_eq!(browser.value("location.search").await, "");
}
