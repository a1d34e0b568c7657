//! Saving what was trained.

use std::path::PathBuf;

use anyhow::Result;
use candle_fsdp::data::Dataset;
use candle_fsdp::train::Trainer;
use candle_fsdp::{Export, ModelFiles, Sharded};

use crate::args::Args;

/// The folders of `--output`, which are checked as this is made.
pub struct Output {
    pub folder: PathBuf,
    weights: Export,
    average: Option<Export>,
    adapter_only: bool,
}

impl Output {
    pub fn open(args: &Args, files: &ModelFiles) -> Result<Option<Self>> {
        let Some(folder) = args.output.folder.clone() else { return Ok(None) };
        let average = |_| args.output.export(files, &folder.join("ema"));
        Ok(Some(Self {
            weights: args.output.export(files, &folder)?,
            average: args.optimizer.ema_decay.map(average).transpose()?,
            adapter_only: args.lora.saves_adapter(),
            folder,
        }))
    }

    pub fn save<M, D: Dataset>(&self, mut trainer: Trainer<M, D>) -> Result<()> {
        let save = |export: &Export, model: &Sharded<M>| match self.adapter_only {
            true => export.save_adapter(model),
            false => export.save(model),
        };
        trainer.check_weights()?;
        if let Some(export) = &self.average {
            trainer.with_average(|averaged| save(export, averaged.model()))?;
        }
        Ok(save(&self.weights, &trainer.into_model())?)
    }
}
