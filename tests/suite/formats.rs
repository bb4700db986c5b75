//! Property tests of ids, labels, names and records: each reads back as it was written, and no input causes a panic.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::MessageId;
use crate::config::Config;
use crate::message::{KindHash, Label};
use crate::parsers::parse_as_everything;
use crate::schema::layout::{Log, Place};
use crate::schema::{Digest, Name, Priority, QueueId, Serials, Uid};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn ids_read_back_in_any_letter_case(priority in 0..10_u8, bucket in 0..i64::MAX as u64, uid: u128) {
        let origin = Place { log: Log::Ready(Priority::new(priority).unwrap()), bucket };
        let id = MessageId { origin, uid: Uid::new(uid) };
        prop_assert_eq!(format!(" {id}\r\n").to_uppercase().parse::<MessageId>().unwrap(), id);
        prop_assert_eq!(serde_json::from_value::<MessageId>(serde_json::json!(id)).unwrap(), id);
    }

    #[test]
    fn labels_read_back_whatever_is_added_to_them(uid: u128, kind: Option<u32>, has_body: bool, kib: u16, moves: u32, due_ms: Option<u64>, digest: Option<u128>) {
        let label = Label { uid: Uid::new(uid), kind: kind.map(KindHash::new), has_body, kib, moves, due_ms, key: digest.map(|bits| crate::message::KeyHash::of(&bits.to_string())), exclusive: digest.map(Digest::new), turn_expires_ms: due_ms };
        prop_assert_eq!(Label::parse(&format!("{label}.0000000007")), Some(label));
        prop_assert_eq!(Label::parse(&format!("{label}-z9.7")), Some(label));
    }

    #[test]
    fn uids_sort_as_their_text_does(a: u128, b: u128) {
        let (a, b) = (Uid::new(a), Uid::new(b));
        prop_assert_eq!(a.cmp(&b), a.to_string().cmp(&b.to_string()));
    }

    #[test]
    fn names_read_back_from_one_plain_part_of_a_path(text in "(?s).{1,50}") {
        let name = Name::new("name", &text).unwrap();
        prop_assert!(name.escaped().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"%-_".contains(&byte)));
        prop_assert_eq!(Name::from_escaped(&name.escaped()), Some(name));
    }

    #[test]
    fn stored_records_with_bytes_changed_cause_no_panic(changes in prop::collection::vec(any::<(usize, u8)>(), 0..4), cut: usize) {
        for line in include_str!("../data/format-1.txt").lines().filter_map(|line| line.split_once(' ')) {
            let mut data: Vec<u8> = percent_encoding::percent_decode_str(line.1).collect();
            let length = data.len();
            changes.iter().for_each(|&(at, byte)| data[at % length] = byte);
            parse_as_everything(&data);
            parse_as_everything(&data[..cut % length]);
        }
    }

    #[test]
    fn no_text_causes_a_panic(text in "(r4-0-|dead-1-)?[0-9a-h]{0,16}([-.:,/?&=%@\\[\\]]|ca=|quota=|share=|[kbwmdx][0-9]{0,22}|\\PC){0,12}") {
        parse_as_everything(text.as_bytes());
    }

    #[test]
    fn malformed_urls_ids_and_labels_are_refused(text in "(zk://|etcd://|r4-)?[-.:,/?&=%\\[\\]0-9a-cé ]{0,30}") {
        if let Err(error) = Config::parse(&text) {
            prop_assert!(error.to_string().starts_with("invalid URL: "));
        }
        prop_assert!(text.parse::<MessageId>().is_err() && Label::parse(&text).is_none());
    }
}

#[test]
fn an_id_with_any_one_digit_wrong_fails_its_queues_check() {
    let (queue, other, mut serials) = (QueueId(0x12_3456_789a), QueueId(0x77_0000_1234), Serials::default());
    let ids =
        Vec::from_iter((0..100).map(|_| MessageId::issue(serials.next(&crate::base::env::System), queue, Log::Held)));
    for (&previous, &id) in ids.iter().zip(&ids[1..]) {
        assert!(id.was_issued_by(queue));
        assert!(id.uid.follows(previous.uid));
        assert!(!id.was_issued_by(other));
        assert!(!MessageId { origin: Place { log: Log::Scheduled, bucket: 0 }, ..id }.was_issued_by(queue));
        for typo in id.uid.near_misses().map(|uid| MessageId { uid, ..id }) {
            assert!(!typo.was_issued_by(queue));
            assert!(typo.is_mistyped_from(queue));
        }
    }
}
