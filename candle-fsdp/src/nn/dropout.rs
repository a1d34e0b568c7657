//! Dropout whose mask is drawn again in the backward pass.

use candle_core::{ModuleT, Result, Tensor};
use candle_fsdp_kernels::cpu::{Target, Values};
use candle_fsdp_kernels::{self as kernels, Input, Output};

use super::operand::{for_kernel, in_full_precision, output_like};
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::read;
use crate::random::{is_training, next_key};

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

    /// Drops elements only if `train`, and the thread [is training](is_training) too.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train && is_training() { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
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
    let Some(mask) = next_mask(drop_p)? else { return Ok(xs.clone()) };
    let Some([x]) = for_kernel([xs])? else {
        return plain(xs, mask, 1. / (1. - f64::from(drop_p)));
    };
    let y = output_like(&x, |y| kernels::dropout(mask, read(&x)?.input(), y))?;
    record([&x], y, x.shape(), move |dy, input_grads| {
        kernels::dropout(mask, dy.input(), input_grads.term(0)?.output())
    })
}

/// Draws the thread's next mask, unless it would drop nothing.
pub(super) fn next_mask(drop_p: f32) -> Result<Option<kernels::Dropout>> {
    if !(0. ..1.).contains(&drop_p) {
        refuse!("a dropout's probability must be at least 0 and less than 1, not {drop_p}");
    }
    let drop_p = f64::from(drop_p);
    let (threshold, factor) = ((drop_p * 2f64.powi(32)) as u32, (1. / (1. - drop_p)) as f32);
    Ok((drop_p > 0.).then(|| kernels::Dropout { key: next_key(), threshold, factor }))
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
