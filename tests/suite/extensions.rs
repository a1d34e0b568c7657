//! What users add from outside the crate: fused ops, optimizers, and their view of a shard.

use std::path::Path;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::checkpoint::{Checkpoints, Loader, Saver, State};
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use candle_fsdp::nn::{self, Function};
use candle_fsdp::optim::{LossScaler, OptimizerConfig, ParamGroup, Schedule, ShardedOptimizer};
use candle_fsdp::train::{Booster, Outcome, Trainer};
use candle_fsdp::{Mesh, Placement, ShardConfig, WeightRecord, no_grad};
use candle_nn::{Init, Linear, VarBuilder};

use crate::support::*;

type Gradients = Vec<Option<Tensor>>;

/// `x · weightᵀ · gate + bias`: more inputs than candle's custom ops take.
struct GatedLinear;

fn gated_linear(inputs: &[Tensor]) -> candle_core::Result<Tensor> {
    let [x, weight, gate, bias] = inputs else { candle_core::bail!("expected four inputs") };
    x.matmul(&weight.t()?)?.broadcast_mul(gate)?.broadcast_add(bias)
}

impl Function for GatedLinear {
    fn forward(&self, inputs: &[Tensor]) -> candle_core::Result<(Tensor, Vec<Tensor>)> {
        Ok((gated_linear(inputs)?, inputs[..3].to_vec()))
    }

    fn backward(
        &self,
        saved: &[Tensor],
        dy: &Tensor,
        needs_grad: &[bool],
    ) -> candle_core::Result<Gradients> {
        let (x, weight, d_product) = (&saved[0], &saved[1], dy.broadcast_mul(&saved[2])?);
        let gradients = [
            d_product.matmul(weight)?,
            // Transposed last, so that this gradient is not contiguous.
            x.t()?.matmul(&d_product)?.t()?,
            (x.matmul(&weight.t()?)? * dy)?.sum(0)?,
            dy.sum(0)?,
        ];
        Ok(gradients.into_iter().zip(needs_grad).map(|(of, needed)| needed.then_some(of)).collect())
    }
}

struct Block {
    weights: [Tensor; 3],
    is_fused: bool,
}

impl Block {
    fn new(is_fused: bool, vb: VarBuilder) -> candle_core::Result<Self> {
        let init = Init::Randn { mean: 0., stdev: 0.5 };
        let weight = vb.get_with_hints((5, 5), "weight", init)?;
        let (gate, bias) =
            (vb.get_with_hints(5, "gate", init)?, vb.get_with_hints(5, "bias", init)?);
        Ok(Self { weights: [weight, gate, bias], is_fused })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        // The GELU's output is recomputed in backward, not kept.
        let (x, [weight, gate, bias]) = (nn::ops::gelu(x)?, &self.weights);
        match self.is_fused {
            true => GatedLinear.apply(&[&x, weight, gate, bias]),
            false => gated_linear(&[x, weight.clone(), gate.clone(), bias.clone()]),
        }
    }
}

fn check_function_in_units(mesh: &Mesh) -> Result<()> {
    let x = mesh.all().upload(&noise((3, 5), mesh.all().rank() as u64))?;
    for config in [
        ShardConfig::new(),
        ShardConfig::new().activation_checkpointing(true),
        ShardConfig::new().freeze("1.weight"),
    ] {
        let results = |is_fused| {
            let blocks = |vb: VarBuilder| Chain::new(3, vb, |vb| Block::new(is_fused, vb));
            let model = seeded(mesh, config.clone(), blocks)?;
            let y = model.forward(&x)?;
            assert_eq!(model.stats().gathered_bytes, 0);
            let (gradients, mut results) = (y.sqr()?.sum_all()?.backward()?, vec![y.detach()]);
            for record in model.records() {
                results.extend(model.full_gradient(&gradients, &record.name)?);
            }
            let _no_grad = no_grad();
            results.push(model.forward(&x)?);
            anyhow::Ok(results)
        };
        let (got, want) = (results(true)?, results(false)?);
        assert!(got.len() == want.len() && got.len() >= 10);
        for (got, want) in got.iter().zip(&want) {
            assert_close(got, want, 1e-5, "an output or a gradient");
        }
    }
    Ok(())
}

