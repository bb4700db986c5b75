//! Who is let in, and what they may do.

use super::http::{get, send};
use super::serve;
use crate::shell::Shell;

const DEMO: &str = "coordq web --demo";
const PAUSE: &str = "POST /act?queue=reports";

async fn is_paused(site: &str) -> bool {
    get(site, "/metrics").await.body.contains("coordq_queue_paused{queue=\"reports\"} 1")
}

#[tokio::test]
async fn only_a_post_from_its_own_pages_changes_anything() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, &format!("{DEMO} --allow-host queues.example")).await;
    let page = get(&site, "/").await;
    assert!(page.body.contains("thumbnails") && page.head.contains("content-security-policy: default-src 'none';"));
    assert!(!page.head.contains("unsafe-"));
    for (host, status) in [("localhost:1", 200), ("Queues.Example", 200), ("other.example", 403), ("", 403)] {
        assert_eq!(send(&site, "GET /", &[&format!("Host: {host}")], "").await.status, status, "{host}");
    }
    for origin in [&[][..], &["Origin: null"], &["Origin: http://other.example"], &["Origin: http://127.0.0.1:1"]] {
        assert_eq!(send(&site, PAUSE, origin, "action=Pause").await.status, 403, "{origin:?}");
    }
    assert_eq!(get(&site, "/act?queue=reports&action=Pause").await.status, 405);
    assert!(!is_paused(&site).await);
    assert_eq!(send(&site, PAUSE, &[&format!("Origin: http://{site}")], "action=Pause").await.status, 303);
    crate::common::eventually("it is paused", async || is_paused(&site).await).await;
}

#[tokio::test]
async fn read_only_has_no_buttons_and_takes_no_changes() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, &format!("{DEMO} --read-only")).await;
    let page = get(&site, "/queue?queue=reports").await.body;
    assert!(page.contains("north") && !page.contains("name=\"action\""));
    assert_eq!(send(&site, PAUSE, &[&format!("Origin: http://{site}")], "action=Pause").await.status, 403);
    assert!(!is_paused(&site).await);
}

#[tokio::test]
async fn a_token_guards_all_but_the_health_check_and_is_needed_off_loopback() {
    let shell = Shell::with_url("");
    // An address that is set aside for documentation, and so is not this machine's.
    shell.fails(&format!("{DEMO} --listen 192.0.2.1:8420"), 2, "not loopback").await;
    shell.fails(&format!("{DEMO} --token ' '"), 2, "empty").await;
    shell.write("token", "\u{feff}sesame\r\n");
    let (_web, site) = serve(&shell, &format!("{DEMO} --token-file token")).await;
    for (path, status) in [("/", 401), ("/metrics", 401), ("/download", 401), ("/health", 200)] {
        assert_eq!(get(&site, path).await.status, status, "{path}");
    }
    for (given, status) in [("Bearer sesame", 200), ("Basic dXNlcjpzZXNhbWU=", 200), ("Bearer sesam", 401)] {
        assert_eq!(send(&site, "GET /", &[&format!("Authorization: {given}")], "").await.status, status, "{given}");
    }
}

#[tokio::test]
async fn a_wrong_address_names_its_fault() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, DEMO).await;
    for (path, status, cause) in [
        ("/nowhere", 404, "no such page"),
        ("/queue?queue=typo", 404, "no queue"),
        ("/queue?queue=reports&state=asleep", 400, "not a state"),
        ("/queue?queue=reports&from=x", 400, "not a bookmark"),
        ("/message?queue=reports&id=7", 400, "id"),
        ("/message?queue=reports&id=r4-0-0000000000000000", 404, "is not in"),
    ] {
        let reply = get(&site, path).await;
        assert!(reply.status == status && reply.body.contains(cause), "{path}: {reply:?}");
    }
    assert!(!get(&site, "/").await.body.contains("typo"));
    shell.fails(&format!("{DEMO} --listen {site}"), 1, "cannot listen").await;
}
