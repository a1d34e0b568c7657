use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{Device, Module, Tensor, Var};
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::optim::{AdamW, LossScaler, ParamGroup, Schedule, clip_grad_norm, grad_norm};
use candle_fsdp::{Mesh, Placement, ShardConfig, Sharded};
use candle_nn::{Optimizer, ParamsAdamW};

use crate::support::*;

const NAMES: [&str; 4] = ["0.weight", "0.bias", "1.weight", "1.bias"];

#[test]
fn our_adamw_equals_candles_on_shards_with_clipping() -> Result<()> {
    let params = ParamsAdamW { lr: 0.01, beta1: 0.8, beta2: 0.95, eps: 1e-6, weight_decay: 0.3 };
    on_mesh(6, 3, |mesh| {
        let [ours, theirs] =
            [(); 2].map(|()| seeded(mesh, ShardConfig::new(), linears(2)).unwrap());
        let (mut fused, mut stock) = (
            AdamW::new(ours.vars(), params.clone())?,
            candle_nn::AdamW::new(theirs.vars(), params.clone())?,
        );
        for step in 0..5 {
            let x = noise((3, 4), (10 * step + mesh.all().rank()) as u64);
            let norm =
                fused.step_clipped(&ours.forward(&x)?.sqr()?.sum_all()?.backward()?, mesh, 0.5)?;

            let mut gradients = theirs.forward(&x)?.sqr()?.sum_all()?.backward()?;
            let wholes = NAMES
                .iter()
                .map(|name| Ok(values(&whole_gradient(&theirs, &gradients, name)?.unwrap())))
                .collect::<Result<Vec<_>>>()?;
            let want = wholes.concat().iter().map(|value| value * value).sum::<f64>().sqrt();
            assert!(want > 1. && (norm / want - 1.).abs() < 1e-5, "a norm of {norm}, not {want}");
            clip_grad_norm(&mut gradients, &theirs.vars(), mesh, 0.5)?;
            assert!((grad_norm(&gradients, &theirs.vars(), mesh)? - 0.5).abs() < 1e-5);
            stock.step(&gradients)?;
        }
        for name in NAMES {
            assert_close(&ours.full_tensor(name)?, &theirs.full_tensor(name)?, 1e-6, name);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_nan_in_one_shard_stops_every_rank_and_changes_no_weight() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        let (var, mut gradients) = (Var::from_tensor(&noise(4, 0))?, GradStore::default());
        gradients.insert(&var, (noise(4, 1) * if mesh.all().rank() == 1 { f64::NAN } else { 1. })?);
        assert_fails(
            AdamW::new(vec![var.clone()], ParamsAdamW::default())?
                .step_clipped(&gradients, mesh, 1.),
            &["norm is NaN"],
        );
        assert_eq!(values(&var), values(&noise(4, 0)));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_variable_without_a_gradient_is_not_stepped_and_keeps_its_own_count() -> Result<()> {
    let (var, mut gradients) = (Var::from_tensor(&noise(4, 0))?, GradStore::default());
    let other = Var::from_tensor(&noise(4, 1))?;
    let mut optimizer = AdamW::new(
        vec![var.clone(), other.clone()],
        ParamsAdamW { lr: 0.1, weight_decay: 0.5, ..Default::default() },
    )?;
    assert_fails(optimizer.step(&gradients), &["none of the optimizer's variables has a gradient"]);
    gradients.insert(&other, Tensor::ones_like(&other)?);
    optimizer.step(&gradients)?;
    gradients.insert(&var, Tensor::ones_like(&var)?);
    optimizer.step(&gradients)?;
    assert_close(&var, &noise(4, 0).affine(0.95, -0.1)?, 1e-6, "one first step");
    assert_fails(
        AdamW::new(vec![], ParamsAdamW { eps: 0., ..Default::default() }),
        &["positive eps"],
    );
    Ok(())
}

#[test]
fn schedules_equal_those_of_transformers() {
    for case in read_lines(&fixture("recipes/schedules.jsonl")) {
        let [steps, warm_up] = ["steps", "warm_up"].map(|key| case[key].as_u64().unwrap());
        let decay = match case["name"].as_str().unwrap() {
            "linear" => Schedule::linear(steps),
            "cosine" => Schedule::cosine(steps),
            _ => Schedule::constant(),
        };
        let mut schedule = decay.warm_up(warm_up);
        for want in case["factors"].as_array().unwrap() {
            assert!(
                (schedule.factor() - want.as_f64().unwrap()).abs() < 1e-15,
                "{schedule:?} in {case}"
            );
            schedule.advance();
        }
    }
}

#[test]
fn the_loss_scaler_follows_pytorchs_on_every_rank_though_only_one_overflows() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        // Rank 0 holds the recorded weight, and the others' gradients are zero unless they overflow.
        let rank = mesh.all().rank();
        let weight = Var::new(&[if rank == 0 { 2f32 } else { 0. }], &Device::Cpu)?;
        let params = ParamsAdamW { lr: 0.1, eps: 0.5, weight_decay: 0.1, ..Default::default() };
        let mut optimizer = AdamW::new(vec![weight.clone()], params)?;
        let mut scaler = LossScaler::default().growth_interval(3);
        for want in read_lines(&fixture("recipes/loss-scaler.jsonl")) {
            let overflows = want["overflows"] == true;
            let loss = (weight.sqr()?.sum_all()?
                * if overflows && rank == 2 { f64::INFINITY } else { 1. })?;
            let norm = scaler.step(&mut optimizer, &scaler.scale(&loss)?.backward()?, mesh, 3.)?;
            assert_eq!(
                (norm.is_finite(), Some(scaler.factor())),
                (!overflows, want["scale"].as_f64())
            );
            let want = if rank == 0 { want["weight"].as_f64().unwrap() } else { 0. };
            assert!((values(&weight)[0] - want).abs() < 2e-6);
        }
        Ok(())
    })?;
    assert_fails(LossScaler::starting_at(0.), &["loss scale"]);
    Ok(())
}

#[test]
fn a_parameter_group_needs_a_weight_and_usable_settings() -> Result<()> {
    on_mesh(1, 1, |mesh| {
        let model = seeded(mesh, ShardConfig::new().freeze("1.*"), linears(2))?;
        let with = |groups: &[ParamGroup]| {
            AdamW::with_groups(model.vars(), Default::default(), groups.into())
        };
        assert_fails(with(&[ParamGroup::new("1.*")]), &["`1.*` matches no trainable weight"]);
        assert_fails(
            with(&[ParamGroup::new("*"), ParamGroup::new("*.bias")]),
            &["`*.bias`", "earlier group"],
        );
        assert_fails(with(&[ParamGroup::new("*").lr(-1.)]), &["at least 0"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_optimizer_brings_its_moments_and_groups_to_another_mesh_and_placement() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let step = |model: &Sharded<Chain<candle_nn::Linear>>, optimizer: &mut AdamW| {
        optimizer.backward_step(&model.forward(&noise((3, 4), 0))?.sqr()?.sum_all()?)?;
        model.full_tensor("0.bias").and_then(|bias| Ok((bias, model.full_tensor("1.weight")?)))
    };
    let open = |mesh: &Mesh| Checkpoints::open(folder.path(), mesh.all());
    let want = on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        let params = ParamsAdamW { lr: 0.05, ..Default::default() };
        let mut optimizer =
            AdamW::with_groups(model.vars(), params, vec![ParamGroup::new("*.bias").lr(0.3)])?;
        step(&model, &mut optimizer)?;
        open(mesh)?.save(1, &[("model", &model), ("optimizer", &optimizer)])?;
        Ok(step(&model, &mut optimizer)?)
    })?;
    on_mesh(3, 3, |mesh| {
        let config =
            ShardConfig::new().placement(|_, shape| Placement::Dimension(shape.rank() - 1));
        let mut model = seeded(mesh, config, linears(2))?;
        let mut optimizer = AdamW::new(model.vars(), ParamsAdamW::default())?;
        open(mesh)?.resume(&mut [("model", &mut model), ("optimizer", &mut optimizer)])?;
        let (bias, weight) = step(&model, &mut optimizer)?;
        assert_close(&bias, &want[0].0, 1e-6, "a bias");
        assert_close(&weight, &want[0].1, 1e-6, "a weight");
        Ok(())
    })?;
    Ok(())
}
