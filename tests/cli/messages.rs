//! Publishing, polling, subscribing and inspecting.

use serde_json::json;

use crate::common::{Counts, eventually};
use crate::shell::Shell;

on_servers!(
    poll_gives_back_the_exact_bytes,
    a_duplicate_title_exits_with_3_and_prints_the_first_id,
    lines_read_alike_however_the_file_was_saved,
    lines_are_sent_when_the_input_pauses,
    bad_input_says_what_was_stored,
    a_message_that_cannot_be_written_stays,
    subscribing_into_a_pipe_must_be_asked_for,
    listings_show_every_field_and_no_raw_control_character,
    delete_and_destroy_have_their_exit_codes,
    bench_removes_its_queue,
);

async fn poll_gives_back_the_exact_bytes(shell: Shell) {
    let bytes: Vec<u8> = (0..=255).cycle().take(512 * 1024).collect();
    shell.write("in", &bytes);
    shell.ok("coordq publish q < in && coordq publish q '' && coordq publish q -- '-x $(y)'").await;
    shell.ok("coordq poll q > out").await;
    assert!(shell.read("out") == bytes);
    assert_eq!(shell.ok("coordq poll q").await, "");
    assert_eq!(shell.ok("coordq poll q").await, "-x $(y)");
    shell.fails("coordq poll q", 3, "").await;
    shell.fails("coordq poll q --wait 200ms", 3, "").await;

    let waiting = shell.start("coordq poll q --wait 50s");
    shell.ok("coordq publish q late").await;
    assert_eq!(waiting.finish().await.stdout, "late");
}

async fn a_duplicate_title_exits_with_3_and_prints_the_first_id(shell: Shell) {
    let id = shell.ok("coordq publish q a --title t").await;
    let again = shell.run("coordq publish q b --title t").await;
    assert_eq!(again.code, 3);
    assert_eq!(again.stdout, id);
}

async fn lines_read_alike_however_the_file_was_saved(shell: Shell) {
    for file in ["a\n b \né\n", "a\r\n b \r\né\r\n", "\u{feff}a\n b \né", "\u{feff}\r\n\na\n\r\n b \n\né\n\n"] {
        shell.write("in", file);
        assert_eq!(shell.ok("coordq publish q --lines < in").await.lines().count(), 3);
        shell.ok("coordq subscribe q --until-empty > out").await;
        assert_eq!(shell.lines("out"), ["a", " b ", "é"], "{file:?}");
    }
}

async fn lines_are_sent_when_the_input_pauses(shell: Shell) {
    // The second line is finished only once the first has been received.
    shell.ok("{ printf 'one\\ntw'; coordq poll q --wait 50s > first; echo o; } | coordq publish q --lines").await;
    assert_eq!(shell.lines("first"), ["one"]);
    assert_eq!(shell.ok("coordq poll q").await, "two");
}

async fn bad_input_says_what_was_stored(shell: Shell) {
    let too_long = "x".repeat(512 * 1024 + 1);
    shell.write("large", &too_long);
    shell.write("utf16", b"\xff\xfea\0\n\0");
    shell.fails("coordq publish q < large", 1, "512 KiB").await;
    shell.fails("coordq publish q < /dev/zero", 1, "512 KiB").await;
    shell.fails("coordq publish q --lines < utf16", 1, "UTF-16").await;
    shell.fails("printf 'a\\rb\\r' | coordq publish q --lines", 1, "CR alone").await;
    shell.fails("coordq publish '' x", 2, "queue name").await;
    shell.fails("echo x | coordq publish q --lines --kind ''", 2, "nothing is stored").await;
    assert_eq!(shell.ok("coordq stats --json").await, "");

    shell.write("in", format!("a\n\nb\n{too_long}\nc\n"));
    shell
        .fails("coordq publish q --lines < in", 1, "line 4 is over the payload limit of 512 KiB; lines 1-3 are stored")
        .await;
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 0 });
}

async fn a_message_that_cannot_be_written_stays(shell: Shell) {
    shell.ok("coordq publish q x && touch read-only").await;
    shell.fails("coordq poll q 1< read-only", 1, "cannot write").await;
    shell.fails("coordq subscribe q --until-empty 1< read-only", 1, "cannot write").await;
    assert_eq!(shell.counts().await, Counts { ready: 1, running: 0, completed: 0 });
    assert_eq!(shell.json("coordq ls q --json").await[0]["attempts"], 0);
}