#[test]
fn a_function_matches_candles_ops_in_sharded_and_checkpointed_units() -> Result<()> {
    on_mesh(1, 1, check_function_in_units)?;
    on_mesh(3, 3, check_function_in_units).map(drop)
}

#[cfg(feature = "cuda")]
#[test]
fn a_function_matches_candles_ops_on_gpus() -> Result<()> {
    on_gpus(2, 2, check_function_in_units).map(drop)
}

/// Returns this output and these gradients, whatever its inputs are.
struct Fixed(Tensor, Gradients);

impl Function for Fixed {
    fn forward(&self, _: &[Tensor]) -> candle_core::Result<(Tensor, Vec<Tensor>)> {
        Ok((self.0.clone(), Vec::new()))
    }

    fn backward(&self, _: &[Tensor], _: &Tensor, _: &[bool]) -> candle_core::Result<Gradients> {
        Ok(self.1.clone())
    }
}

#[test]
fn a_function_may_share_its_tensors_and_records_nothing_under_no_grad() -> Result<()> {
    let (x, shared) = (Var::from_tensor(&noise(3, 0).to_dtype(DType::BF16)?)?, noise(3, 1));
    let ids = Tensor::new(&[1u32], &Device::Cpu)?;
    let gradients = vec![Some(shared.clone()), None, Some(shared.clone())];
    let apply = || Fixed(shared.clone(), gradients.clone()).apply(&[&x, &ids, &x]);
    let store = apply()?.sum_all()?.backward()?;
    assert_eq!(values(&shared), values(&noise(3, 1)));
    assert_close(store.get(&x).unwrap(), &(&shared * 2.)?, 1e-2, "the sum of two f32 gradients");
    let _no_grad = no_grad();
    assert!(!apply()?.track_op());
    Ok(())
}

#[test]
fn a_function_that_returns_the_wrong_tensors_is_an_error() -> Result<()> {
    let (x, good) = (Var::from_tensor(&noise((2, 3), 0))?, noise((2, 3), 1));
    let backward = |gradients| Fixed(good.clone(), gradients).apply(&[&x])?.sum_all()?.backward();
    backward(vec![Some(good.clone())])?;
    assert_fails(backward(vec![]), &["Fixed", "0 gradient(s) for 1 input(s)"]);
    assert_fails(backward(vec![Some(good.clone()); 2]), &["2 gradient(s)"]);
    assert_fails(backward(vec![None]), &["no gradient for input 0"]);
    assert_fails(backward(vec![Some(good.t()?)]), &["[3, 2]", "input 0", "[2, 3]"]);
    assert_fails(backward(vec![Some(good.to_dtype(DType::BF16)?)]), &["bf16", "f32"]);
    assert_fails(Fixed(good.to_dtype(DType::U8)?, vec![]).apply(&[&x]), &["not u8"]);
    assert_fails(Fixed(x.sqr()?, vec![]).apply(&[]), &["not among its inputs"]);
    Ok(())
}

#[test]
fn a_record_goes_from_a_shard_to_the_full_tensor_and_back() -> Result<()> {
    use Placement::{Dimension, Elements, Replicated};
    let check = |mesh: &Mesh, placement: Placement| {
        let config = ShardConfig::new().placement(move |_, _| placement);
        let model = seeded(mesh, config, |vb| candle_nn::linear_no_bias(7, 2, vb).map(Whole))?;
        let var = model.vars().remove(0);
        let (record, full) = (WeightRecord::of(&var)?, model.full_tensor("weight")?);
        assert_eq!((record.shape.dims(), record.shard_shape()), (&[2, 7][..], var.shape()));
        assert_eq!(values(&record.shard_of(&full)?), values(&var));

        let other = noise((2, 7), 0).to_dtype(DType::BF16)?;
        let (shard, mut by_region) = (record.shard_of(&other)?, vec![0.; var.elem_count()]);
        for (offset, elements) in record.region() {
            by_region[offset..][..elements.len()].copy_from_slice(&values(&other)[elements]);
        }
        assert_eq!(values(&shard), by_region);
        let gathered = record.gather(&shard)?;
        assert_eq!((gathered.dtype(), values(&gathered)), (DType::BF16, values(&other)));

        assert_fails(record.gather(&noise(99, 0)), &["`weight`", "[99]"]);
        assert_fails(record.shard_of(&other.t()?), &["`weight`", "[7, 2]"]);
        assert_fails(WeightRecord::of(&Var::from_tensor(&full)?), &["not a shard"]);
        Ok(())
    };
    for (ranks, shard_size) in [(1, 1), (3, 3), (4, 2)] {
        for placement in [Elements, Dimension(0), Dimension(1), Replicated] {
            on_mesh(ranks, shard_size, |mesh| check(mesh, placement))?;
        }
    }
    Ok(())
}

