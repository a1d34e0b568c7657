//! Reading and writing videos and images, with the `ffmpeg` program.

mod ffmpeg;
mod format;
mod frame;
mod listing;
mod read;
mod resample;
mod write;

pub use self::frame::Frame;
pub use self::read::{Frames, Video};
pub use self::resample::Filter;
pub use self::write::VideoWriter;

/// Fails if `ffmpeg` cannot be run. Call it before long work whose result needs it.
pub fn check_ffmpeg() -> anyhow::Result<()> {
    ffmpeg::every_frame().map(drop)
}
