//! What sharding holds and moves, and the kinds of model that it takes.

use anyhow::Result;
use candle_core::{DType, Module, ModuleT, Tensor, Var};
use candle_fsdp::{FullyShard, MixedPrecision, ShardConfig, Sharder, Unit, no_grad};
use candle_fsdp_models::wan::{Wan, WanConfig};
use candle_nn::{Init, Linear, VarBuilder};

use crate::support::*;

#[test]
fn a_rank_holds_its_share_and_two_units_and_prefetches_from_the_second_step() -> Result<()> {
    const UNIT_BYTES: usize = 4 << 20;
    on_mesh(4, 4, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), |vb| {
            Chain::new(6, vb, |vb| candle_nn::linear_no_bias(1024, 1024, vb))
        })?;
        assert_eq!(model.stats().shard_bytes, 6 * UNIT_BYTES / 4);
        let step = || {
            model.forward(&noise((1, 1024), 0))?.sum_all()?.backward()?;
            let stats = model.stats();
            anyhow::Ok((
                stats.gathers,
                stats.prefetched_gathers,
                stats.reductions,
                stats.peak_gathered_bytes,
            ))
        };
        assert_eq!(step()?, (12, 0, 6, UNIT_BYTES));
        assert_eq!(step()?, (24, 10, 12, 2 * UNIT_BYTES));
        assert!(
            model.module().0[0].module().weight().sum_all().is_err(),
            "the weight was not freed"
        );

        let patient = seeded(mesh, ShardConfig::new().prefetch(false), linears(3))?;
        (0..2).try_for_each(|_| {
            patient.forward(&noise((1, 4), 0))?.sum_all()?.backward().map(drop)
        })?;
        assert_eq!((patient.stats().gathers, patient.stats().prefetched_gathers), (12, 0));
        Ok(())
    })?;
    Ok(())
}

fn wan_step(config: ShardConfig) -> Result<Vec<(usize, DType, Vec<f64>)>> {
    let wan: WanConfig = serde_json::from_value(read_json(&fixture("wan/model/config.json")))?;
    on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, config.clone(), |vb| Wan::new(&wan, vb))?;
        let (latents, text) =
            (noise((1, wan.in_channels(), 2, 4, 6), 0), noise((1, 3, wan.text_dim()), 1));
        let output = model.run(|model| model.forward(&latents, &noise(1, 2), &text))?;
        let gradients = output.sqr()?.sum_all()?.backward()?;
        let gradients =
            model.vars().iter().flat_map(|var| values(gradients.get(var).unwrap())).collect();
        Ok((model.stats().gathers, output.dtype(), gradients))
    })
}

#[test]
fn checkpointing_gives_the_same_bits_and_gathers_no_more() -> Result<()> {
    let plain = wan_step(ShardConfig::new())?;
    assert_eq!(
        plain[0].0,
        1 + 2 * (2 + 2 * 4),
        "the root once; the two embedders, and four units in each of two blocks, twice"
    );
    assert!(plain == wan_step(ShardConfig::new().activation_checkpointing(true))?);
    Ok(())
}

#[test]
fn the_precision_options_change_the_result_a_little() -> Result<()> {
    let tensor = |values: &[f64]| Tensor::new(values, &candle_core::Device::Cpu);
    let exact = wan_step(ShardConfig::new())?.remove(0).2;
    for (precision, dtype) in [
        (MixedPrecision::bf16(), DType::BF16),
        (MixedPrecision::default().reduce_dtype(DType::BF16), DType::F32),
    ] {
        let (_, output_dtype, gradients) =
            wan_step(ShardConfig::new().mixed_precision(precision))?.remove(0);
        assert!(output_dtype == dtype && gradients != exact);
        assert_close(&tensor(&gradients)?, &tensor(&exact)?, 3e-2, "the gradients");
    }
    Ok(())
}

