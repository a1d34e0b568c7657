//! Compiles every Rust block of README.md and docs/*.md.
//!
//! `build.rs` extracts the blocks. Each has a function here, whose arguments are the variables that the
//! page takes for granted. A block that has no such place is a compile error.
#![allow(dead_code, unused_mut, unused_variables, reason = "blocks leave out what follows them")]
#![allow(clippy::all, reason = "blocks are written for the page")]

macro_rules! block {
    ($name:literal) => {
        include!(concat!(env!("OUT_DIR"), "/manual/", $name, ".rs"))
    };
}

include!(concat!(env!("OUT_DIR"), "/manual/unplaced.rs"));

mod extensions;
mod files;
mod memory;
mod models;
mod ranks;
mod sharding;
mod training;
