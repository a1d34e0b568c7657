//! What a LoRA changes in a frozen weight, and merging that into the weight.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};

use super::plan::Sources;
use crate::error::Result;
use crate::shard::TOKEN_ROWS;

pub(super) enum Update {
    /// Adds `alpha / rank · B·A` to the weight.
    LowRank {
        /// The keys of A and B.
        keys: [String; 2],
        rank: usize,
        alpha: f64,
        /// Whether the weight is `[inputs, outputs]`.
        is_transposed: bool,
    },
    /// Replaces the rows `ids` of the weight with those of the tensor `key`.
    Rows { key: String, ids: Vec<usize> },
}

impl Update {
    /// The network's updates, by the names of their modules.
    pub fn all<'a>(sources: &'a Sources) -> Result<BTreeMap<&'a str, Self>> {
        let (network, mut updates) = (sources.network()?, BTreeMap::new());
        let Some(alpha) = network.lora_alpha else { return Ok(updates) };
        for (name, weight) in &network.weights {
            let key = sources.key(name);
            if let Some(module) = name.strip_suffix(TOKEN_ROWS) {
                updates.insert(module, Self::Rows { key, ids: weight.tokens.clone() });
            } else if let Some((module, &rank)) =
                name.strip_suffix(".lora_A.weight").zip(weight.shape.first())
            {
                let keys = [key, sources.key(&format!("{module}.lora_B.weight"))];
                let base = network.weights.get(&format!("{module}.weight"));
                let is_transposed = base.is_some_and(|base| base.transposed);
                updates.insert(module, Self::LowRank { keys, rank, alpha, is_transposed });
            }
        }
        Ok(updates)
    }

    /// The keys of the tensors that [`Self::merge`] needs, in its order.
    pub fn keys(&self) -> &[String] {
        match self {
            Self::LowRank { keys, .. } => keys,
            Self::Rows { key, .. } => std::slice::from_ref(key),
        }
    }

    /// The merged weight, flat and in f32.
    pub fn merge(&self, weight: &Tensor, tensors: &[Tensor]) -> candle_core::Result<Tensor> {
        let wide = |tensor: &Tensor| tensor.to_dtype(DType::F32);
        match self {
            Self::LowRank { rank, alpha, is_transposed, .. } => {
                let (a, b) = (wide(&tensors[0])?, wide(&tensors[1])?);
                let update = if *is_transposed { a.t()?.matmul(&b.t()?)? } else { b.matmul(&a)? };
                wide(weight)?.flatten_all()? + (update.flatten_all()? * (alpha / *rank as f64))?
            }
            Self::Rows { ids, .. } => {
                let on_host = |tensor: &Tensor| wide(&tensor.to_device(&Device::Cpu)?);
                let (table, rows) = (on_host(weight)?.force_contiguous()?, on_host(&tensors[0])?);
                for (at, id) in ids.iter().enumerate() {
                    table.slice_set(&rows.narrow(0, at, 1)?, 0, *id)?;
                }
                table.flatten_all()
            }
        }
    }
}
