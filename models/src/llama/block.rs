//! One decoder layer.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::rotary_emb::rope_thd;
use candle_fsdp::nn::{self, Attention, Linear, RmsNorm, ops};
use candle_nn::{Init, VarBuilder};

use super::LlamaConfig;

pub(super) struct Block {
    input_layernorm: RmsNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    attention: Attention,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Block {
    pub fn new(config: &LlamaConfig, vb: VarBuilder) -> Result<Self> {
        let (json, width) = (&config.json, config.json.hidden_size);
        let (queries, keys) =
            (json.num_attention_heads * config.head_dim, config.key_value_heads * config.head_dim);
        let attention = |inputs, outputs, name| {
            linear(config, inputs, outputs, json.attention_bias, vb.pp("self_attn").pp(name))
        };
        let mlp = |inputs, outputs, name| {
            linear(config, inputs, outputs, json.mlp_bias, vb.pp("mlp").pp(name))
        };
        let norm = |name| nn::rms_norm(width, json.rms_norm_eps, vb.pp(name));
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            q_proj: attention(width, queries, "q_proj")?,
            k_proj: attention(width, keys, "k_proj")?,
            v_proj: attention(width, keys, "v_proj")?,
            attention: Attention::new(config.head_dim).causal(true),
            o_proj: attention(queries, width, "o_proj")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            gate_proj: mlp(width, json.intermediate_size, "gate_proj")?,
            up_proj: mlp(width, json.intermediate_size, "up_proj")?,
            down_proj: mlp(json.intermediate_size, width, "down_proj")?,
        })
    }

    pub fn forward(&self, (x, (cos, sin)): (Tensor, (Tensor, Tensor))) -> Result<Tensor> {
        let normed = x.apply(&self.input_layernorm)?;
        let q = rope_thd(&normed.apply(&self.q_proj)?, &cos, &sin)?;
        let k = rope_thd(&normed.apply(&self.k_proj)?, &cos, &sin)?;
        let attended = self.attention.forward(&q, &k, &normed.apply(&self.v_proj)?)?;
        let x = ops::add(&x, &attended.apply(&self.o_proj)?)?;

        let normed = x.apply(&self.post_attention_layernorm)?;
        let hidden = ops::silu_mul(&normed.apply(&self.gate_proj)?, &normed.apply(&self.up_proj)?)?;
        ops::add(&x, &hidden.apply(&self.down_proj)?)
    }
}

/// A weight that starts as transformers' do.
pub(super) fn weight(
    config: &LlamaConfig,
    rows: usize,
    columns: usize,
    vb: &VarBuilder,
) -> Result<Tensor> {
    vb.get_with_hints(
        (rows, columns),
        "weight",
        Init::Randn { mean: 0., stdev: config.json.initializer_range },
    )
}

fn linear(
    config: &LlamaConfig,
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
