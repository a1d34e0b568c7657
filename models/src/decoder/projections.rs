//! From the residual stream to attention's queries, keys and values.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::rotary_emb::partial_rope_thd;
use candle_fsdp::nn::{Linear, ops};
use candle_nn::VarBuilder;

use super::DecoderConfig;
use super::family::QueryKeyNorm;
use super::layers::{Norm, input_linear};
use super::rope::Tables;

#[derive(Clone)]
pub(super) struct Projections {
    input_norm: Norm,
    linears: Linears,
    q_norm: Norm,
    k_norm: Norm,
    norms_each_head: bool,
    head_dim: usize,
}

#[derive(Clone)]
enum Linears {
    Apart([Linear; 3]),
    /// With the width of each of its three parts.
    Fused(Linear, [usize; 3]),
}

impl Projections {
    /// `vb` is the layer's.
    pub fn new(config: &DecoderConfig, vb: &VarBuilder) -> Result<Self> {
        let (layout, head_dim) = (&config.family.layout, config.head_dim);
        let input_norm = Norm::new(config, config.width, layout.attention_norms[0], vb)?;
        let vb = vb.pp(layout.attention);
        let (queries, keys) = (config.heads * head_dim, config.key_value_heads * head_dim);
        let linear = |outputs, name| input_linear(config, outputs, config.biases.qkv, vb.pp(name));
        let linears = match layout.fused_qkv {
            Some(name) => Linears::Fused(linear(queries + 2 * keys, name)?, [queries, keys, keys]),
            None => Linears::Apart([
                linear(queries, "q_proj")?,
                linear(keys, "k_proj")?,
                linear(keys, "v_proj")?,
            ]),
        };
        let span = config.family.query_key_norm;
        let norms_each_head = matches!(span, Some(QueryKeyNorm::Head));
        let norm = |width, name| {
            Norm::new(
                config,
                if norms_each_head { head_dim } else { width },
                span.map(|_| name),
                &vb,
            )
        };
        let (q_norm, k_norm) = (norm(queries, "q_norm")?, norm(keys, "k_norm")?);
        Ok(Self { input_norm, linears, q_norm, k_norm, norms_each_head, head_dim })
    }

    pub fn forward(&self, (x, tables): (Tensor, Option<Tables>), (): ()) -> Result<[Tensor; 3]> {
        let x = x.apply(&self.input_norm)?;
        let finish = |projected, norm| {
            let normed = self.normed(projected, norm)?;
            let Some((cos, sin)) = &tables else { return Ok(normed) };
            partial_rope_thd(&normed, cos, sin, self.head_dim)
        };
        match &self.linears {
            Linears::Apart([q, k, v]) => {
                let q = finish(x.apply(q)?, &self.q_norm)?;
                let k = finish(x.apply(k)?, &self.k_norm)?;
                Ok([q, k, x.apply(v)?])
            }
            Linears::Fused(linear, widths) => {
                let [q, k, v] = ops::split(&x.apply(linear)?, *widths)?;
                Ok([finish(q, &self.q_norm)?, finish(k, &self.k_norm)?, v])
            }
        }
    }

    /// `x` is `[batch, tokens, heads · head size]`.
    fn normed(&self, x: Tensor, norm: &Norm) -> Result<Tensor> {
        if !self.norms_each_head {
            return x.apply(norm);
        }
        let (batch, tokens, width) = x.dims3()?;
        x.reshape((batch, tokens, width / self.head_dim, self.head_dim))?
            .apply(norm)?
            .reshape(x.shape())
    }
}
