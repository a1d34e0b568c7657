//! Dropout whose mask is drawn again in the backward pass.

use candle_core::{ModuleT, Result, Tensor};
use candle_fsdp_kernels::cpu::{Target, Values};
use candle_fsdp_kernels::{self as kernels, Input, Output};

use super::operand::{for_kernel, in_full_precision, output_like};
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::read;
use crate::random::next_key;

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
/// The mask comes from the thread's [`crate::RandomState`], so a checkpointed unit gets the same mask
/// when it is recomputed. The mask is the same on every device, and is drawn again in backward, so nothing is kept.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0. ..1.).contains(&drop_p) {
        refuse!("a dropout's probability must be at least 0 and less than 1, not {drop_p}");
    }
    if drop_p == 0. {
        return Ok(xs.clone());
    }
    let (drop_p, key) = (f64::from(drop_p), next_key());
    let (threshold, factor) = ((drop_p * 2f64.powi(32)) as u32, 1. / (1. - drop_p));
    let mask = kernels::Dropout { key, threshold, factor: factor as f32 };
    let Some([x]) = for_kernel([xs])? else { return plain(xs, mask, factor) };
    let y = output_like(&x, |y| kernels::dropout(mask, read(&x)?.input(), y))?;
    record([&x], y, x.shape(), move |dy, input_grads| {
        kernels::dropout(mask, dy.input(), input_grads.term(0)?.output())
    })
}

/// The reference form: the host draws the mask, and candle's ops apply it.
fn plain(xs: &Tensor, mask: kernels::Dropout, factor: f64) -> Result<Tensor> {
    // candle's CUDA kernels fail on an empty tensor.
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let (ones, mut kept) = (vec![1.; xs.elem_count()], vec![0.; xs.elem_count()]);
    let (input, output) = (Input::Cpu(Values::F32(&ones)), Output::Cpu(Target::set(&mut kept)));
    kernels::dropout(kernels::Dropout { factor: 1., ..mask }, input, output)?;
    let kept = Tensor::from_vec(kept, xs.shape(), xs.device())?;
    in_full_precision([xs], |[x]| (&x * kept.to_dtype(x.dtype())?)? * factor)
}
