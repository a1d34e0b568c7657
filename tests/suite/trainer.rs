//! `Booster` and the trainer that it makes.

use std::num::NonZeroUsize;

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use candle_fsdp::optim::{LossScaler, Schedule};
use candle_fsdp::train::{
    Accumulation, Backend, Booster, Capabilities, Loss, Outcome, Step, Trainer,
};
use candle_fsdp::{Hardware, Mesh, MixedPrecision, ShardConfig, Sharded, World};
use candle_nn::{Linear, Optimizer, ParamsAdamW};

use crate::support::*;

const SAMPLES: usize = 7;
const PARAMS: ParamsAdamW =
    ParamsAdamW { lr: 0.02, beta1: 0.9, beta2: 0.99, eps: 1e-4, weight_decay: 0.1 };
const NAMES: [&str; 4] = ["0.weight", "0.bias", "1.weight", "1.bias"];

type Model = Sharded<Chain<Linear>>;

/// Samples of unequal numbers of rows, each row a term of the loss.
#[derive(Clone, Copy, Default)]
struct Rows {
    /// The positions whose draws are NaN.
    poisoned: &'static [u64],
}

fn rows_of(sample: usize) -> Tensor {
    noise((1 + sample * sample % 5, 4), sample as u64)
}

impl Dataset for Rows {
    type MicroBatch = Tensor;

    fn samples(&self) -> usize {
        SAMPLES
    }

