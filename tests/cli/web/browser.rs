//! Headless Chromium, through WebDriver.

use std::process::Stdio;

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Site, http};
use crate::common::{eventually, soon};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
const FLAGS: [&str; 10] = [
    "--headless",
    "--window-size=1280,900",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// Lets one browser run at a time, because more would starve the servers on a small machine.
static TURN: Semaphore = Semaphore::const_new(1);

pub struct Browser {
    driver: Child,
    address: String,
    session: String,
    site: String,
    profile: TempDir,
    _turn: SemaphorePermit<'static>,
}

impl Browser {
    /// Starts a browser, and opens the link that the dashboard printed.
    pub async fn on(site: &Site) -> Self {
        let turn = TURN.acquire().await.unwrap();
        let (profile, mut command) = (TempDir::new().unwrap(), Command::new("chromedriver"));
        command.arg("--port=0").env("TMPDIR", profile.path()).process_group(0);
        let mut driver = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().expect("chromedriver");
        let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines();
        let address = loop {
            let line = soon(lines.next_line()).await.unwrap().expect("chromedriver says its port");
            if let Some((_, port)) = line.split_once("successfully on port ") {
                break format!("127.0.0.1:{}", port.trim_end_matches('.'));
            }
        };
        let mut browser =
            Self { driver, address, session: String::new(), site: site.address.clone(), profile, _turn: turn };
        let mut args = Vec::from(FLAGS.map(str::to_owned));
        args.push(format!("--user-data-dir={}", browser.profile.path().join("profile").display()));
        args.extend(geteuid().is_root().then(|| "--no-sandbox".to_owned()));
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } });
        browser.session = format!("/{}", browser.call("", wanted).await.unwrap()["sessionId"].as_str().unwrap());
        browser.visit(&site.link).await;
        browser
    }

    async fn call(&self, command: &str, arguments: Value) -> Result<Value, Value> {
        let request = format!("POST /session{}{command}", self.session);
        let reply = http::send(&self.address, &request, &[], &arguments.to_string()).await;
        let value = serde_json::from_str::<Value>(&reply.body).unwrap()["value"].take();
        if reply.status == 200 { Ok(value) } else { Err(value) }
    }

    pub async fn open(&self, path: &str) {
        self.visit(&format!("http://{}{path}", self.site)).await;
    }

    pub async fn visit(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await.unwrap();
    }

    /// The value of an expression in the page, or null while there is no page.
    pub async fn value(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .await
            .unwrap_or_default()
    }

    pub async fn count(&self, selector: &str) -> Value {
        self.value(&format!("document.querySelectorAll({selector:?}).length")).await
    }

    /// The text of the page that a person can see.
    pub async fn text(&self) -> String {
        self.value("document.body.innerText").await.as_str().unwrap_or_default().to_owned()
    }

    pub async fn shows(&self, text: &str) {
        eventually(&format!("the page shows {text:?}"), async || self.text().await.contains(text)).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub async fn type_in(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": text })).await;
    }

    /// Sends a WebDriver command to an element. It retries, because the page replaces elements as it keeps itself up to date.
    async fn act(&self, selector: &str, verb: &str, arguments: Value) {
        let once = async || {
            let found = self.call("/element", json!({ "using": "css selector", "value": selector })).await.ok()?;
            let element = found.as_object()?.values().next()?.as_str()?;
            self.call(&format!("/element/{element}/{verb}"), arguments.clone()).await.ok()
        };
        eventually(&format!("{selector} takes a {verb}"), async || once().await.is_some()).await;
    }

    pub async fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key }));
        self.call("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] }))
            .await
            .unwrap();
    }

    pub async fn be_a_phone(&self) {
        let screen = json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false });
        let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": screen });
        self.call("/goog/cdp/execute", command).await.unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let group = self.driver.id().and_then(|id| Pid::from_raw(id as i32));
        group.map(|group| kill_process_group(group, Signal::KILL));
    }
}
