//! The task of a Wan: predicting the flow from a clip to noise.

use std::path::PathBuf;

use candle_core::{Result, Tensor};
use candle_fsdp::Sharded;
use candle_fsdp_models::wan::flow::{self, Noised};
use candle_fsdp_models::wan::{Wan, WanConfig};
use candle_nn::VarBuilder;

use super::Task;
use crate::data::clips::{Clips, Encoded};
use crate::data::{Checksum, DataSource};

pub struct FlowMatching {
    pub config: WanConfig,
    /// What became of the videos and images among the data.
    pub encoded: Encoded,
}

impl Task for FlowMatching {
    type Model = Wan;
    type Data = Clips;
    /// Diffusers ignores `norm_added_q`, and a config whose `enable_mcp` is off has no use for `mcp_*`.
    const LEFTOVERS: &[&str] = &["*.norm_added_q.weight", "rope.freqs*", "mcp_*"];

    fn build(&self, vb: VarBuilder) -> Result<Wan> {
        Wan::new(&self.config, vb)
    }

    fn open_data(&self, source: &DataSource) -> anyhow::Result<Clips> {
        Clips::open(source, &self.config, &self.encoded)
    }

    fn loss_sum(model: &Sharded<Wan>, clips: Noised) -> Result<Tensor> {
        flow::loss_sum(model, clips)
    }

    fn longest(data: &Clips) -> Option<usize> {
        Some(data.longest)
    }

    fn data_files(data: &Clips, _: &DataSource) -> anyhow::Result<Vec<PathBuf>> {
        Ok(data.paths())
    }

    fn checksum(data: &Clips, _: &DataSource) -> anyhow::Result<Checksum> {
        Ok(Checksum { main: data.checksum(), contents: Some(data.checksum_of_contents()) })
    }
}
