//! From prompts to the embeddings that a Wan takes.

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::Group;
use candle_fsdp_models::wan::{Umt5, clean_prompt};
use tokenizers::{Tokenizer, TruncationParams};

use super::Pipeline;
use crate::text_file;

pub struct TextEncoder {
    model: Umt5,
    tokenizer: Tokenizer,
    dtype: DType,
    group: Group,
}

impl TextEncoder {
    pub(super) fn new(model: Umt5, json: Vec<u8>, pipeline: &Pipeline) -> Result<Self> {
        let unusable = |cause| anyhow!("the tokenizer.json cannot be used: {cause}");
        let json = text_file::decode(json).map_err(|cause| unusable(cause.into()))?;
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(unusable)?;
        let cut = TruncationParams {
            max_length: pipeline.config.text_len().max(2),
            ..Default::default()
        };
        tokenizer.with_padding(None).with_truncation(Some(cut)).map_err(unusable)?;
        Ok(Self { model, tokenizer, dtype: pipeline.dtype, group: pipeline.group.clone() })
    }

    /// Every rank passes the same prompts. `each` gets the index of each prompt of this rank's share, and its
    /// `[tokens, width]` on the CPU, without padding.
    pub fn encode_shares(
        &self,
        prompts: &[String],
        mut each: impl FnMut(usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        let (mut ids, mut too_long) = (Vec::new(), Vec::new());
        for prompt in prompts {
            let tokens = self.tokenizer.encode(clean_prompt(prompt), true);
            let tokens = tokens.map_err(|cause| anyhow!("cannot tokenise {prompt:?}: {cause}"))?;
            too_long
                .extend((!tokens.get_overflowing().is_empty()).then_some((prompt, tokens.len())));
            ids.push(tokens.get_ids().to_vec());
        }
        if let Some((prompt, kept)) = too_long.first().filter(|_| self.group.rank() == 0) {
            let (count, start) = (too_long.len(), String::from_iter(prompt.chars().take(40)));
            candle_fsdp::warn!(
                "{count} prompt(s) are cut to the model's {kept} tokens; the first starts {start:?}"
            );
        }
        let each = |index, text| {
            each(index, text).map_err(|cause| candle_core::Error::msg(format!("{cause:#}")))
        };
        self.model.encode(&ids, self.dtype, each).context("cannot encode the prompts")
    }

    /// [`encode_shares`](Self::encode_shares), after which every rank has all the results.
    pub fn encode(&self, prompts: &[String]) -> Result<Vec<Tensor>> {
        let mut own = vec![None; prompts.len()];
        self.encode_shares(prompts, |index, text| {
            own[index] = Some(text);
            Ok(())
        })?;
        let from_owner = |text: &Option<Tensor>| {
            let has_it =
                self.group.all_gather(&Tensor::new(u8::from(text.is_some()), &Device::Cpu)?)?;
            let owner = has_it.argmax(0)?.to_scalar::<u32>()? as usize;
            anyhow::Ok(self.group.broadcast(text.as_ref(), owner)?.to_device(&Device::Cpu)?)
        };
        own.iter().map(from_owner).collect()
    }
}
