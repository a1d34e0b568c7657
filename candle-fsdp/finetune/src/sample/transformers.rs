//! The transformers that a clip passes through: one, or the two experts of A14B.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{
    Group, Mesh, ModelFiles, ShardConfig, Sharded, ShardedVarBuilder, Source, Strictness,
};
use candle_fsdp_models::wan::{self, Expert, Wan, WanConfig};

use crate::args::ModelArgs;
use crate::task::{FlowMatching, Task};

/// A transformer that has been found, and not yet loaded.
#[derive(Clone)]
pub struct Transformer {
    pub files: ModelFiles,
    pub config: WanConfig,
}

impl Transformer {
    /// The other expert, if this is one and does not serve all these `timesteps`. It is at `path`, or else within
    /// `--model`.
    pub fn other_expert(
        &self,
        model: &ModelArgs,
        path: Option<&Path>,
        timesteps: &[f32],
        group: &Group,
    ) -> Result<Option<Self>> {
        let Some(own) = self.config.expert() else {
            ensure!(
                path.is_none(),
                "--other-expert is for Wan 2.2 A14B; if this is one, say which of its models with --expert"
            );
            return Ok(None);
        };
        if timesteps.iter().all(|timestep| self.config.serves(*timestep)) {
            return Ok(None);
        }
        let advice = || {
            format!(
                "sampling also needs the {}-noise model, which --other-expert can name",
                own.other()
            )
        };
        let source = path.map_or_else(|| model.source(), Source::new);
        // Where one of them is all that the source has, it would otherwise be taken for both.
        let is_own = source.to_string() == self.files.source().to_string();
        ensure!(!is_own, "{}", advice());
        let (files, config) = wan::open(source, Some(own.other()), group).with_context(advice)?;
        let sizes =
            |config: &WanConfig| (config.in_channels(), config.out_channels(), config.text_dim());
        ensure!(
            sizes(&config) == sizes(&self.config),
            "{} and {} take different inputs, so they are not the experts of one model",
            self.files.source(),
            files.source()
        );
        Ok(Some(Self { files, config: config.beside(&self.config) }))
    }

    /// Whether this is the first model that a clip passes through.
    pub fn is_first(&self) -> bool {
        self.config.expert() != Some(Expert::Low)
    }

    /// Loads it frozen, with any `adapters`.
    pub fn load(
        &self,
        model: &ModelArgs,
        mesh: &Mesh,
        config: ShardConfig,
        adapters: Option<Adapters>,
    ) -> Result<Sharded<Wan>> {
        let config = match &adapters {
            Some(adapters) => config.lora(adapters.lora()),
            None => config.freeze("*"),
        };
        let builder = ShardedVarBuilder::from_files(&self.files, mesh, config)
            .shared_disk(model.shared_disk)
            .strictness(Strictness::AllowUnexpected);
        let builder =
            FlowMatching::LEFTOVERS.iter().copied().fold(builder, ShardedVarBuilder::leftover);
        let model = builder.build(|vb| Wan::new(&self.config, vb));
        let Some(adapters) = adapters else { return Ok(model?) };
        let model = model.context("cannot build the model with the layers of --lora")?;
        adapters.load(&model)?;
        Ok(model)
    }
}
