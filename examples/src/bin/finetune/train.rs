//! The training loop.

use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::optim::AdamW;
use candle_fsdp::{Export, FullyShard, Mesh, ModelFiles, Sharded, ShardedVarBuilder};
use candle_nn::{Optimizer, VarBuilder};

use crate::args::Args;
use crate::batches::{Draw, Sampler, micro_batches};
use crate::report::{Report, Step};

/// A kind of model with its data and loss.
pub trait Task {
    type Model: FullyShard;

    fn build(&self, vb: VarBuilder) -> candle_core::Result<Self::Model>;

    /// At least one.
    fn samples(&self) -> usize;

    /// Samples can share a micro-batch if this is equal.
    fn size_of(&self, sample: usize) -> impl PartialEq;

    /// How many of the terms that the loss is a mean of are this sample's.
    fn terms(&self, sample: usize) -> usize;

    /// The sum of those terms over a micro-batch.
    fn loss_sum(&self, model: &Sharded<Self::Model>, draws: &[Draw]) -> Result<Tensor>;
}

pub fn train<T: Task>(task: &T, args: &Args, files: &ModelFiles, mesh: &Mesh) -> Result<()> {
    let export =
        args.output.folder.as_ref().map(|folder| Export::like(files, folder)).transpose()?;
    let mut sampler = Sampler::new(task.samples(), &args.data);
    let steps = args.data.steps.unwrap_or(sampler.steps_in_a_pass());
    let mut report = (mesh.all().rank() == 0)
        .then(|| Report::new(args.output.metrics.as_deref(), steps))
        .transpose()?;

    let builder = match args.random_init {
        true => ShardedVarBuilder::from_seed(args.data.seed, mesh, args.shard_config(mesh)),
        false => ShardedVarBuilder::from_files(files, mesh, args.shard_config(mesh))
            .shared_disk(args.model.shared_disk),
    };
    let model = builder.build(|vb| task.build(vb))?;
    let mut optimizer = AdamW::new(model.vars(), args.optimizer.adamw())?;
    report.iter_mut().for_each(|report| report.start(&model, task.samples()));

    for step in 1..=steps {
        let (start, batch) = (Instant::now(), sampler.next_batch());
        let loss = accumulate(task, &model, &batch, args.data.micro_batch_size.get())?;
        let grad_norm = optimizer
            .step_clipped(&model.take_gradients()?, mesh, args.optimizer.max_norm())
            .with_context(|| format!("step {step} had a loss of {loss}"))?;
        if let Some(report) = &mut report {
            report.step(Step {
                step,
                loss,
                grad_norm,
                seconds: start.elapsed().as_secs_f64(),
                samples: batch.len(),
            })?;
        }
    }
    drop((report, optimizer));

    if let Some((export, folder)) = export.zip(args.output.folder.as_ref()) {
        args.output
            .save_dtype
            .into_iter()
            .map(Into::into)
            .fold(export, Export::dtype)
            .save(&model)?;
        if mesh.all().rank() == 0 {
            eprintln!("saved in {}", folder.display());
        }
    }
    Ok(())
}

/// Leaves the gradient of the batch's mean loss in the model, and returns that loss.
fn accumulate<T: Task>(
    task: &T,
    model: &Sharded<T::Model>,
    batch: &[Draw],
    micro_batch_size: usize,
) -> Result<f64> {
    let ranks = model.mesh().all();
    let terms = batch.iter().map(|draw| task.terms(draw.sample)).sum::<usize>().max(1) as f64;
    // Summed where it is computed, so that the host waits for a GPU once, not after each micro-batch.
    let mut loss = Tensor::zeros((), DType::F64, &ranks.device())?;
    for draws in micro_batches(batch, ranks.rank(), ranks.size(), micro_batch_size, |sample| {
        task.size_of(sample)
    }) {
        let sum = if draws.is_empty() { model.skip()? } else { task.loss_sum(model, &draws)? };
        loss = (loss + sum.detach().to_dtype(DType::F64)?)?;
        // Gradients are averaged over ranks, and these parts of one mean must be added.
        model.accumulate(&(sum * (ranks.size() as f64 / terms))?)?;
    }
    Ok(ranks.all_reduce(&loss.to_device(&Device::Cpu)?)?.to_scalar::<f64>()? / terms)
}
