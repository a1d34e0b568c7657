//! The networks that the checks train, each from one seed and on random samples.

use candle_core::{DType, Device, Result, Tensor};
use candle_fsdp::FullyShard;
use candle_fsdp_models::decoder::Decoder;
use candle_fsdp_models::wan::Wan;
use candle_nn::VarBuilder;
use serde_json::{Value, json};

use crate::noise;

/// A model's sizes, and its samples'.
#[derive(Clone)]
pub struct Sizes {
    config: Value,
    /// The frames, height and width of a clip's latents.
    clip: [usize; 3],
    text: usize,
}

impl Sizes {
    pub fn wan(head_size: usize) -> Self {
        let config = json!({
            "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": head_size, "in_channels": 3,
            "out_channels": 3, "text_dim": 7, "freq_dim": 8, "ffn_dim": 19
        });
        Self { config, clip: [2, 4, 2], text: 3 }
    }

    pub fn llama(head_size: usize) -> Self {
        let config = json!({
            "vocab_size": 23, "hidden_size": 18, "intermediate_size": 25, "num_hidden_layers": 2,
            "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": head_size,
            "tie_word_embeddings": true, "initializer_range": 0.2
        });
        Self { config, clip: [0; 3], text: 6 }
    }

    pub fn qwen3_moe() -> Self {
        Self::llama(64).with(json!({
            "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8
        }))
    }

    /// One block of Wan 1.3B, on 81 frames at 480p.
    pub fn full_wan_block() -> Self {
        let block = json!({"num_layers": 1, "num_attention_heads": 12, "ffn_dim": 8960});
        Self { clip: [21, 60, 104], text: 512, ..Self::wan(128).with(block) }
    }

    /// One layer of Llama 3.2 1B and its head, on 8,192 tokens.
    pub fn full_llama_layer() -> Self {
        let layer = json!({
            "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1,
            "num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02,
            "max_position_embeddings": 8192
        });
        Self { text: 8192, ..Self::llama(64).with(layer) }
    }

    pub fn has_heads_for_cudnn(&self) -> bool {
        let size = |key| self.config[key].as_u64();
        size("head_dim").or(size("attention_head_dim")).is_some_and(|size| size % 8 == 0)
    }

    fn with(mut self, changes: Value) -> Self {
        for (key, value) in changes.as_object().into_iter().flatten() {
            self.config[key] = value.clone();
        }
        self
    }

    fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_value(self.config.clone()).map_err(candle_core::Error::wrap)
    }
}

pub trait Model: FullyShard + Sized + 'static {
    fn build(sizes: &Sizes, vb: VarBuilder) -> Result<Self>;
    fn loss(&self, sizes: &Sizes, sample: u64, device: &Device) -> Result<Tensor>;
}

impl Model for Wan {
    fn build(sizes: &Sizes, vb: VarBuilder) -> Result<Self> {
        Self::new(&sizes.config()?, vb)
    }

    fn loss(&self, sizes: &Sizes, sample: u64, device: &Device) -> Result<Tensor> {
        let [frames, height, width] = sizes.clip;
        let latents = noise((1, 3, frames, height, width), sample).to_device(device)?;
        let text = noise((1, sizes.text, 7), sample).to_device(device)?;
        let flow = self.forward(&latents, &Tensor::new(&[100. * sample as f32], device)?, &text)?;
        (flow.to_dtype(DType::F32)? - latents)?.sqr()?.mean_all()
    }
}

impl Model for Decoder {
    fn build(sizes: &Sizes, vb: VarBuilder) -> Result<Self> {
        Self::new(&sizes.config()?, vb)
    }

    fn loss(&self, sizes: &Sizes, sample: u64, _: &Device) -> Result<Tensor> {
        let last = sizes.config["vocab_size"].as_f64().unwrap_or(1.) - 1.;
        let ids = (noise((1, sizes.text), sample).abs()? * last)?.to_dtype(DType::U32)?;
        self.loss_sum(&ids, &ids)? / (sizes.text - 1) as f64
    }
}
