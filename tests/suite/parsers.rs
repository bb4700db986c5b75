//! Gives arbitrary bytes to every parser. The property tests and the fuzzer both call this.

use std::sync::Arc;

use bytes::Bytes;

use crate::base::env::System;
use crate::base::{format_duration, parse_duration};
use crate::config::Config;
use crate::counts::{LaneCounts, add_to_totals};
use crate::message::portable::ExportLine;
use crate::message::transition::{self, Authority, SettleContext, Verdict};
use crate::message::{
    Address, Label, LockRecord, MessageRecord, Pointer, RunLock, Schedule, Stored, Tally, TallyRecord, fields,
};
use crate::schema::layout::{Log, Place};
use crate::schema::{Name, OwnerId, OwnerRecord, QueueControl, QueueId, Uid, codec};
use crate::store::{Node, Path};
use crate::{MessageId, Rate};

/// Panics if a parser panics, or if a value that a parser accepts changes when it is written and read again.
pub fn parse_as_everything(data: &[u8]) {
    if let Ok(text) = std::str::from_utf8(data) {
        parse_text(text);
    }
    parse_record(&Path::root(), &Node { data: Bytes::copy_from_slice(data), version: Default::default(), commit: 0 });
}

fn parse_text(text: &str) {
    for scheme in ["", "zk://", "etcd://h?", "memory://"] {
        let _ = Config::parse(&format!("{scheme}{text}"));
    }
    for password in [format!("zk://me:hunter2{text}@h"), format!("etcd://{text}:hunter2@h")] {
        assert!(
            text.contains("hunter2")
                || text.contains('@')
                || !format!("{:?}", Config::parse(&password)).contains("hunter2")
        );
    }
    if let Ok(id) = text.parse::<MessageId>() {
        assert_eq!(id.to_string(), text.trim().to_ascii_lowercase());
    }
    if let Some(label) = Label::parse(text) {
        assert_eq!(Label::parse(&format!("{label}.0")), Some(label));
    }
    assert!(Place::parse(text).is_none_or(|place| place.to_string() == text));
    assert!(Name::from_escaped(text).is_none_or(|name| name.escaped() == text));
    let _ = OwnerId::parse_alive(text);
    parse_times(text);
    let id = MessageId { origin: Place { log: Log::Dead, bucket: 0 }, uid: Uid::new(0_u8) };
    if let Ok(ExportLine::Message(message)) = ExportLine::parse(text.as_bytes(), id, 0) {
        transition::restore(QueueId(0), None, &message, u16::MAX, false, 0);
    }
}

fn parse_times(text: &str) {
    if let Ok(duration) = parse_duration(text) {
        assert_eq!(parse_duration(&format_duration(duration)).unwrap(), duration);
    }
    if let Ok(rate) = format!("5/{text}").parse::<Rate>() {
        assert_eq!(rate.to_string().parse::<Rate>().unwrap(), rate);
    }
    let mut schedule = Schedule::default();
    for field in 0..7 {
        let mut fields = ["*"; 7];
        fields[field] = text;
        (schedule.expression, schedule.zone) = (fields.join(" "), "UTC".to_owned());
        let is_too_long = schedule.expression.len() > 200;
        assert!(schedule.check_is_clear().is_err() || is_too_long || schedule.calendar().is_ok());
    }
    (schedule.expression, schedule.zone) = (text.to_owned(), text.to_owned());
    let _ = schedule.check_is_clear();
}

fn parse_record(path: &Path, node: &Node) {
    let bucket = Arc::new(QueueId(0).bucket(Place { log: Log::Dead, bucket: 0 }));
    if let Ok(message) = Stored::decode(Address::labelled(&bucket, "", Label::new(Uid::new(0_u8))), node) {
        let again = Node { data: codec::encode(&message.record), ..node.clone() };
        assert_eq!(codec::decode::<MessageRecord>(path, &again).unwrap(), message.record);
        move_every_way(&message, node);
    }
    let _ = (
        crate::message::parents::decode(path, Some(node)),
        codec::decode::<crate::message::FinishedEvents>(path, node),
    );
    let _ = codec::decode(path, node).and_then(Schedule::checked);
    if let Ok(control) = QueueControl::decode(QueueId(1), node) {
        let again = QueueControl::decode(QueueId(1), &Node { data: control.encode(), ..node.clone() }).unwrap();
        assert_eq!(again.settings, control.settings.clone());
        assert_eq!(again.notices, control.notices);
        let settings = control.settings;
        assert!(settings.backoff(u32::MAX, 999) >= settings.min_backoff);
    }
    if let Ok((_, mut lane_counts)) = LaneCounts::decode(path, node) {
        lane_counts.merge(&lane_counts.clone());
    }
    if let Ok(tally) = codec::decode::<TallyRecord>(path, node).map(Tally::from) {
        let _ = (tally.total(), add_to_totals(path.clone(), node, tally));
    }
    if let Ok(owner) = codec::decode::<OwnerRecord>(path, node) {
        assert!(owner.lanes(OwnerId(0)).count() <= 16);
    }
    let _ = (Pointer::decode(path, node), codec::decode::<RunLock>(path, node), crate::log::open_bucket(path, node));
}

/// Applies the transitions to a message that was decoded from arbitrary bytes. None of them may panic.
fn move_every_way(message: &Stored, node: &Node) {
    let _ = (message.id(), message.payload(None), fields::merge(&message.record.fields, Default::default()));
    let _ = (transition::delete(message), transition::retry(message, 0), transition::promote(message, &[], node, 0));
    let _ = (transition::crash(message, &LockRecord::default()), transition::merge(message, "{}".into()));
    let fail = Verdict::Fail { error: "error".into(), backoff: None };
    for verdict in [Verdict::Complete { result: None }, fail] {
        let context = SettleContext {
            env: &System,
            settings: &Default::default(),
            host: "",
            run: None,
            fields: None,
            is_over_budget: true,
        };
        transition::settle(message, Authority::Lock, verdict, context);
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 1000,
        ..Default::default()
    })]

    #[test]
    fn no_duration_or_cron_field_causes_a_panic(
        text in r"([-*/,?+#. ]|\*/|[0-9]{1,2}|[0-9]{4}|[0-9]{10}|[0-9]{20}|SUN|FRI|DEC|[LWMPTsmhyé]){1,6}",
    ) {
        parse_times(&text);
    }
}
