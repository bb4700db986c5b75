//! The checks on a request that has the token: its host, its origin, its method, read-only mode, and its address.

use super::{DEMO, Site, serve};
use crate::shell::Shell;

const PAUSE: &str = "POST /act?queue=reports";

async fn is_paused(site: &Site) -> bool {
    site.get("/metrics").await.body.contains("coordq_queue_paused{queue=\"reports\"} 1")
}

#[tokio::test]
async fn only_a_post_from_its_own_pages_changes_anything() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, &format!("{DEMO} --allow-host queues.example")).await;
    let page = site.get("/").await;
    assert!(page.body.contains("thumbnails"));
    assert!(page.head.contains("content-security-policy: default-src 'none';"));
    assert!(!page.head.contains("unsafe-"));
    for (host, status) in [("localhost:1", 200), ("Queues.Example", 200), ("other.example", 403), ("", 403)] {
        assert_eq!(site.send("GET /", &[&format!("Host: {host}")], "").await.status, status, "{host}");
    }
    for origin in [&[][..], &["Origin: null"], &["Origin: http://other.example"], &["Origin: http://127.0.0.1:1"]] {
        assert_eq!(site.send(PAUSE, origin, "action=Pause").await.status, 403, "{origin:?}");
    }
    assert_eq!(site.get("/act?queue=reports&action=Pause").await.status, 405);
    assert!(!is_paused(&site).await);
    assert_eq!(site.send(PAUSE, &[&site.origin()], "action=Pause").await.status, 303);
    crate::common::eventually("the queue is paused", async || is_paused(&site).await).await;
}

#[tokio::test]
async fn read_only_has_no_buttons_and_takes_no_changes() {
    let shell = Shell::with_url("");
    let (_web, site) = serve(&shell, &format!("{DEMO} --read-only")).await;
    let page = site.get("/queue?queue=reports").await.body;
    assert!(page.contains("north"));
    assert!(!page.contains("name=\"action\""));
    assert_eq!(site.send(PAUSE, &[&site.origin()], "action=Pause").await.status, 403);
    assert!(!is_paused(&site).await);
}

#[tokio::test]
async fn a_bad_page_or_listen_address_gets_an_error_that_names_the_cause() {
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
        let reply = site.get(path).await;
        assert_eq!(reply.status, status, "{path}: {reply:?}");
        assert!(reply.body.contains(cause), "{path}: {reply:?}");
    }
    assert!(!site.get("/").await.body.contains("typo"));
    shell.fails(&format!("{DEMO} --listen {}", site.address), 1, "cannot listen").await;
}
