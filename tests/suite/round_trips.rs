//! Whatever a queue accepts comes back from an export and an import.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use serde_json::{Value, json};

use super::moving::{export, import};
use super::site::{Kind, Site, info, seconds};
use crate::message::json_text;
use crate::{ErrorKind, MAX_PAYLOAD_BYTES, Publish, Queue, Rate, Raw, Result, Unique};

on_every_store!(
    random_messages_and_settings_survive_an_export_and_an_import,
    an_export_of_the_first_release_survives_an_import_and_an_export,
    stored_fields_of_any_depth_are_kept_and_read,
);

const YEAR: Duration = seconds(365 * 86_400);
/// The last millisecond of the year 9999.
const LATEST: Duration = Duration::from_millis(253_402_300_799_999);

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn odd_text(rng: &mut Rng) -> String {
    let pieces =
        ["a", " ", "\0", "\r\n", "\"", "\\", "[{", "\u{1b}[2J", "\u{7f}\u{9b}", "é", "\u{feff}", "\u{2028}", "🦀"];
    (0..rng.usize(1..6)).map(|_| pick(rng, &pieces)).collect()
}

fn odd_bytes(rng: &mut Rng) -> Vec<u8> {
    match rng.u8(..40) {
        0 => vec![pick(rng, &[0, 0xff]); MAX_PAYLOAD_BYTES],
        1..8 => Vec::new(),
        8..20 => (0..rng.usize(..2000)).map(|_| rng.u8(..)).collect(),
        _ => odd_text(rng).into_bytes(),
    }
}

/// A duration that is too long to run out during a test.
fn long_time(rng: &mut Rng) -> Duration {
    pick(rng, &[seconds(3600), YEAR + Duration::from_nanos(1), 7000 * YEAR, 9000 * YEAR, Duration::MAX])
}

fn nested(depth: usize) -> Value {
    (0..depth).fold(json!(1), |inner, level| if level % 2 == 0 { json!([inner]) } else { json!({ "in": inner }) })
}

fn odd_fields(rng: &mut Rng) -> Value {
    let value = match rng.u8(..6) {
        0 => nested(rng.usize(120..130)),
        1 => json!([u64::MAX, i64::MIN, -0.0, 1e300, 5e-324, f64::MAX, 1.0]),
        2 => json!(f64::from_bits(rng.u64(..))),
        3 => json!({ "$serde_json::private::RawValue": "1" }),
        4 => json!({ "end": true, "digest": null, "cron": {} }),
        _ => json!(odd_text(rng)),
    };
    json!({ odd_text(rng): value })
}

fn odd_message(rng: &mut Rng, queue: &Queue<Raw>) -> Publish {
    let mut publish = queue.publish(odd_bytes(rng)).priority(rng.u8(..10));
    for _ in 0..rng.usize(..4) {
        let (text, time) = (odd_text(rng), long_time(rng));
        publish = match rng.u8(..12) {
            0 => publish.title(&text),
            1 => publish.kind(&text),
            2 => publish.header(&text, &odd_text(rng)),
            3 => publish.delay(time),
            4 => publish.at(SystemTime::UNIX_EPOCH + LATEST),
            5 => publish.expires_in(time),
            6 => publish.max_attempts(pick(rng, &[1, u32::MAX])),
            7 => publish.hold(),
            8 => publish.keep(),
            9 => publish.key(&text),
            _ => publish.unique(pick(
                rng,
                &[Unique::UntilStarted, Unique::UntilEnded, Unique::WhileRunning, Unique::For(time)],
            )),
        };
    }
    publish
}

/// Returns `None` if the input was refused as invalid or too large, which these tests allow. Panics on any other error.
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::TooLarge) => None,
        outcome => Some(outcome.unwrap()),
    }
}

async fn fill(rng: &mut Rng, queue: &Queue<Raw>) {
    let backoff = long_time(rng);
    accepted(queue.configure(|settings| (settings.min_backoff, settings.max_backoff) = (backoff, backoff)).await);
    queue.configure(|settings| settings.min_backoff = settings.min_backoff.max(seconds(3600))).await.unwrap();
    for _ in 0..25 {
        let Some(id) = accepted(odd_message(rng, queue).await).map(|receipt| receipt.id()) else { continue };
        let fields = odd_fields(rng);
        if rng.bool() && accepted(queue.merge(id, &fields).await).is_some() {
            let stored = queue.get(id).await.unwrap().map(|message| message.fields);
            let (name, value) = fields.as_object().unwrap().iter().next().unwrap();
            assert!(stored.is_none_or(|stored| stored[name] == *value), "{fields}");
        }
        let Some(delivery) = (if rng.bool() { queue.poll().await.unwrap() } else { None }) else { continue };
        accepted(delivery.merge(&odd_fields(rng)));
        let error = odd_text(rng).repeat(pick(rng, &[0, 1, 2000]));
        accepted(match rng.u8(..5) {
            0 => delivery.ack_with(Raw::from(odd_bytes(rng))).await,
            1 => delivery.fail(error).await,
            2 => delivery.reject(error).await,
            3 => delivery.snooze(long_time(rng)).await,
            _ => delivery.ack().await,
        });
    }
    for _ in 0..3 {
        let (name, zone) = (odd_text(rng), pick(rng, &["UTC", "Asia/Kathmandu"]));
        let message = queue.publish(odd_bytes(rng)).header(&name, &name).expires_in(long_time(rng));
        accepted(message.cron(&name, "0 0 29 2 *").zone(zone).catch_up(rng.u32(..=100)).await);
    }
    let (limit, age, paused) = (pick(rng, &[1, 25, u64::MAX]), long_time(rng), rng.bool());
    let rate = Rate { count: pick(rng, &[1, u32::MAX]), per: pick(rng, &[Duration::from_micros(1500), YEAR]) };
    let configure = queue.configure(|settings| {
        (settings.max_messages, settings.max_bytes, settings.max_completed_age) = (limit, limit, age);
        (settings.rate, settings.max_running, settings.paused) = (Some(rate), Some(u32::MAX), paused);
    });
    accepted(configure.await);
}

