//! Mistakes that would otherwise hang, or train wrongly in silence.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::{Mesh, ShardConfig, Sharded, ShardedVarBuilder, nn};
use candle_nn::{Linear, VarBuilder};

use crate::support::*;

type Outcome = candle_core::Result<Tensor>;
type Middle = fn(&Tensor, &Tensor) -> Outcome;

/// `x + after(middle(before(x)))`: the residual path keeps the loss connected, whatever the middle cuts.
struct Block {
    before: Linear,
    gain: Tensor,
    after: Linear,
    middle: Middle,
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Outcome {
        x + (self.middle)(&x.apply(&self.before)?, &self.gain)?.apply(&self.after)?
    }
}

fn first_backward(config: ShardConfig, middle: Middle) -> Result<Vec<()>> {
    let block = |vb: VarBuilder| {
        let (before, after) =
            (candle_nn::linear(4, 4, vb.pp("before"))?, candle_nn::linear(4, 4, vb.pp("after"))?);
        Ok(Block {
            before,
            gain: vb.get_with_hints(4, "gain", candle_nn::init::ONE)?,
            after,
            middle,
        })
    };
    on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, config.clone(), |vb| Chain::new(2, vb, block))?;
        model.forward(&noise((1, 1, 3, 4), 0))?.sum_all()?.backward()?;
        Ok(())
    })
}

#[test]
fn each_of_candles_fused_ops_fails_the_first_backward_and_its_replacement_does_not() -> Result<()> {
    macro_rules! both {
        ($module:ident :: $op:ident, |$x:ident, $gain:ident| ($($argument:expr),*)) => {
            [|$x: &Tensor, $gain: &Tensor| candle_nn::$module::$op($($argument),*)?.broadcast_mul($gain), |$x: &Tensor, $gain: &Tensor| nn::$module::$op($($argument),*)?.broadcast_mul($gain)]
        };
    }
    let pairs: [[Middle; 2]; 5] = [
        both!(ops::rms_norm, |x, gain| (x, gain, 1e-5)),
        both!(ops::layer_norm, |x, gain| (x, gain, gain, 1e-5)),
        both!(ops::softmax_last_dim, |x, gain| (x)),
        both!(rotary_emb::rope, |x, gain| (x, &noise((3, 2), 0), &noise((3, 2), 1))),
        both!(rotary_emb::rope_i, |x, gain| (x, &noise((3, 2), 0), &noise((3, 2), 1))),
    ];
    for [stock, ours] in pairs {
        assert_fails(
            first_backward(ShardConfig::new(), stock),
            &["`0.before.weight`", "`1.before.bias`", "candle_fsdp::nn", "possibly_unused"],
        );
        first_backward(ShardConfig::new().possibly_unused("*.before.*"), stock)?;
        first_backward(ShardConfig::new(), ours)?;
    }
    Ok(())
}

#[test]
fn an_input_that_reaches_no_output_is_named_even_if_every_weight_gets_a_gradient() -> Result<()> {
    let train = |config: ShardConfig| {
        on_mesh(2, 2, |mesh| {
            let model = seeded(mesh, config.clone(), linears(2))?;
            let output = model.run(|chain| {
                let hidden = chain.0[0].forward(&noise((2, 4), 0))?;
                &hidden
                    + chain.0[1].call(hidden.clone(), |linear, x| {
                        candle_nn::ops::softmax_last_dim(&x)?.apply(linear)
                    })?
            })?;
            output.sum_all()?.backward()?;
            Ok(())
        })
    };
    assert_fails(train(ShardConfig::new()), &["no gradient reached input 0 of unit `1`"]);
    train(ShardConfig::new().possibly_unused("1")).map(drop)
}

