//! The training loop.

use std::time::Instant;

use anyhow::Result;
use candle_core::DType;
use candle_fsdp::data::Dataset;
use candle_fsdp::{Mesh, ModelFiles, ShardedVarBuilder};

use crate::args::Args;
use crate::report::Report;
use crate::task::Task;

pub fn train<T: Task, D: Dataset<MicroBatch = T::MicroBatch>>(
    task: &T,
    data: D,
    args: &Args,
    files: &ModelFiles,
    mesh: &Mesh,
) -> Result<()> {
    let export = args.output.export(files)?;
    let loader = args.data.loader(data, mesh)?;
    let steps = args.data.steps.unwrap_or(loader.sampler().batches_in_an_epoch() as u64);
    let compute = args.model.compute_dtype(mesh);
    let uses_f16 = [compute, args.sharding.reduce_dtype.into()].contains(&DType::F16);
    let booster = args.optimizer.booster(steps, uses_f16)?.seed(args.data.seed);
    let mut report = (mesh.all().rank() == 0)
        .then(|| Report::new(args.output.metrics.as_deref(), steps))
        .transpose()?;

    let config = args.sharding.config(compute);
    let builder = match args.random_init {
        true => ShardedVarBuilder::from_seed(args.data.seed, mesh, config),
        false => {
            ShardedVarBuilder::from_files(files, mesh, config).shared_disk(args.model.shared_disk)
        }
    };
    let mut trainer = booster.boost(builder.build(|vb| task.build(vb))?, loader, T::loss_sum)?;
    if let Some(report) = &report {
        report.start(trainer.model(), trainer.loader().data().samples());
    }

    while trainer.steps() < steps {
        let start = Instant::now();
        let step = trainer.step()?;
        if let Some(report) = &mut report {
            report.step(&step, start.elapsed())?;
        }
    }
    drop(report);

    if let Some((export, folder)) = export.zip(args.output.folder.as_ref()) {
        export.save(&trainer.into_model())?;
        if mesh.all().rank() == 0 {
            eprintln!("saved in {}", folder.display());
        }
    }
    Ok(())
}
