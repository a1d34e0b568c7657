//! Weights that start as transformers' do.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::Linear;
use candle_nn::{Init, VarBuilder};

use super::DecoderConfig;

pub(super) fn initial(config: &DecoderConfig) -> Init {
    Init::Randn { mean: 0., stdev: config.json.initializer_range }
}

pub(super) fn weight(
    config: &DecoderConfig,
    rows: usize,
    columns: usize,
    vb: &VarBuilder,
) -> Result<Tensor> {
    vb.get_with_hints((rows, columns), "weight", initial(config))
}

pub(super) fn linear(
    config: &DecoderConfig,
    inputs: usize,
    outputs: usize,
    bias: bool,
    vb: VarBuilder,
) -> Result<Linear> {
    Ok(Linear::new(
        weight(config, outputs, inputs, &vb)?,
        bias.then(|| vb.get(outputs, "bias")).transpose()?,
    ))
}
