//! The keys and values that generation keeps from one token to the next.

use candle_core::{Result, Tensor};

/// What [`Decoder::next_logits`](super::Decoder::next_logits) remembers of a text. Keep one for each model and text.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    /// The tokens that the layers have seen.
    pub(super) ids: Vec<u32>,
    pub(super) layers: Vec<LayerCache>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct LayerCache(Option<[Tensor; 2]>);

impl LayerCache {
    /// Adds keys and values of `[1, tokens, width]`, and returns all that it has.
    pub fn append(&mut self, [k, v]: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let all = match self.0.take() {
            Some([keys, values]) => [Tensor::cat(&[keys, k], 1)?, Tensor::cat(&[values, v], 1)?],
            None => [k, v],
        };
        Ok(self.0.insert(all).clone())
    }
}
