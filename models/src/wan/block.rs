//! Transformer blocks: self-attention, attention to the text, and a feed-forward network.

use candle_core::{DType, Module, Result, Tensor};
use candle_fsdp::nn::rotary_emb::rope_i_thd;
use candle_fsdp::nn::{self, LayerNorm, Linear, RmsNorm, ops};
use candle_fsdp::{Sharder, Unit};
use candle_nn::VarBuilder;

use super::WanConfig;
use super::condition::Condition;
use super::layers::{Mlp, Modulation, linear};

/// Cosines and sines.
pub(super) type Rotary = (Tensor, Tensor);

/// Blocks that run one after the other: the backbone, or one group beside it.
pub(super) struct Stack(Vec<Unit<Block>>);

impl Stack {
    pub fn new(config: &WanConfig, len: usize, vb: VarBuilder) -> Result<Self> {
        let block = |at| Unit::new(vb.pp(at), |vb| Block::new(config, vb));
        (0..len).map(block).collect::<Result<_>>().map(Self)
    }

    /// `observe` sees each block's number and output.
    pub fn forward(
        &self,
        mut x: Tensor,
        condition: &Condition,
        rotary: &Rotary,
        mut observe: impl FnMut(usize, &Tensor),
    ) -> Result<Tensor> {
        for (at, block) in self.0.iter().enumerate() {
            let inputs =
                (x, condition.text.clone(), condition.projected_time.clone(), rotary.clone());
            x = block.call_replayable(inputs, Block::forward)?;
            observe(at, &x);
        }
        Ok(x)
    }

    pub fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        for block in &self.0 {
            sharder.shard(&block.module().attn1)?;
            sharder.shard(&block.module().attn2)?;
            sharder.shard(&block.module().ffn)?;
            sharder.shard(block)?;
        }
        Ok(())
    }
}

struct Block {
    attn1: Unit<Attention>,
    attn2: Unit<Attention>,
    ffn: Unit<Mlp>,
    norm2: Option<LayerNorm>,
    modulation: Modulation<6>,
    eps: f32,
}

impl Block {
    fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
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

    fn forward(&self, (x, text, time, rotary): (Tensor, Tensor, Tensor, Rotary)) -> Result<Tensor> {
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

struct Attention {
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