/// The queue's export, in a form that an import must not change. An import sends keyed messages through the waiting log
/// again, which changes their order among the other messages, and their state for a moment. So the lines are sorted, and
/// those states are left out.
async fn contents(queue: &Queue<Raw>) -> Vec<String> {
    let without_source = |line: &String| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        line.as_object_mut().unwrap().remove("source");
        if line["key"].is_string() && ["waiting", "ready", "scheduled"].iter().any(|state| line["state"] == *state) {
            line["state"].take();
        }
        line.to_string()
    };
    let mut lines = Vec::from_iter(export(queue).await.iter().map(without_source));
    lines.sort();
    lines
}

async fn random_messages_and_settings_survive_an_export_and_an_import(site: Site) {
    for seed in 0..if site.kind == Kind::Memory { 20 } else { 3 } {
        let (old, new) = (site.another().await.queue().await, site.another().await.queue().await);
        fill(&mut Rng::with_seed(seed), &old).await;
        let imported = import(&new, &export(&old).await).await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(imported.skipped, 0, "seed {seed}");
        assert_eq!(imported.duplicates, 0, "seed {seed}");
        let (before, after) = (contents(&old).await, contents(&new).await);
        assert_eq!(before.len(), after.len(), "seed {seed}");
        for (before, after) in before.iter().zip(&after) {
            assert!(before == after, "seed {seed}: {before:.2000} came back as {after:.2000}");
        }
        assert_eq!(new.stats().await.unwrap().bytes, old.stats().await.unwrap().bytes, "seed {seed}");
    }
}

async fn an_export_of_the_first_release_survives_an_import_and_an_export(site: Site) {
    let (queue, lines) = (site.queue().await, Vec::from_iter(include_str!("../data/export-1.jsonl").lines()));
    import(&queue, &lines).await.unwrap();
    let again = export(&queue).await;
    assert_eq!(again.len(), lines.len());
    for (line, again) in lines.iter().zip(&again).skip(1) {
        // A later version may add JSON members to a line, so only the old members are compared.
        let [exported, again] = [line, again.as_str()].map(|line| json_text::members(line).unwrap().unwrap());
        for (name, json) in exported {
            if name == "cron" {
                let [before, after] = [json, again[&name]].map(|json| serde_json::from_str::<Value>(json).unwrap());
                assert!(before.as_object().unwrap().iter().all(|(name, value)| after[name] == *value), "{line}");
            } else {
                assert_eq!(again[&name], json, "{name} of {line}");
            }
        }
    }
}

async fn stored_fields_of_any_depth_are_kept_and_read(site: Site) {
    for depth in [126, 127, 128, 500, 501, 8000] {
        let (queue, copy) = (site.another().await.queue().await, site.another().await.queue().await);
        let deep = if depth > 500 { "[".repeat(depth) + &"]".repeat(depth) } else { nested(depth).to_string() };
        import(&queue, &[format!(r#"{{"payload": "", "fields": {{ "deep": {deep} }}}}"#)]).await.unwrap();
        let id = queue.list().await.unwrap()[0].id;
        let _ = queue.merge(id, &json!({ "more": 1 })).await.unwrap();
        import(&copy, &export(&queue).await).await.unwrap();
        assert!(export(&copy).await[1].contains(&format!(r#""fields":{{"deep":{deep},"more":1}}"#)), "{depth}");

        let expected = json!({ "deep": if depth > 500 { json!(deep) } else { nested(depth) }, "more": 1 });
        assert!(Value::from(info(&copy, id).await.fields) == expected, "{depth}");
        let delivery = copy.poll().await.unwrap().unwrap();
        assert!(Value::from(delivery.fields()) == expected, "{depth}");
        let refusal = delivery.merge(&json!({ "new": nested(126) })).unwrap_err();
        assert!(refusal.to_string().contains("nested 126 deep, over the limit of 125"), "{refusal}");
    }
}
