//! The checksums by which a resumed run tells its data from other data. Checkpoints store them, so none may
//! change between releases.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const SAMPLES: u64 = 4;
const SAMPLE_BYTES: u64 = 4096;

/// Identifies a data set in checkpoints. Make one from a `u32`, such as a CRC of the samples.
#[derive(Clone, Copy, Debug)]
pub struct Checksum {
    pub(crate) main: u32,
    /// A checksum of the values, if `main` covers only names and sizes.
    pub(crate) contents: Option<u32>,
}

impl From<u32> for Checksum {
    fn from(main: u32) -> Self {
        Self { main, contents: None }
    }
}

/// A CRC of a few evenly spaced blocks within `bytes`, since a data set may be too large to read for this.
pub fn sampled(file: &File, bytes: Range<u64>) -> std::io::Result<u32> {
    let (len, mut hasher) = (bytes.end - bytes.start, crc32fast::Hasher::new());
    let mut block = vec![0; len.min(SAMPLE_BYTES) as usize];
    let last_start = len - block.len() as u64;
    for nth in 0..SAMPLES {
        file.read_exact_at(&mut block, bytes.start + last_start * nth / (SAMPLES - 1))?;
        hasher.update(&block);
    }
    Ok(hasher.finalize())
}
