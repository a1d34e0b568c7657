//! Saving what was trained, as a model or an adapter.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use candle_fsdp::checkpoint::Destination;
use candle_fsdp::data::Dataset;
use candle_fsdp::train::Trainer;
use candle_fsdp::{Error, Export, Group, ModelFiles, Sharded, warn};

use crate::args::{Args, Config};
use crate::sample::PREVIEWS;

pub const SETTINGS: &str = "finetune.toml";
pub const AVERAGE: &str = "ema";
const INTERRUPTED: &str = "interrupted";

/// The exports of `--output`. Opening it checks their folders, so that no run trains and then cannot save.
pub struct Output {
    pub folder: PathBuf,
    weights: Export,
    average: Option<Export>,
    adapter_only: bool,
}

impl Output {
    pub fn open(
        folder: &Path,
        inputs: &[PathBuf],
        args: &Args,
        files: &ModelFiles,
        ranks: &Group,
    ) -> Result<Self> {
        if args.lora.saves_adapter() && args.output.folder.is_some() {
            ensure!(
                args.output.max_file_size.is_none(),
                "an adapter is never split, so --max-file-size needs --lora-merge"
            );
            ensure!(
                !args.random_init,
                "the base that --random-init draws is in no file, so its adapter alone cannot be loaded: add --lora-merge"
            );
        }
        let settings = folder.join(SETTINGS);
        let written_by_a_run =
            ranks.share(|| anyhow::Ok(Config::was_written_by_a_run(&settings)))?;
        let export = |folder: &Path| {
            // Settings that a run wrote vouch for weights whose header has no mark.
            let to = Destination::from(folder)
                .overwrite(args.output.overwrite || written_by_a_run == Some(true));
            args.output
                .export(files, to.keep_earlier(!args.output.overwrite).spare(inputs.to_vec()))
        };
        let mut weights = export(folder)?;
        match written_by_a_run {
            Some(false) if ranks.rank() == 0 => {
                warn!(
                    "the settings are not saved, as that would replace your own {}",
                    settings.display()
                )
            }
            Some(false) => {}
            _ => weights = weights.note(SETTINGS, args.config.toml.as_bytes()),
        }
        Ok(Self {
            weights,
            average: args.optimizer.ema_decay.map(|_| export(&folder.join(AVERAGE))).transpose()?,
            adapter_only: args.lora.saves_adapter() && !args.random_init,
            folder: folder.into(),
        })
    }

    pub fn reserve<M>(&self, model: &Sharded<M>) -> Result<()> {
        let reserve = if self.adapter_only { Export::reserve_adapter } else { Export::reserve };
        Ok([&self.weights]
            .into_iter()
            .chain(&self.average)
            .try_for_each(|export| reserve(export, model))?)
    }

    /// Saves a model that has no average.
    pub fn save_model<M>(&self, model: &Sharded<M>) -> Result<()> {
        let save = if self.adapter_only { Export::save_adapter } else { Export::save };
        Ok(save(&self.weights, model)?)
    }

    pub fn save<M, D: Dataset>(&self, trainer: &mut Trainer<M, D>, ranks: &Group) -> Result<()> {
        let save = if self.adapter_only { Export::save_adapter } else { Export::save };
        save(&self.weights, trainer.model())?;
        match &self.average {
            Some(export) => trainer.with_average(|averaged| save(export, averaged.model()))?,
            None => ranks.share(|| set_aside(&self.folder.join(AVERAGE)))?,
        }
        Ok(())
    }

    /// Saves the weights of an unfinished run in a new subfolder, and returns its path.
    pub fn rescue<M, D: Dataset>(
        self,
        trainer: &mut Trainer<M, D>,
        ranks: &Group,
    ) -> Result<PathBuf> {
        let folder = ranks.share(|| new_folder(&self.folder.join(INTERRUPTED)))?;
        let average =
            self.average.map(|export| export.in_folder(folder.join(AVERAGE))).transpose()?;
        let mut moved = Self { weights: self.weights.in_folder(&folder)?, average, folder, ..self };
        let mut outcome = moved.save(trainer, ranks);
        if let Err(error) = &outcome
            && matches!(error.downcast_ref(), Some(Error::Argument { name, .. }) if name == "dtype")
        {
            moved.weights = moved.weights.dtype(DType::F32);
            moved.average = moved.average.map(|export| export.dtype(DType::F32));
            outcome = moved.save(trainer, ranks);
        }
        outcome.map(|()| moved.folder)
    }
}

/// Makes a folder of this name or, if that is taken, of this name and a number.
pub fn new_folder(name: &Path) -> Result<PathBuf> {
    let make = || {
        std::fs::create_dir_all(name.parent().unwrap_or(name))?;
        let (mut folder, mut number) = (name.to_owned(), 1);
        loop {
            match std::fs::create_dir(&folder) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
                outcome => return outcome.map(|()| folder),
            }
            folder = format!("{}-{number}", name.display()).into();
        }
    };
    make().with_context(|| format!("cannot make the folder {}", name.display()))
}

pub fn holds_weights(folder: &Path) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .any(|entry| entry.path().extension().is_some_and(|extension| extension == "safetensors"))
}

/// Renames an earlier run's average, which would otherwise pass for the average of the new weights.
fn set_aside(average: &Path) -> Result<()> {
    if holds_weights(average) {
        let aside = new_folder(&average.with_extension("old"))?;
        std::fs::rename(average, &aside)
            .with_context(|| format!("cannot rename {}", average.display()))?;
        warn!(
            "{} was the average of an earlier run, and is now {}",
            average.display(),
            aside.display()
        );
    }
    Ok(())
}

/// Moves the steps and previews of an earlier run out of `folder`, where they would pass for those of a new one.
/// A step that has some of the new run's `inputs` stays.
pub fn set_steps_aside(folder: &Path, inputs: &[PathBuf]) -> Result<()> {
    let inputs =
        Vec::from_iter(inputs.iter().flat_map(|input| input.parent()?.canonicalize().ok()));
    let is_read = |step: &Path| {
        step.canonicalize().is_ok_and(|step| inputs.iter().any(|input| input.starts_with(&step)))
    };
    let steps = steps_in(folder).filter(|step| {
        Config::was_written_by_a_run(&step.join(SETTINGS)) == Some(true) && !is_read(step)
    });
    let previews = steps_in(&folder.join(PREVIEWS))
        .filter(|path| path.file_name().unwrap_or_default().to_string_lossy().contains("-prompt-"));
    let earlier = Vec::from_iter(steps.chain(previews));
    if earlier.is_empty() {
        return Ok(());
    }
    let aside = new_folder(&folder.join("steps.old"))?;
    for path in earlier {
        std::fs::rename(&path, aside.join(path.file_name().unwrap_or_default()))
            .with_context(|| format!("cannot move {}", path.display()))?;
    }
    warn!("the steps and previews of an earlier run are now in {}", aside.display());
    Ok(())
}

/// What a folder has under the names that a run gives its steps.
fn steps_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"step-"))
        .map(|entry| entry.path())
}
