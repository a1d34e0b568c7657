//! All that a run writes. Its paths are checked against the run's inputs before any is opened, and what was
//! trained is saved however the run ends.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp::checkpoint::{Checkpoints, Destination};
use candle_fsdp::data::Dataset;
use candle_fsdp::train::Trainer;
use candle_fsdp::{Group, ModelFiles, StopSignal, warn};
use soft_canonicalize::soft_canonicalize;

use super::output::{self, Output};
use crate::args::{Args, TEMPLATE, with_flags};
use crate::report::Report;

/// The folder of a long run that names none, in the working directory.
const UNNAMED_OUTPUT: &str = "finetuned";

pub struct Writes<'a> {
    args: &'a Args,
    files: &'a ModelFiles,
    ranks: &'a Group,
    pub report: Report,
    pub checkpoints: Option<Checkpoints>,
    output: Option<Output>,
    /// The files that the run reads, which no save may replace.
    inputs: Vec<PathBuf>,
    /// Whether a run with nowhere to save is still to get a folder, if it lasts.
    awaits_output: bool,
    /// Catches signals only if there is somewhere to save. Otherwise a signal ends the process at once.
    stop: Option<StopSignal>,
    started: Instant,
    last_saved: Instant,
    /// How many steps the model had when this process took it up.
    first_step: u64,
}

impl<'a> Writes<'a> {
    /// `inputs` are the files of the data and of any adapters, as rank 0 sees them.
    pub fn open(
        args: &'a Args,
        files: &'a ModelFiles,
        mut inputs: Vec<PathBuf>,
        ranks: &'a Group,
        steps: u64,
    ) -> Result<Self> {
        // A template in --output under its usual name is only written again as it is.
        let (usual, other) = args
            .text
            .chat_template
            .iter()
            .cloned()
            .partition::<Vec<_>, _>(|path| path.ends_with(TEMPLATE));
        inputs.extend(other.into_iter().chain(args.config_file()));
        ranks.share(|| check(args, &[&inputs[..], &usual, &files.paths()].concat()))?;
        let output = args
            .output
            .folder
            .as_ref()
            .map(|folder| Output::open(folder, &inputs, args, files, ranks));
        let (output, checkpoints) = (output.transpose()?, args.checkpoints.open(ranks)?);
        let awaits_output = output.is_none() && checkpoints.is_none() && !args.output.no_output;
        let (report, now) = (Report::new(ranks, args, steps)?, Instant::now());
        if awaits_output {
            let minutes = args.output.output_after_minutes.as_secs_f64() / 60.;
            report.say(&format!("there is no --output, so nothing is saved unless training lasts over {minutes} minutes"));
        }
        Ok(Self {
            args,
            files,
            ranks,
            report,
            checkpoints,
            output,
            inputs,
            awaits_output,
            stop: None,
            started: now,
            last_saved: now,
            first_step: 0,
        })
    }

    /// Reserves the room for the output and starts the clocks. Call it just before the first step.
    pub fn start<M, D: Dataset>(&mut self, trainer: &Trainer<M, D>) -> Result<()> {
        self.output.iter().try_for_each(|output| output.reserve(trainer.model()))?;
        if let Some(output) =
            self.output.as_ref().filter(|_| trainer.steps() == 0 && !self.args.output.overwrite)
        {
            let inputs = [&self.inputs[..], &self.files.paths()].concat();
            self.ranks.share(|| output::set_steps_aside(&output.folder, &inputs))?;
        }
        (self.started, self.last_saved, self.first_step) =
            (Instant::now(), Instant::now(), trainer.steps());
        self.listen()
    }

    fn listen(&mut self) -> Result<()> {
        if self.output.is_some() || self.checkpoints.is_some() {
            self.stop = Some(StopSignal::listen()?);
        }
        Ok(())
    }

