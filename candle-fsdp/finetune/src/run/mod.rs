//! The training loop.

mod output;
mod settings;
mod writes;

use std::time::Instant;

use anyhow::{Context, Result};
use candle_fsdp::checkpoint::{Adapters, Checkpoints};
use candle_fsdp::data::{DataLoader, Dataset};
use candle_fsdp::train::Trainer;
use candle_fsdp::{Mesh, ModelFiles, ShardConfig, Sharded, ShardedVarBuilder, Strictness, World};

use self::settings::Settings;
use self::writes::Writes;
use crate::args::Args;
use crate::data::{DataSource, Splits};
use crate::report::{Cost, Report};
use crate::task::Task;

pub fn train<T: Task>(
    task: &T,
    data: Splits<T::Data>,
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

    let model = build(task, args, files, adapters, mesh, &writes.report)?;
    let trainer = booster.boost(model, loader, T::loss_sum)?;
    writes.report.start(trainer.model(), trainer.loader().data().samples());
    let settings = |checkpoints: Checkpoints| {
        let settings = Settings::new(task, trainer.loader().data(), &source, mesh, steps)?;
        anyhow::Ok(checkpoints.settings(&settings)?.origin(trainer.model(), files)?)
    };
    writes.checkpoints = writes.checkpoints.take().map(settings).transpose()?;
    let mut run = Run { args, trainer, validation, writes, steps };
    if args.checkpoints.resumes() {
        run.resume()?;
    }
    run.writes.start(&run.trainer)?;
    let outcome = run.train();
    run.writes.end(&mut run.trainer, steps, outcome)
}

fn build<T: Task>(
    task: &T,
    args: &Args,
    files: &ModelFiles,
    adapters: Option<Adapters>,
    mesh: &Mesh,
    report: &Report,
) -> Result<Sharded<T::Model>> {
    let plan = task.parallel_plan().filter(|_| args.experts.are_parallel());
    let config =
        plan.into_iter().fold(args.shard_config(&args.sharding), ShardConfig::parallel_plan);
    let lora = adapters.as_ref().map(|adapters| adapters.lora()).or(args.lora.lora());
    let config = lora.into_iter().fold(config, ShardConfig::lora);
    let builder = match args.random_init {
        true => ShardedVarBuilder::from_seed(args.data.seed, mesh, config),
        false => ShardedVarBuilder::from_files(files, mesh, config)
            .shared_disk(args.model.shared_disk)
            .strictness(if args.allow_unused {
                Strictness::AllowUnexpected
            } else {
                Strictness::Strict
            }),
    };
    let builder = T::LEFTOVERS.iter().copied().fold(builder, ShardedVarBuilder::leftover);
    let builder = args.dither().into_iter().fold(builder, ShardedVarBuilder::dither);
    let model = builder.seed(args.data.seed).build(|vb| task.build(vb));
    let Some(adapters) = adapters else { return Ok(model?) };
    let model = model.context("cannot build the model with the layers of --lora-init")?;
    let (rank, alpha) = (adapters.rank(), adapters.alpha());
    report.say(&format!("the LoRA of --lora-init is trained with rank {rank} and alpha {alpha}"));
    adapters.load(&model)?;
    Ok(model)
}

struct Run<'a, M, D: Dataset> {
    args: &'a Args,
    trainer: Trainer<M, D>,
    validation: Option<DataLoader<D>>,
    writes: Writes<'a>,
    steps: u64,
}

impl<M, D: Dataset> Run<'_, M, D> {
    fn resume(&mut self) -> Result<()> {
        let Writes { checkpoints: Some(checkpoints), report, .. } = &mut self.writes else {
            return Ok(());
        };
        let states = &mut [("trainer", &mut self.trainer as _)];
        let resumed = checkpoints
            .resume_if(states, |resumed| self.args.checkpoints.accept(resumed, self.steps))?;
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
            validated?;
            if self.writes.after_step(&self.trainer, is_last)? {
                break;
            }
        }
        Ok(())
    }

    fn validate(&mut self) -> Result<Option<f64>> {
        Ok(self.validation.as_mut().map(|loader| self.trainer.evaluate(loader)).transpose()?)
    }
}
