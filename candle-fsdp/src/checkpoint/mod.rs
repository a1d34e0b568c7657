//! Saving a run so that it can go on, on any mesh, and saving its results so that others can load them.
//!
//! [`Checkpoints`] saves and resumes whatever implements [`State`]. [`Export`] and [`Import`] write and
//! read the Hub's layout, [`Adapters`] reads other trainers' LoRA files, and [`Checkpoint`] opens
//! one checkpoint outside its run.

mod adapters;
mod bytes;
mod companions;
mod digest;
mod disk;
mod export;
mod folder;
mod format;
mod import;
mod lock;
mod offline;
mod peft;
mod restore;
mod series;
mod settings;
mod snapshot;
mod state;
mod writer;

pub use adapters::Adapters;
pub(crate) use export::is_of_a_model;
pub use export::{Destination, Export};
pub use import::Import;
pub use offline::Checkpoint;
pub use restore::Resumed;
pub use series::Checkpoints;
pub use settings::Change;
pub use state::{Loader, Saver, State};
