//! Transformer blocks: self-attention, attention to the text and the image, and a feed-forward network.

use candle_core::{DType, Result, Tensor};
use candle_fsdp::nn::rotary_emb::rope_i_thd;
use candle_fsdp::nn::{self, LayerNorm, Linear, Mask, RmsNorm, in_tiles, ops};
use candle_fsdp::{Sharder, Unit};
use candle_nn::VarBuilder;

use super::WanConfig;
use super::condition::{Condition, Context};
use super::layers::{Mlp, Modulation, linear};
use super::positions::in_runs;

/// The cosines and sines of the rotary embedding.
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
                (x, condition.context.clone(), condition.projected_time.clone(), rotary.clone());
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
    ffn: Unit<FeedForward>,
    norm2: Option<LayerNorm>,
    modulation: Modulation<6>,
    eps: f32,
}

impl Block {
    fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let (dim, ffn_dim, eps) = (config.dim(), config.0.ffn_dim, config.0.eps);
        let norm2 = || nn::layer_norm(dim, eps, vb.pp("norm2").to_dtype(DType::F32));
        Ok(Self {
            attn1: Unit::new(vb.pp("attn1"), |vb| Attention::new(config, false, vb))?,
            attn2: Unit::new(vb.pp("attn2"), |vb| {
                Attention::new(config, config.image_dim().is_some(), vb)
            })?,
            ffn: Unit::new(vb.pp("ffn"), |vb| {
                let mlp = Mlp(
                    linear(dim, ffn_dim, vb.pp("net.0.proj"))?,
                    linear(ffn_dim, dim, vb.pp("net.2"))?,
                );
                Ok(FeedForward { mlp, eps: eps as f32 })
            })?,
            norm2: config.0.cross_attn_norm.then(norm2).transpose()?,
            modulation: Modulation::new(dim, &vb)?,
            eps: eps as f32,
        })
    }

    fn forward(
        &self,
        (x, context, time, rotary): (Tensor, Context, Tensor, Rotary),
    ) -> Result<Tensor> {
        let [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] = self.modulation.rows(&time)?;
        let (samples, timesteps) = (context.0.dim(0)?, time.dim(0)?);

        let normed = in_runs(ops::modulated_layer_norm(&x, &shift, &scale, self.eps)?, samples)?;
        let attended =
            self.attn1.call(normed, |attention, x| attention.attend_to_self(x, rotary))?;
        let x = ops::gated_add(&x, &in_runs(attended, timesteps)?, &gate)?;

        let normed = in_runs(x.apply(&self.norm2.as_ref())?, samples)?;
        let attended = self.attn2.call((normed, context), |attention, (x, context)| {
            attention.attend_to_context(x, &context)
        })?;
        let x = ops::add(&x, &in_runs(attended, timesteps)?)?;

        // The norm and the gate go into the tiles too, so that only `x` is kept for all the tokens.
        self.ffn.call((x, [ffn_shift, ffn_scale, ffn_gate]), |ffn, (x, rows)| {
            in_tiles(ffn, x, rows, FeedForward::forward)
        })
    }
}

#[derive(Clone)]
struct FeedForward {
    mlp: Mlp,
    eps: f32,
}

impl FeedForward {
    fn forward(&self, x: Tensor, [shift, scale, gate]: [Tensor; 3]) -> Result<Tensor> {
        let fed = ops::modulated_layer_norm(&x, &shift, &scale, self.eps)?.apply(&self.mlp)?;
        ops::gated_add(&x, &fed, &gate)
    }
}

#[derive(Clone)]
struct Attention {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    norm_q: RmsNorm,
    norm_k: RmsNorm,
    attention: nn::Attention,
    to_out: Linear,
    image: Option<ImageProjections>,
}

/// The image has keys and values of its own, and a softmax of its own over them.
#[derive(Clone)]
struct ImageProjections {
    add_k_proj: Linear,
    add_v_proj: Linear,
    norm_added_k: RmsNorm,
}

impl Attention {
    fn new(config: &WanConfig, sees_image: bool, vb: VarBuilder) -> Result<Self> {
        let projection = |name| linear(config.dim(), config.dim(), vb.pp(name));
        // The norms of queries and keys are over all heads at once.
        let norm = |name| nn::rms_norm(config.dim(), config.0.eps, vb.pp(name));
        let image = || {
            Result::Ok(ImageProjections {
                add_k_proj: projection("add_k_proj")?,
                add_v_proj: projection("add_v_proj")?,
                norm_added_k: norm("norm_added_k")?,
            })
        };
        Ok(Self {
            to_q: projection("to_q")?,
            to_k: projection("to_k")?,
            to_v: projection("to_v")?,
            norm_q: norm("norm_q")?,
            norm_k: norm("norm_k")?,
            attention: nn::Attention::new(config.0.attention_head_dim),
            to_out: projection("to_out.0")?,
            image: sees_image.then(image).transpose()?,
        })
    }

    fn attend_to_self(&self, x: Tensor, rotary: Rotary) -> Result<Tensor> {
        let [q, k, v] = in_tiles(self, (x, rotary), (), |own, (x, (cos, sin)), ()| {
            let q = rope_i_thd(&x.apply(&own.to_q)?.apply(&own.norm_q)?, &cos, &sin)?;
            let k = rope_i_thd(&x.apply(&own.to_k)?.apply(&own.norm_k)?, &cos, &sin)?;
            Ok([q, k, x.apply(&own.to_v)?])
        })?;
        let attended = self.attention.forward(&q, &k, &v)?;
        drop((q, k, v));
        attended.apply(&self.to_out)
    }

    fn attend_to_context(&self, x: Tensor, (text, bias, image): &Context) -> Result<Tensor> {
        let of_text = [text.apply(&self.to_k)?.apply(&self.norm_k)?, text.apply(&self.to_v)?];
        let of_image = image.as_ref().zip(self.image.as_ref()).map(|(image, own)| {
            let k = image.apply(&own.add_k_proj)?.apply(&own.norm_added_k)?;
            Result::Ok([k, image.apply(&own.add_v_proj)?])
        });
        let shared = (of_text, bias.clone(), of_image.transpose()?);
        in_tiles(self, x, shared, |own, x, ([k, v], bias, of_image)| {
            let (q, attention) =
                (x.apply(&own.to_q)?.apply(&own.norm_q)?, own.attention.cross(true));
            let mut attended = match bias {
                Some(bias) => attention.forward_with_bias(&q, &k, &v, &Mask::default(), &bias),
                None => attention.forward(&q, &k, &v),
            }?;
            if let Some([k, v]) = of_image {
                attended = ops::add(&attended, &attention.forward(&q, &k, &v)?)?;
            }
            attended.apply(&own.to_out)
        })
    }
}
