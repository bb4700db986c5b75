//! The pages in a browser.

use futures::future::join_all;
use rustix::process::Signal;

use super::browser::{Browser, ENTER, TAB};
use super::{http, serve};
use crate::common::proxy::{Mode, Proxy};
use crate::common::{eventually, fresh_root, hosts};
use crate::shell::Shell;

on_servers!(
    an_operator_finds_trouble_and_mends_it,
    markup_in_user_data_is_shown_as_text,
    an_outage_shows_no_old_figures
);

const ROWS: &str = "tbody tr";
const YES: &str = ".question button";

async fn count(shell: &Shell, state: &str) -> u64 {
    shell.json("coordq stats q --json").await[0][state].as_u64().unwrap()
}

async fn an_operator_finds_trouble_and_mends_it(shell: Shell) {
    shell.ok("seq 2 | coordq publish q --lines --key k").await;
    shell.ok("coordq work q --until-empty -- sh -c 'echo no such user >&2; exit 65'").await;
    let (_web, site) = serve(&shell, "coordq web").await;
    let browser = Browser::on(&site).await;
    shell.ok("seq 60 | coordq publish q --lines && coordq publish q odd --kind rare").await;
    browser.shows("q has 61 messages to run and no consumer.").await;
    assert!(browser.text().await.contains("before publishing stops"));

    browser.click(".warning a[href*=blocking]").await;
    browser.shows("no such user").await;
    browser.click("a.id").await;
    browser.shows("k (blocked)").await;
    browser.click("[value=Retry]").await;
    browser.shows("Retried 1 message.").await;
    assert_eq!(count(&shell, "dead").await, 0);

    browser.open("/queue?queue=q").await;
    assert_eq!(browser.count(ROWS).await, 50);
    browser.click("a[rel=next]").await;
    browser.shows("First page").await;
    assert_eq!(browser.count(ROWS).await, count(&shell, "ready").await - 50);
    browser.type_in("[name=kind]", &format!("rare{ENTER}")).await;
    eventually("the list is filtered", async || browser.count(ROWS).await == 1).await;
    browser.click("[name=all][value=Delete]").await;
    browser.shows("Delete every ready message of the kind “rare” in q?").await;
    assert_eq!(shell.json("coordq ls q --kind rare --json").await.len(), 1);
    browser.click(YES).await;
    browser.shows("Deleted 1 message.").await;

    browser.open("/queue?queue=q").await;
    browser.click("#tick-all").await;
    browser.click("[name=action][value=Hold]").await;
    browser.shows("Held 50 messages.").await;
    browser.click(".tabs a[href$=held]").await;
    browser.click("[name=all][value=Unhold]").await;
    browser.click(YES).await;
    browser.shows("Removed the hold on 50 messages.").await;
    assert_eq!(count(&shell, "held").await, 0);

    for (button, is_paused) in [("Pause", true), ("Resume", false)] {
        let tab = async || {
            browser.press(TAB).await;
            browser.value("document.activeElement.value").await == button
        };
        eventually("the button has the focus", tab).await;
        browser.press(ENTER).await;
        browser.shows(&format!("{button}d the queue.")).await;
        assert_eq!(shell.json("coordq stats q --json").await[0]["paused"], is_paused);
    }

    let work = "coordq --url \"$COORDQ_URL?session_timeout=4s&orphan_grace=1h\" work q --name slow -- sh -c";
    let worker = shell.start(&format!("{work} 'echo >> runs; echo coordq-progress: halfway >&2; sleep 100'"));
    shell.await_lines("runs", 1).await;
    browser.open("/workers").await;
    browser.click("a.id").await;
    browser.shows("halfway").await;
    browser.click("[value=Cancel]").await;
    browser.click(YES).await;
    browser.shows("dead, cancelled").await;
    let _orphan_monitor = shell.start("coordq work q --kind none -- true");
    worker.signal(Signal::KILL);
    browser.open("/workers").await;
    browser.shows("of its grace of 1h left").await;
}

