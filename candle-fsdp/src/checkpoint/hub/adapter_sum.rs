//! Several LoRAs as one.

use std::collections::{BTreeSet, HashMap};

use candle_core::Tensor;

use super::adapters::{Adapters, DOWN, UP, layers_of, read_in_f32};
use crate::error::{Error, Result};
use crate::load::Catalog;
use crate::shard::Lora;

impl Adapters {
    /// One LoRA whose update is the sum of those of `parts`, each times its strength. They may have different ranks
    /// and layers, but no whole modules or rows of tokens. Its [`files`](Self::files) are those of the first.
    pub fn sum(parts: Vec<(Self, f64)>) -> Result<Self> {
        let first =
            parts.first().ok_or_else(|| Error::Invalid("there are no LoRAs to sum".into()))?;
        for (part, _) in &parts {
            let is_matrix = |name: &&String| name.ends_with(DOWN) || name.ends_with(UP);
            if let Some(other) = part.catalog.entries.keys().find(|name| !is_matrix(name)) {
                return Err(Error::Load(format!(
                    "{} also replaces `{other}`, so it cannot be scaled or added to other LoRAs",
                    part.files.source
                )));
            }
        }
        let layers =
            BTreeSet::from_iter(parts.iter().flat_map(|(part, _)| layers_of(&part.catalog)));
        let rank: usize = parts.iter().map(|(part, _)| part.rank()).sum();
        // B₁·A₁ + B₂·A₂ is the product of the Bs side by side and the As one above the other.
        let join = || {
            let mut matrices = HashMap::new();
            for layer in &layers {
                let [down, up] = [DOWN, UP].map(|end| format!("{layer}{end}"));
                let (mut downs, mut ups) = (Vec::new(), Vec::new());
                for (part, strength) in
                    parts.iter().filter(|(part, _)| part.catalog.entries.contains_key(&down))
                {
                    downs.push(read_in_f32(&part.catalog, &down)?);
                    ups.push((read_in_f32(&part.catalog, &up)? * (strength * part.lora.scale()))?);
                }
                let joined = |pieces: &[Tensor], dim| {
                    let all = Tensor::cat(pieces, dim)?;
                    all.pad_with_zeros(dim, 0, rank - all.dim(dim)?)?.contiguous()
                };
                let differ = |_| {
                    Error::Load(format!(
                        "the LoRAs differ in the size of `{layer}`, so they are for different models"
                    ))
                };
                matrices.extend([
                    (down, joined(&downs, 0).map_err(differ)?),
                    (up, joined(&ups, 1).map_err(differ)?),
                ]);
            }
            Ok(matrices)
        };
        let files = first.0.files.clone();
        let catalog = Catalog::in_memory(&first.0.catalog.name, &files.group, join)?;
        Ok(Self { files, catalog, lora: layers.into_iter().fold(Lora::new(rank), Lora::target) })
    }
}
