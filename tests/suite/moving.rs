//! Export and import.

use futures::TryStreamExt;
use serde_json::json;

use super::faulty::Fault;
use super::site::{Kind, Site, assert_error, close, drain, info, publish_numbers, seconds};
use crate::schema::{QueueId, Uid};
use crate::store::Op;
use crate::{ErrorKind, Imported, MAX_PAYLOAD_BYTES, Queue, Raw, Result, State, Unique};

on_every_store!(
    a_message_that_changes_state_during_an_export_is_exported_once,
    every_state_and_option_survives_an_export_and_an_import,
    an_import_that_is_cut_off_anywhere_doubles_nothing,
    concurrent_imports_and_an_import_into_the_source_store_each_message_once,
    an_import_keeps_to_the_limits_and_titles_of_its_queue,
    files_with_no_ids_that_begin_alike_are_each_stored_whole,
    a_file_with_no_ids_is_told_from_an_unfinished_one_that_begins_alike,
    an_import_with_no_ids_that_is_cut_off_anywhere_doubles_nothing,
    an_import_that_is_taken_over_while_it_runs_says_so,
    an_unfinished_import_of_the_first_release_is_resumed,
    equal_messages_of_one_export_are_all_imported,
    a_queue_over_its_limits_is_imported_whole,
    a_message_cancelled_as_it_runs_is_imported_dead,
);

pub async fn export(queue: &Queue<Raw>) -> Vec<String> {
    queue.export().try_collect().await.unwrap()
}

pub async fn import(queue: &Queue<Raw>, lines: &[impl AsRef<str>]) -> Result<Imported> {
    let mut import = queue.import();
    lines.iter().try_for_each(|line| import.add(line.as_ref().as_bytes()))?;
    import.finish().await
}

fn lines_of(payloads: &[impl AsRef<str>]) -> Vec<String> {
    payloads.iter().map(|payload| json!({ "payload": payload.as_ref() }).to_string()).collect()
}