    fn terms(&self, sample: usize) -> usize {
        rows_of(sample).dims()[0]
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Tensor> {
        let read = |draw: &Draw| {
            rows_of(draw.sample)
                * if self.poisoned.contains(&draw.position) { f64::NAN } else { 1. }
        };
        Tensor::cat(&draws.iter().map(read).collect::<candle_core::Result<Vec<_>>>()?, 0)
    }
}

fn loader(mesh: &Mesh, rows: Rows) -> Result<DataLoader<Rows>> {
    Ok(DataLoader::new(rows, Sampler::new(SAMPLES, 3, LastBatch::Uneven)?, mesh.all())?)
}

fn squares(model: &Model, x: Tensor) -> candle_core::Result<Tensor> {
    model.forward(&model.mesh().all().upload(&x)?)?.sqr()?.sum_all()
}

fn boosted(mesh: &Mesh, booster: Booster, rows: Rows) -> Result<Trainer<Chain<Linear>, Rows>> {
    Ok(booster.boost(
        seeded(mesh, ShardConfig::new(), linears(2))?,
        loader(mesh, rows)?,
        squares,
    )?)
}

fn weights(model: &Model) -> Vec<Vec<f64>> {
    NAMES.map(|name| values(&model.full_tensor(name).unwrap())).into()
}

fn run(trainer: &mut Trainer<Chain<Linear>, Rows>, steps: usize) -> Result<Vec<Step>> {
    Ok((0..steps).map(|_| trainer.step()).collect::<Result<_, _>>()?)
}

#[test]
fn unequal_terms_and_an_uneven_last_batch_train_and_evaluate_as_whole_batches_do_in_plain_candle()
-> Result<()> {
    for (ranks, shard_size, micro_batch) in [(1, 1, 2), (2, 2, 1), (4, 2, 1)] {
        on_mesh(ranks, shard_size, |mesh| {
            let model = seeded(mesh, ShardConfig::new(), linears(2))?;
            let vars =
                NAMES.map(|name| Var::from_tensor(&model.full_tensor(name).unwrap()).unwrap());
            let layer = |at: usize| {
                Linear::new(vars[at].as_tensor().clone(), Some(vars[at + 1].as_tensor().clone()))
            };
            let mean_loss = |samples: std::ops::Range<usize>| {
                let x = Tensor::cat(&samples.map(rows_of).collect::<Vec<_>>(), 0)?;
                x.apply(&layer(0))?.apply(&layer(2))?.sqr()?.sum(1)?.mean_all()
            };
            let mut plain = candle_nn::AdamW::new(vars.to_vec(), PARAMS)?;

            let data = loader(mesh, Rows::default())?
                .micro_batch_size(NonZeroUsize::new(micro_batch).unwrap());
            let mut trainer =
                Booster::new(PARAMS).schedule(Schedule::linear(4)).boost(model, data, squares)?;
            for (samples, factor) in [(0..3, 1.), (3..6, 0.75), (6..7, 0.5), (0..3, 0.25)] {
                let (step, want) = (trainer.step()?, mean_loss(samples.clone())?);
                assert!((step.loss / values(&want)[0] - 1.).abs() < 1e-5, "{step:?}");
                assert_eq!((step.samples, step.lr), (samples.len(), PARAMS.lr * factor));
                plain.set_learning_rate(step.lr);
                plain.backward_step(&want)?;
            }
            for (name, want) in NAMES.iter().zip(&vars) {
                assert_close(&trainer.model().full_tensor(name)?, want, 1e-5, name);
            }
            let loss = trainer.evaluate(&mut loader(mesh, Rows::default())?)?;
            assert!((loss / values(&mean_loss(0..SAMPLES)?)[0] - 1.).abs() < 1e-5);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_nan_on_one_rank_is_skipped_by_all_until_there_are_too_many_in_a_row() -> Result<()> {
    use Outcome::{Applied, NotFinite};
    on_mesh(4, 2, |mesh| {
        let booster = Booster::new(PARAMS).schedule(Schedule::linear(10)).skip_non_finite(1);
        let mut trainer = boosted(mesh, booster, Rows { poisoned: &[4, 8, 11] })?;
        let steps = run(&mut trainer, 3)?;
        assert_eq!(
            Vec::from_iter(steps.iter().map(|step| step.outcome)),
            [Applied, NotFinite, Applied]
        );
        assert!(steps[2].lr == steps[1].lr && steps[2].grad_norm.is_finite());

        let good = weights(trainer.model());
        assert_eq!(trainer.step()?.outcome, NotFinite);
        assert_fails(trainer.step(), &["the loss is NaN in step 5", "after 1 such"]);
        assert_eq!(weights(trainer.model()), good);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_finite_loss_with_an_infinite_gradient_stops_every_rank() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let steep_at_zero = |model: &Model, x| {
            let loss = squares(model, x)?;
            (&loss - loss.detach())?.sqrt()
        };
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        let good = weights(&model);
        let mut trainer =
            Booster::new(PARAMS).boost(model, loader(mesh, Rows::default())?, steep_at_zero)?;
        assert_fails(trainer.step(), &["the gradient norm is", "step 1"]);
        assert_eq!(weights(trainer.model()), good);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn in_f16_the_scale_falls_until_nothing_overflows_and_then_saves_small_gradients() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let first_applied = |dtype, booster: Booster, size: f64| {
            let precision = MixedPrecision::new(dtype).reduce_dtype(dtype);
            let model = seeded(mesh, ShardConfig::new().mixed_precision(precision), linears(2))?;
            let loss = move |model: &Model, x: Tensor| {
                model.forward(&x.to_dtype(dtype)?)?.to_dtype(DType::F32)?.sqr()?.sum_all()? * size
            };
            // Every batch is the whole data set, so a skipped step changes nothing.
            let data = DataLoader::new(
                Rows::default(),
                Sampler::new(SAMPLES, SAMPLES, LastBatch::Uneven)?,
                mesh.all(),
            )?;
            let mut trainer = booster.boost(model, data, loss)?;
            loop {
                let step = trainer.step()?;
                if step.outcome != Outcome::Overflow {
                    return anyhow::Ok(step);
                }
            }
        };
        let want = first_applied(DType::F32, Booster::new(PARAMS), 1.)?;
        assert_eq!(want.loss_scale, None);
        let error = |step: Step, size: f64| (step.grad_norm / size / want.grad_norm - 1.).abs();

        let large = first_applied(DType::F16, Booster::new(PARAMS), 100.)?;
        assert!(large.number > 1 && error(large, 100.) < 5e-3, "{large:?}");
        assert_eq!(large.loss_scale, Some(65536. / 2f64.powi(large.number as i32 - 1)));

        let unscaled = Booster::new(PARAMS).loss_scaler(LossScaler::starting_at(1.)?);
        assert!(error(first_applied(DType::F16, unscaled, 1e-8)?, 1e-8) > 0.5);
        assert!(error(first_applied(DType::F16, Booster::new(PARAMS), 1e-8)?, 1e-8) < 5e-3);
        assert_fails(
            first_applied(DType::F16, Booster::new(PARAMS), 1e20),
            &["even at a loss scale"],
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn without_sync_a_step_reduces_each_unit_once_and_trains_alike() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let train = |accumulation| {
            let mut trainer =
                boosted(mesh, Booster::new(PARAMS).accumulation(accumulation), Rows::default())?;
            run(&mut trainer, 2)?;
            anyhow::Ok((trainer.model().stats().reductions, trainer.model().full_tensor(NAMES[0])?))
        };
        let (usual, unsynced) = (train(Accumulation::IntoShards)?, train(Accumulation::NoSync)?);
        // Two steps of two micro-batches, on two units.
        assert_eq!((usual.0, unsynced.0), (8, 4));
        assert_close(&unsynced.1, &usual.1, 1e-6, "a weight");
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_average_follows_the_steps_that_were_applied() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let booster = Booster::new(PARAMS).ema(0.75).skip_non_finite(1);
        let mut trainer = boosted(mesh, booster, Rows { poisoned: &[4] })?;
        let weight = |trainer: &Trainer<_, _>| trainer.model().full_tensor(NAMES[0]);
        let mut want = weight(&trainer)?;
        for _ in 0..3 {
            if trainer.step()?.outcome == Outcome::Applied {
                want = ((want * 0.75)? + (weight(&trainer)? * 0.25)?)?;
            }
        }
        let trained = weights(trainer.model());
        assert_close(&trainer.with_average(weight)?, &want, 1e-6, "the average");
        assert_eq!(weights(trainer.model()), trained);
        Ok(())
    })?;
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn offloaded_from_gpus_it_scales_averages_and_resumes_as_on_the_cpu() -> Result<()> {
    use candle_fsdp::checkpoint::Checkpoints;
    use candle_fsdp::{CpuOffload, Policy};

    let train = |mesh: &Mesh, steps: &[usize]| {
        let (world, folder) = (mesh.all(), tempfile::tempdir()?);
        let path = world.share(|| anyhow::Ok(folder.path().to_owned()))?;
        let mut averages = Vec::new();
        for steps in steps {
            let offload = Policy::new().cpu_offload(CpuOffload::new());
            let config = ShardConfig::new()
                .policy_for("1", offload)
                .mixed_precision(MixedPrecision::new(DType::F32).reduce_dtype(DType::F16));
            let booster =
                Booster::new(PARAMS).loss_scaler(LossScaler::starting_at(2f64.powi(20))?).ema(0.5);
            let mut trainer = booster.boost(
                seeded(mesh, config, linears(2))?,
                loader(mesh, Rows::default())?,
                squares,
            )?;
            let mut checkpoints = Checkpoints::open(&path, world)?;
            checkpoints.resume(&mut [("trainer", &mut trainer)])?;
            let outcomes = run(&mut trainer, *steps)?;
            assert_eq!(outcomes[0].outcome == Outcome::Overflow, outcomes[0].number == 1);
            trainer.check_weights()?;
            checkpoints.save(trainer.steps(), &[("trainer", &trainer)])?;
            averages = trainer.with_average(|averaged| {
                let on_cpu = |name| {
                    Ok(averaged.model().full_tensor(name)?.to_device(&candle_core::Device::Cpu)?)
                };
                NAMES.into_iter().map(on_cpu).collect()
            })?;
        }
        anyhow::Ok(averages)
    };
    let want = on_mesh(2, 2, |mesh| train(mesh, &[14]))?.remove(0);
    let got = on_gpus(2, 2, |mesh| train(mesh, &[12, 2]))?.remove(0);
    want.iter().zip(got).for_each(|(want, got)| assert_close(&got, want, 1e-4, "an average"));
    Ok(())
}

#[test]
fn what_cannot_be_trained_is_refused() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let model = |config| seeded(mesh, config, linears(2));
        let alone = loader(&Mesh::sharded(&World::single()?)?, Rows::default())?;
        assert_fails(
            Booster::new(PARAMS).boost(model(ShardConfig::new())?, alone, squares),
            &["made for rank 0 of 1", "of 2"],
        );
        let frozen = model(ShardConfig::new().freeze("*"))?;
        assert_fails(
            Booster::new(PARAMS).boost(frozen, loader(mesh, Rows::default())?, squares),
            &["no weight to train"],
        );
        assert_fails(
            boosted(mesh, Booster::new(PARAMS).max_grad_norm(0.), Rows::default()),
            &["must be positive"],
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_build_says_what_it_has() {
    let has = Capabilities::of_this_build();
    assert_eq!(has.hardware.contains(&Hardware::Cuda), cfg!(feature = "cuda"));
    assert_eq!(has.backends.contains(&Backend::Mpi), cfg!(feature = "mpi"));
    assert_says(&succeeds(program("finetune").arg("--version")), &["F16", "Cpu", "SharedMemory"]);
}

#[test]
fn metrics_add_up_over_micro_batches_and_ranks_and_evaluation_has_no_dropout() -> Result<()> {
    let mean_of = |samples: std::ops::Range<usize>| {
        let all = Vec::from_iter(samples.flat_map(|sample| values(&rows_of(sample))));
        all.iter().sum::<f64>() / all.len() as f64
    };
    // Of four ranks one has no sample, and so reports no metric.
    for ranks in [1, 4] {
        on_mesh(ranks, ranks, |mesh| {
            let model = seeded(mesh, ShardConfig::new(), linears(2))?;
            let mut trainer =
                Booster::new(PARAMS).boost(model, loader(mesh, Rows::default())?, |model, x| {
                    let dropped = candle_fsdp::nn::Dropout::new(0.5).forward(&x, true)?.eq(0.)?;
                    let (loss, count) = (Loss::from(squares(model, x.clone())?), x.elem_count());
                    Ok(loss.metric("input", &x, count).metric("dropped", &dropped, count))
                })?;
            for samples in [0..3, 3..6] {
                trainer.step()?;
                let metrics = trainer.metrics()?;
                assert!(
                    (metrics["input"] - mean_of(samples)).abs() < 1e-12 && metrics["dropped"] > 0.2
                );
            }
            trainer.evaluate(&mut loader(mesh, Rows::default())?)?;
            let metrics = trainer.metrics()?;
            assert!(
                (metrics["input"] - mean_of(0..SAMPLES)).abs() < 1e-12 && metrics["dropped"] == 0.
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_checkpointed_unit_is_recomputed_in_the_mode_of_its_call() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let model =
            seeded(mesh, ShardConfig::new().activation_checkpointing_when(|_| true), linears(2))?;
        let evaluating = candle_fsdp::eval_mode();
        let y = model.run(|chain| {
            let dropped = |layer: &Linear, x: Tensor| {
                candle_fsdp::nn::Dropout::new(0.5).forward(&x.apply(layer)?, true)
            };
            chain.0[0].call_replayable(rows_of(2), dropped)?.apply(&chain.0[1])
        })?;
        drop(evaluating);
        // A second run with dropout would give other outputs, which is an error.
        model.accumulate(&y.sqr()?.sum_all()?)?;
        Ok(())
    })
    .map(drop)
}
