//! Layer norm and RMS norm, plain or modulated.

use candle_core::{D, Module, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Norm, Output};
use candle_nn::{LayerNormConfig, VarBuilder};

use super::operand::{
    check_same_shape, for_kernel, in_full_precision, record_recomputable, rows_sharing,
};

use crate::memory::{Reading, read};
use crate::shard::Layer;

/// `y = (x - mean) / sqrt(variance + eps) · weight + bias`, over the last dimension.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    settings: Settings,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    remove_mean: bool,
    eps: f64,
    /// Added to the weight, in f32.
    scale_offset: f64,
}

impl Settings {
    fn new(remove_mean: bool, eps: impl Into<f64>) -> Self {
        Self { remove_mean, eps: eps.into(), scale_offset: 0. }
    }
}

impl LayerNorm {
    /// `weight` and `bias` are as long as the last dimension.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self::of(weight, Some(bias), true, eps)
    }

    /// An [`RmsNorm`] of this type.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        RmsNorm::new(weight, eps).0
    }

    /// A layer norm without the bias.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self::of(weight, None, true, eps)
    }

    fn of(weight: Tensor, bias: Option<Tensor>, remove_mean: bool, eps: f64) -> Self {
        Self {
            weight: Layer::scale_of_norm(weight),
            bias,
            settings: Settings::new(remove_mean, eps),
        }
    }

    /// The scale.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.settings.eps
    }

    /// Whether this is a layer norm, and not an RMS norm.
    pub fn remove_mean(&self) -> bool {
        self.settings.remove_mean
    }

    /// The shift.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        normalize(x, &self.weight, self.bias.as_ref(), self.settings)
    }
}

/// `y = x / sqrt(mean(x²) + eps) · weight`, over the last dimension.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// `weight` is as long as the last dimension.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::of(weight, None, false, eps))
    }

    /// A norm that multiplies by `1 + weight`, as Gemma's do. The sum is taken in f32.
    pub fn zero_centered(weight: Tensor, eps: f64) -> Self {
        let mut norm = Self::new(weight, eps);
        norm.0.settings.scale_offset = 1.;
        norm
    }

    /// The scale.
    pub fn weight(&self) -> &Tensor {
        &self.0.weight
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The same norm, of the more general type.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// `forward`, which in `candle_nn` has no backward where this has.
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// A layer norm with the weights that `candle_nn::layer_norm` would ask for.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let stock = candle_nn::layer_norm(size, config, vb)?;
    Ok(LayerNorm::of(
        stock.weight().clone(),
        stock.bias().cloned(),
        stock.remove_mean(),
        stock.eps(),
    ))
}

/// [`layer_norm`] without the bias.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    layer_norm(size, LayerNormConfig { eps, remove_mean: true, affine: false }, vb)
}

/// An RMS norm with the weight that `candle_nn::rms_norm` would ask for.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm::new(candle_nn::rms_norm(size, eps, vb)?.weight().clone(), eps))
}

pub(super) mod functions {
    use candle_core::{Result, Tensor};

    use super::{Settings, normalize};

    /// What [`crate::nn::RmsNorm`] computes.
    pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
        normalize(xs, alpha, None, Settings::new(false, eps))
    }

    /// What [`crate::nn::LayerNorm`] computes.
    pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
        normalize(xs, alpha, Some(beta), Settings::new(true, eps))
    }

    /// A layer norm without weights, times `1 + scale`, plus `shift`. For `[batch, tokens, width]`
    /// `shift` and `scale` are `[batch, 1, width]`, `[batch, tokens, width]` or `[width]`.
    pub fn modulated_layer_norm(
        xs: &Tensor,
        shift: &Tensor,
        scale: &Tensor,
        eps: f32,
    ) -> Result<Tensor> {
        normalize(xs, scale, Some(shift), Settings { scale_offset: 1., ..Settings::new(true, eps) })
    }

    /// [`modulated_layer_norm`] with an RMS norm.
    pub fn modulated_rms_norm(
        xs: &Tensor,
        shift: &Tensor,
        scale: &Tensor,
        eps: f32,
    ) -> Result<Tensor> {
        normalize(
            xs,
            scale,
            Some(shift),
            Settings { scale_offset: 1., ..Settings::new(false, eps) },
        )
    }
}

fn normalize(
    x: &Tensor,
    scale: &Tensor,
    shift: Option<&Tensor>,
    Settings { remove_mean, eps, scale_offset }: Settings,
) -> Result<Tensor> {
    let rows = rows_sharing("a norm", x, scale)?;
    let norm = Norm { rows, remove_mean, eps: eps as f32, scale_offset: scale_offset as f32 };
    shift.map_or(Ok(()), |shift| check_same_shape("a norm's scale and shift", scale, shift))?;
    let Some([x, scale]) = for_kernel([x, scale])? else {
        return in_full_precision([x, scale], |[x, scale]| {
            let x = if remove_mean { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x };
            let y = x
                .broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?)?
                .broadcast_mul(&(scale + scale_offset)?)?;
            shift.iter().try_fold(y, |y, shift| y.broadcast_add(&shift.to_dtype(x.dtype())?))
        });
    };
    let shift = shift.map(Tensor::contiguous).transpose()?;
    let saved = (x.detach(), scale.detach());
    let inputs = (saved.clone(), shift.as_ref().map(Tensor::detach));
    let write = move |y: Output| {
        let ((x, scale), shift) = &inputs;
        let (x, scale, shift) = (read(x)?, read(scale)?, shift.as_ref().map(read).transpose()?);
        kernels::norm(
            norm,
            x.input(),
            scale.input(),
            shift.as_ref().map_or(x.input().none_like(), Reading::input),
            y,
        )
    };
    // A missing shift gets a stand-in that wants no gradient.
    record_recomputable(
        &[&x, &scale, &shift.unwrap_or(scale.detach())],
        write,
        move |dy, input_grads| {
            let (x, scale) = (read(&saved.0)?, read(&saved.1)?);
            let (mut dx, mut d_scale, mut d_shift) =
                (input_grads.term(0)?, input_grads.term(1)?, input_grads.term(2)?);
            let wanted =
                |input| if input_grads.wants(input) { 0..saved.1.elem_count() } else { 0..0 };
            kernels::norm_backward(
                norm,
                x.input(),
                scale.input(),
                dy.input(),
                dx.output(),
                d_scale.output().narrow(wanted(1)),
                d_shift.output().narrow(wanted(2)),
            )
        },
    )
}