#[test]
fn named_weights_stay_f32_under_mixed_precision() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let config = ShardConfig::new().mixed_precision(MixedPrecision::bf16()).keep_f32("1.*");
        let model = seeded(mesh, config, linears(2))?;
        for (at, dtype) in [DType::BF16, DType::F32].into_iter().enumerate() {
            let gathered =
                model.module().0[at].call((), |linear, ()| Ok(linear.weight().clone()))?;
            assert_eq!(
                values(&gathered),
                values(&model.full_tensor(&format!("{at}.weight"))?.to_dtype(dtype)?)
            );
            assert_eq!(gathered.dtype(), dtype);
        }
        assert!(model.vars().iter().all(|shard| shard.dtype() == DType::F32));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn evaluation_keeps_no_graph_and_sees_every_change_to_a_shard() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        let (model, _evaluating) = (seeded(mesh, ShardConfig::new(), linears(3))?, no_grad());
        for _ in 0..2 {
            model.run(|chain| {
                let hidden = chain.0[0].forward(&noise((2, 4), 0))?;
                assert!(!hidden.track_op());
                chain.forward(&hidden)
            })?;
        }
        model.vars().iter().try_for_each(|shard| shard.set(&shard.zeros_like()?))?;
        let output = model.forward(&noise((2, 4), 0))?;
        assert!(!output.track_op() && values(&output) == [0.; 8]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_frozen_unit_has_a_backward_only_if_its_input_needs_one() -> Result<()> {
    for (frozen, gathers) in [("0.*", 3), ("1.*", 4)] {
        on_mesh(2, 2, |mesh| {
            let model = seeded(mesh, ShardConfig::new().freeze(frozen), linears(2))?;
            let gradients = model.forward(&noise((2, 4), 0))?.sum_all()?.backward()?;
            assert_eq!(
                (model.vars().len(), model.stats().gathers, model.stats().reductions),
                (2, gathers, 1)
            );
            assert!(model.vars().iter().all(|shard| gradients.get(shard).is_some()));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_frozen_model_passes_the_gradient_to_its_input() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let (model, x) = (
            seeded(mesh, ShardConfig::new().freeze("*"), linears(1))?,
            Var::from_tensor(&noise((1, 4), 0))?,
        );
        let gradients = model.forward(&x)?.sum_all()?.backward()?;
        assert_close(
            gradients.get(&x).unwrap(),
            &model.full_tensor("0.weight")?.sum_keepdim(0)?,
            1e-6,
            "the input's gradient",
        );
        Ok(())
    })?;
    Ok(())
}

/// One weight that the builder sees once: in a unit, as a view in another, and in the root.
struct Cloned {
    first: Unit<Linear>,
    second: Unit<Linear>,
    declared: bool,
}

impl Cloned {
    fn new(vb: VarBuilder, declared: bool) -> candle_core::Result<Self> {
        let first = Unit::new(vb.pp("first"), |vb| candle_nn::linear_no_bias(4, 3, vb))?;
        let second =
            Unit::new(vb.pp("second"), |_| Ok(Linear::new(first.module().weight().t()?, None)))?;
        Ok(Self { first, second, declared })
    }
}

impl FullyShard for Cloned {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        sharder.shard(&self.first)?;
        sharder.shard(&self.second)?;
        if self.declared {
            sharder.tie(self.second.module().weight(), &self.second)?;
            sharder.tie_to_root(self.first.module().weight())?;
        }
        Ok(())
    }
}

#[test]
fn a_weight_that_is_tied_by_a_clone_is_declared() -> Result<()> {
    let train = |declared| {
        on_mesh(2, 2, |mesh| {
            let (model, x) = (
                seeded(mesh, ShardConfig::new(), |vb| Cloned::new(vb, declared))?,
                noise((2, 4), 0),
            );
            let output = model.run(|model| {
                x.apply(&model.first)?.apply(&model.second)?.apply(model.first.module())
            })?;
            let alone = model.module().second.forward(&noise((2, 3), 1))?;
            let got = whole_gradient(
                &model,
                &(output.sum_all()? + alone.sum_all()?)?.backward()?,
                "first.weight",
            )?
            .unwrap();

            let weight = Var::from_tensor(&model.full_tensor("first.weight")?)?;
            let output = x.matmul(&weight.t()?)?.matmul(&weight)?.matmul(&weight.t()?)?;
            let want =
                (output.sum_all()? + noise((2, 3), 1).matmul(&weight)?.sum_all()?)?.backward()?;
            assert_close(&got, want.get(&weight).unwrap(), 1e-6, "the tied gradient");
            assert_eq!(model.stats().parameters, 12);
            Ok(())
        })
    };
    assert_fails(train(false), &["unit `second`", "not gathered", "Sharder::tie"]);
    train(true).map(drop)
}

#[test]
fn a_method_may_take_its_module_mutably() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let mut model = seeded(mesh, ShardConfig::new(), |vb| {
            Ok(Whole((vb.get_with_hints(3, "w", Init::Const(2.))?, 0)))
        })?;
        let output = model.call_mut(vec![noise(3, 0)], |Whole((weight, calls)), inputs| {
            *calls += 1;
            Ok(Some([(&inputs[0] * &*weight)?, weight.argmax(0)?]))
        })?;
        let gradients = output.unwrap()[0].sum_all()?.backward()?;
        assert_eq!(
            (model.module().0.1, values(&whole_gradient(&model, &gradients, "w")?.unwrap())),
            (1, values(&noise(3, 0)))
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn batch_norms_statistics_are_whole_buffers_that_follow_training() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let model =
            seeded(mesh, ShardConfig::new(), |vb| candle_nn::batch_norm(3, 1e-5, vb).map(Whole))?;
        let x = noise((5, 3), 0);
        model.run(|norm| norm.0.forward_t(&x, true))?.sqr()?.sum_all()?.backward()?;
        assert_eq!(model.vars().len(), 2);
        assert_close(
            &model.full_tensor("running_mean")?,
            &(x.mean(0)? * 0.1)?,
            1e-6,
            "the running mean",
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn seeded_weights_are_the_same_on_every_mesh_and_follow_their_hints() -> Result<()> {
    let hints = [
        ("normal", Init::Randn { mean: 1., stdev: 2. }),
        ("twin", Init::Randn { mean: 1., stdev: 2. }),
        ("uniform", Init::Uniform { lo: 2., up: 4. }),
    ];
    let drawn = |ranks, shard_size| {
        on_mesh(ranks, shard_size, |mesh| {
            let construct = |vb: VarBuilder| {
                hints
                    .iter()
                    .map(|(name, hint)| vb.get_with_hints((301, 499), name, *hint))
                    .collect::<Result<Vec<_>, _>>()
                    .map(Whole)
            };
            let model = seeded(mesh, ShardConfig::new(), construct)?;
            hints
                .iter()
                .map(|(name, _)| Ok(values(&model.full_tensor(name)?)))
                .collect::<Result<Vec<_>>>()
        })
    };
    let alone = drawn(1, 1)?.remove(0);
    assert!([drawn(3, 3)?, drawn(4, 2)?].iter().flatten().all(|weights| *weights == alone));
    assert!(alone[0] != alone[1] && alone[2].iter().all(|value| (2.0..=4.0).contains(value)));
    for (weight, (mean, variance)) in alone.iter().zip([(1., 4.), (1., 4.), (3., 1. / 3.)]) {
        let moment = |power| {
            weight.iter().map(|value| (value - mean).powi(power)).sum::<f64>() / weight.len() as f64
        };
        assert!(
            moment(1).abs() < 0.02 && (moment(2) / variance - 1.).abs() < 0.02,
            "{} {}",
            moment(1),
            moment(2)
        );
    }
    Ok(())
}