async fn subscribing_into_a_pipe_must_be_asked_for(shell: Shell) {
    shell.ok("seq 5 | coordq publish q --lines").await;
    shell.fails("coordq subscribe q", 2, "--auto-ack").await;
    assert_eq!(shell.ok("coordq subscribe q --auto-ack --count 2").await, "1\n2\n");
    assert_eq!(shell.json("coordq subscribe q --auto-ack --count 1 --json").await[0]["payload"], "3");
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 3 });

    // The subscriber stops when its reader stops, and never joins its first line to an unfinished line in the file.
    assert_eq!(shell.ok("coordq subscribe q --auto-ack | head -n 2").await, "4\n5\n");
    shell.ok("printf torn > out; coordq publish q whole; coordq subscribe q --until-empty >> out").await;
    assert_eq!(shell.lines("out"), ["torn", "whole"]);
}

async fn listings_show_every_field_and_no_raw_control_character(shell: Shell) {
    let hostile = "\u{1b}[2J\u{9b}x";
    shell.write("text", hostile);
    shell.write("binary", [0xff, 0]);
    let id = shell.ok(r#"coordq publish q --title "$(cat text)" --kind k --priority 7 < text"#).await;
    shell.ok(r#"coordq publish q < binary && coordq publish "$(cat text)" x"#).await;

    let mut listed = shell.json("coordq ls q --json").await;
    assert!(listed[0].as_object_mut().unwrap().remove("published_at").is_some());
    let expected = json!({
        "id": id.trim(), "state": "ready", "title": hostile, "kind": "k", "priority": 7, "attempts": 0, "after": [], "blocks_key": false, "cancelled": false, "key": null, "progress": null, "crashes": 0,
        "error": null, "errors": [], "queue": "q", "expires_at": null, "started_at": null, "ended_at": null, "fields": {},
        "due_at": null, "host": null, "worker": null, "headers": {}, "result": null, "payload": hostile,
    });
    assert_eq!(listed[0], expected);
    assert_eq!(listed[1]["payload_base64"], json!("/wA="));
    for (filter, count) in [("--limit 1", 1), ("--kind k", 1), ("--state READY", 2), ("--state running", 0)] {
        assert_eq!(shell.json(&format!("coordq ls q --json {filter}")).await.len(), count, "{filter}");
    }
    for line in ["coordq ls q", "coordq ls q --json", "coordq stats", "coordq stats --json"] {
        let shown = shell.ok(line).await;
        assert!(shown.contains("[2J"), "{shown:?}");
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
    }
    shell.fails("coordq ls typo", 1, "no queue").await;
    shell.fails("coordq stats typo", 1, "no queue").await;

    shell.ok("seq 3000 | coordq publish q --lines | head -n 1").await;
    let cut_short = shell.run("{ coordq ls q --json; echo $? >&2; } | head -n 1").await;
    assert_eq!(cut_short.stderr, "0\n");
    assert_eq!(shell.counts().await, Counts { ready: 3002, running: 0, completed: 0 });
}

async fn delete_and_destroy_have_their_exit_codes(shell: Shell) {
    let ids = shell.ok("seq 2 | coordq publish q --lines && coordq publish q 3 --title t").await;
    let ids: Vec<&str> = ids.lines().collect();
    let worker = shell.start("coordq work q --name night-shift --shutdown-timeout 0s -- sleep 100");
    eventually("the first message is running", async || shell.counts().await.running == 1).await;
    assert_eq!(shell.json("coordq ls q --state running --json").await[0]["worker"], "night-shift");

    shell.fails(&format!("coordq delete q {}", ids[0]), 1, "running").await;
    assert_eq!(shell.ok(&format!("coordq delete q {}", ids[1])).await.trim(), ids[1]);
    shell.fails(&format!("coordq delete q {}", ids[1]), 3, "no message").await;
    assert_eq!(shell.ok("coordq delete q --title t").await.trim(), ids[2]);

    shell.fails("coordq destroy q", 2, "--force").await;
    shell.ok("coordq destroy q --force").await;
    let ended = worker.finish().await;
    assert_eq!(ended.code, 1, "{ended:?}");
    assert!(ended.stderr.contains("was destroyed"), "{ended:?}");
    shell.fails("coordq destroy q --force", 3, "no queue").await;
}

async fn bench_removes_its_queue(shell: Shell) {
    let report = shell.json("coordq bench --json --messages 500 --bytes 2000 --consumers 2").await.remove(0);
    assert!(report["drain_per_s"].as_u64().unwrap() > 0);
    assert_eq!(shell.ok("coordq stats --json").await, "");
}
