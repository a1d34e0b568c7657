//! From a Hugging Face checkpoint to shards, and back.

mod builder;
mod catalog;
mod export;
mod files;
mod fill;
mod hub;
mod seeded;
mod source;

pub use builder::ShardedVarBuilder;
pub use export::Export;
pub use files::ModelFiles;
pub use source::Source;
