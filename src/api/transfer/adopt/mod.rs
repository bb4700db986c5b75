//! Moving in from an *old queue*: a queue that another library's recipe keeps on the same cluster.

mod locks;
mod mover;
mod recipes;
mod source;

pub use self::mover::{Adopt, AdoptPreview, Adopted};
pub use self::recipes::Recipe;