#[test]
fn a_cut_after_the_last_unit_is_noticed_wherever_it_is() {
    use candle_nn::ops::softmax_last_dim as cut;
    let train = |config: ShardConfig,
                 step: fn(&Sharded<Chain<Linear>>, &Tensor) -> Result<GradStore>| {
        on_mesh(2, 2, |mesh| step(&seeded(mesh, config.clone(), linears(3))?, &noise((2, 4), 0)))
    };
    let in_the_root = train(ShardConfig::new(), |model, x| {
        Ok(model.run(|chain| cut(&chain.forward(x)?))?.sum_all()?.backward()?)
    });
    assert_fails(in_the_root, &["no gradient reached `0.weight`"]);
    let outside = train(ShardConfig::new(), |model, x| {
        Ok(model.accumulate(&cut(&model.forward(x)?)?.sum_all()?)?)
    });
    assert_fails(outside, &["no gradient reached the model", "candle_fsdp::nn"]);
    let behind_a_frozen_unit = train(ShardConfig::new().freeze("1.*"), |model, x| {
        let forward = |chain: &Chain<Linear>| {
            cut(&x.apply(&chain.0[0])?.tanh()?.apply(&chain.0[1])?)?.apply(&chain.0[2])
        };
        Ok(model.run(forward)?.sum_all()?.backward()?)
    });
    assert_fails(behind_a_frozen_unit, &["input 0 of unit `1`"]);
}

#[test]
fn a_unit_that_every_rank_skips_is_not_taken_for_a_cut() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        assert_eq!(model.skip()?.backward()?.get(&model.vars()[0]).map(values), None);
        let output = model
            .run(|chain| chain.0[0].skip().and_then(|_| chain.0[1].forward(&noise((2, 4), 0))))?;
        let gradients = output.sum_all()?.backward()?;
        assert_eq!(
            model.vars().iter().map(|shard| gradients.get(shard).is_some()).collect::<Vec<_>>(),
            [false, false, true, true]
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_rank_that_leaves_out_a_unit_without_saying_so_is_an_error() {
    let result = on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        Ok(model.run(|chain| {
            chain.0[mesh.all().rank()..].iter().try_fold(noise((2, 4), 0), |x, unit| x.apply(unit))
        })?)
    });
    assert_fails(
        result,
        &["rank 0 is at the call of unit `0`", "rank 1 is at the call of unit `1`", "skip"],
    );
}

#[test]
fn a_rank_that_scales_its_loss_by_zero_is_an_error_not_a_hang() {
    let result = on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        (model.forward(&noise((2, 4), 0))?.sum_all()? * mesh.all().rank() as f64)?.backward()?;
        Ok(mesh.all().barrier()?)
    });
    assert_fails(result, &["ranks disagree", "a barrier", "all-gather of unit `1`"]);
}

#[test]
fn ranks_that_build_different_models_are_an_error() {
    let result = on_mesh(2, 2, |mesh| {
        seeded(mesh, ShardConfig::new(), |vb| vb.get((3 + mesh.all().rank(), 2), "w").map(Whole))
            .map(drop)
    });
    assert_fails(result, &["ranks disagree", "`w` [3, 2]", "`w` [4, 2]"]);
    let result = on_mesh(2, 2, |mesh| {
        ShardedVarBuilder::from_seed(mesh.all().rank() as u64, mesh, ShardConfig::new())
            .build(linears(1))?;
        Ok(())
    });
    assert_fails(result, &["ranks disagree", "seed 0", "seed 1"]);
}

#[test]
fn a_captured_tensor_that_needs_a_gradient_is_an_error() {
    let result = on_mesh(1, 1, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        Ok(model.run(|chain| {
            let hidden = chain.0[0].forward(&noise((2, 4), 0))?;
            chain.0[1].call((), |linear, ()| hidden.apply(linear))
        })?)
    });
    assert_fails(result, &["unit `1`", "pass the tensor as an input"]);

    let frozen = on_mesh(1, 1, |mesh| {
        let (model, prompt) = (
            seeded(mesh, ShardConfig::new().freeze("*"), linears(1))?,
            Var::from_tensor(&noise((2, 4), 0))?,
        );
        Ok(model.run(|chain| chain.forward(&prompt))?)
    });
    assert_fails(frozen, &["unit `root`", "pass the tensor as an input"]);
}

