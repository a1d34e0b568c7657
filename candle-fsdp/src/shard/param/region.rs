//! The elements of a weight that one shard holds.

use std::ops::Range;

use candle_core::{Result, Tensor};
use serde::{Deserialize, Serialize};

/// A strided selection from the flattened weight.
///
/// There are `rows` runs of `width` elements. The first starts at `start`, and each next one `stride` later.
/// Pad each run to `pitch` elements and lay them end to end: the shard is the range `held` of that sequence.
/// Any element of the shard that is in no run is padding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region {
    pub start: usize,
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
    pub pitch: usize,
    pub held: Range<usize>,
}

impl Region {
    /// The region that is all of a tensor of `len` elements.
    pub fn whole(len: usize) -> Self {
        Self { start: 0, rows: 1, width: len, stride: len, pitch: len, held: 0..len }
    }

    /// The region of elements `within` of the shard, as if they were a shard.
    pub fn part(&self, within: Range<usize>) -> Self {
        Self { held: self.held.start + within.start..self.held.start + within.end, ..*self }
    }

    /// Cuts the flat shard out of `whole`, and pads it.
    pub fn cut(&self, whole: &Tensor) -> Result<Tensor> {
        let rows =
            whole.detach().reshape((self.rows, self.stride))?.narrow(1, self.start, self.width)?;
        let laid_out = rows.pad_with_zeros(1, 0, self.pitch - self.width)?.flatten_all()?;
        let [start, end] = [self.held.start, self.held.end].map(|at| at.min(laid_out.elem_count()));
        laid_out
            .narrow(0, start, end - start)?
            .pad_with_zeros(0, 0, self.held.len() - (end - start))?
            .contiguous()
    }

    /// Each run's offset in the shard and its range in the flattened weight. Both ascend.
    pub fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let Self { start, rows, width, stride, pitch, held } = self.clone();
        let touched = held.start / pitch.max(1)..rows.min(held.end.div_ceil(pitch.max(1)));
        touched.filter_map(move |row| {
            let (from, to) = (held.start.max(row * pitch), held.end.min(row * pitch + width));
            let in_weight = |at: usize| start + row * stride + (at - row * pitch);
            (from < to).then(|| (from - held.start, in_weight(from)..in_weight(to)))
        })
    }
}
