//! Random identifiers, and the base 32 in which paths hold them.

use std::fmt;

use crate::env::Env;

/// In ASCII order, so that names sort as their numbers do; without the letters that people misread.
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
    /// Keeps as many of the low bits as fit.
    pub(crate) fn new(bits: impl Into<u128>) -> Self {
        Self(bits.into() & ((1 << (5 * N)) - 1))
    }

    pub(crate) fn random(env: &dyn Env) -> Self {
        Self::new(u128::from(env.random()) << 64 | u128::from(env.random()))
    }

    /// The start of the SHA-256 of `data`.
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
    /// One life of a queue, from its creation to `destroy`. A queue made again under the same name gets another.
    Generation, 8
}

random_id! {
    /// One life of a client as a writer, from registering until it closes or is fenced.
    OwnerId, 12
}

impl Generation {
    /// For a change that is in no queue.
    pub(crate) const NONE: Self = Self(0);

    /// The source of an import whose lines have no header.
    pub(crate) fn of(fingerprint: Uid) -> Self {
        Self(Token::<8>::new(fingerprint.bits()).bits() as u64)
    }
}

/// What equal messages have in common: the start of a hash of their title, or of their kind and payload.
pub(crate) type Digest = Token<25>;

/// What tells a message from every other: 60 random bits that a run of messages shares, then a count.
pub(crate) type Uid = Token<16>;

impl Uid {
    const BYTES: usize = 10;

    pub(crate) fn pack(uids: impl IntoIterator<Item = Self>) -> Vec<u8> {
        uids.into_iter().flat_map(|uid| uid.0.to_le_bytes().into_iter().take(Self::BYTES)).collect()
    }

    pub(crate) fn unpack(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks(Self::BYTES).map(|uid| Self(uid.iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte))))
    }
}

/// Hands out [`Uid`]s. Neighbours in time are neighbours in the store's index, and few random numbers are needed.
#[derive(Default)]
pub(crate) struct Uids {
    last: Option<Uid>,
}

impl Uids {
    const COUNT_MASK: u128 = (1 << 20) - 1;

    pub(crate) fn next(&mut self, env: &dyn Env) -> Uid {
        let next = self.last.map(|last| last.bits() + 1).filter(|bits| bits & Self::COUNT_MASK != 0);
        *self.last.insert(Uid::new(next.unwrap_or_else(|| Uid::random(env).bits() & !Self::COUNT_MASK)))
    }
}
