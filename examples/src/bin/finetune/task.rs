//! The kinds of model, each with its loss.

use std::path::PathBuf;

use candle_core::{Result, Tensor};
use candle_fsdp::data::Dataset;
use candle_fsdp::{FullyShard, ParallelPlan, Sharded};
use candle_fsdp_examples::flow::{self, Noised};
use candle_fsdp_models::llama::{Llama, LlamaConfig};
use candle_fsdp_models::wan::{Wan, WanConfig};
use candle_nn::VarBuilder;

use crate::tokens::Rows;

/// A data set that a resumed run can tell from another.
pub trait Data: Dataset {
    /// Checkpoints store it, so it must stay the same in every release.
    fn checksum(&self) -> u32;

    /// The same for its values, if `checksum` leaves those out.
    fn checksum_of_contents(&self) -> Option<u32> {
        None
    }

    /// The files that it is read from.
    fn paths(&self) -> Vec<PathBuf>;

    /// The tokens of its largest sample.
    fn longest(&self) -> usize;
}

pub trait Task: 'static {
    type Model: FullyShard;
    type MicroBatch;
    /// Tensors that its files may have, and that nothing is lost by leaving out.
    const LEFTOVERS: &[&str];

    fn build(&self, vb: VarBuilder) -> Result<Self::Model>;

    /// How its experts are shared out, if it has any.
    fn parallel_plan(&self) -> Option<ParallelPlan> {
        None
    }

    /// Whether the loss depends on how a batch is split into micro-batches.
    fn depends_on_split(&self) -> bool {
        false
    }

    /// The sum of the terms that the data set counts for a micro-batch.
    fn loss_sum(model: &Sharded<Self::Model>, data: Self::MicroBatch) -> Result<Tensor>;
}

impl Task for LlamaConfig {
    type Model = Llama;
    type MicroBatch = Rows;
    const LEFTOVERS: &[&str] =
        &["*.inv_freq", "*.position_ids", "*.cos_cached", "*.sin_cached", "*._extra_state"];

    fn build(&self, vb: VarBuilder) -> Result<Llama> {
        Llama::new(self, vb)
    }

    fn parallel_plan(&self) -> Option<ParallelPlan> {
        LlamaConfig::parallel_plan(self)
    }

    fn depends_on_split(&self) -> bool {
        self.balances_load()
    }

    fn loss_sum(model: &Sharded<Llama>, rows: Rows) -> Result<Tensor> {
        model.run(|llama| llama.padded_loss_sum(&rows.ids, &rows.labels, &rows.lengths))
    }
}

impl Task for WanConfig {
    type Model = Wan;
    type MicroBatch = Noised;
    /// Diffusers ignores the first, and the branches are those of a config whose `enable_mcp` is off.
    const LEFTOVERS: &[&str] = &["*.norm_added_q.weight", "rope.freqs*", "mcp_*"];

    fn build(&self, vb: VarBuilder) -> Result<Wan> {
        Wan::new(self, vb)
    }

    fn loss_sum(model: &Sharded<Wan>, clips: Noised) -> Result<Tensor> {
        flow::loss_sum(model, clips)
    }
}