#[test]
fn a_second_backward_and_one_after_a_failed_one_are_errors() -> Result<()> {
    on_mesh(1, 1, |mesh| {
        let (model, x) = (seeded(mesh, ShardConfig::new(), linears(1))?, noise((2, 4), 0));
        let loss = model.forward(&x)?.sum_all()?;
        loss.backward()?;
        assert_fails(loss.backward(), &["backward has already run"]);

        // candle has no backward for this op, and comes to it between the two calls.
        let twice = model.forward(
            &model
                .forward(&x)?
                .reshape((1, 1, 2, 4))?
                .avg_pool2d_with_stride((1, 1), (2, 1))?
                .flatten_to(2)?,
        )?;
        assert!(twice.sum_all()?.backward().is_err());
        assert_fails(model.take_gradients(), &["earlier backward pass failed"]);
        assert_fails(model.forward(&x), &["earlier backward pass failed"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_checkpointed_unit_that_draws_random_numbers_is_an_error() -> Result<()> {
    let dropout = |x: &Tensor, gain: &Tensor| x.broadcast_mul(gain)? + x.rand_like(0., 1.)?;
    first_backward(ShardConfig::new(), dropout)?;
    assert_fails(
        first_backward(ShardConfig::new().activation_checkpointing(true), dropout),
        &["checkpointed unit `1`", "random"],
    );
    Ok(())
}

fn build_error<M: candle_fsdp::FullyShard>(
    config: ShardConfig,
    construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
) -> Result<()> {
    seeded(&Mesh::sharded(&candle_fsdp::World::single()?)?, config, construct).map(drop)
}

#[test]
fn a_constructor_that_computes_with_a_weight_is_told_the_cure() -> Result<()> {
    let uses: [fn(Tensor) -> Outcome; 4] = [
        |w| Tensor::cat(&[&w, &w], 0),
        |w| w.t()?.contiguous(),
        |w| w.to_dtype(DType::BF16),
        |w| w + 1.,
    ];
    for compute in uses {
        let construct = |vb: VarBuilder| compute(vb.get((2, 3), "w")?).map(Whole);
        assert_fails(
            build_error(ShardConfig::new(), construct),
            &["only take views", "ShardConfig::buffer"],
        );
        build_error(ShardConfig::new().buffer("w"), construct)?;
    }
    Ok(())
}

#[test]
fn an_option_that_would_be_ignored_is_an_error() {
    assert_fails(
        build_error(ShardConfig::new().freeze("weight"), linears(1)),
        &["`weight`", "freeze", "matches nothing"],
    );
    assert_fails(
        build_error(ShardConfig::new().activation_checkpointing(true), linears(1)),
        &["Sharder::checkpoint"],
    );
    assert_fails(
        build_error(ShardConfig::new(), |vb| Ok(Whole((vb.get(2, "w")?, vb.get(3, "w")?)))),
        &["`w`", "[2]", "[3]"],
    );
    let foreign = |_: VarBuilder| {
        let elsewhere =
            std::thread::spawn(|| linears(1)(VarBuilder::zeros(DType::F32, &Device::Cpu)));
        elsewhere.join().unwrap()
    };
    assert_fails(build_error(ShardConfig::new(), foreign), &["unit `0` was not built from"]);
}

#[test]
fn a_variable_from_outside_the_model_gets_its_gradient() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let (model, x) =
            (seeded(mesh, ShardConfig::new(), linears(1))?, Var::from_tensor(&noise((1, 4), 0))?);
        let others = model.accumulate(&model.forward(&x)?.sum_all()?)?;
        assert!(others.get(&x).is_some() && others.get(&model.vars()[0]).is_none());
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_frozen_unit_that_uses_anothers_trainable_weight_is_an_error() {
    let result = on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new().freeze("1.*"), linears(2))?;
        let [outer, frozen] = &model.module().0[..] else { unreachable!() };
        Ok(outer.call((), |trained, ()| {
            frozen.call(noise((2, 4), 0), |own, x| x.apply(own)?.apply(trained))
        })?)
    });
    assert_fails(result, &["unit `1` is frozen", "Sharder::tie"]);
}
