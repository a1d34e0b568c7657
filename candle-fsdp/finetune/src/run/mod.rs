//! The training loop.

mod build;
mod output;
mod settings;
mod untrained;
mod writes;

use std::time::Instant;

use anyhow::Result;
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::data::{DataLoader, Dataset};
use candle_fsdp::train::Trainer;
use candle_fsdp::{ModelFiles, World};

use self::build::build;
use self::settings::{Settings, take_change_of_validation, trained_tokens};
pub use self::untrained::merge_or_evaluate;
use self::writes::Writes;
use crate::args::Args;
use crate::data::{DataSource, Splits};
use crate::report::Cost;
use crate::sample::Preview;
use crate::task::Task;

pub fn train<T: Task>(
    task: &T,
    data: Splits<T::Data>,
    previews: Option<&dyn Preview<T::Model>>,
    args: &Args,
    files: &ModelFiles,
    world: &World,
) -> Result<()> {
    let mesh = &args.mesh(world)?;
    // Whatever can be refused is refused before the weights are read.
    let adapters = args.lora.initial(files)?;
    let source = DataSource::training(args, files, world);
    let mut inputs = T::data_files(&data.training, &source)?;
    if let Some(held_out) = &data.validation {
        inputs.extend(T::data_files(held_out, &DataSource::validation(args, files, world))?);
    }
    inputs.extend(adapters.iter().flat_map(|adapters| adapters.files().paths()));
    let longest = T::longest(&data.training).unwrap_or(0);
    let loader = args.data.loader(data.training, longest, mesh)?;
    let validation =
        data.validation.map(|data| args.data.validation_loader(data, mesh)).transpose()?;
    let steps = args.data.steps(loader.data().samples());
    let booster = args.booster(steps, args.model.compute_dtype(mesh))?;
    let mut writes = Writes::open(args, files, inputs, mesh.all(), steps)?;

    let tokens = trained_tokens(args, writes.checkpoints.as_ref(), &writes.report)?;
    let model = build(task, args, files, adapters, &tokens, mesh, &writes.report)?;
    let trainer = booster.boost(model, loader, T::loss_sum)?;
    writes.report.start(trainer.model(), trainer.loader().data().samples());
    let settings = |checkpoints: Checkpoints| {
        let settings = Settings::new(task, trainer.loader().data(), &source, mesh, steps)?
            .with_tokens(tokens)
            .with_validation::<T>(
                validation.as_ref().map(DataLoader::data),
                &DataSource::validation(args, files, world),
            )?;
        anyhow::Ok(checkpoints.settings(&settings)?.origin(trainer.model(), files)?)
    };
    writes.checkpoints = writes.checkpoints.take().map(settings).transpose()?;
    let mut run = Run { args, trainer, validation, previews, writes, steps };
    if args.checkpoints.resumes() {
        run.resume()?;
    }
    run.writes.start(&run.trainer)?;
    let outcome = run.train();
    run.writes.end(&mut run.trainer, steps, outcome)
}

struct Run<'a, M, D: Dataset> {
    args: &'a Args,
    trainer: Trainer<M, D>,
    validation: Option<DataLoader<D>>,
    previews: Option<&'a dyn Preview<M>>,
    writes: Writes<'a>,
    steps: u64,
}

impl<M, D: Dataset> Run<'_, M, D> {
    fn resume(&mut self) -> Result<()> {
        let Writes { checkpoints: Some(checkpoints), report, .. } = &mut self.writes else {
            return Ok(());
        };
        let states = &mut [("trainer", &mut self.trainer as _)];
        let mut has_other_validation = false;
        let resumed = checkpoints.resume_if(states, |resumed| {
            has_other_validation = take_change_of_validation(resumed);
            self.args.checkpoints.accept(resumed, self.steps)
        })?;
        if has_other_validation && checkpoints.best().is_some() {
            report.say("the validation data has changed, so the best checkpoint is chosen afresh");
            checkpoints.forget_best();
        }
        report.say(&match resumed {
            Some(resumed) => format!("resuming after step {}", resumed.step),
            None => "there is no checkpoint yet, so the run starts afresh".into(),
        });
        report.resume(self.trainer.steps())
    }

    /// Ends early if a signal asks for that.
    fn train(&mut self) -> Result<()> {
        let ranks = self.trainer.model().mesh().all().clone();
        let validation_loss = self.validate()?;
        if self.trainer.steps() == 0 {
            self.preview()?;
        }
        self.writes.report.before_steps(self.trainer.steps(), validation_loss)?;
        while self.trainer.steps() < self.steps {
            let (start, sent_before) = (Instant::now(), ranks.total_traffic()?.total().bytes);
            let step = self.trainer.step()?;
            let cost = Cost {
                time: start.elapsed(),
                tokens: self.trainer.loader().last_batch_tokens(),
                sent_bytes: ranks.total_traffic()?.total().bytes - sent_before,
            };
            let is_last = step.number == self.steps;
            let is_due = self.args.data.validation.is_due(step.number) || is_last;
            let validated = if is_due { self.validate() } else { Ok(None) };
            // The step is reported before any save, so that no checkpoint is ahead of the metrics.
            self.writes.report.step(&step, cost, validated.as_ref().ok().copied().flatten());
            if self.writes.after_step(&mut self.trainer, validated?, is_last)? {
                break;
            }
            if self.args.previews.is_due(step.number) || is_last {
                self.preview()?;
            }
        }
        Ok(())
    }

    fn preview(&mut self) -> Result<()> {
        let (model, step) = (self.trainer.model(), self.trainer.steps());
        self.previews
            .iter()
            .try_for_each(|previews| previews.draw(model, step, self.args, &mut self.writes.report))
    }

    fn validate(&mut self) -> Result<Option<f64>> {
        Ok(self.validation.as_mut().map(|loader| self.trainer.evaluate(loader)).transpose()?)
    }
}
