//! The parts of `candle_nn` that sum, run in f32. candle sums bf16 in bf16, so a long sum stops growing.

use candle_core::shape::Dim;
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::operand::{full_precision, in_full_precision};

/// Runs `body` on f32 copies of the tensors, and returns its result in the dtype of the first. f64 stays f64.
///
/// In a bf16 model, use it round those of candle's own ops that sum, forward or backward, or that a CPU has only in
/// f32: `matmul`, `sum`, `mean`, upsampling, and any broadcast of a tensor that needs a gradient.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// let ones = Tensor::ones(1000, DType::BF16, &Device::Cpu)?;
/// let sum = candle_fsdp::nn::ops::in_f32([&ones], |[ones]| ones.sum_all())?;
/// assert_eq!(sum.to_dtype(DType::F32)?.to_scalar::<f32>()?, 1000.);
/// # candle_core::Result::Ok(())
/// ```
pub fn in_f32<const N: usize>(
    tensors: [&Tensor; N],
    body: impl FnOnce([Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    const { assert!(N > 0, "in_f32 takes at least one tensor") };
    in_full_precision(tensors, body)
}

/// Softmax over any dimension.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    match dim.to_index(xs.shape(), "softmax")? {
        last if last + 1 == xs.rank() => super::softmax::softmax_last_dim(xs),
        dim => in_f32([xs], |[x]| candle_nn::ops::softmax(&x, dim)),
    }
}

/// The logarithm of [`softmax`].
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    in_f32([xs], |[x]| candle_nn::ops::log_softmax(&x, dim))
}

/// A prediction and its target, both in the dtype that a loss has.
fn for_loss(inp: &Tensor, target: &Tensor) -> Result<(Tensor, Tensor)> {
    let wide = full_precision(inp.dtype());
    Ok((inp.to_dtype(wide)?, target.to_dtype(wide)?))
}

/// The mean of minus each row's log-probability of its target, in f32.
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    candle_nn::loss::nll(&inp.to_dtype(full_precision(inp.dtype()))?, target)
}

/// The mean squared error, in f32.
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    for_loss(inp, target).and_then(|(inp, target)| candle_nn::loss::mse(&inp, &target))
}

/// The mean Huber loss, in f32.
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    for_loss(inp, target).and_then(|(inp, target)| candle_nn::loss::huber(&inp, &target, delta))
}

/// The mean binary cross-entropy of logits, in f32. Unlike `candle_nn`'s, it stays finite for large logits.
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    let (logits, target) = for_loss(inp, target)?;
    // log(1 + e^x), with the larger exponent taken out. The result does not depend on that, so it needs no gradient.
    let larger = logits.relu()?.detach();
    let softplus = (&larger + (larger.neg()?.exp()? + (&logits - &larger)?.exp()?)?.log()?)?;
    (softplus - logits * target)?.mean_all()
}

/// `max(x, 0) + weight · min(x, 0)`, with one weight or one for each channel.
#[derive(Clone, Debug)]
pub struct PReLU(candle_nn::PReLU);

impl PReLU {
    /// `is_scalar` says that `weight` has one element.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        Self(candle_nn::PReLU::new(weight, is_scalar))
    }

    /// The slope below zero.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// Whether all channels share one slope.
    pub fn is_scalar(&self) -> bool {
        self.0.is_scalar()
    }
}

impl Module for PReLU {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        in_f32([xs, self.weight()], |[x, weight]| {
            candle_nn::PReLU::new(weight, self.is_scalar()).forward(&x)
        })
    }
}

/// A [`PReLU`] with the weight that `candle_nn::prelu` would ask for.
pub fn prelu(num_channels: Option<usize>, vb: VarBuilder) -> Result<PReLU> {
    candle_nn::prelu(num_channels, vb).map(PReLU)
}
