//! The layers that both halves have. They take one frame at a time, as `[height, width, channels]`.
//!
//! A layer keeps the earlier frames that it needs. Each clip therefore runs on a clone of the layers, which
//! shares their weights.

use candle_core::{Module, Result, Tensor};
use candle_fsdp::nn::video::{CausalConv3d, Resample, norm_silu};
use candle_fsdp::nn::{Attention, Linear, ops};
use candle_nn::VarBuilder;

/// The frames under a filter.
pub(super) const TAPS: usize = 3;

/// A causal convolution of 3×3×3.
#[derive(Clone)]
pub(super) struct Conv {
    conv: CausalConv3d,
    history: Vec<Tensor>,
}

impl Conv {
    pub fn new(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Self> {
        let weight = vb.get((outputs, inputs, TAPS, 3, 3), "weight")?;
        let conv = CausalConv3d::new(&weight, &vb.get(outputs, "bias")?, Resample::Same)?;
        Ok(Self { conv, history: Vec::new() })
    }

    pub fn forward(&mut self, x: Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        self.history.push(x);
        let y = self.conv.forward(&self.history, residual);
        if self.history.len() == TAPS {
            self.history.remove(0);
        }
        y
    }
}

/// The 3×3 convolution that halves or doubles the sides of a frame.
pub(super) fn resampler(
    inputs: usize,
    outputs: usize,
    resample: Resample,
    vb: &VarBuilder,
) -> Result<CausalConv3d> {
    let vb = vb.pp("resample.1");
    let weight = vb.get((outputs, inputs, 3, 3), "weight")?.unsqueeze(2)?;
    CausalConv3d::new(&weight, &vb.get(outputs, "bias")?, resample)
}

/// A convolution over one pixel, as a linear layer. If it covers several frames, it takes their channels side by
/// side, oldest first.
pub(super) fn pointwise(
    inputs: usize,
    outputs: usize,
    kernel: &[usize],
    vb: VarBuilder,
) -> Result<Linear> {
    let weight = vb.get([&[outputs, inputs], kernel].concat(), "weight")?;
    let weight = weight.flatten_from(2)?.t()?.flatten_from(1)?;
    Ok(Linear::new(weight, Some(vb.get(outputs, "bias")?)))
}

/// A norm, SiLU and a convolution.
#[derive(Clone)]
pub(super) struct NormConv {
    scale: Tensor,
    conv: Conv,
}

impl NormConv {
    /// The layers are called `norm` and `conv`, followed by `suffix`.
    pub fn new(inputs: usize, outputs: usize, suffix: &str, vb: &VarBuilder) -> Result<Self> {
        Ok(Self {
            scale: vb.pp(format!("norm{suffix}")).get((inputs, 1, 1, 1), "gamma")?.flatten_all()?,
            conv: Conv::new(inputs, outputs, vb.pp(format!("conv{suffix}")))?,
        })
    }

    pub fn forward(&mut self, x: Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let normal = norm_silu(&x, &self.scale)?;
        drop(x);
        self.conv.forward(normal, residual)
    }
}

#[derive(Clone)]
pub(super) struct ResidualBlock {
    first: NormConv,
    second: NormConv,
    shortcut: Option<Linear>,
}

impl ResidualBlock {
    pub fn new(inputs: usize, width: usize, vb: VarBuilder) -> Result<Self> {
        let shortcut = || pointwise(inputs, width, &[1; 3], vb.pp("conv_shortcut"));
        Ok(Self {
            first: NormConv::new(inputs, width, "1", &vb)?,
            second: NormConv::new(width, width, "2", &vb)?,
            shortcut: (inputs != width).then(shortcut).transpose()?,
        })
    }

    /// `count` blocks, of which the first changes the width. `at` says where the weights of each are.
    pub fn run<'a>(
        count: usize,
        inputs: usize,
        width: usize,
        at: impl Fn(usize) -> VarBuilder<'a>,
    ) -> Result<Vec<Self>> {
        (0..count)
            .map(|index| Self::new(if index == 0 { inputs } else { width }, width, at(index)))
            .collect()
    }

    pub fn forward(&mut self, x: Tensor) -> Result<Tensor> {
        let residual = x.apply(&self.shortcut.as_ref())?;
        let hidden = self.first.forward(x, None)?;
        self.second.forward(hidden, Some(&residual))
    }
}

/// One head of attention among the pixels of a frame, between two blocks.
#[derive(Clone)]
pub(super) struct Middle {
    blocks: Vec<ResidualBlock>,
    scale: Tensor,
    to_qkv: Linear,
    proj: Linear,
}

impl Middle {
    pub fn new(width: usize, vb: VarBuilder) -> Result<Self> {
        let attention = vb.pp("attentions.0");
        Ok(Self {
            blocks: ResidualBlock::run(2, width, width, |index| vb.pp("resnets").pp(index))?,
            scale: attention.get((width, 1, 1), "norm.gamma")?.flatten_all()?,
            to_qkv: pointwise(width, 3 * width, &[1; 2], attention.pp("to_qkv"))?,
            proj: pointwise(width, width, &[1; 2], attention.pp("proj"))?,
        })
    }

    pub fn forward(&mut self, x: Tensor) -> Result<Tensor> {
        let x = self.blocks[0].forward(x)?;
        let width = x.dim(2)?;
        // The references divide by a length of at least 1e-12.
        let normal = ops::rms_norm(&x.reshape((1, (), width))?, &self.scale, 1e-24 / width as f32)?;
        let [q, k, v] = ops::split(&self.to_qkv.forward(&normal)?, [width; 3])?;
        let mixed = self.proj.forward(&Attention::new(width).forward(&q, &k, &v)?)?;
        self.blocks[1].forward(ops::add(&x, &mixed.reshape(x.shape())?)?)
    }
}
