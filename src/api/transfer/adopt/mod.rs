//! Moving in from a queue of the old recipes on the same cluster.

mod locks;
mod mover;
mod recipes;
mod source;

pub use self::mover::{Adopt, AdoptPreview, Adopted};
pub use self::recipes::Recipe;