    /// Saves what is due after a step, and returns whether a signal asks to stop before the next.
    pub fn after_step<M, D: Dataset>(
        &mut self,
        trainer: &mut Trainer<M, D>,
        validation_loss: Option<f64>,
        is_last: bool,
    ) -> Result<bool> {
        // This comes before any checkpoint, or a kill between the two would lose it for good.
        if let Some(folder) = self.args.output.folder_of_step(trainer.steps()) {
            trainer.check_weights()?;
            Output::open(&folder, &self.inputs, self.args, self.files, self.ranks)?
                .save(trainer, self.ranks)?;
            self.report.say(&format!("saved in {}", folder.display()));
        }
        let trainer = &*trainer;
        if let Some((checkpoints, loss)) = self.checkpoints.as_mut().zip(validation_loss)
            && checkpoints.save_if_best(trainer.steps(), loss, &[("trainer", trainer)])?
        {
            self.last_saved = Instant::now();
        }
        // The ranks' clocks differ, and all must decide alike.
        let has_passed = |since: Instant, time| self.ranks.any(since.elapsed() >= time);
        if self.awaits_output && has_passed(self.started, self.args.output.output_after_minutes)? {
            self.awaits_output = false;
            self.open_unnamed_output()?;
        }
        if is_last {
            return Ok(false);
        }
        if let Some(stop) = &self.stop
            && stop.is_requested(self.ranks)?
        {
            return Ok(true);
        }
        let is_time =
            self.args.checkpoints.interval().map(|interval| has_passed(self.last_saved, interval));
        if is_time.transpose()? == Some(true) || self.args.checkpoints.is_due(trainer.steps()) {
            self.checkpoint(trainer)?;
        }
        Ok(false)
    }

    fn open_unnamed_output(&mut self) -> Result<()> {
        let open = || {
            let folder = self.ranks.share(|| output::new_folder(Path::new(UNNAMED_OUTPUT)))?;
            Output::open(&folder, &[], self.args, self.files, self.ranks)
        };
        match open() {
            Ok(output) => {
                self.report
                    .say(&format!("the result will be saved in {}", output.folder.display()));
                self.output = Some(output);
            }
            Err(cause) if self.ranks.rank() == 0 => warn!("nothing will be saved: {cause:#}"),
            Err(_) => {}
        }
        self.listen()
    }

    fn checkpoint<M, D: Dataset>(&mut self, trainer: &Trainer<M, D>) -> Result<()> {
        let step = trainer.steps();
        if let Some(checkpoints) =
            self.checkpoints.as_mut().filter(|saved| saved.latest() != Some(step))
        {
            trainer.check_weights()?;
            checkpoints.save(step, &[("trainer", trainer)])?;
            self.last_saved = Instant::now();
        }
        Ok(())
    }

    /// The one way out of a run, whose loop had this `outcome`. The first error is returned, and any later
    /// one is printed.
    pub fn end<M, D: Dataset>(
        mut self,
        trainer: &mut Trainer<M, D>,
        steps: u64,
        outcome: Result<()>,
    ) -> Result<()> {
        self.report.finish();
        trainer.rewind();
        let (step, is_finished) = (trainer.steps(), trainer.steps() == steps);
        // Saving takes every rank, so a job that has lost one keeps only what it has saved before.
        if outcome.is_err()
            && (step == self.first_step && !is_finished || self.ranks.barrier().is_err())
        {
            return outcome;
        }
        if let Err(cause) = trainer.check_weights() {
            return outcome.and(Err(cause.into()));
        }
        let cause = if outcome.is_ok() { "stopped by a signal" } else { "training failed" };
        let (mut errors, mut is_kept) = (Vec::from_iter(outcome.err()), false);
        if self.checkpoints.is_some() {
            is_kept = self.last_checkpoint(trainer).map_err(|error| errors.push(error)).is_ok();
            if is_kept && !is_finished {
                self.report
                    .say(&format!("{cause}, and saved step {step}; --resume goes on from there"));
            }
        }
        if is_finished
            && is_kept
            && let Err(error) = self.take_best(trainer)
        {
            // The trainer may be half overwritten, and the checkpoints have all that it had.
            self.output = None;
            errors.push(error);
        }
        // An asynchronous writer keeps a copy of the state, and the export needs that memory.
        self.checkpoints = None;
        if let Some(output) = self.output.take() {
            if is_finished
                && output.save(trainer, self.ranks).map_err(|error| errors.push(error)).is_ok()
            {
                self.report.say(&format!("saved in {}", output.folder.display()));
            } else if !is_kept {
                match output.rescue(trainer, self.ranks) {
                    Ok(folder) => self.report.say(&format!(
                        "the weights of step {step} are saved in {}",
                        folder.display()
                    )),
                    Err(error) => errors.push(error),
                }
            }
        }
        // A rank that returns an error aborts the job, and a slower one would take that for a failure of its save.
        // The abort may still fail this barrier, which does no harm.
        self.ranks.barrier().ok();
        let mut errors = errors.into_iter();
        let first = errors.next();
        errors.for_each(|error| {
            self.report.say(&format!("saving failed too: {}", with_flags(error)))
        });
        first.map_or(Ok(()), Err)
    }

