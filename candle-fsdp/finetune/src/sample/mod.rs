//! Drawing clips with a Wan: the program `wan-sample`, and the previews of a training run.
//!
//! Every rank must make the same calls. Rank 0 alone reads images and writes clips.

mod loras;
mod output;
mod previews;
mod program;
mod prompt_file;
mod request;
mod transformers;

pub use self::previews::{PREVIEWS, Preview, Previews};
pub use self::program::run_wan_sample;
