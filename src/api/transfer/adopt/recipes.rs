//! How each recipe names, orders and wraps its items.

use bytes::{Buf, Bytes};

use crate::base::env::time_from_ms;
use crate::base::{Error, Result};
use crate::message::{Draft, Options, When};
use crate::schema::{Name, Priority};
use crate::store::Child;

/// ZooKeeper ends a sequential node's name with this many digits.
const SEQUENCE_DIGITS: usize = 10;
/// From the year 2004 to 2527, a time in milliseconds has eleven hex digits.
const ELEVEN_DIGITS: std::ops::Range<u64> = 1 << 40..1 << 44;
const YEAR_2100_MS: u64 = 4_102_444_800_000;

/// A kind of queue that messages can be [moved in](crate::Queue::adopt) from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recipe {
    /// Apache Curator's `DistributedQueue`, with its priority, delay and id variants, and `SimpleDistributedQueue`.
    ///
    /// The delay queue and the id queue name their items in the same way. The items are read as a delay queue's if every
    /// name holds a time before the year 2100. If the names leave a doubt, the items stay in the old queue.
    Curator,
    /// Like [`Curator`](Self::Curator), for a path that is known to be a `DistributedDelayQueue`.
    CuratorDelay,
    /// Like [`Curator`](Self::Curator), for a path that is known to be a `DistributedIdQueue`.
    CuratorId,
    /// kazoo's `Queue` and `LockingQueue`.
    Kazoo,
    /// The `MessageQueue` of Ruby's zk gem.
    ZkGem,
    /// The `Queue` and `PriorityQueue` of etcd's Go client.
    Etcd,
}

/// An item of an old queue, as its name describes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Item {
    pub name: String,
    /// The item's position in the old consumers' order: by the recipe's own priority, and then by age.
    pub rank: (i64, u64),
    level: Option<u8>,
    /// The text that Curator put between `|` characters in the name: a due time or an id.
    tag: Option<String>,
    due_ms: Option<u64>,
    title: Option<String>,
    /// Whether the item's data is in Curator's format, which wraps any number of payloads.
    is_wrapped: bool,
}

impl Recipe {
    pub(super) fn is_curators(self) -> bool {
        matches!(self, Self::Curator | Self::CuratorDelay | Self::CuratorId)
    }

