//! The outcomes of publishing many messages.

use crate::base::Result;

/// One outcome for each message of a `publish_all`, in their order. Some may be stored and others not, so check them
/// all: with [`all`](Self::all), or one by one, as in a `Vec`.
#[must_use = "some messages may not have been stored; call .all() or look at each outcome"]
#[derive(Clone, Debug)]
pub struct Outcomes<R>(pub(super) Vec<Result<R>>);

impl<R> Outcomes<R> {
    /// The receipts, if every message has one.
    ///
    /// # Errors
    /// The first failure. Other messages may still have been stored.
    pub fn all(self) -> Result<Vec<R>> {
        self.0.into_iter().collect()
    }
}

impl<R> std::ops::Deref for Outcomes<R> {
    type Target = Vec<Result<R>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<R> std::ops::DerefMut for Outcomes<R> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<R> From<Outcomes<R>> for Vec<Result<R>> {
    fn from(outcomes: Outcomes<R>) -> Self {
        outcomes.0
    }
}

impl<R> IntoIterator for Outcomes<R> {
    type Item = Result<R>;
    type IntoIter = std::vec::IntoIter<Result<R>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a, R> IntoIterator for &'a Outcomes<R> {
    type Item = &'a Result<R>;
    type IntoIter = std::slice::Iter<'a, Result<R>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
