//! One decoder layer.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::rotary_emb::rope_thd;
use candle_fsdp::nn::{self, Attention, Linear, RmsNorm, in_tiles, ops};
use candle_nn::VarBuilder;

use super::DecoderConfig;
use super::layers::linear;
use super::mlp::Mlp;

pub(super) struct Block {
    projections: Projections,
    attention: Attention,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    pub mlp: Mlp,
}

/// From the residual stream to attention's queries, keys and values.
#[derive(Clone)]
struct Projections {
    input_layernorm: RmsNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
}

impl Projections {
    fn forward(&self, (x, (cos, sin)): (Tensor, (Tensor, Tensor)), (): ()) -> Result<[Tensor; 3]> {
        let normed = x.apply(&self.input_layernorm)?;
        let q = rope_thd(&by_head(normed.apply(&self.q_proj)?, self.q_norm.as_ref())?, &cos, &sin)?;
        let k = rope_thd(&by_head(normed.apply(&self.k_proj)?, self.k_norm.as_ref())?, &cos, &sin)?;
        Ok([q, k, normed.apply(&self.v_proj)?])
    }
}

impl Block {
    pub fn new(config: &DecoderConfig, layer: usize, vb: VarBuilder) -> Result<Self> {
        let (json, width) = (&config.json, config.json.hidden_size);
        let (queries, keys) =
            (json.num_attention_heads * config.head_dim, config.key_value_heads * config.head_dim);
        let attention = |inputs, outputs, name| {
            linear(config, inputs, outputs, json.attention_bias, vb.pp("self_attn").pp(name))
        };
        let head_norm = |name| {
            let norm =
                || nn::rms_norm(config.head_dim, json.rms_norm_eps, vb.pp("self_attn").pp(name));
            config.norms_heads.then(norm).transpose()
        };
        let norm = |name| nn::rms_norm(width, json.rms_norm_eps, vb.pp(name));
        let projections = Projections {
            input_layernorm: norm("input_layernorm")?,
            q_proj: attention(width, queries, "q_proj")?,
            k_proj: attention(width, keys, "k_proj")?,
            v_proj: attention(width, keys, "v_proj")?,
            q_norm: head_norm("q_norm")?,
            k_norm: head_norm("k_norm")?,
        };
        Ok(Self {
            projections,
            attention: Attention::new(config.head_dim).causal(true),
            o_proj: attention(queries, width, "o_proj")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: Mlp::new(config, layer, vb.pp("mlp"))?,
        })
    }

    /// Returns the layer's output, and the load of its experts if the config has a load-balancing loss.
    pub fn forward(
        &self,
        (x, tables): (Tensor, (Tensor, Tensor)),
        counted: &[bool],
    ) -> Result<(Tensor, Option<Tensor>)> {
        let [q, k, v] = in_tiles(&self.projections, (x.clone(), tables), (), Projections::forward)?;
        let attended = self.attention.forward(&q, &k, &v)?;
        drop((q, k, v));
        let x = ops::add(&x, &attended.apply(&self.o_proj)?)?;

        let (fed, load) = self.mlp.forward(x.apply(&self.post_attention_layernorm)?, counted)?;
        Ok((ops::add(&x, &fed)?, load))
    }
}

/// An RMS norm of each head of `[batch, tokens, heads · size]`.
fn by_head(x: Tensor, norm: Option<&RmsNorm>) -> Result<Tensor> {
    let (Some(norm), (batch, tokens, width)) = (norm, x.dims3()?) else { return Ok(x) };
    let size = norm.weight().elem_count();
    x.reshape((batch, tokens, width / size, size))?.apply(norm)?.reshape(x.shape())
}
