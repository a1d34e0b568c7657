//! Several networks on one mesh, and moving averages.

use anyhow::{Result, bail};
use candle_core::{Module, Tensor, Var};
use candle_fsdp::optim::Ema;
use candle_fsdp::{
    Collective, Mesh, Placement, Policy, ShardConfig, Sharded, Strategy, frozen, no_grad, no_sync,
};
use candle_nn::{Linear, Optimizer, SGD};

use crate::support::*;

type Network = Sharded<Chain<Linear>>;

fn named(mesh: &Mesh, name: &str, config: ShardConfig) -> Result<Network> {
    seeded(mesh, config.named(name), linears(2))
}

fn step(network: &Network) -> Result<()> {
    Ok(SGD::new(network.vars(), 0.1)?
        .backward_step(&network.forward(&noise((2, 4), 0))?.sqr()?.mean_all()?)?)
}

#[test]
fn a_critic_that_is_frozen_for_a_call_passes_the_gradient_on_and_gets_none() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        let (student, x) =
            (named(mesh, "student", ShardConfig::new())?, noise((2, 4), mesh.all().rank() as u64));
        let config = ShardConfig::new()
            .named("critic")
            .activation_checkpointing_when(|unit| unit.name == "1");
        let critic =
            seeded(mesh, config, |vb| Chain::new(2, vb, |vb| candle_fsdp::nn::linear(4, 4, vb)))?;
        let loss = || match mesh.all().rank() {
            2 => student.skip()? + critic.skip()?,
            _ => critic.forward(&student.forward(&x)?)?.sqr()?.sum_all(),
        };
        let both = loss()?.backward()?;
        let reductions = critic.stats().reductions;

        let guard = frozen(&[&critic]);
        let through = loss()?;
        drop(guard);
        let only = through.backward()?;
        assert!(
            student
                .vars()
                .iter()
                .all(|shard| values(only.get(shard).unwrap()) == values(both.get(shard).unwrap()))
        );
        assert!(critic.vars().iter().all(|shard| only.get(shard).is_none()));
        assert_eq!((critic.stats().reductions, critic.stats().gradient_bytes), (reductions, 0));

        let again = loss()?.backward()?;
        assert!(
            critic
                .vars()
                .iter()
                .all(|shard| values(again.get(shard).unwrap()) == values(both.get(shard).unwrap()))
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn no_sync_covers_several_networks_and_ends_on_an_early_return() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let [first, second] =
            ["first", "second"].map(|name| named(mesh, name, ShardConfig::new()).unwrap());
        let teacher = named(mesh, "teacher", ShardConfig::new().freeze("*"))?;
        let backward = || {
            noise((2, 4), 0).apply(&first)?.apply(&teacher)?.apply(&second)?.sum_all()?.backward()
        };
        let reductions = || [&first, &second, &teacher].map(|network| network.stats().reductions);
        let interrupted = || -> Result<()> {
            let _guard = no_sync(&[&first, &teacher, &second]);
            assert!(backward()?.get(&first.vars()[0]).is_none());
            bail!("the loader broke")
        };
        assert_fails(interrupted(), &["the loader broke"]);
        assert_eq!((reductions(), teacher.stats().gradient_bytes), ([0; 3], 0));
        let (twice, once) = (backward()?, backward()?);
        assert_eq!(reductions(), [4, 4, 0]);
        for shard in [first.vars(), second.vars()].concat() {
            assert_eq!(
                values(twice.get(&shard).unwrap()),
                values(&(once.get(&shard).unwrap() * 2.)?)
            );
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_frozen_network_can_run_inside_anothers_unit_and_a_trainable_one_is_refused_by_name()
-> Result<()> {
    let train = |config: ShardConfig| {
        on_mesh(2, 2, |mesh| {
            let (outer, inner) =
                (named(mesh, "outer", ShardConfig::new())?, named(mesh, "inner", config.clone())?);
            let x = noise((2, 4), 0);
            let nested =
                outer.run(|chain| chain.forward(&x)?.apply(&inner))?.sum_all()?.backward()?;
            let beside = outer.forward(&x)?.apply(&inner)?.sum_all()?.backward()?;
            assert!(
                outer.vars().iter().all(|shard| values(nested.get(shard).unwrap())
                    == values(beside.get(shard).unwrap()))
            );
            Ok(())
        })
    };
    assert_fails(train(ShardConfig::new()), &["unit `root`", "nor a weight of this model"]);
    train(ShardConfig::new().freeze("*")).map(drop)
}

#[test]
fn a_network_named_ema_is_unsharded_unless_asked_and_follows_another() -> Result<()> {
    on_mesh(4, 2, |mesh| {
        let kept = || ShardConfig::new().freeze("*").gathered_budget(usize::MAX);
        let sharded = || kept().policy(Policy::new().strategy(Strategy::Full));
        for (config, bytes, communicates) in [
            (kept(), 160, true),
            (sharded(), 80, false),
            (sharded().placement(|_, shape| Placement::Dimension(shape.rank() - 1)), 80, true),
        ] {
            let (student, average) =
                (named(mesh, "student", ShardConfig::new())?, named(mesh, "ema_0.75", config)?);
            let (mut want, x) = (student.full_tensor("0.weight")?, noise((1, 4), 5));
            let before = average.forward(&x)?;
            for _ in 0..3 {
                step(&student)?;
                let traffic = mesh.all().total_traffic()?;
                average.follow(&student, 0.75)?;
                assert_eq!((mesh.all().total_traffic()? - traffic).total().calls > 0, communicates);
                want = ((want * 0.75)? + (student.full_tensor("0.weight")? * 0.25)?)?;
            }
            assert_eq!(average.stats().shard_bytes, bytes);
            assert_close(&average.full_tensor("0.weight")?, &want, 1e-6, "the average");
            assert_ne!(
                values(&average.forward(&x)?),
                values(&before),
                "evaluation used stale weights"
            );
            average.follow(&student, 0.)?;
            assert_eq!(values(&average.forward(&x)?), values(&student.forward(&x)?));
        }
        let student = named(mesh, "student", ShardConfig::new())?;
        let other = seeded(mesh, ShardConfig::new().named("ema"), linears(1))?;
        assert_fails(other.follow(&student, 0.5), &["`ema` cannot follow `student`", "`1.weight`"]);
        assert_fails(student.follow(&other, 1.5), &["from 0 to 1"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_sharded_average_updates_in_silence_and_stands_in_for_the_weights() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        let model = named(mesh, "model", ShardConfig::new())?;
        let (mut ema, want) =
            (Ema::new(&model, 0.9)?, Var::from_tensor(&model.full_tensor("1.bias")?)?);
        for _ in 0..3 {
            step(&model)?;
            let traffic = mesh.all().total_traffic()?;
            ema.update()?;
            assert_eq!((mesh.all().total_traffic()? - traffic).of(Collective::AllGather).calls, 0);
            want.set(&((want.detach() * 0.9)? + (model.full_tensor("1.bias")? * 0.1)?)?)?;
        }
        let _evaluating = no_grad();
        model.unshard_all()?;
        let output = || anyhow::Ok(values(&model.forward(&Tensor::ones_like(&noise((1, 4), 0))?)?));
        let live = output()?;
        let failed = ema.with_average(|| -> Result<()> {
            assert_close(&model.full_tensor("1.bias")?, &want, 1e-6, "the average");
            model.unshard_all()?;
            assert_ne!(output()?, live);
            bail!("the export failed")
        });
        assert_fails(failed, &["the export failed"]);
        assert_eq!(output()?, live);
        Ok(())
    })?;
    Ok(())
}
