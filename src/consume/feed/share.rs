//! Keeps the consumers of a queue from racing for the same locks. This module does no I/O, and gives only a preference:
//! the lock decides who gets a message.
//!
//! Each message puts the consumers in an order, which they all work out alike from the message's name. A consumer's
//! *distance* is how many consumers come before it in that order. The first consumer takes the message at once. The others
//! leave the message for a while, and the greater their distance, the longer they wait. Fast consumers divide closed
//! buckets in the same way, so that each bucket is listed once and claimed in bulk.

use std::time::Duration;

use tokio::time::Instant;

use crate::message::Label;

/// The consumers of one queue, as one of them sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Peers {
    /// The kinds that each consumer ranked before this one takes. An empty list means all kinds, here and in the other
    /// fields.
    pub before: Vec<Vec<u32>>,
    pub own: Vec<u32>,
    pub after: Vec<Vec<u32>>,
}

impl Peers {
    pub(super) fn is_alone(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }

    pub(super) fn count(&self) -> usize {
        self.before.len() + 1 + self.after.len()
    }

    /// How many consumers come before this one for the message with this label.
    pub(super) fn distance(&self, label: &Label) -> usize {
        let takes = |kinds: &&Vec<u32>| {
            kinds.is_empty() || label.kind.is_some_and(|kind| kinds.contains(&(kind.bits() as u32)))
        };
        let rank = self.before.iter().filter(takes).count();
        distance(rank, rank + 1 + self.after.iter().filter(takes).count(), label.uid.bits() as u64)
    }

    /// How many consumers come before this one for a whole bucket. Returns `None` unless there are other consumers, and
    /// all take the same kinds.
    pub(super) fn distance_to_bucket(&self, bucket: u64) -> Option<usize> {
        let are_alike = !self.is_alone() && self.before.iter().chain(&self.after).all(|kinds| *kinds == self.own);
        are_alike.then(|| distance(self.before.len(), self.count(), bucket))
    }
}

/// The distance of the consumer at `rank`, among `count` consumers, for the message or bucket with this `number`.
/// Consecutive numbers are spread evenly over the consumers. The second choice varies too, so that a stuck consumer's
/// share does not all fall to one other consumer.
fn distance(rank: usize, count: usize, number: u64) -> usize {
    let (rank, count) = (rank as u64, count as u64);
    match (rank + count - number % count) % count {
        0 => 0,
        behind_first => 1 + ((behind_first + number / count) % (count - 1)) as usize,
    }
}

/// A message's place in its log: the bucket, then the order in it.
pub(super) type Position = (u64, u64);

/// Decides when one consumer goes back for the messages of one log that it has left to others.
#[derive(Default)]
pub(super) struct SharePolicy {
    /// The first and last messages that were left to others since the cursor last went back past them.
    left: Option<(Position, Position)>,
    round: Option<LookBack>,
}

/// A round of going back for the messages that were left to others, up to some position. `reach` is the greatest distance
/// at which the consumer takes them, and doubles each time that some are still there.
#[derive(Clone, Copy)]
struct LookBack {
    up_to: Position,
    reach: usize,
    since: Instant,
}

impl SharePolicy {
    /// Whether to take the message at `position`. Between rewinds, the positions of successive calls must rise.
    pub(super) fn admits(&mut self, position: Position, distance: usize) -> bool {
        let is_mine =
            distance == 0 || self.round.is_some_and(|round| position <= round.up_to && distance <= round.reach);
        if !is_mine {
            self.left = Some((self.left.map_or(position, |(first, _)| first), position));
        }
        is_mine
    }

    pub(super) fn rewound(&mut self, bucket: u64) {
        self.left = self.left.filter(|(first, _)| first.0 < bucket);
    }

    /// The consumer has claimed up to `position`.
    pub(super) fn claimed(&mut self, position: Position, now: Instant) {
        match &mut self.round {
            Some(round) if position <= round.up_to => round.since = now,
            _ => self.passed(position, now),
        }
    }

    /// The consumer has found nothing more that it may take.
    pub(super) fn ran_dry(&mut self, now: Instant) {
        match self.left {
            Some((_, last)) => self.passed(last, now),
            None => self.round = None,
        }
    }

    fn passed(&mut self, position: Position, now: Instant) {
        let has_left_any_up_to = |position| self.left.is_some_and(|(first, _)| first <= position);
        if !self.round.is_some_and(|round| has_left_any_up_to(round.up_to)) {
            self.round = has_left_any_up_to(position).then_some(LookBack { up_to: position, reach: 0, since: now });
        }
    }

    /// When to go back for the messages that were left to others.
    pub(super) fn due(&self, wait: Duration) -> Option<Instant> {
        let ((first, _), round) = self.left.zip(self.round)?;
        (first <= round.up_to).then(|| round.since + wait)
    }

    /// Doubles the reach, and returns the bucket to go back to.
    pub(super) fn widen(&mut self, now: Instant) -> Option<u64> {
        let round = self.round.as_mut()?;
        (round.reach, round.since) = (round.reach.saturating_mul(2).max(1), now);
        self.left.map(|((bucket, _), _)| bucket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::Uid;

    fn peers(rank: usize, count: usize) -> Peers {
        Peers { before: vec![Vec::new(); rank], own: Vec::new(), after: vec![Vec::new(); count - rank - 1] }
    }

    fn label(number: u64) -> Label {
        Label::new(Uid::new(number))
    }

    #[test]
    fn each_message_gives_every_consumer_a_different_distance() {
        for (count, number) in (1..12).flat_map(|count| (0..150).map(move |number| (count, number))) {
            let mut distances: Vec<usize> =
                (0..count).map(|rank| peers(rank, count).distance(&label(number))).collect();
            distances.sort_unstable();
            assert_eq!(distances, Vec::from_iter(0..count));
        }
    }

    #[test]
    fn messages_are_dealt_evenly_among_those_who_take_their_kind() {
        assert_eq!((0..800).filter(|&number| peers(3, 8).distance(&label(number)) == 0).count(), 100);
        let others_take_another_kind = Peers { before: vec![vec![1]], own: vec![7], after: vec![vec![2, 3]] };
        let of_kind_seven = |number| Label { kind: Some(crate::message::KindHash::new(7_u32)), ..label(number) };
        assert!((0..10).all(|number| others_take_another_kind.distance(&of_kind_seven(number)) == 0));
    }

    #[test]
    fn an_idle_consumer_reaches_further_until_nothing_is_left() {
        let (mut share, start, wait) = (SharePolicy::default(), Instant::now(), Duration::from_millis(10));
        for round in 0..3 {
            assert!(!share.admits((5, 1), 3));
            share.ran_dry(start + wait * round);
            assert_eq!(share.due(wait), Some(start + wait * (round + 1)));
            assert_eq!(share.widen(start + wait * (round + 1)), Some(5));
            share.rewound(5);
        }
        assert!(share.admits((5, 1), 3));
        assert!(!share.admits((5, 2), 1), "a newer message gets a wait of its own");
    }

    #[test]
    fn a_busy_consumer_goes_back_only_for_what_it_has_overtaken() {
        let (mut share, start, wait) = (SharePolicy::default(), Instant::now(), Duration::from_secs(1));
        assert!(share.admits((0, 1), 0) && !share.admits((0, 2), 1) && share.admits((0, 3), 0));
        share.claimed((0, 1), start);
        assert_eq!(share.due(wait), None);
        share.claimed((0, 3), start);
        assert_eq!(share.due(wait), Some(start + wait));
    }
}
