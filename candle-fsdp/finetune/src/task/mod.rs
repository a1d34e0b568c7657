//! What is trained: a model, its data and its loss.

mod flow_matching;
mod next_token;

use std::path::PathBuf;

use candle_core::Tensor;
use candle_fsdp::data::Dataset;
use candle_fsdp::{FullyShard, ParallelPlan, Sharded};
use candle_nn::VarBuilder;

pub use self::flow_matching::FlowMatching;
pub use self::next_token::NextToken;
use crate::data::{Checksum, DataSource};

/// A model with its data and its loss: all that [`run`](crate::run()) needs to know in order to train.
///
/// The type is usually the model's config. Every rank makes the same calls.
pub trait Task: 'static {
    /// The network that is trained.
    type Model: FullyShard;
    /// The samples that it is trained and validated on.
    type Data: Dataset;
    /// Patterns for tensors that the model's files may have, and that the model can do without.
    /// Any other tensor that goes unused is an error, unless the run has `--allow-unused`.
    const LEFTOVERS: &[&str] = &[];

    /// The model's constructor. `vb` gives the weights of `--model`, or draws them under `--random-init`.
    fn build(&self, vb: VarBuilder) -> candle_core::Result<Self::Model>;

    /// Opens the samples at [`DataSource::paths`]. It is called for `--data`, and again for any
    /// `--validation-data`.
    fn open_data(&self, source: &DataSource) -> anyhow::Result<Self::Data>;

    /// The sum of a micro-batch's loss [terms](Dataset::terms), as a scalar. The trainer divides by the
    /// terms of the whole batch, so the result does not depend on the number of ranks.
    fn loss_sum(
        model: &Sharded<Self::Model>,
        micro_batch: <Self::Data as Dataset>::MicroBatch,
    ) -> candle_core::Result<Tensor>;

    /// How `--expert-parallel` shares out the model's experts. Without a plan, that flag is refused.
    fn parallel_plan(&self) -> Option<ParallelPlan> {
        None
    }

    /// Whether the loss depends on how a batch is split into micro-batches, as a load-balancing or a
    /// contrastive loss does. Checkpoints then record the split, and `--plan` advises no other.
    fn depends_on_split(&self) -> bool {
        false
    }

    /// The tokens of the largest sample, if samples have tokens. `--plan` prints the number, and a
    /// micro-batch of millions of tokens is refused.
    fn longest(_data: &Self::Data) -> Option<usize> {
        None
    }

    /// The files that `data` is read from, which the run refuses to write over. Only rank 0's answer counts.
    /// By default they are all the files at or under the source's paths.
    fn data_files(_data: &Self::Data, source: &DataSource) -> anyhow::Result<Vec<PathBuf>> {
        source.files()
    }

    /// Identifies the training data, so that a resume with other data is refused. It must be the same on
    /// every rank. By default it covers the size of each of the source's files, and 16 KiB of its bytes.
    fn checksum(_data: &Self::Data, source: &DataSource) -> anyhow::Result<Checksum> {
        source.checksum()
    }
}
