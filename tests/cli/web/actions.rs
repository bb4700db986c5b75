//! An action in the dashboard changes only the messages that the operator saw.

use super::serve;
use crate::common::{Counts, eventually};
use crate::shell::Shell;

on_servers!(messages_that_arrived_or_changed_state_after_the_prompt_are_left_alone);

async fn messages_that_arrived_or_changed_state_after_the_prompt_are_left_alone(shell: Shell) {
    let (_web, site) = serve(&shell, "coordq web").await;
    let post = async |state: &str, form: &str| {
        site.send(&format!("POST /act?queue=q&state={state}"), &[&site.origin()], form).await
    };
    let ids = shell.ok("seq 3 | coordq publish q --lines --key k").await;
    let ids = Vec::from_iter(ids.lines());
    let question = post("ready", "all=Delete").await.body;
    assert!(question.contains("Delete all 1 ready message"), "{question}");
    let asked = question.split(r#"name="confirmed" value=""#).nth(1).unwrap().split('"').next().unwrap();
    shell.ok(&format!("coordq publish q late && coordq cancel q {} && coordq delete q {0}", ids[0])).await;
    assert!(post("ready", &format!("all=Delete&confirmed={asked}")).await.head.contains("&changed=0"));

    let moved = post("dead", &format!("action=Delete&confirmed={asked}&id={}", ids[1])).await;
    assert!(moved.head.contains("&changed=0&unchanged=1"), "{moved:?}");
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 0 });

    shell.ok(r"coordq publish 'a\b' x --delay 1h && coordq publish 'a\\b' x").await;
    eventually("the front page warns of the queue", async || {
        site.get("/").await.body.contains(r"a\\b has 1 message to run")
    })
    .await;
    assert!(site.get("/").await.body.contains(r"a\b has 1 scheduled message and no consumer"));
    let metrics = site.get("/metrics").await.body;
    assert!(metrics.contains(r#"full{queue="a\\b"}"#));
    assert!(metrics.contains(r#"full{queue="a\\\\b"}"#));
}