    /// Returns the items in their order, and the names of the other children, each with the reason that it is not taken.
    pub(super) fn items(self, children: Vec<Child>) -> (Vec<Item>, Vec<(String, &'static str)>) {
        let (mut items, mut others) = (Vec::new(), Vec::new());
        for child in children {
            match self.item(&child) {
                Some(item) => items.push(item),
                None => others.push((child.name, "the recipe makes no item of that name")),
            }
        }
        match self.are_tags_times(&items) {
            Some(true) => {
                for item in &mut items {
                    item.due_ms = item.tag.as_deref().and_then(time_of);
                    item.rank.0 = item.due_ms.map_or(item.rank.0, |ms| ms as i64);
                }
            }
            Some(false) => {}
            None => {
                let reason =
                    "its name may hold a due time or an id; say which with the recipe curator-delay or curator-id";
                others.extend(items.extract_if(.., |item| item.tag.is_some()).map(|item| (item.name, reason)));
            }
        }
        items.sort_by_key(|item| item.rank);
        (items, others)
    }

    /// Whether the items' tags are due times rather than ids. A queue is of only one variant, so all its names count as
    /// evidence. `None` if the names do not settle the question.
    fn are_tags_times(self, items: &[Item]) -> Option<bool> {
        let times: Option<Vec<u64>> = items.iter().filter_map(|item| item.tag.as_deref()).map(time_of).collect();
        match (self, times) {
            (Self::CuratorDelay, _) => Some(true),
            (Self::Curator, Some(times)) if times.iter().any(|ms| ELEVEN_DIGITS.contains(ms)) => {
                times.iter().all(|&ms| ms < YEAR_2100_MS).then_some(true)
            }
            _ => Some(false),
        }
    }

    /// Parses a child's name. `None` if the recipe never creates such a name.
    pub(super) fn item(self, child @ Child { name, order }: &Child) -> Option<Item> {
        let plain = Item { name: name.clone(), ..Item::default() };
        let sequenced = name.split_at_checked(name.len().saturating_sub(SEQUENCE_DIGITS));
        let sequenced = sequenced.and_then(|(start, digits)| Some((start, number(digits, SEQUENCE_DIGITS, 10)?)));
        match (self, sequenced) {
            (Self::Curator | Self::CuratorDelay | Self::CuratorId, Some(("qn-", sequence)))
            | (Self::ZkGem, Some(("message", sequence))) => Some(Item { rank: (0, sequence), ..plain }),
            (Self::Curator | Self::CuratorDelay | Self::CuratorId, Some((start, sequence))) => {
                curator(start.strip_prefix("queue-")?, Item { rank: (0, sequence), is_wrapped: true, ..plain })
            }
            (Self::Kazoo, Some((start, sequence))) => {
                let priority = number(start.strip_prefix("entry-")?.strip_suffix('-')?, 3, 10)? as i64;
                let level = if priority < 100 { 9 - priority / 20 } else { 4 - (priority - 100 + 224) / 225 };
                Some(Item { rank: (priority, sequence), level: Some(level as u8), ..plain })
            }
            // Any name can be a title, but these names show that the path is not a queue of the zk gem.
            (Self::ZkGem, _)
                if name.contains('/')
                    || [Self::Curator, Self::Kazoo].iter().any(|other| other.item(child).is_some()) =>
            {
                None
            }
            (Self::ZkGem, _) => {
                let digits = &name[name.trim_end_matches(|c: char| c.is_ascii_digit()).len()..];
                Some(Item { rank: (0, digits.parse().unwrap_or(0)), title: Some(name.clone()), ..plain })
            }
            // The recipe puts a slash after its prefix, and the prefix may itself end in a slash.
            (Self::Etcd, _) => match name.trim_start_matches('/').split_once('/') {
                Some((priority, sequence)) => {
                    let (priority, sequence) = (number(priority, 5, 10)?, number(sequence, 16, 10)?);
                    Some(Item {
                        rank: (priority as i64, sequence),
                        level: Some(9_u64.saturating_sub(priority) as u8),
                        ..plain
                    })
                }
                None => number(name.trim_start_matches('/'), 19, 10).map(|_| Item { rank: (0, *order), ..plain }),
            },
            (Self::Curator | Self::CuratorDelay | Self::CuratorId | Self::Kazoo, None) => None,
        }
    }
}

fn number(text: &str, digits: usize, radix: u32) -> Option<u64> {
    let is_digit = |c: char| c.is_digit(radix) && !c.is_lowercase();
    u64::from_str_radix(text, radix).ok().filter(|_| text.len() == digits && text.chars().all(is_digit))
}

/// Parses a tag as a time. `None` unless the tag is written as Curator writes times: in upper-case hex, padded to eight
/// digits.
fn time_of(tag: &str) -> Option<u64> {
    i64::from_str_radix(tag, 16).ok().and_then(|ms| u64::try_from(ms).ok()).filter(|ms| format!("{ms:08X}") == tag)
}

/// Completes a Curator item from `middle`, the part of its name between `queue-` and the sequence number.
fn curator(middle: &str, item: Item) -> Option<Item> {
    if let Some(tag) = middle.strip_prefix('|').and_then(|rest| rest.strip_suffix('|')) {
        return Some(Item { tag: Some(tag.to_owned()), ..item });
    }
    let priority = if middle.is_empty() { 0 } else { i64::from(number(middle, 9, 16)? as u32 as i32) };
    Some(Item { rank: (priority, item.rank.1), level: Some((4 - priority).clamp(0, 9) as u8), ..item })
}

impl Item {
    /// Whether the item's name is a title. Nearly any name can be a title, so such a name does not show that the node is
    /// an item.
    pub(super) fn is_titled(&self) -> bool {
        self.title.is_some()
    }

