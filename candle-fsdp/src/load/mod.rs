//! From a model's files to its shards. `source` and `files` find the files, `catalog` lists their
//! tensors, `loader` picks each weight's values, and `builder` runs it all.

mod builder;
mod catalog;
mod dither;
#[cfg_attr(not(feature = "hub"), path = "download/disabled.rs")]
mod download;
mod edits;
pub(crate) mod file_names;
mod files;
mod fill;
mod fp8;
mod loader;
mod options;
mod pickle;
mod renaming;
mod seeded;
mod source;
mod stored;
mod text;
mod unsharded;
mod variant;
mod wrappers;

pub use builder::ShardedVarBuilder;
pub(crate) use catalog::Catalog;
pub use catalog::read_header;
pub(crate) use edits::VOCABULARY;
pub use files::ModelFiles;
pub use options::{Initial, Strictness};
pub(crate) use renaming::Naming;
pub use renaming::Renaming;
pub(crate) use seeded::Drawn;
pub use source::Source;
pub(crate) use text::decode_text;
pub use variant::Variant;
