//! The settings that a checkpoint records, so that a resume can tell what has changed.

use std::num::NonZeroUsize;

use anyhow::Result;
use candle_fsdp::Mesh;
use candle_fsdp::checkpoint::{Checkpoints, Resumed};
use candle_fsdp::data::Dataset;
use serde::Serialize;

use crate::args::{Args, Base, DataArgs, ExpertArgs, LoraArgs, OptimizerArgs, Rounding};
use crate::data::DataSource;
use crate::report::Report;
use crate::task::Task;

/// What changes the result of a run by more than rounding, under the names of the flags. The names are part
/// of the checkpoint format.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings<'a> {
    data: String,
    /// A checksum of the data's values, if `data` does not cover them.
    data_contents: Option<String>,
    /// What the validation loss is measured on. It changes only which checkpoint is the best.
    #[serde(skip_serializing_if = "Option::is_none")]
    validation_data: Option<String>,
    /// The ids of the tokens whose rows a LoRA trains.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    lora_token_ids: Vec<u32>,
    /// Recorded only if the schedule depends on it.
    steps: Option<u64>,
    /// This and `ranks` are recorded only if the loss depends on how a batch is split.
    micro_batch_size: Option<NonZeroUsize>,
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
            validation_data: None,
            lora_token_ids: Vec::new(),
            steps: args.optimizer.depends_on_steps().then_some(steps),
            micro_batch_size: task.depends_on_split().then_some(args.data.micro_batch_size),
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

    pub fn with_tokens(self, lora_token_ids: Vec<u32>) -> Self {
        Self { lora_token_ids, ..self }
    }

    pub fn with_validation<T: Task>(
        self,
        data: Option<&T::Data>,
        source: &DataSource,
    ) -> Result<Self> {
        let Some(data) = data else { return Ok(self) };
        let (checksum, timesteps) =
            (T::checksum(data, source)?, source.args.data.validation.timesteps());
        let contents = checksum.contents.unwrap_or(0);
        let described =
            format!("{} {timesteps} {:08x} {contents:08x}", data.samples(), checksum.main);
        Ok(Self { validation_data: Some(described), ..self })
    }
}

/// The tokens whose rows a run trains. One that resumes keeps those of its checkpoint, which has no others.
pub fn trained_tokens(
    args: &Args,
    checkpoints: Option<&Checkpoints>,
    report: &Report,
) -> Result<Vec<u32>> {
    let (wanted, resumed) = (&args.lora.tokens, checkpoints.filter(|_| args.checkpoints.resumes()));
    let Some(mut saved) = resumed.map(Checkpoints::saved_settings).transpose()?.flatten() else {
        return Ok(wanted.clone());
    };
    let ids =
        saved.remove("lora-token-ids").map(serde_json::from_value).transpose()?.unwrap_or_default();
    if ids != *wanted {
        report.say(&format!(
            "the run goes on training the rows of the tokens {ids:?}, as its checkpoint does; a new run would train {wanted:?}"
        ));
    }
    Ok(ids)
}

/// Takes a change of the validation data out of a resume's changes, and returns whether the run now has other such data.
pub fn take_change_of_validation(resumed: &mut Resumed) -> bool {
    let mut changes = resumed.changes.extract_if(.., |change| change.name == "validation-data");
    changes.next().is_some_and(|change| change.is.is_some())
}
