//! The flags of a mixture of experts.

use anyhow::{Result, ensure};
use candle_fsdp::Mesh;
use candle_fsdp_models::decoder::DecoderConfig;

use super::model::Architecture;
use super::values::not_negative;

#[derive(clap::Args, Debug, serde::Serialize)]
#[command(next_help_heading = "Mixture of experts")]
#[serde(rename_all = "kebab-case")]
pub struct ExpertArgs {
    /// Each E ranks share out the experts and exchange tokens; E must divide the shard size and the experts
    #[arg(long, value_name = "E")]
    #[serde(skip)]
    expert_parallel: Option<usize>,
    /// Add the load-balancing loss of each micro-batch, times this; 0 leaves it out [default: as the config says]
    #[arg(long, value_name = "FACTOR", value_parser = not_negative)]
    load_balancing: Option<f64>,
}

impl ExpertArgs {
    pub fn mesh(&self, dense: Mesh) -> candle_fsdp::Result<Mesh> {
        self.expert_parallel.into_iter().try_fold(dense, Mesh::with_experts)
    }

    pub fn can_shard_over(&self, ranks: usize) -> bool {
        self.expert_parallel.is_none_or(|size| ranks.is_multiple_of(size))
    }

    /// The model as these flags change it.
    pub fn apply(&self, architecture: Architecture) -> Result<Architecture> {
        match architecture {
            Architecture::Llama(config) if config.experts() > 0 => {
                let balanced = self
                    .load_balancing
                    .into_iter()
                    .try_fold(*config, DecoderConfig::with_load_balancing);
                Ok(Architecture::Llama(balanced?.into()))
            }
            dense => {
                self.check_can_apply(false)?;
                ensure!(
                    self.load_balancing.is_none(),
                    "--load-balancing needs a model with experts"
                );
                Ok(dense)
            }
        }
    }

    pub fn check_can_apply(&self, has_experts: bool) -> Result<()> {
        ensure!(
            has_experts || !self.are_parallel(),
            "--expert-parallel needs a model with experts"
        );
        Ok(())
    }

    pub fn are_parallel(&self) -> bool {
        self.expert_parallel.is_some()
    }
}
