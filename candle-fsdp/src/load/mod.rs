//! From a Hugging Face checkpoint to shards, and back.

mod builder;
mod catalog;
mod dither;
mod files;
mod fill;
mod hub;
mod loader;
mod options;
mod pickle;
mod renaming;
mod seeded;
mod source;
mod stored;
mod variant;
mod wrappers;

pub use builder::ShardedVarBuilder;
pub use catalog::read_header;
pub(crate) use catalog::{Catalog, WEIGHTS, is_of_weights};
pub(crate) use files::CONFIG;
pub use files::ModelFiles;
pub use options::{Initial, Strictness};
pub(crate) use renaming::Naming;
pub use renaming::Renaming;
pub(crate) use seeded::Drawn;
pub use source::Source;
pub(crate) use source::{EXTENSION, whole_of};
pub use variant::Variant;
