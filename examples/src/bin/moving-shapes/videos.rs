//! Clips as files. A clip is `[3, frames, height, width]`, from −1 to 1.

use std::path::Path;

use anyhow::Result;
use candle_core::Tensor;
use candle_fsdp_finetune::video::{Frame, Video, VideoWriter};

use crate::shapes::{FRAMES, SIDE};

/// Files are this many times as large as the clips, so that they can be seen.
const ZOOM: usize = 5;
const FRAMES_A_SECOND: f64 = 7.;

/// Writes an mp4 or a GIF, as the name says.
pub fn write(clip: &Tensor, path: &Path) -> Result<()> {
    let (_, frames, height, width) = clip.dims4()?;
    let large = clip.upsample_nearest2d(height * ZOOM, width * ZOOM)?;
    let mut writer = VideoWriter::create(path, FRAMES_A_SECOND)?;
    for nth in 0..frames {
        writer.push(&Frame::from_tensor(&large.get_on_dim(1, nth)?)?)?;
    }
    writer.finish()
}

pub fn read(path: &Path) -> Result<Tensor> {
    let video = Video::open(path, None, FRAMES)?;
    let frames = video.frames()?.map(|frame| Ok(frame?.to_tensor()?));
    let large = Tensor::stack(&frames.collect::<Result<Vec<_>>>()?, 1)?;
    Ok(large.avg_pool2d(large.dim(2)? / SIDE)?)
}

/// Rows of clips as one clip.
pub fn grid(rows: &[Vec<Tensor>]) -> Result<Tensor> {
    let rows = rows.iter().map(|row| Tensor::stack(row, 0)).collect::<Result<Vec<_>, _>>()?;
    // Zeros are grey, so this draws a line to the right of each clip and below it.
    let framed = Tensor::stack(&rows, 0)?.pad_with_zeros(4, 0, 1)?.pad_with_zeros(5, 0, 1)?;
    let clip = framed.permute(vec![2, 3, 0, 4, 1, 5])?.flatten(4, 5)?.flatten(2, 3)?;
    Ok(clip.narrow(2, 0, clip.dim(2)? - 1)?.narrow(3, 0, clip.dim(3)? - 1)?)
}
