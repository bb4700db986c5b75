//! Moving whole queues: exports, imports, and moving in from the queue recipes of other libraries.

mod adopt;
mod export;
mod export_parents;
mod import;

pub use self::adopt::{Adopt, AdoptPreview, Adopted, Recipe};
pub use self::import::{Import, Imported};
