//! The kinds of model, each with its loss.

use candle_core::{DType, Result, Tensor};
use candle_fsdp::data::Dataset;
use candle_fsdp::{FullyShard, ParallelPlan, Sharded};
use candle_fsdp_models::llama::{Llama, LlamaConfig};
use candle_fsdp_models::wan::{Wan, WanConfig};
use candle_nn::VarBuilder;

use crate::clips::Noised;
use crate::tokens::Rows;

/// A data set that a resumed run can tell from another.
pub trait Data: Dataset {
    /// Checkpoints store it, so it must stay the same in every release.
    fn checksum(&self) -> u32;
}

pub trait Task: 'static {
    type Model: FullyShard;
    type MicroBatch;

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
        model.run(|llama| llama.loss_sum(&rows.ids, &rows.labels))
    }
}

impl Task for WanConfig {
    type Model = Wan;
    type MicroBatch = Noised;

    fn build(&self, vb: VarBuilder) -> Result<Wan> {
        Wan::new(self, vb)
    }

    fn loss_sum(model: &Sharded<Wan>, clips: Noised) -> Result<Tensor> {
        let [latents, timesteps, text, flow] =
            [clips.latents, clips.timesteps, clips.text, clips.flow]
                .map(|tensor| tensor.to_device(&model.mesh().all().device()));
        let (latents, timesteps, text) = (latents?, timesteps?, text?);
        let prediction = model.run(|wan| wan.forward(&latents, &timesteps, &text))?;
        let errors = (prediction.to_dtype(DType::F32)? - flow)?.sqr()?;
        // candle adds one element at a time, which in f32 loses digits over a whole clip.
        errors.to_dtype(DType::F64)?.flatten_from(1)?.mean(1)?.sum_all()
    }
}
