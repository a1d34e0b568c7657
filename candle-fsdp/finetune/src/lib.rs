//! The `finetune` program, as a library.
//!
//! To train your own model with its flags, config file, checkpoints, progress, `--output` and `--plan`,
//! implement [`Task`], write [`global_allocator!`] once, and return [`run()`] from `main`.
//! `examples/src/bin/own-task.rs` in the repository is a whole program.
//!
//! A program with a loop of its own can still borrow [`ModelArgs`], [`RankArgs`], [`Prompts`] and [`tokenizer()`].
#![warn(missing_docs)]

// A module imports only from the groups above its own.
#[doc(hidden)]
pub mod memory;
mod text_file;
pub mod video;

mod args;

mod pipeline;

mod data;
mod report;

mod encode;
mod task;

mod sample;

mod plan;
mod run;

mod program;

pub use args::{Architecture, ModelArgs, RankArgs};
pub use data::text::{Prompts, tokenizer};
pub use data::{Checksum, DataSource};
pub use encode::run_wan_encode;
pub use memory::peak_memory;
pub use program::{run, run_built_in};
pub use report::show_warnings;
pub use sample::run_wan_sample;
pub use task::Task;
