use candle_core::{ModuleT, Result, Tensor};
use rand::RngCore;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::operand::{for_kernel, in_full_precision};
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::Buffer;
use crate::random::next_generator;

/// [`dropout`] while training, and nothing otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// `drop_p` is from 0 up to, but not including, 1.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// Drops elements only if `train`.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}

/// Zeroes each element with probability `drop_p`, and divides the others by `1 - drop_p`.
///
/// The mask comes from the thread's [`crate::RandomState`], so a checkpointed unit gets it again when
/// it is recomputed. It is drawn on the host, and drawn again in backward, so nothing is kept.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0. ..1.).contains(&drop_p) {
        refuse!("a dropout's probability must be at least 0 and less than 1, not {drop_p}");
    }
    if drop_p == 0. {
        return Ok(xs.clone());
    }
    let mask = Mask { bits: next_generator(), drop_p: drop_p.into() };
    // candle's ops return an empty tensor itself, whose memory must not be taken.
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let Some([x]) = for_kernel([xs])? else { return mask.apply(xs) };
    let (y, shape) = (Buffer::take_from(&mask.apply(&x.detach())?)?, x.shape().clone());
    record([&x], y, x.shape(), move |dy, sinks| {
        sinks.add(0, Buffer::take_from(&mask.apply(&dy.into_tensor(shape))?)?)
    })
}

struct Mask {
    bits: ChaCha8Rng,
    drop_p: f64,
}

impl Mask {
    /// Element `i` takes the `i`-th word of the generator, however many threads there are.
    fn apply(&self, xs: &Tensor) -> Result<Tensor> {
        const PIECE: usize = 1 << 16;
        let threshold = (self.drop_p * 2f64.powi(32)) as u32;
        let mut kept = vec![0u8; xs.elem_count()];
        kept.par_chunks_mut(PIECE).enumerate().for_each(|(piece, kept)| {
            let mut bits = self.bits.clone();
            bits.set_word_pos((piece * PIECE) as u128);
            kept.fill_with(|| (bits.next_u32() >= threshold).into());
        });
        let kept = Tensor::from_vec(kept, xs.shape(), xs.device())?;
        in_full_precision([xs], |[x]| (&x * kept.to_dtype(x.dtype())?)? / (1. - self.drop_p))
    }
}
