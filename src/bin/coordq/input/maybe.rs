//! Giving a builder an option only if its flag was given.

pub trait Maybe: Sized {
    fn maybe<V>(self, value: Option<V>, apply: impl FnOnce(Self, V) -> Self) -> Self {
        match value {
            Some(value) => apply(self, value),
            None => self,
        }
    }
}

impl<T> Maybe for T {}