    /// The messages that the item becomes.
    pub(super) fn drafts(&self, data: Bytes) -> Result<Vec<Draft>> {
        let options = Options {
            title: self.title.as_deref().map(|title| Name::new("title", title)).transpose()?,
            priority: self.level.map_or(Ok(Priority::default()), Priority::new)?,
            due: self.due_ms.map(|ms| When::At(time_from_ms(ms))),
            headers: [("coordq-source".to_owned(), self.name.clone())].into(),
            ..Options::default()
        };
        let (options, payloads) =
            (std::sync::Arc::new(options.checked()?), if self.is_wrapped { unwrap(data) } else { Some(vec![data]) });
        let draft =
            |payload: Bytes| Draft::check_size(payload.len()).map(|()| Draft { payload, options: options.clone() });
        payloads.ok_or_else(|| Error::invalid("its data is not in Curator's format"))?.into_iter().map(draft).collect()
    }
}

/// Extracts the payloads from Curator's format: a version, then for each payload the byte 1, the length and the payload,
/// and at the end the byte 2.
fn unwrap(mut data: Bytes) -> Option<Vec<Bytes>> {
    let mut payloads = data.try_get_u32().ok().filter(|&version| version == 0x0001_0001).map(|_| Vec::new())?;
    loop {
        match data.try_get_u8().ok()? {
            1 => {
                let length =
                    data.try_get_u32().ok().map(|length| length as usize).filter(|&length| length <= data.len())?;
                payloads.push(data.split_to(length));
            }
            2 if data.is_empty() => return Some(payloads),
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level(recipe: Recipe, name: &str) -> Option<u8> {
        recipe.item(&Child { name: name.into(), order: 0 }).map(|item| item.level.unwrap_or(4))
    }

    #[test]
    fn each_recipes_default_priority_is_coordqs_and_the_order_is_kept() {
        let kazoo = [0, 19, 20, 99, 100, 101, 325, 326, 999]
            .map(|p| level(Recipe::Kazoo, &format!("entry-{p:03}-0000000001")).unwrap());
        assert_eq!(kazoo, [9, 9, 8, 5, 4, 3, 3, 2, 0]);
        let curator = ["080000000", "0FFFFFFFF", "100000000", "", "100000001", "17FFFFFFF"];
        assert_eq!(
            curator.map(|p| level(Recipe::Curator, &format!("queue-{p}0000000001")).unwrap()),
            [9, 5, 4, 4, 3, 0]
        );
        assert_eq!(
            [0, 5, 65_535].map(|p| level(Recipe::Etcd, &format!("{p:05}/0000000000000001")).unwrap()),
            [9, 4, 0]
        );
    }

    #[test]
    fn curators_ids_are_told_from_its_times() {
        let due_times = |recipe: Recipe, tags: &[&str]| {
            let child = |tag| Child { name: format!("queue-|{tag}|0000000001"), order: 0 };
            Vec::from_iter(recipe.items(tags.iter().map(child).collect()).0.iter().map(|item| item.due_ms))
        };
        assert_eq!(due_times(Recipe::Curator, &["1B000000000", "00000000"]), [Some(0), Some(0x1B0_0000_0000)]);
        assert_eq!(due_times(Recipe::Curator, &["1B000000000", "order-7"]), [None, None]);
        assert_eq!(due_times(Recipe::Curator, &["123456789012"]), [None]);
        assert_eq!(due_times(Recipe::Curator, &["1B000000000", "FB000000000"]), []);
        assert_eq!(due_times(Recipe::CuratorId, &["1B000000000"]), [None]);
        assert_eq!(due_times(Recipe::CuratorDelay, &["FB000000000"]), [Some(0xFB0_0000_0000)]);
    }

    #[test]
    fn other_names_are_not_items() {
        for name in ["", "config", "queue-", "queue-x0000000001", "entry-1-0000000001", "ééééééééééé", "1/2", "42"]
        {
            assert_eq!(
                [Recipe::Curator, Recipe::Kazoo, Recipe::Etcd].map(|recipe| level(recipe, name)),
                [None; 3],
                "{name}"
            );
        }
    }
}
