//! AdamW's moments for one variable, in f32 or in eight bits.

use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_fsdp_kernels::{self as kernels, AdamWStep, Moments8};

use crate::checkpoint::{Loader, Saver};
use crate::error::{Result, refuse};
use crate::memory::{has_kernels, read, to_bytes, update};
use crate::shard::{Layout, Placement};

/// Smaller weights keep f32 moments, which cost next to nothing.
const FEWEST_ELEMENTS: usize = 4096;
/// The slot of 8-bit moments in a checkpoint.
const PACKED: &str = "moments_8bit";

#[derive(Debug)]
pub(super) enum Moments {
    F32 {
        first: Tensor,
        second: Tensor,
    },
    Packed {
        /// The blocks of [`Moments8`].
        words: Tensor,
        /// The layout of the blocks' bytes, with a row for each block of the weight.
        layout: Arc<Layout>,
        /// Where the shard starts in its weight.
        first_index: u64,
    },
}

/// Whether a weight has 8-bit moments. Its shape alone decides, so that every mesh decides alike. A block
/// must lie within one expert of a stack, since the experts may be split over ranks.
fn is_packed(shape: &Shape) -> bool {
    let is_in_whole_blocks =
        || shape.dims()[1..].iter().product::<usize>().is_multiple_of(Moments8::BLOCK);
    shape.elem_count() >= FEWEST_ELEMENTS && (shape.rank() < 3 || is_in_whole_blocks())
}

pub(super) fn placement_for_8_bits(shape: &Shape) -> Placement {
    if is_packed(shape) { Placement::Blocks(Moments8::BLOCK) } else { Placement::Elements }
}

impl Moments {
    pub fn zeros(var: &Var, in_8_bits: bool) -> Result<Self> {
        let packs = |layout: &Arc<Layout>| {
            in_8_bits
                && is_packed(&layout.shape)
                && !matches!(layout.placement, Placement::Dimension(_))
        };
        let Some(of_weight) = Layout::of(var).filter(packs) else {
            return Ok(Self::F32 { first: var.zeros_like()?, second: var.zeros_like()? });
        };
        let Some(layout) = of_weight.of_blocks(Moments8::BLOCK, Moments8::WORDS * size_of::<f32>())
        else {
            refuse!(
                "the shards of `{}` cut through the blocks of its 8-bit moments; build the model with \
                 ShardConfig::placement(ParamsAdamW8bit::placement)",
                of_weight.name
            );
        };
        let words = Tensor::zeros(layout.shard_len() / size_of::<f32>(), DType::F32, var.device())?;
        let first_index =
            of_weight.own_region().runs().next().map_or(0, |(_, run)| run.start as u64);
        Ok(Self::Packed { words, layout: layout.into(), first_index })
    }

    pub fn bytes(&self) -> usize {
        size_of::<f32>()
            * match self {
                Self::F32 { first, .. } => 2 * first.elem_count(),
                Self::Packed { words, .. } => words.elem_count(),
            }
    }

    pub fn apply(
        &mut self,
        step: AdamWStep,
        var: &Var,
        gradient: &Tensor,
    ) -> candle_core::Result<()> {
        let gradient = gradient.contiguous()?;
        match self {
            Self::Packed { words, first_index, .. } => update(var, |weights| {
                update(words, |words| {
                    kernels::adamw_8bit(
                        step,
                        *first_index,
                        read(&gradient)?.input(),
                        weights,
                        words,
                    )
                })
            }),
            Self::F32 { first, second } if has_kernels(var.device()) => update(var, |weights| {
                update(first, |first| {
                    update(second, |second| {
                        kernels::adamw(step, read(&gradient)?.input(), weights, first, second)
                    })
                })
            }),
            Self::F32 { first, second } => {
                let [keep, rate, unbias, new1, beta2, new2, eps, scale] = step.coefficients();
                let gradient = (gradient.detach().to_dtype(DType::F32)? * scale)?;
                *first = (&*first + ((&gradient - &*first)? * new1)?)?;
                *second = ((&*second * beta2)? + (gradient.sqr()? * new2)?)?;
                let change = ((&*first * rate)? / second.sqrt()?.affine(unbias, eps)?)?;
                var.set(&((var.detach() * keep)? - change)?)
            }
        }
    }

    pub fn save(&self, var: &Var, to: &mut Saver) -> Result<()> {
        match self {
            Self::F32 { first, second } => {
                to.shard(var, "exp_avg", first)?;
                to.shard(var, "exp_avg_sq", second)
            }
            // The words are saved as bytes, since nothing may take them for floats and convert them.
            Self::Packed { words, layout, .. } => {
                let bytes = Tensor::from_vec(to_bytes(words)?, layout.shard_len(), &Device::Cpu)?;
                to.laid_out(var, PACKED, &bytes, layout.clone())
            }
        }
    }

    pub fn load(&mut self, var: &Var, from: &mut Loader) -> Result<()> {
        let is_packed = matches!(self, Self::Packed { .. });
        if from.has_for(var, if is_packed { "exp_avg" } else { PACKED }) {
            let [saved, own] = [!is_packed, is_packed].map(|is| if is { "8-bit" } else { "f32" });
            refuse!("AdamW was saved with {saved} moments, and cannot go on with {own} ones");
        }
        match self {
            Self::F32 { first, second } => {
                *first = from.shard(var, "exp_avg")?.to_dtype(DType::F32)?;
                *second = from.shard(var, "exp_avg_sq")?.to_dtype(DType::F32)?;
            }
            Self::Packed { words, layout, .. } => {
                let bytes = from.laid_out(var, PACKED, layout)?.to_vec1::<u8>()?;
                *words = Tensor::from_raw_buffer(&bytes, DType::F32, words.dims(), var.device())?;
            }
        }
        Ok(())
    }
}
