//! One transformer block: self-attention, attention to the text, and a feed-forward network.

use candle_core::{DType, Module, Result, Tensor};
use candle_fsdp::Unit;
use candle_fsdp::nn::rotary_emb::rope_i_thd;
use candle_fsdp::nn::{self, LayerNorm, Linear, RmsNorm, ops};
use candle_nn::VarBuilder;

use super::WanConfig;
use super::layers::{Mlp, Modulation, linear};

/// Cosines and sines.
type Rotary = (Tensor, Tensor);

pub(super) struct Block {
    pub attn1: Unit<Attention>,
    pub attn2: Unit<Attention>,
    pub ffn: Unit<Mlp>,
    norm2: Option<LayerNorm>,
    modulation: Modulation<6>,
    eps: f32,
}

impl Block {
    pub fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let (dim, ffn_dim, eps) = (config.dim(), config.0.ffn_dim, config.0.eps);
        let norm2 = || nn::layer_norm(dim, eps, vb.pp("norm2").to_dtype(DType::F32));
        Ok(Self {
            attn1: Unit::new(vb.pp("attn1"), |vb| Attention::new(config, vb))?,
            attn2: Unit::new(vb.pp("attn2"), |vb| Attention::new(config, vb))?,
            ffn: Unit::new(vb.pp("ffn"), |vb| {
                Ok(Mlp(
                    linear(dim, ffn_dim, vb.pp("net.0.proj"))?,
                    linear(ffn_dim, dim, vb.pp("net.2"))?,
                ))
            })?,
            norm2: config.0.cross_attn_norm.then(norm2).transpose()?,
            modulation: Modulation::new(dim, &vb)?,
            eps: eps as f32,
        })
    }

    pub fn forward(
        &self,
        (x, text, time, rotary): (Tensor, Tensor, Tensor, Rotary),
    ) -> Result<Tensor> {
        let [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] = self.modulation.rows(&time)?;

        let normed = ops::modulated_layer_norm(&x, &shift, &scale, self.eps)?;
        let attended =
            self.attn1.call(normed, |attention, x| attention.forward(&x, &x, Some(&rotary)))?;
        let x = ops::gated_add(&x, &attended, &gate)?;

        let normed = x.apply(&self.norm2.as_ref())?;
        let attended = self
            .attn2
            .call((normed, text), |attention, (x, text)| attention.forward(&x, &text, None))?;
        let x = ops::add(&x, &attended)?;

        let normed = ops::modulated_layer_norm(&x, &ffn_shift, &ffn_scale, self.eps)?;
        ops::gated_add(&x, &self.ffn.call(normed, |ffn, x| ffn.forward(&x))?, &ffn_gate)
    }
}

pub(super) struct Attention {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    norm_q: RmsNorm,
    norm_k: RmsNorm,
    attention: nn::Attention,
    to_out: Linear,
}

impl Attention {
    fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let projection = |name| linear(config.dim(), config.dim(), vb.pp(name));
        // Over all heads at once.
        let norm = |name| nn::rms_norm(config.dim(), config.0.eps, vb.pp(name));
        Ok(Self {
            to_q: projection("to_q")?,
            to_k: projection("to_k")?,
            to_v: projection("to_v")?,
            norm_q: norm("norm_q")?,
            norm_k: norm("norm_k")?,
            attention: nn::Attention::new(config.0.attention_head_dim),
            to_out: projection("to_out.0")?,
        })
    }

    fn forward(&self, x: &Tensor, context: &Tensor, rotary: Option<&Rotary>) -> Result<Tensor> {
        let rotate =
            |x: Tensor| rotary.into_iter().try_fold(x, |x, (cos, sin)| rope_i_thd(&x, cos, sin));
        let q = rotate(x.apply(&self.to_q)?.apply(&self.norm_q)?)?;
        let k = rotate(context.apply(&self.to_k)?.apply(&self.norm_k)?)?;
        self.attention.forward(&q, &k, &context.apply(&self.to_v)?)?.apply(&self.to_out)
    }
}
