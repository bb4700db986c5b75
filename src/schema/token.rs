//! The identifiers of queues, owners, messages and digests, and the base 32 in which they are written in paths.

use std::fmt;

use crate::base::env::Env;

/// The digits are in ASCII order, so that names sort as their numbers do. Letters that people misread are left out.
const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

const VALUES: [u8; 256] = {
    let mut values = [u8::MAX; 256];
    let mut value = 0;
    while value < DIGITS.len() {
        values[DIGITS[value] as usize] = value as u8;
        value += 1;
    }
    values
};

/// A number that is written as exactly `N` digits of base 32.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Token<const N: usize>(u128);

impl<const N: usize> Token<N> {
    /// Keeps as many of the low bits as fit in `N` digits.
    pub(crate) fn new(bits: impl Into<u128>) -> Self {
        Self(bits.into() & ((1 << (5 * N)) - 1))
    }

    pub(crate) fn random(env: &dyn Env) -> Self {
        Self::new(u128::from(env.random()) << 64 | u128::from(env.random()))
    }

    /// A token taken from the first 16 bytes of the SHA-256 hash of `data`.
    pub(crate) fn digest(data: &[u8]) -> Self {
        let hash = <sha2::Sha256 as sha2::Digest>::digest(data);
        Self::new(hash[..16].iter().fold(0_u128, |bits, &byte| bits << 8 | u128::from(byte)))
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let push = |bits: u128, digit: u8| {
            Some(VALUES[usize::from(digit)]).filter(|&v| v < 32).map(|v| bits << 5 | u128::from(v))
        };
        (text.len() == N).then(|| text.bytes().try_fold(0, push).map(Self))?
    }

    pub(crate) fn bits(self) -> u128 {
        self.0
    }
}

impl<const N: usize> fmt::Display for Token<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits: [u8; N] = std::array::from_fn(|place| DIGITS[(self.0 >> (5 * (N - 1 - place))) as usize & 31]);
        f.write_str(std::str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

impl<const N: usize> fmt::Debug for Token<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident, $digits:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(pub u64);

        impl $name {
            pub(crate) fn random(env: &dyn Env) -> Self {
                Self(Token::<$digits>::random(env).bits() as u64)
            }

            pub(crate) fn parse(text: &str) -> Option<Self> {
                Token::<$digits>::parse(text).map(|token| Self(token.bits() as u64))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                Token::<$digits>::new(self.0).fmt(f)
            }
        }
    };
}

random_id! {
    /// The id of a queue, from its creation until `destroy`. A queue that is made again under the same name gets a new
    /// id.
    QueueId, 8
}

random_id! {
    /// The id of an owner: a client that writes, from when it registers until it closes or is fenced.
    OwnerId, 12
}

impl QueueId {
    /// A made-up id to stand as the source of an import whose lines have no header.
    pub(crate) fn of(fingerprint: Uid) -> Self {
        Self(Token::<8>::new(fingerprint.bits()).bits() as u64)
    }
}

/// A hash that equal messages share: of their title or, if they have none, of their kind, payload, key and parents.
pub(crate) type Digest = Token<25>;

/// The unique part of a message's id. A UID is a [`Serial`] times a prime, plus a *check*: a remainder that depends on
/// the queue and the log. With the check, a queue can tell its own ids from mistyped and foreign ids, long after their
/// messages have gone.
///
/// A stored UID may also be *unchecked*: 60 random bits that a run of messages shares, then a 20-bit count.
pub(crate) type Uid = Token<16>;

impl Uid {
    pub(crate) const BYTES: usize = 10;
    /// The distance between consecutive UIDs. It is a prime, so that a run of UIDs is shared evenly among any number of
    /// consumers. It equals 18 × (2^20 − 2^8) + 1, which keeps neighbouring UIDs in one shard. It is over 2^20, so no two
    /// UIDs of an unchecked run are this far apart.
    const STEP: u128 = 18_869_761;
    /// How many checks each queue has: one for each of its logs.
    const CHECKS: u128 = 16;
    const DIGITS: usize = 16;

    /// Makes the UID with this serial number. `log` is the log's number, which is under 16.
    pub(crate) fn issue(Serial(serial): Serial, queue: QueueId, log: u8) -> Self {
        Self::new(serial * Self::STEP + (u128::from(queue.0) + u128::from(log)) % Self::STEP)
    }

    /// The number of the log that the UID was issued for. `None` if the UID's check is not one of the queue's checks.
    pub(crate) fn log_in(self, queue: QueueId) -> Option<u8> {
        let log = (self.0 + Self::STEP - u128::from(queue.0) % Self::STEP) % Self::STEP;
        (log < Self::CHECKS).then_some(log as u8)
    }

    pub(crate) fn was_issued_by(self, queue: QueueId) -> bool {
        self.log_in(queue).is_some()
    }

    /// Whether this UID directly follows `previous`, so that no other UID of the same log can lie between the two.
    pub(crate) fn follows(self, previous: Self) -> bool {
        [1, Self::STEP].contains(&self.0.wrapping_sub(previous.0))
    }

    /// The random bits that all UIDs of an unchecked run share.
    pub(crate) fn unchecked_run(self) -> u128 {
        self.0 >> 20
    }

    /// All UIDs that differ from this UID in exactly one digit.
    pub(crate) fn near_misses(self) -> impl Iterator<Item = Self> {
        (0..Self::DIGITS).flat_map(move |place| (1..32_u128).map(move |change| Self(self.0 ^ change << (5 * place))))
    }

    pub(crate) fn pack(uids: impl IntoIterator<Item = Self>) -> Vec<u8> {
        uids.into_iter().flat_map(|uid| uid.0.to_le_bytes().into_iter().take(Self::BYTES)).collect()
    }

    pub(crate) fn unpack(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks(Self::BYTES).map(|uid| Self(uid.iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte))))
    }
}

/// The part of a [`Uid`] that makes it unique.
#[derive(Clone, Copy)]
pub(crate) struct Serial(u128);

/// A source of serial numbers, which counts up from a random start. Messages that are published together are then
/// neighbours in the store's index, and few random numbers are needed.
#[derive(Default)]
pub(crate) struct Serials {
    last: Option<u128>,
}

impl Serials {
    const LIMIT: u128 = (1 << (8 * Uid::BYTES)) / Uid::STEP;

    pub(crate) fn next(&mut self, env: &dyn Env) -> Serial {
        let next = self.last.map_or_else(|| Uid::random(env).bits(), |last| last + 1);
        Serial(*self.last.insert(if next < Self::LIMIT { next } else { next % Self::LIMIT }))
    }
}
