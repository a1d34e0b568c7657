//! Batch norm.

use candle_core::{DType, ModuleT, Result, Tensor};
pub use candle_nn::BatchNormConfig;
use candle_nn::{Init, VarBuilder};

use super::is_training;
use super::operand::{full_precision, in_full_precision};

/// candle's batch norm, computed in f32 whatever the dtype of the input and the weights. Its statistics are those
/// of this rank's micro-batch.
///
/// It learns from a batch only if it is told to train, and the thread [is training](is_training) too.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    /// candle's layer without the weights, which it would want in the dtype of its statistics.
    statistics: candle_nn::BatchNorm,
    weight_and_bias: Option<(Tensor, Tensor)>,
}

impl BatchNorm {
    /// A batch norm with a momentum of 0.1.
    pub fn new(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::new_with_momentum(features, mean, variance, weight, bias, eps, 0.1)
    }

    /// [`new`](Self::new) without the weight and the bias.
    pub fn new_no_bias(features: usize, mean: Tensor, variance: Tensor, eps: f64) -> Result<Self> {
        Self::new_no_bias_with_momentum(features, mean, variance, eps, 0.1)
    }

    /// `mean` and `variance` are the running statistics, of which each batch replaces the share `momentum`.
    pub fn new_with_momentum(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let plain = Self::new_no_bias_with_momentum(features, mean, variance, eps, momentum)?;
        Ok(Self { weight_and_bias: Some((weight, bias)), ..plain })
    }

    /// [`new_with_momentum`](Self::new_with_momentum) without the weight and the bias.
    pub fn new_no_bias_with_momentum(
        features: usize,
        mean: Tensor,
        variance: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let wide = full_precision(mean.dtype());
        let (mean, variance) = (mean.to_dtype(wide)?, variance.to_dtype(wide)?);
        let statistics = candle_nn::BatchNorm::new_no_bias_with_momentum(
            features, mean, variance, eps, momentum,
        )?;
        Ok(Self { statistics, weight_and_bias: None })
    }

    /// The mean that evaluation subtracts.
    pub fn running_mean(&self) -> &Tensor {
        self.statistics.running_mean()
    }

    /// The variance that evaluation divides out.
    pub fn running_var(&self) -> &Tensor {
        self.statistics.running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.statistics.eps()
    }

    /// The share of the running statistics that each batch replaces.
    pub fn momentum(&self) -> f64 {
        self.statistics.momentum()
    }

    /// The scale and the shift.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.weight_and_bias.as_ref().map(|(weight, bias)| (weight, bias))
    }

    /// `forward_t(x, true)`.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    /// candle's layer with these weights, and a copy of the statistics in `dtype`.
    pub(super) fn to_stock(&self, dtype: DType) -> Result<candle_nn::BatchNorm> {
        let Some((weight, bias)) = self.weight_and_bias.clone() else {
            return Ok(self.statistics.clone());
        };
        let (mean, variance) =
            (self.running_mean().to_dtype(dtype)?, self.running_var().to_dtype(dtype)?);
        candle_nn::BatchNorm::new(mean.elem_count(), mean, variance, weight, bias, self.eps())
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        in_full_precision([x], |[x]| {
            let y = self.statistics.forward_t(&x, train && is_training())?;
            let Some((weight, bias)) = &self.weight_and_bias else { return Ok(y) };
            let dims = [&[x.dim(1)?][..], &vec![1; x.rank() - 2]].concat();
            let of_channels = |values: &Tensor| values.to_dtype(x.dtype())?.reshape(&*dims);
            y.broadcast_mul(&of_channels(weight)?)?.broadcast_add(&of_channels(bias)?)
        })
    }
}

/// A batch norm with the tensors that `candle_nn::batch_norm` would ask for.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let (config, wide) = (config.into(), vb.to_dtype(full_precision(vb.dtype())));
    let statistics =
        candle_nn::batch_norm(features, BatchNormConfig { affine: false, ..config }, wide)?;
    let constant = |name, value| vb.get_with_hints(features, name, Init::Const(value));
    let affine = || Result::Ok((constant("weight", 1.)?, constant("bias", 0.)?));
    Ok(BatchNorm { statistics, weight_and_bias: config.affine.then(affine).transpose()? })
}
