//! The settings that a checkpoint records, so that a resume can tell what has changed.

use std::num::NonZeroUsize;

use anyhow::Result;
use candle_fsdp::Mesh;
use candle_fsdp::data::Dataset;
use serde::Serialize;

use crate::args::{Base, DataArgs, ExpertArgs, LoraArgs, OptimizerArgs, Rounding};
use crate::data::DataSource;
use crate::task::Task;

/// What changes the result of a run by more than rounding, under the names of the flags. The names are part
/// of the checkpoint format.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings<'a> {
    data: String,
    /// A checksum of the data's values, if `data` does not cover them.
    data_contents: Option<String>,
    /// Recorded only if the schedule depends on it.
    steps: Option<u64>,
    /// This and the next two are recorded only if the loss depends on how a batch is split.
    micro_batch_size: Option<NonZeroUsize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    micro_batch_tokens: Option<NonZeroUsize>,
    ranks: Option<usize>,
    /// Recorded only if buckets change the order of the samples.
    buckets: Option<bool>,
    param_dtype: &'a str,
    /// Recorded only if it changes the weights that are computed with.
    #[serde(skip_serializing_if = "Option::is_none")]
    base_dtype: Option<Base>,
    #[serde(flatten)]
    sampling: &'a DataArgs,
    #[serde(flatten)]
    optimizer: &'a OptimizerArgs,
    #[serde(flatten)]
    rounding: &'a Rounding,
    #[serde(flatten)]
    lora: &'a LoraArgs,
    #[serde(flatten)]
    experts: &'a ExpertArgs,
}

impl<'a> Settings<'a> {
    pub fn new<T: Task>(
        task: &T,
        data: &T::Data,
        source: &DataSource<'a>,
        mesh: &Mesh,
        steps: u64,
    ) -> Result<Self> {
        let (args, checksum) = (source.args, T::checksum(data, source)?);
        Ok(Self {
            data: format!("{} samples with the checksum {:08x}", data.samples(), checksum.main),
            data_contents: checksum.contents.map(|sum| format!("{sum:08x}")),
            steps: args.optimizer.decays().then_some(steps),
            micro_batch_size: task.depends_on_split().then_some(args.data.micro_batch_size),
            micro_batch_tokens: args.data.micro_batch_tokens.filter(|_| task.depends_on_split()),
            ranks: task.depends_on_split().then_some(mesh.data_group().size()),
            buckets: args.data.buckets(data).then_some(true),
            param_dtype: args.model.compute_dtype(mesh).as_str(),
            base_dtype: args.lora.lossy_base(args.model.compute_dtype(mesh)),
            sampling: &args.data,
            optimizer: &args.optimizer,
            rounding: &args.sharding.rounding,
            lora: &args.lora,
            experts: &args.experts,
        })
    }
}
