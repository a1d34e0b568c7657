//! Group norm.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::Function;
use super::operand::{for_kernel, full_precision};
use crate::error::refuse;

/// A layer norm of each group of channels of `[batch, channels, ...]`, with a scale and a shift for each channel.
/// It computes in f32, and keeps only its input for backward.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    groups: Groups,
}

#[derive(Clone, Copy, Debug)]
struct Groups {
    count: usize,
    channels: usize,
    eps: f64,
}

impl GroupNorm {
    /// `weight` and `bias` have an element for each channel.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        if num_groups == 0 || !num_channels.is_multiple_of(num_groups) {
            refuse!("a group norm cannot split {num_channels} channels into {num_groups} groups");
        }
        Ok(Self { weight, bias, groups: Groups { count: num_groups, channels: num_channels, eps } })
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.dims().get(1) != Some(&self.groups.channels) || x.elem_count() == 0 {
            refuse!(
                "a group norm of {} channels cannot take {:?}",
                self.groups.channels,
                x.shape()
            );
        }
        match for_kernel([x, &self.weight, &self.bias])? {
            Some(inputs) => self.groups.apply(&inputs.each_ref()),
            None => self.groups.output(x, &self.weight, &self.bias),
        }
    }
}

impl Groups {
    fn by_channel(self, x: &Tensor) -> Result<Tensor> {
        x.to_dtype(full_precision(x.dtype()))?.reshape((x.dim(0)?, self.channels, ()))
    }

    fn by_group(self, x: &Tensor) -> Result<Tensor> {
        x.reshape((x.dim(0)?, self.count, ()))
    }

    /// The normalised input by group, and one over each group's deviation.
    fn normalized(self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let x = self.by_group(&self.by_channel(x)?)?;
        let centred = x.broadcast_sub(&x.mean_keepdim(2)?)?;
        let factor = (centred.sqr()?.mean_keepdim(2)? + self.eps)?.powf(-0.5)?;
        Ok((centred.broadcast_mul(&factor)?, factor))
    }

    fn output(self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        let normal = self.by_channel(&self.normalized(x)?.0)?;
        let y = normal
            .broadcast_mul(&column(weight, &normal)?)?
            .broadcast_add(&column(bias, &normal)?)?;
        y.to_dtype(x.dtype())?.reshape(x.shape())
    }
}

fn column(of_channels: &Tensor, like: &Tensor) -> Result<Tensor> {
    of_channels.to_dtype(like.dtype())?.reshape((like.dim(1)?, 1))
}

impl Function for Groups {
    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Vec<Tensor>)> {
        Ok((self.output(&inputs[0], &inputs[1], &inputs[2])?, inputs[..2].to_vec()))
    }

    fn backward(&self, saved: &[Tensor], dy: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let (x, weight, dy) = (&saved[0], &saved[1], self.by_channel(dy)?);
        let (normal, factor) = self.normalized(x)?;
        let of_channels = |terms: &Tensor| terms.sum(2)?.sum(0)?.reshape(weight.shape());
        let d_weight = of_channels(&(&dy * self.by_channel(&normal)?)?)?;
        let scaled = self.by_group(&dy.broadcast_mul(&column(weight, &dy)?)?)?;
        let along = normal.broadcast_mul(&(&scaled * &normal)?.mean_keepdim(2)?)?;
        let dx =
            (scaled.broadcast_sub(&scaled.mean_keepdim(2)?)? - along)?.broadcast_mul(&factor)?;
        Ok(vec![Some(dx.reshape(x.shape())?), Some(d_weight), Some(of_channels(&dy)?)])
    }
}

/// A group norm with the weights that `candle_nn::group_norm` would ask for.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let weight = vb.get_with_hints(num_channels, "weight", Init::Const(1.))?;
    let bias = vb.get_with_hints(num_channels, "bias", Init::Const(0.))?;
    GroupNorm::new(weight, bias, num_channels, num_groups, eps)
}
