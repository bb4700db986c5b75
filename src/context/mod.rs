//! What all of a client's tasks share: the store, metrics, the quarantine, and the limits on the store's space.

mod crowd;
pub(crate) mod meters;
mod propagator;
mod quarantine;
mod shared;
mod space;

#[cfg(test)]
pub(crate) use self::crowd::Crowd;
pub(crate) use self::meters::QueueMeters;
pub use self::propagator::Propagator;
pub(crate) use self::quarantine::{Alone, Running};
pub(crate) use self::shared::{Context, LOOK_ANYWAY};
pub(crate) use self::space::LARGE_BYTES;