async fn markup_in_user_data_is_shown_as_text(shell: Shell) {
    const MARKUP: &str = r#""'><img id=x src=x><script>window.ran=1</script>&amp;"#;
    shell.write("markup", MARKUP);
    let setting = r#"set -e; m=$(cat markup); export m
        coordq publish "$m" "$m" --kind "$m" --title "$m" --key "$m" --header "<i id>=$m"
        coordq merge "$m" --title "$m" --fields '{"<img id=x>": "<img id=x>"}'
        coordq work "$m" --name "$m" --until-empty -- sh -c 'echo "$m" >&2; exit 65'
        coordq config "$m" keep_completed=true; coordq publish "$m" "$m"
        coordq work "$m" --result --until-empty -- cat; coordq publish "$m" "$m"
        coordq cron add "$m" "$m" @yearly; coordq topic bind "$m" "$m""#;
    shell.ok(setting).await;
    let work = r#"coordq work "$(cat markup)" --name "$(cat markup)" -- sh -c 'echo "coordq-progress: $(cat)" >&2; sleep 100'"#;
    let (_worker, (_web, site)) = (shell.start(work), serve(&shell, "coordq web").await);
    let is_reported = async || shell.ok("coordq ls --state running --json").await.contains(r#""progress":""#);
    eventually("the command reports its progress", is_reported).await;
    let browser = Browser::on(&site).await;
    browser.be_a_phone().await;
    let check = async |times: usize| {
        let text = browser.text().await;
        assert!(text.matches(MARKUP).count() >= times, "{times} times in {text}");
        assert_eq!(browser.count("#x, main i, main script").await, 0);
        assert_eq!(browser.value("window.ran ?? 0").await, 0);
        assert_eq!(browser.value("document.documentElement.scrollWidth <= innerWidth").await, true);
    };
    for page in ["/", "/workers", "/schedules", "/topics"] {
        browser.open(page).await;
        check(2).await;
    }
    let name = String::from_iter(url::form_urlencoded::byte_serialize(MARKUP.as_bytes()));
    for (state, in_list, in_message) in [("running", 3, 4), ("completed", 2, 3), ("dead", 6, 8)] {
        browser.open(&format!("/queue?queue={name}&state={state}")).await;
        check(in_list).await;
        browser.click("a.id").await;
        browser.shows("download").await;
        check(in_message).await;
    }
    let download = browser.value("document.querySelector('a[href^=download]').getAttribute('href')").await;
    let download = site.get(&format!("/{}", download.as_str().unwrap())).await;
    assert!(download.body == MARKUP);
    assert!(download.head.contains("content-disposition: attachment"));
    browser.open(&format!("/queue?queue={name}&state=dead&kind={name}&key={name}&error={name}")).await;
    assert_eq!(browser.value("document.querySelector('[name=kind]').value").await, MARKUP);
    browser.click("[name=all][value=Delete]").await;
    browser.shows("cannot be undone").await;
    check(4).await;
    browser.open(&format!("/queue?queue=no{name}")).await;
    check(1).await;
}

async fn an_outage_shows_no_old_figures(shell: Shell) {
    let proxies = join_all(hosts(shell.scheme()).into_iter().map(Proxy::to)).await;
    let members = Vec::from_iter(proxies.iter().map(|proxy| &*proxy.address)).join(",");
    let shell = Shell::with_url(&format!("{}://{members}/{}", shell.scheme(), fresh_root()));
    shell.ok("coordq publish q precious").await;
    let (web, site) = serve(&shell, "coordq web").await;
    let browser = Browser::on(&site).await;
    browser.open("/queue?queue=q").await;
    browser.shows("precious").await;

    proxies.iter().for_each(|proxy| proxy.set(Mode::Silent));
    browser.shows("The store cannot be reached").await;
    assert!(!browser.text().await.contains("precious"));
    let metrics = http::get(&site.address, "/metrics").await.body;
    assert!(metrics.contains("coordq_store_up 0"));
    assert!(!metrics.contains("coordq_queue_messages"));
    assert_eq!(http::get(&site.address, "/health").await.status, 503);
    proxies.iter().for_each(|proxy| proxy.set(Mode::Open));
    browser.shows("precious").await;

    web.signal(Signal::TERM);
    assert_eq!(web.finish().await.code, 0);
    browser.shows("The dashboard cannot be reached").await;
    assert!(!browser.text().await.contains("precious"));
}
