//! Export and import.

use futures::TryStreamExt;
use serde_json::json;

use super::faulty::Fault;
use super::site::{Kind, Site, close, drain, publish_numbers, seconds};
use crate::{ErrorKind, Imported, MAX_PAYLOAD_BYTES, Queue, Raw, Result, State, Unique};

on_every_store!(
    an_export_has_once_each_message_that_moves_while_it_runs,
    every_state_and_option_comes_through_whole,
    an_import_that_is_cut_off_anywhere_doubles_nothing,
    imports_at_once_or_into_the_source_store_each_message_once,
    an_import_keeps_to_the_limits_and_titles_of_its_queue,
);

async fn export(queue: &Queue<Raw>) -> Vec<String> {
    queue.export().try_collect().await.unwrap()
}

async fn import(queue: &Queue<Raw>, lines: &[impl AsRef<str>]) -> Result<Imported> {
    let mut import = queue.import();
    lines.iter().try_for_each(|line| import.add(line.as_ref().as_bytes()))?;
    import.finish().await
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

async fn every_state_and_option_comes_through_whole(site: Site) {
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

    // By way of another kind of store.
    let (between, new) = (Site::new(Kind::Memory).await.queue().await, site.another().await.queue().await);
    let lines = export(&old).await;
    assert_eq!(import(&between, &lines).await.unwrap(), Imported { stored: 8, ..Imported::default() });
    import(&new, &export(&between).await).await.unwrap();
    let expected = lines[1..].iter().map(|line| line.replace(r#""state":"running""#, r#""state":"ready""#));
    assert!(expected.eq(export(&new).await.split_off(1)));
    assert_eq!(new.settings().await.unwrap(), old.settings().await.unwrap());
    assert_eq!(
        (new.stats().await.unwrap().bytes, new.client.audit().await.unwrap()),
        (old.stats().await.unwrap().bytes, vec![])
    );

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
    for write in 0.. {
        let site = site.another().await;
        let (rig, new) = (site.rig("orphan_grace=0s").await, site.queue().await);
        rig.faults.trap_nth(write / 2, if write % 2 == 0 { Fault::DieBefore } else { Fault::DieAfter });
        // Without its last line, so that it is never finished.
        let lines = export(&old).await;
        rig.faults.sprung.run_until_cancelled(import(&rig.queue(), &lines[..41])).await.transpose().ok();
        let mut arrived = drain(&new).await;
        let imported = import(&new, &export(&old).await).await.unwrap();
        assert_eq!((imported.skipped as usize, imported.stored + imported.skipped), (arrived.len(), 40));
        arrived.extend(drain(&new).await);
        assert_eq!(arrived, numbers(0..40), "cut at write {write}");
        if !rig.faults.sprung.is_cancelled() {
            rig.faults.trap(|_| false, Fault::DieBefore);
            close(&new).await;
            rig.client.close().await.unwrap();
            return site.assert_tidy().await;
        }
    }
}

async fn imports_at_once_or_into_the_source_store_each_message_once(site: Site) {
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
    queue.publish("first").title("taken").await.unwrap();
    let lines = [
        r#"{"payload":"x","title":"taken"}"#,
        r#"{"payload":"same"}"#,
        r#"{"payload":"same"}"#,
        r#"{"payload":"last"}"#,
    ];
    assert_eq!(import(&queue, &lines).await.unwrap_err().kind(), ErrorKind::QueueFull);
    queue.configure(|settings| settings.max_messages = 4).await.unwrap();
    assert_eq!(import(&queue, &lines).await.unwrap(), Imported { stored: 1, skipped: 2, duplicates: 1 });
    assert_eq!(drain(&queue).await, ["first", "same", "same", "last"]);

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
        (r#"{"coordq_export":2}"#, "version 2"),
    ] {
        let error = import(&queue, &[line]).await.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{line}: {error}");
    }
}

async fn an_export_has_once_each_message_that_moves_while_it_runs(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..40).await;
    let held = queue.publish("held").hold().priority(9).await.unwrap().id();
    let mut export = queue.export();
    let mut lines: Vec<String> = futures::StreamExt::take(&mut export, 3).try_collect().await.unwrap();
    // One goes to where the export has been, and one from there to where it is going.
    let _ = queue.hold(queue.list().await.unwrap()[0].id).await.unwrap();
    let _ = queue.unhold(held).await.unwrap();
    lines.extend(export.try_collect::<Vec<_>>().await.unwrap());
    let copy = site.another().await.queue().await;
    assert_eq!(import(&copy, &lines).await.unwrap(), Imported { stored: 41, ..Imported::default() });
}