/// Starts an import and leaves it unfinished. It flushes after each line, as an import from a slow pipe does.
async fn begin_import(queue: &Queue<Raw>, lines: &[String]) -> crate::Import {
    let mut import = queue.import();
    for line in lines {
        import.add(line.as_bytes()).unwrap();
        import.flush().await.unwrap();
    }
    import
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

async fn every_state_and_option_survives_an_export_and_an_import(site: Site) {
    let (old, hour) = (site.queue().await, seconds(3600));
    old.configure(|settings| (settings.min_backoff, settings.max_attempts) = (hour, 9)).await.unwrap();
    let (binary, largest): (Vec<u8>, _) = ((0..=255).collect(), vec![0xff; MAX_PAYLOAD_BYTES]);
    old.publish(&largest).title("once").unique(Unique::For(hour)).await.unwrap();
    old.poll().await.unwrap().unwrap().ack_with(Raw::from(largest)).await.unwrap();
    old.publish("dead").title("dead").await.unwrap();
    old.poll().await.unwrap().unwrap().reject("why\n\u{1b}").await.unwrap();
    old.publish("retrying").max_attempts(3).await.unwrap();
    let failing = old.poll().await.unwrap().unwrap();
    failing.merge(&json!({ "n": u64::MAX, "x": 0.1 })).unwrap();
    failing.fail("again").await.unwrap();
    old.publish("running").await.unwrap();
    let _running = old.poll().await.unwrap().unwrap();
    old.publish(&binary).priority(9).kind("kind").header("é", "\0").expires_in(hour).keep().await.unwrap();
    old.publish("").unique(Unique::WhileRunning).await.unwrap();
    old.publish([b'x'; 3000]).delay(hour).unique(Unique::UntilStarted).await.unwrap();
    let held = old.publish("held").title("title").hold().delay(hour).await.unwrap().id();

    // The messages pass through the memory store on their way, which is another kind of store than either server.
    let (between, new) = (Site::new(Kind::Memory).await.queue().await, site.another().await.queue().await);
    let lines = export(&old).await;
    assert_eq!(import(&between, &lines).await.unwrap(), Imported { stored: 8, ..Imported::default() });
    import(&new, &export(&between).await).await.unwrap();
    let expected = lines[1..].iter().map(|line| line.replace(r#""state":"running""#, r#""state":"ready""#));
    assert!(expected.eq(export(&new).await.split_off(1)));
    assert_eq!(new.settings().await.unwrap(), old.settings().await.unwrap());
    assert_eq!(new.stats().await.unwrap().bytes, old.stats().await.unwrap().bytes);
    assert_eq!(new.client.audit().await.unwrap(), []);

    assert_eq!(new.get(held).await.unwrap().unwrap().state, State::Held);
    for title in ["once", "title"] {
        assert!(new.publish("").title(title).await.unwrap().is_duplicate(), "{title}");
    }
    assert!(!new.publish("").title("dead").await.unwrap().is_duplicate());
    assert_eq!(new.poll().await.unwrap().unwrap().payload()[..], binary);
}

async fn an_import_that_is_cut_off_anywhere_doubles_nothing(site: Site) {
    let old = site.queue().await;
    publish_numbers(&old, 0..40).await;
    for (write, fault) in (0..).flat_map(|write| [(write, Fault::DieBefore), (write, Fault::DieAfter)]) {
        let site = site.another().await;
        let (rig, new) = (site.rig("orphan_grace=0s").await, site.queue().await);
        rig.faults.trap_nth(write, fault.clone());
        // The first import does not get the export's last line, so it never finishes.
        let lines = export(&old).await;
        rig.faults.sprung.run_until_cancelled(import(&rig.queue(), &lines[..41])).await.transpose().ok();
        let mut arrived = drain(&new).await;
        let imported = import(&new, &export(&old).await).await.unwrap();
        assert_eq!(imported.skipped as usize, arrived.len());
        assert_eq!(imported.stored + imported.skipped, 40);
        arrived.extend(drain(&new).await);
        assert_eq!(arrived, numbers(0..40), "{fault:?} at write {write}");
        if !rig.faults.sprung.is_cancelled() {
            rig.faults.trap(|_| false, Fault::DieBefore);
            close(&new).await;
            rig.client.close().await.unwrap();
            return site.assert_tidy().await;
        }
    }
}

async fn concurrent_imports_and_an_import_into_the_source_store_each_message_once(site: Site) {
    let old = site.queue().await;
    publish_numbers(&old, 0..50).await;
    let (lines, other) = (export(&old).await, site.another().await);
    let (first, second) = (other.queue().await, other.queue().await);
    let (a, b) = tokio::join!(import(&first, &lines), import(&second, &lines));
    assert_eq!(a.unwrap().stored + b.unwrap().stored, 50);
    assert_eq!(drain(&first).await, numbers(0..50));

    old.poll().await.unwrap().unwrap().ack().await.unwrap();
    assert_eq!(import(&old, &lines).await.unwrap(), Imported { stored: 1, skipped: 49, duplicates: 0 });
    assert_eq!(drain(&old).await, [numbers(1..50), numbers(0..1)].concat());
}

async fn an_import_keeps_to_the_limits_and_titles_of_its_queue(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_messages = 3).await.unwrap();
    let first = queue.publish("first").title("taken").await.unwrap().id();
    let lines = [
        r#"{"payload":"x","title":"taken"}"#,
        r#"{"payload":"same"}"#,
        r#"{"payload":"same"}"#,
        r#"{"payload":"last"}"#,
    ];
    assert_eq!(import(&queue, &lines).await.unwrap_err().kind(), ErrorKind::QueueFull);
    queue.configure(|settings| settings.max_messages = 6).await.unwrap();
    assert_eq!(import(&queue, &lines).await.unwrap(), Imported { stored: 2, skipped: 2, duplicates: 0 });
    assert_eq!(queue.publish("later").title("taken").await.unwrap().id(), first);
    assert_eq!(drain(&queue).await, ["first", "x", "same", "same", "last"]);

    for (line, cause) in [
        (r#"{"payload":"x""#, "not one whole JSON object"),
        ("[]", "not a JSON object"),
        ("{}", "no payload"),
        (r#"{"Payload":"x"}"#, "unknown field `Payload`"),
        (r#"{"payload":1}"#, "payload: invalid type"),
        (r#"{"payload_base64":"!"}"#, "payload_base64"),
        (r#"{"payload":"","priority":10}"#, "0 to 9"),
        (r#"{"payload":"","state":"lost"}"#, "not a state"),
        (r#"{"payload":"","state":"Scheduled"}"#, "needs a due_at"),
        (r#"{"payload":"","due_at":"tomorrow"}"#, "due_at: \"tomorrow\" is not a time"),
        (r#"{"payload":"","fields":[]}"#, "fields must be a JSON object"),
        (r#"{"coordq_export":2}"#, "version 2"),
    ] {
        let error = import(&queue, &[line]).await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, cause);
    }
}

async fn a_message_that_changes_state_during_an_export_is_exported_once(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..40).await;
    let held = queue.publish("held").hold().priority(9).await.unwrap().id();
    let mut export = queue.export();
    let mut lines: Vec<String> = futures::StreamExt::take(&mut export, 3).try_collect().await.unwrap();
    // Two messages swap states during the export. One was exported already and moves to a log that is still to be read.
    // The other is not exported yet and moves to a log that the export has passed.
    let _ = queue.hold(queue.list().await.unwrap()[0].id).await.unwrap();
    let _ = queue.unhold(held).await.unwrap();
    lines.extend(export.try_collect::<Vec<_>>().await.unwrap());
    let copy = site.another().await.queue().await;
    assert_eq!(import(&copy, &lines).await.unwrap(), Imported { stored: 41, ..Imported::default() });
}

async fn files_with_no_ids_that_begin_alike_are_each_stored_whole(site: Site) {
    let queue = site.queue().await;
    for file in [&["x", "a"][..], &["x", "b"], &["x", "a"], &["x"]] {
        let imported = import(&queue, &lines_of(file)).await.unwrap();
        assert_eq!(imported, Imported { stored: file.len() as u64, ..Imported::default() }, "{file:?}");
    }
    assert_eq!(drain(&queue).await, ["x", "a", "x", "b", "x", "a", "x"]);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_file_with_no_ids_is_told_from_an_unfinished_one_that_begins_alike(site: Site) {
    let queue = site.queue().await;
    let unfinished = ["x", "y", "z", "a", "b"];
    drop(begin_import(&queue, &lines_of(&unfinished)).await);
    assert_eq!(drain(&queue).await, unfinished);
    for other in [&["x", "other"][..], &["x", "y", "z"], &["x", "y", "z", "a", "other", "more"]] {
        begin_import(&queue, &lines_of(other)).await.finish().await.unwrap();
        assert_eq!(drain(&queue).await, other);
    }
    let again = begin_import(&queue, &lines_of(&["x", "y", "z", "a", "b", "c"])).await.finish().await.unwrap();
    assert_eq!(again, Imported { stored: 1, skipped: 5, duplicates: 0 });
    assert_eq!(drain(&queue).await, ["c"]);

    // An unfinished import is recognised by the lines that it read, even if it stored only the lines that both files share.
    queue.configure(|settings| settings.max_messages = 1).await.unwrap();
    assert_eq!(import(&queue, &lines_of(&["x", "a"])).await.unwrap_err().kind(), ErrorKind::QueueFull);
    queue.configure(|settings| settings.max_messages = 9).await.unwrap();
    import(&queue, &lines_of(&["x", "b"])).await.unwrap();
    import(&queue, &lines_of(&["x", "a"])).await.unwrap();
    assert_eq!(drain(&queue).await, ["x", "x", "b", "a"]);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn an_import_with_no_ids_that_is_cut_off_anywhere_doubles_nothing(site: Site) {
    let lines = lines_of(&numbers(0..20));
    for (write, fault) in (0..).flat_map(|write| [(write, Fault::DieBefore), (write, Fault::DieAfter)]) {
        let site = site.another().await;
        let (rig, queue) = (site.rig("orphan_grace=0s").await, site.queue().await);
        rig.faults.trap_nth(write, fault.clone());
        let mut cut_off = rig.queue().import();
        lines.iter().for_each(|line| cut_off.add(line.as_bytes()).unwrap());
        rig.faults.sprung.run_until_cancelled(cut_off.flush()).await.transpose().ok();
        let mut arrived = drain(&queue).await;
        import(&queue, &lines).await.unwrap();
        arrived.extend(drain(&queue).await);
        assert_eq!(arrived, numbers(0..20), "{fault:?} at write {write}");
        if !rig.faults.sprung.is_cancelled() {
            return;
        }
    }
}

async fn an_import_that_is_taken_over_while_it_runs_says_so(site: Site) {
    let (queue, slow) = (site.queue().await, lines_of(&["x", "a"]));
    let mut first = begin_import(&queue, &slow[..1]).await;
    import(&queue, &lines_of(&["x", "b"])).await.unwrap();
    first.add(slow[1].as_bytes()).unwrap();
    assert_eq!(first.finish().await.unwrap_err().kind(), ErrorKind::Conflict);
    import(&queue, &slow).await.unwrap();
    assert_eq!(drain(&queue).await, ["x", "b", "x", "a"]);
}

async fn an_unfinished_import_of_the_first_release_is_resumed(site: Site) {
    let (rig, lines) = (site.rig("").await, lines_of(&["consumed", "left"]));
    let queue = rig.queue();
    import(&queue, &lines_of(&["other"])).await.unwrap();
    let uid = Uid::digest(&[&[0; 16], lines[0].as_bytes()].concat());
    let path = queue.find_or_create().await.unwrap().imports().join(&format!("{}-{uid}", QueueId::of(uid)));
    // The record is the format byte 1, and then Protocol Buffers field 1 with a length of ten bytes.
    let data = [vec![1, 0x0a, 10], Uid::pack([uid])].concat().into();
    rig.faults.inner.commit(&[Op::Create { path, data }]).await.unwrap();
    assert_eq!(import(&queue, &lines).await.unwrap(), Imported { stored: 1, skipped: 1, duplicates: 0 });
    assert_eq!(drain(&queue).await, ["other", "left"]);
}

async fn equal_messages_of_one_export_are_all_imported(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    old.publish("older").title("report").await.unwrap();
    let mut lines = export(&old).await;
    old.poll().await.unwrap().unwrap().ack().await.unwrap();
    old.publish("newer").title("report").await.unwrap();
    // The export has both messages, as if the title had passed from one to the other while the export ran.
    lines.insert(2, export(&old).await.remove(1));
    assert_eq!(import(&new, &lines).await.unwrap(), Imported { stored: 2, skipped: 0, duplicates: 1 });
    assert!(new.list().await.unwrap().iter().all(|message| message.title.as_deref() == Some("report")));
    assert_eq!(new.client.audit().await.unwrap(), []);
    assert_eq!(drain(&new).await, ["older", "newer"]);
    assert!(!new.publish("").title("report").await.unwrap().is_duplicate());
}

async fn a_queue_over_its_limits_is_imported_whole(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    for number in numbers(0..20) {
        old.publish(number).unique(Unique::For(seconds(3600))).await.unwrap();
    }
    old.configure(|settings| (settings.max_messages, settings.max_bytes) = (2, 2)).await.unwrap();
    let lines = export(&old).await;
    assert!(import(&new, &lines[..30]).await.unwrap_err().to_string().contains("cut short"));
    assert_eq!(import(&new, &lines).await.unwrap(), Imported { stored: 11, skipped: 9, duplicates: 0 });
    assert_eq!(export(&new).await[1..], lines[1..]);

    let in_use = site.another().await.queue().await;
    in_use.configure(|settings| settings.max_messages = 2).await.unwrap();
    in_use.publish("its own").await.unwrap();
    assert_eq!(import(&in_use, &lines).await.unwrap_err().kind(), ErrorKind::QueueFull);
}

async fn a_message_cancelled_as_it_runs_is_imported_dead(site: Site) {
    let (rig, old, new) = (site.rig("").await, site.queue().await, site.another().await.queue().await);
    let id = old.publish("unwanted").await.unwrap().id();
    let _running = super::common::soon(rig.queue().poll()).await.unwrap().unwrap();
    rig.faults.kill().await;
    let _ = old.cancel(id, "not needed").await.unwrap();
    import(&new, &export(&old).await).await.unwrap();
    let message = info(&new, id).await;
    assert_eq!(message.state, State::Dead);
    assert!(message.is_cancelled, "{message:?}");
    assert!(message.errors[0].text.contains("not needed"), "{message:?}");
}
