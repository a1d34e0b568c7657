//! The small layers that blocks and embedders share, which start as PyTorch's do.

use candle_core::{DType, Module, Result, Shape, Tensor};
use candle_fsdp::nn::{Linear, ops};
use candle_nn::{Init, VarBuilder};

/// A linear layer whose weight is stored as `shape`, outputs first: a convolution's has more dimensions.
pub(super) fn linear_of_shape(shape: impl Into<Shape>, vb: VarBuilder) -> Result<Linear> {
    let shape = shape.into();
    let bound = (shape.dims().iter().skip(1).map(|dim| *dim as f64).product::<f64>()).powf(-0.5);
    let init = Init::Uniform { lo: -bound, up: bound };
    let weight = vb.get_with_hints(&shape, "weight", init)?.flatten_from(1)?;
    Ok(Linear::new(weight, Some(vb.get_with_hints(shape.dim(0)?, "bias", init)?)))
}

pub(super) fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_of_shape((outputs, inputs), vb)
}

/// Two linear layers with a GELU between them.
#[derive(Clone)]
pub(super) struct Mlp(pub Linear, pub Linear);

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::gelu(&x.apply(&self.0)?)?.apply(&self.1)
    }
}

/// `N` learned rows that are added to the timestep's, to give shifts, scales and gates. Always f32.
pub(super) struct Modulation<const N: usize>(Tensor);

impl<const N: usize> Modulation<N> {
    pub fn new(dim: usize, vb: &VarBuilder) -> Result<Self> {
        let init = Init::Randn { mean: 0., stdev: (dim as f64).powf(-0.5) };
        vb.get_with_hints_dtype((1, N, dim), "scale_shift_table", init, DType::F32).map(Self)
    }

    /// Adds the learned rows to a `time` of `[timesteps, N or 1, dim]`, and returns `N` tensors of
    /// `[timesteps, 1, dim]`.
    pub fn rows(&self, time: &Tensor) -> Result<[Tensor; N]> {
        let rows = self.0.broadcast_add(time)?.chunk(N, 1)?;
        rows.try_into().map_err(|_| candle_core::Error::UnwrapNone)
    }
}
