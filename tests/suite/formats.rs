//! Whatever is parsed: it comes back as it was written, and nothing else causes a panic.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::MessageId;
use crate::config::Config;
use crate::layout::{Log, Place};
use crate::message::{KindHash, Label};
use crate::name::{Name, Priority};
use crate::parsers::parse_as_everything;
use crate::token::{Digest, Uid, Uids};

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
        let label = Label { uid: Uid::new(uid), kind: kind.map(KindHash::new), has_body, kib, moves, due_ms, key: digest.map(|bits| crate::message::KeyHash::of(&bits.to_string())), exclusive: digest.map(Digest::new) };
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
    fn text_that_is_refused_names_its_fault(text in "(zk://|etcd://|r4-)?[-.:,/?&=%\\[\\]0-9a-cé ]{0,30}") {
        if let Err(error) = Config::parse(&text) {
            prop_assert!(error.to_string().starts_with("invalid URL: "));
        }
        prop_assert!(text.parse::<MessageId>().is_err() && Label::parse(&text).is_none());
    }
}

#[test]
fn a_run_of_uids_ends_before_its_count_could_carry_into_another() {
    let mut uids = Uids::default();
    let first = uids.next(&crate::env::System);
    let run: Vec<Uid> = (0..1 << 20).map(|_| uids.next(&crate::env::System)).collect();
    assert_eq!(run[(1 << 20) - 2].bits(), first.bits() + (1 << 20) - 1);
    assert_ne!(run[(1 << 20) - 1].bits(), first.bits() + (1 << 20));
}
