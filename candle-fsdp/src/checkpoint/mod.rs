//! Saving a run so that it can go on, on any mesh, and saving its results so that others can load them.
//!
//! [`Checkpoints`] saves and resumes whatever implements [`State`]. [`Export`] and [`Import`] write and
//! read the Hub's layout, [`Adapters`] reads other trainers' LoRA files, and [`Checkpoint`] opens
//! one checkpoint outside its run.

// Each of these modules imports only from those above it.

// Durable writes, scratch folders and locks.
mod fs;

// A checkpoint's files on the disk.
mod format;

// What a model, an optimizer or a data loader saves and loads.
mod state;

// Saving and resuming on every rank.
mod run;

// Exports and imports in the Hub's layout.
mod hub;

// One checkpoint, outside its run.
mod offline;

pub use hub::{Adapters, Destination, Export, Import};
pub use offline::Checkpoint;
pub use run::{Checkpoints, Resumed};
pub use state::{Change, Loader, Saver, State};
