//! Linear layers and norms as a family has them, with weights that start as transformers' do.

use candle_core::{Module, Result, Tensor};
use candle_fsdp::nn::{self, LayerNorm, Linear, RmsNorm};
use candle_nn::{Init, VarBuilder};

use super::DecoderConfig;
use super::family::NormKind;

pub(super) fn initial(config: &DecoderConfig) -> Init {
    Init::Randn { mean: 0., stdev: config.initializer_range }
}

/// An embedding's table, or a head's.
pub(super) fn table(config: &DecoderConfig, rows: usize, vb: &VarBuilder) -> Result<Tensor> {
    vb.get_with_hints((rows, config.width), "weight", initial(config))
}

/// A projection from the residual stream.
pub(super) fn input_linear(
    config: &DecoderConfig,
    outputs: usize,
    bias: bool,
    vb: VarBuilder,
) -> Result<Linear> {
    linear(config, (config.width, outputs), bias, initial(config), vb)
}

/// A projection onto the residual stream.
pub(super) fn output_linear(
    config: &DecoderConfig,
    inputs: usize,
    bias: bool,
    vb: VarBuilder,
) -> Result<Linear> {
    let branches = if config.family.scales_initial_outputs { 2 * config.layers.len() } else { 1 };
    let init = Init::Randn { mean: 0., stdev: config.initializer_range / (branches as f64).sqrt() };
    linear(config, (inputs, config.width), bias, init, vb)
}

fn linear(
    config: &DecoderConfig,
    (inputs, outputs): (usize, usize),
    bias: bool,
    init: Init,
    vb: VarBuilder,
) -> Result<Linear> {
    let weight = match config.family.layout.is_transposed {
        true => vb.get_with_hints((inputs, outputs), "weight", init)?.t()?,
        false => vb.get_with_hints((outputs, inputs), "weight", init)?,
    };
    Ok(Linear::new(weight, bias.then(|| vb.get(outputs, "bias")).transpose()?))
}

/// A norm of the family's kind, or none where the family has none.
#[derive(Clone)]
pub(super) enum Norm {
    Absent,
    Rms(RmsNorm),
    Layer(LayerNorm),
}

impl Norm {
    pub fn new(
        config: &DecoderConfig,
        size: usize,
        name: Option<&str>,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let Some(vb) = name.map(|name| vb.pp(name)) else { return Ok(Self::Absent) };
        let eps = config.norm_eps;
        Ok(match config.family.norm {
            NormKind::Rms => Self::Rms(nn::rms_norm(size, eps, vb)?),
            NormKind::ZeroCenteredRms => {
                let weight = vb.get_with_hints(size, "weight", Init::Const(0.))?;
                Self::Rms(RmsNorm::zero_centered(weight, eps))
            }
            NormKind::Layer => Self::Layer(nn::layer_norm(size, eps, vb)?),
        })
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Absent => Ok(x.clone()),
            Self::Rms(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
        }
    }
}