const RATE: f64 = 0.5;

/// Plain gradient descent on all but the first `skip` variables, which fails on the rank `fail_on`.
#[derive(Clone, Default)]
struct Sgd {
    skip: usize,
    fail_on: Option<usize>,
    vars: Vec<Var>,
    rate_factor: f64,
    steps: u64,
}

impl OptimizerConfig for Sgd {
    type Optimizer = Self;

    fn build(&self, vars: Vec<Var>) -> candle_fsdp::Result<Self> {
        Ok(Self { vars: vars[self.skip..].to_vec(), ..self.clone() })
    }
}

impl ShardedOptimizer for Sgd {
    fn vars(&self) -> &[Var] {
        &self.vars
    }

    fn step_scaled(&mut self, gradients: &GradStore, scale: f64) -> candle_fsdp::Result<()> {
        for var in &self.vars {
            let record = WeightRecord::of(var)?;
            if self.fail_on == Some(record.mesh.all().rank()) {
                return Err(candle_fsdp::Error::Invalid("the rule broke".into()));
            }
            let gradient = record.shard_of(&record.gather(gradients.get(var).unwrap())?)?;
            var.set(&(var.detach() - (gradient * (RATE * self.rate_factor * scale))?)?)?;
        }
        self.steps += 1;
        Ok(())
    }

    fn set_rate_factor(&mut self, factor: f64) {
        self.rate_factor = factor;
    }

    fn base_rate(&self) -> f64 {
        RATE
    }

    fn state_bytes(&self, _: &Var) -> usize {
        0
    }
}

impl State for Sgd {
    fn save(&self, to: &mut Saver) -> candle_fsdp::Result<()> {
        to.value("steps", &self.steps)
    }

    fn load(&mut self, from: &mut Loader) -> candle_fsdp::Result<()> {
        from.value("steps").map(|steps| self.steps = steps)
    }
}

/// Batches of three samples, of which the second batch has a NaN.
struct Rows;

impl Dataset for Rows {
    type MicroBatch = Tensor;

