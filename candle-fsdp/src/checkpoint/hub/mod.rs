//! Models, adapters and states in the Hub's layout, which transformers, diffusers and PEFT share.

mod adapter_sum;
mod adapters;
mod export;
mod import;
mod names;
mod peft;
mod tokenizer;

pub use adapters::Adapters;
pub use export::{Destination, Export};
pub(super) use export::{ExportKind, Options, Sources};
pub use import::Import;