    /// Says which checkpoint is the best and, if that is the one to be exported, loads it into the trainer.
    fn take_best<M, D: Dataset>(&mut self, trainer: &mut Trainer<M, D>) -> Result<()> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(()) };
        let is_wanted = self.args.output.output_best;
        let Some((step, loss)) = checkpoints.best() else {
            ensure!(!is_wanted, "--output-best has nothing to save, as no step was validated");
            return Ok(());
        };
        let fate = if is_wanted { "is the one to be saved" } else { "has its checkpoint kept" };
        self.report
            .say(&format!("step {step} had the lowest validation loss, {loss:.4}, and {fate}"));
        if is_wanted && step != trainer.steps() {
            checkpoints
                .load_best(&mut [("trainer", trainer)])
                .context("cannot load the best checkpoint")?;
        }
        Ok(())
    }

    fn last_checkpoint<M, D: Dataset>(&mut self, trainer: &Trainer<M, D>) -> Result<()> {
        // This checkpoint makes up for one that failed in the background.
        if let Some(Err(cause)) = self.checkpoints.as_mut().map(Checkpoints::wait) {
            self.report.say(&format!("{cause}; trying again with step {}", trainer.steps()));
        }
        self.checkpoint(trainer)?;
        Ok(self.checkpoints.iter_mut().try_for_each(Checkpoints::wait)?)
    }
}

/// Refuses flags that would write over the run's `inputs`, or over each other's files. It runs on rank 0.
/// Exports and checkpoints check their own folders.
fn check(args: &Args, inputs: &[PathBuf]) -> Result<()> {
    let real = |path: &Path| soft_canonicalize(path).with_context(|| path.display().to_string());
    // A pipe or a terminal loses nothing by being written to.
    let inode = |path: &Path| {
        path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    let mut taken: Option<PathBuf> = None;
    for (flag, path) in args.logs() {
        let (shown, path) = (path.display(), real(path)?);
        if let Some(own) = inode(&path)
            && let Some(input) = inputs.iter().find(|input| inode(input) == Some(own))
        {
            bail!("{flag} {shown} would overwrite {}, which the run reads", input.display());
        }
        if let Some(folder) = &args.output.folder {
            let writes_there = |folder: PathBuf| Destination::from(folder).may_write(&path);
            ensure!(
                !writes_there(folder.clone())
                    && !writes_there(folder.join(output::AVERAGE))
                    && path != real(&folder.join(output::SETTINGS))?,
                "{flag} {shown} is one of the files of --output"
            );
        }
        let is_in_a_checkpoint = path.parent().is_some_and(|folder| {
            folder.join("manifest.json").is_file() && folder.join("part-00000.json").is_file()
        });
        ensure!(!is_in_a_checkpoint, "{flag} {shown} lies in a checkpoint");
        let is_a_file = path.is_file() || !path.exists();
        ensure!(
            taken.replace(path.clone()) != Some(path) || !is_a_file,
            "--metrics and --timeline are both {shown}"
        );
    }
    let Some(folder) = &args.output.folder else { return Ok(()) };
    let (own, average) = (real(folder)?, real(&folder.join(output::AVERAGE))?);
    for data in args.data.paths.iter().chain(&args.data.validation.validation_data) {
        ensure!(real(data)? != own, "--output is the folder of the clips; choose another");
    }
    // An earlier average is replaced or renamed.
    let is_in_it =
        |input: &&PathBuf| input.canonicalize().is_ok_and(|input| input.starts_with(&average));
    match inputs.iter().find(is_in_it).filter(|_| output::holds_weights(&average)) {
        Some(input) => bail!(
            "saving in {} would displace {}, which the run reads",
            folder.display(),
            input.display()
        ),
        None => Ok(()),
    }
}