    fn samples(&self) -> usize {
        12
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Tensor> {
        noise((1, 4), draws[0].position) * if draws[0].position == 4 { f64::NAN } else { 1. }
    }
}

type SgdTrainer = Trainer<Chain<Linear>, Rows, Sgd>;

fn boosted(mesh: &Mesh, booster: Booster<Sgd>) -> Result<SgdTrainer> {
    let loader = DataLoader::new(Rows, Sampler::new(12, 3, LastBatch::Uneven)?, mesh.all())?;
    let model = seeded(mesh, ShardConfig::new(), linears(1))?;
    Ok(booster.boost(model, loader, |model, x| model.forward(&x)?.sqr()?.sum_all())?)
}

fn all_weights(trainer: &SgdTrainer) -> candle_fsdp::Result<Tensor> {
    let weight = trainer.model().full_tensor("0.weight")?.flatten_all()?;
    Ok(Tensor::cat(&[weight, trainer.model().full_tensor("0.bias")?], 0)?)
}

#[test]
fn a_users_optimizer_gets_all_that_the_booster_offers() -> Result<()> {
    const MAX_NORM: f64 = 0.01;
    let folder = tempfile::tempdir()?;
    on_mesh(3, 3, |mesh| {
        let booster = Booster::new(Sgd::default())
            .schedule(Schedule::linear(4))
            .max_grad_norm(MAX_NORM)
            .loss_scaler(LossScaler::starting_at(1024.)?)
            .skip_non_finite(1)
            .ema(0.5);
        let mut trainer = boosted(mesh, booster.clone())?;
        let mut average = all_weights(&trainer)?;
        for factor in [Some(1.), None, Some(0.75)] {
            let (before, step, after) =
                (all_weights(&trainer)?, trainer.step()?, all_weights(&trainer)?);
            let Some(factor) = factor else {
                assert_eq!((step.outcome, values(&after)), (Outcome::NotFinite, values(&before)));
                continue;
            };
            assert_eq!(step.lr, RATE * factor);
            // An unscaled and clipped gradient has exactly the largest norm.
            let moved = distance(&after, &before) / (step.lr * MAX_NORM);
            assert!((moved - 1.).abs() < 1e-3, "{moved}");
            average = ((average + after)? * 0.5)?;
        }
        assert_close(&trainer.with_average(all_weights)?, &average, 1e-6, "the average");

        Checkpoints::create(folder.path(), mesh.all())?.save(3, &[("trainer", &trainer)])?;
        let mut resumed = boosted(mesh, booster)?;
        Checkpoints::open(folder.path(), mesh.all())?.resume(&mut [("trainer", &mut resumed)])?;
        assert_eq!(resumed.optimizer().steps, 2);
        assert_eq!(resumed.step()?, trainer.step()?);
        Ok(())
    })
    .map(drop)
}

#[test]
fn what_a_users_optimizer_cannot_do_is_an_error() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let grouped = Booster::new(Sgd::default()).group(ParamGroup::new("*.bias").lr(0.));
        assert_fails(boosted(mesh, grouped), &["Sgd", "set_groups"]);
        let partial = Booster::new(Sgd { skip: 1, ..Sgd::default() });
        assert_fails(boosted(mesh, partial), &["Sgd", "leaves `0.bias` out"]);
        Ok(())
    })?;
    let failing = |mesh: &Mesh| {
        Ok(boosted(mesh, Booster::new(Sgd { fail_on: Some(1), ..Sgd::default() }))?.step()?)
    };
    assert_fails(on_mesh(2, 2, failing), &["the rule broke"]);
    Ok(())
}

/// Newton-Schulz amplifies any value that rounds to the neighbouring bf16. record_muon.py measures that:
/// PyTorch then differs from itself by up to 1.1e-2. The example differs by 5.5e-3. Losing the momentum
/// at a resume gives 0.11, and orthogonalising each shard alone gives 0.83.
const MUON_TOLERANCE: f64 = 2e-2;

/// The error of the worst weight in `file`, in L2 and as a share of how far PyTorch's training moved it.
fn error_from_pytorch(file: &Path) -> Result<f64> {
    let load = |path: &Path| candle_core::safetensors::load(path, &Device::Cpu);
    let (got, initial) = (load(file)?, load(&fixture("muon/initial.safetensors"))?);
    let errors = load(&fixture("muon/trained.safetensors"))?
        .into_iter()
        .map(|(name, want)| distance(&got[&name], &want) / distance(&want, &initial[&name]));
    Ok(errors.map(f64::abs).max_by(f64::total_cmp).unwrap())
}

#[test]
fn the_muon_example_matches_pytorch_on_any_ranks_and_after_a_resume() -> Result<()> {
    for runs in [&[(1, 8)][..], &[(3, 8)], &[(3, 4), (2, 8)], &[(1, 4), (3, 8)]] {
        let (folder, mut done) = (tempfile::tempdir()?, 0);
        for &(ranks, steps) in runs {
            let flags =
                format!("--nproc {ranks} --steps {steps} --checkpoints run --output weights");
            let printed = succeeds(program("muon").current_dir(&folder).args(flags.split(' ')));
            let first = printed.lines().find(|line| line.contains(": loss "));
            assert_says(first.unwrap(), &[&format!("step {}:", done + 1)]);
            done = steps;
        }
        let error = error_from_pytorch(&folder.path().join("weights"))?;
        assert!(error < MUON_TOLERANCE, "(ranks, steps) of {runs:?}: off by {error:e}");
    }
    Ok(())
}

#[test]
fn a_wrong_muon_is_far_outside_the_tolerance() -> Result<()> {
    for wrong in ["each-shard-alone", "momentum-lost"] {
        let error = error_from_pytorch(&fixture(&format!("muon/{wrong}.safetensors")))?;
        assert!(error > 4. * MUON_TOLERANCE, "{wrong}: off by only {error:e}");
    }
    Ok(())
}
