//! Each option changes what it claims to, in counted bytes, collectives or live memory. That none
//! changes the result is `random_models`' to show.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp::Collective::{AllGather, AllReduce, ReduceScatter};
use candle_fsdp::{
    BackwardPrefetch, Fp8, Mesh, MixedPrecision, Placement, Policy, Reshard, ShardConfig, Sharded,
    Strategy, defer_all_reduce, nn, no_grad, no_sync,
};

use crate::support::*;

const UNITS: usize = 4;
/// Of each unit's one weight, 12 by 12.
const UNIT: usize = 144 * 4;
const MODEL: usize = UNITS * UNIT;

type Model = Sharded<Chain<nn::Linear>>;

fn build(mesh: &Mesh, config: ShardConfig) -> Result<Model> {
    seeded(mesh, config, |vb| Chain::new(UNITS, vb, |vb| nn::linear_no_bias(12, 12, vb)))
}

fn with(policy: Policy) -> ShardConfig {
    ShardConfig::new().policy(policy)
}

fn loss(model: &Model) -> Result<Tensor> {
    Ok(model.forward(&noise((2, 12), model.mesh().all().rank() as u64))?.sqr()?.sum_all()?)
}

fn step(model: &Model) -> Result<()> {
    Ok(loss(model)?.backward().map(drop)?)
}

/// The bytes that this rank sends during `work`: in gathers, reduce-scatters and all-reduces.
fn sent(mesh: &Mesh, work: impl FnOnce() -> Result<()>) -> Result<[usize; 3]> {
    let before = mesh.all().total_traffic()?;
    work()?;
    let during = mesh.all().total_traffic()? - before;
    Ok([AllGather, ReduceScatter, AllReduce].map(|kind| during.of(kind).bytes as usize))
}

#[test]
fn each_strategy_holds_and_moves_what_it_should_on_a_plain_and_a_hybrid_mesh() -> Result<()> {
    for shards in [4, 2] {
        on_mesh(4, shards, |mesh| {
            // A rank sends its shard to each other member, or each of them theirs.
            let (pass, replicas) = (MODEL / shards * (shards - 1), 4 / shards);
            let between = 2 * MODEL / shards / replicas * (replicas - 1);
            for (strategy, held, kept, traffic) in [
                (Strategy::Full, MODEL / shards, 0, [2 * pass, pass, between]),
                (Strategy::GradOp, MODEL / shards, MODEL, [pass, pass, between]),
                (Strategy::None, MODEL, 0, [0, 0, 2 * MODEL / 4 * 3]),
            ] {
                let model = build(mesh, with(Policy::new().strategy(strategy)))?;
                let moved = sent(mesh, || {
                    let loss = loss(&model)?;
                    assert_eq!(model.stats().gathered_bytes, kept, "{strategy:?}");
                    model.accumulate(&loss)?;
                    Ok(())
                })?;
                let stats = model.stats();
                assert_eq!(
                    (stats.shard_bytes, stats.gradient_bytes, stats.gathered_bytes, moved),
                    (held, held, 0, traffic),
                    "{strategy:?}"
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn resharding_after_forward_trades_memory_for_traffic_unit_by_unit() -> Result<()> {
    on_mesh(4, 4, |mesh| {
        let after = |reshard| Policy::new().reshard_after_forward(reshard);
        for (config, kept, second_gather) in [
            (with(after(Reshard::Always)), 0, MODEL / 4 * 3),
            (with(after(Reshard::Never)), MODEL, 0),
            (with(after(Reshard::ToGroupOf(2))), MODEL / 2, MODEL / 2),
            (ShardConfig::new().policy_for("3", after(Reshard::Never)), UNIT, 3 * UNIT / 4 * 3),
            (
                with(Policy::new().strategy(Strategy::GradOp))
                    .policy_for("0", Policy::new().strategy(Strategy::Full)),
                3 * UNIT,
                UNIT / 4 * 3,
            ),
        ] {
            let model = build(mesh, config)?;
            let loss = loss(&model)?;
            assert_eq!(model.stats().gathered_bytes, kept);
            assert!(
                model.module().0[3].module().weight().sum_all().is_err(),
                "a kept weight can be reached"
            );
            assert_eq!(sent(mesh, || Ok(loss.backward().map(drop)?))?[0], second_gather);
            assert_eq!(model.stats().gathered_bytes, 0);
        }
        for (config, gathers) in [(ShardConfig::new(), 1), (with(after(Reshard::Always)), 2)] {
            let root = seeded(mesh, config, |vb| nn::linear(4, 4, vb).map(Whole))?;
            root.run(|root| root.0.forward(&noise((1, 4), 0)))?.sum_all()?.backward()?;
            assert_eq!(root.stats().gathers, gathers);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn weights_that_were_kept_for_a_backward_that_never_came_are_not_used_again() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        for config in [
            with(Policy::new().strategy(Strategy::GradOp)),
            ShardConfig::new().gathered_budget(usize::MAX),
        ] {
            let model = build(mesh, config)?;
            assert_ne!(values(&loss(&model)?), [0.]);
            model.vars()[0].set(&model.vars()[0].zeros_like()?)?;
            assert_eq!(values(&loss(&model)?), [0.]);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn prefetch_runs_as_far_ahead_as_it_is_told() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        use BackwardPrefetch::{After, Before, Off};
        // These units are small, so the backward pass fetches three ahead.
        for (forward, backward, prefetched, peak) in
            [(0, Off, 0, 1), (1, Off, 3, 2), (2, Off, 3, 3), (0, After, 3, 3), (0, Before, 3, 4)]
        {
            let model = build(
                mesh,
                with(Policy::new().forward_prefetch(forward).backward_prefetch(backward)),
            )?;
            (0..2).try_for_each(|_| step(&model))?;
            let stats = model.stats();
            assert_eq!(
                (stats.gathers, stats.prefetched_gathers, stats.peak_gathered_bytes),
                (16, prefetched, peak * UNIT),
                "{forward} and {backward:?}"
            );
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn without_fusion_each_weight_has_its_own_collectives_and_none_is_early() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        for (fused, calls, prefetched) in [(true, [12, 6], 4), (false, [24, 12], 0)] {
            let model = seeded(mesh, ShardConfig::new().fusion_and_overlap(fused), linears(3))?;
            let before = mesh.all().total_traffic()?;
            (0..2).try_for_each(|_| {
                model.forward(&noise((1, 4), 0))?.sum_all()?.backward().map(drop)
            })?;
            let during = mesh.all().total_traffic()? - before;
            assert_eq!([AllGather, ReduceScatter].map(|kind| during.of(kind).calls), calls);
            assert_eq!(model.stats().prefetched_gathers, prefetched);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_budget_keeps_frozen_weights_first_and_is_not_passed() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        // Units 1 and 3 are frozen. Without a budget, a step gathers each unit twice.
        for (budget, gathers, kept) in
            [(UNIT - 1, 8, 0), (UNIT, 6, 1), (2 * UNIT, 4, 2), (3 * UNIT, 3, 2), (usize::MAX, 2, 2)]
        {
            let model = build(
                mesh,
                ShardConfig::new().freeze("1.*").freeze("3.*").gathered_budget(budget),
            )?;
            step(&model)?;
            let moved = sent(mesh, || {
                let loss = loss(&model)?;
                assert!(model.stats().gathered_bytes <= budget);
                Ok(loss.backward().map(drop)?)
            })?;
            assert_eq!(
                (moved[0], model.stats().gathered_bytes),
                (gathers * UNIT / 2, kept * UNIT),
                "{budget}"
            );
        }
        let (teacher, _evaluating) =
            (build(mesh, ShardConfig::new().freeze("*").gathered_budget(MODEL))?, no_grad());
        (0..5).try_for_each(|_| loss(&teacher).map(drop))?;
        assert_eq!(teacher.stats().gathers, UNITS);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn accumulation_is_into_shards_unless_a_guard_defers_the_reduction() -> Result<()> {
    on_mesh(4, 2, |mesh| {
        let model = build(mesh, ShardConfig::new())?;
        let (mut sums, half) = (Vec::new(), MODEL / 2);
        for (guard, held, reduced) in
            [(0, half, [3 * half, 3 * half]), (1, MODEL, [half, half]), (2, half, [3 * half, half])]
        {
            let moved = sent(mesh, || {
                let guard = match guard {
                    0 => None,
                    1 => Some(no_sync(&[&model])),
                    _ => Some(defer_all_reduce(&[&model])?),
                };
                (0..2).try_for_each(|_| anyhow::Ok(model.accumulate(&loss(&model)?).map(drop)?))?;
                assert_eq!(model.stats().gradient_bytes, held);
                drop(guard);
                sums.push(loss(&model)?.backward()?.get(&model.vars()[1]).unwrap().clone());
                Ok(())
            })?;
            assert_eq!((&moved[1..], model.stats().gradient_bytes), (&reduced[..], 0));
        }
        sums.iter().for_each(|sum| assert_close(sum, &sums[0], 1e-6, "the sum of three"));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn weights_stay_between_micro_batches_where_the_policy_says_so() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let (grad_op, after) =
            (Policy::new().strategy(Strategy::GradOp), Policy::new().reshard_after_backward(false));
        for (policy, synced, passes) in
            [(grad_op, true, 3), (grad_op, false, 1), (after, true, 4), (Policy::new(), false, 6)]
        {
            let model = build(mesh, with(policy))?;
            let _guard = (!synced).then(|| no_sync(&[&model]));
            (0..3).try_for_each(|_| anyhow::Ok(model.accumulate(&loss(&model)?).map(drop)?))?;
            model.take_gradients()?;
            assert_eq!(
                (model.stats().gathers, model.stats().gathered_bytes),
                (passes * UNITS, 0),
                "{policy:?}"
            );
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_placement_decides_what_a_shard_is() -> Result<()> {
    on_mesh(5, 5, |mesh| {
        let place = |name: &str, _: &_| match name {
            "0.weight" => Placement::Dimension(0),
            "1.weight" => Placement::Dimension(1),
            "2.weight" => Placement::Replicated,
            _ => Placement::Elements,
        };
        let (model, usual) =
            (build(mesh, ShardConfig::new().placement(place))?, build(mesh, ShardConfig::new())?);
        let (shards, rank) = (model.vars(), mesh.all().rank());
        assert_eq!(
            shards.iter().map(|shard| shard.dims()).collect::<Vec<_>>(),
            [&[3, 12][..], &[12, 3], &[12, 12], &[29]]
        );
        // Twelve rows on five ranks leave the last with none.
        for (dim, shard) in shards[..2].iter().enumerate() {
            let padded = usual.full_tensor(&format!("{dim}.weight"))?.pad_with_zeros(dim, 0, 3)?;
            assert_eq!(values(shard), values(&padded.narrow(dim, 3 * rank, 3)?));
        }
        let norm = |model: &Model| {
            anyhow::Ok(candle_fsdp::optim::grad_norm(
                &loss(model)?.backward()?,
                &model.vars(),
                mesh,
            )?)
        };
        assert!(
            (norm(&model)? / norm(&usual)? - 1.).abs() < 1e-6,
            "a replicated weight must count once"
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_ignored_weight_is_whole_uncast_and_unreduced() -> Result<()> {
    let gradients = on_mesh(2, 2, |mesh| {
        let model =
            build(mesh, ShardConfig::new().mixed_precision(MixedPrecision::bf16()).ignore("1.*"))?;
        let weight = model.module().0[1].module().weight();
        assert_eq!(
            (weight.dtype(), values(weight).len(), model.vars().len()),
            (DType::F32, 144, 3)
        );
        let mut gradient = Vec::new();
        let moved = sent(mesh, || {
            gradient = values(loss(&model)?.backward()?.get(&model.ignored_vars()[0]).unwrap());
            Ok(())
        })?;
        assert_eq!(moved, [3 * UNIT / 2, 3 * UNIT / 2, 0]);
        Ok(gradient)
    })?;
    assert_ne!(gradients[0], gradients[1]);
    Ok(())
}

#[test]
fn dtypes_and_the_divisor_can_differ_by_unit_and_inputs_are_cast_only_on_request() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let timestep = Tensor::new(&[998.39f32], &Device::Cpu)?;
        let config = ShardConfig::new()
            .mixed_precision(MixedPrecision::bf16())
            .compute_dtype("0.*", DType::F16)
            .policy_for("1", Policy::new().input_dtype(DType::BF16).output_dtype(DType::F32));
        let model = build(mesh, config)?;
        let echo = |at: usize| {
            model.module().0[at]
                .call((timestep.clone(), timestep.argmax(0)?), |_, inputs| Ok(inputs))
        };
        assert_eq!(
            (values(&echo(0)?.0), model.module().0[0].module().weight().dtype()),
            (values(&timestep), DType::F16)
        );
        let (rounded, index) = echo(1)?;
        assert_eq!(
            (values(&rounded), rounded.dtype(), index.dtype()),
            (vec![1000.], DType::F32, DType::U32)
        );

        let summed = ShardConfig::new()
            .policy_for("0", Policy::new().gradient_divisor(1.))
            .policy_for("1", Policy::new().reduce_dtype(DType::BF16));
        let [usual, summed] =
            [ShardConfig::new(), summed].map(|config| build(mesh, config).unwrap());
        let first = |model: &Model| {
            anyhow::Ok(loss(model)?.backward()?.get(&model.vars()[0]).unwrap().clone())
        };
        assert_eq!(values(&first(&summed)?), values(&(first(&usual)? * 2.)?));
        assert_eq!(sent(mesh, || step(&summed))?[1], 3 * UNIT / 2 + UNIT / 4);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn weights_can_be_gathered_by_hand_for_many_calls() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        let model = build(mesh, ShardConfig::new())?;
        let second = &model.module().0[1];
        model.unshard()?;
        assert_eq!(model.stats().gathered_bytes, 0, "the root has no weights of its own");
        second.unshard()?;
        assert_eq!(values(second.module().weight()), values(&model.full_tensor("1.weight")?));
        second.reshard()?;
        assert!(second.module().weight().sum_all().is_err());

        model.unshard_all()?;
        assert_eq!(sent(mesh, || (0..3).try_for_each(|_| loss(&model).map(drop)))?, [0; 3]);
        assert_eq!(model.stats().gathered_bytes, MODEL);
        assert_eq!(sent(mesh, || step(&model))?[0], 0);
        assert_eq!(
            model.stats().gathered_bytes,
            0,
            "a step may follow, which would leave them stale"
        );
        model.unshard_all()?;
        model.reshard_all()?;
        assert_eq!(model.stats().gathered_bytes, 0);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn full_weights_can_be_read_and_rank_0s_written_back() -> Result<()> {
    on_mesh(4, 2, |mesh| {
        let config = ShardConfig::new()
            .mixed_precision(MixedPrecision::bf16())
            .freeze("1.*")
            .gathered_budget(MODEL);
        let model = build(
            mesh,
            config.placement(|name, _| {
                if name < "2" { Placement::Dimension(1) } else { Placement::Elements }
            }),
        )?;
        let (before, rank) =
            (model.with_full_weights(|weights| Ok(weights.clone()))?, mesh.all().rank());
        assert!(
            before.len() == UNITS
                && values(&before["2.weight"]) == values(&model.full_tensor("2.weight")?)
        );
        let first_loss = loss(&model)?;

        let refused = model.edit_full_weights(|weights| {
            weights.insert("0.weight".into(), noise((12, 12 + rank / 3), 0));
            Ok(())
        });
        assert_fails(
            refused,
            &[if rank == 3 { "`0.weight` must stay" } else { "rank 3 could not edit" }],
        );
        model.module().0[1].edit_full_weights(|weights| {
            assert_eq!(weights.len(), 1);
            weights.insert("1.weight".into(), (&before["1.weight"] * (2. + rank as f64))?);
            Ok(())
        })?;
        assert_eq!(values(&model.full_tensor("0.weight")?), values(&before["0.weight"]));
        assert_eq!(values(&model.full_tensor("1.weight")?), values(&(&before["1.weight"] * 2.)?));
        assert_eq!(
            values(&loss(&model)?),
            values(&(first_loss * 4.)?),
            "a kept copy outlived the edit"
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_policy_that_cannot_apply_is_an_error() {
    let (full, after) = (Policy::new(), |reshard| Policy::new().reshard_after_forward(reshard));
    let cases: [(ShardConfig, &[&str]); 10] = [
        (with(after(Reshard::ToGroupOf(3))), &["groups of 3", "shard size of 4", "[2]"]),
        (with(after(Reshard::ToGroupOf(4))), &["groups of 4"]),
        (with(after(Reshard::Never).strategy(Strategy::None)), &["nothing to reshard"]),
        (
            with(full.strategy(Strategy::GradOp)).policy_for("2", after(Reshard::Always)),
            &["unit `2`", "GradOp"],
        ),
        (
            with(full.forward_prefetch(1)).fusion_and_overlap(false),
            &["prefetch", "fusion_and_overlap"],
        ),
        (with(full.gradient_divisor(0.)), &["divisor"]),
        (with(full.output_dtype(DType::U8)), &["output dtype", "u8"]),
        (ShardConfig::new().policy_for("blocks.*", full), &["`blocks.*`", "policy_for"]),
        (ShardConfig::new().ignore("weight"), &["`weight`", "ignore"]),
        (
            ShardConfig::new().placement(|_, _| Placement::Dimension(2)),
            &["`0.weight`", "dimension 2"],
        ),
    ];
    for (config, says) in cases {
        assert_fails(on_mesh(4, 4, |mesh| build(mesh, config.clone()).map(drop)), says);
    }
    let deferred =
        on_mesh(2, 2, |mesh| Ok(defer_all_reduce(&[&build(mesh, ShardConfig::new())?]).map(drop)?));
    assert_fails(deferred, &["no replicas"]);
    let tied = on_mesh(2, 2, |mesh| {
        let config = ShardConfig::new().policy_for("1", full.strategy(Strategy::None));
        seeded(mesh, config, |vb| Chain::new(2, vb, |vb| vb.root().get(4, "shared"))).map(drop)
    });
    assert_fails(tied, &["units `0` and `1` share `shared`"]);
}

#[test]
fn ranks_with_different_policies_or_guards_are_told_so() {
    let policies = on_mesh(2, 2, |mesh| {
        let reshard = [Reshard::Always, Reshard::Never][mesh.all().rank()];
        build(
            mesh,
            ShardConfig::new().policy_for("2", Policy::new().reshard_after_forward(reshard)),
        )
        .map(drop)
    });
    assert_fails(
        policies,
        &["unit `2` with after_forward: Always", "unit `2` with after_forward: Never"],
    );
    let guards = on_mesh(2, 2, |mesh| {
        let model = build(mesh, with(Policy::new().strategy(Strategy::GradOp)))?;
        let _guard = (mesh.all().rank() == 1).then(|| no_sync(&[&model]));
        step(&model)
    });
    assert_fails(guards, &["ranks disagree", "under no_sync", "reduce-scatter of unit `3`"]);
    let ways = on_mesh(2, 2, |mesh| {
        let model = build(mesh, ShardConfig::new())?;
        Ok(if mesh.all().rank() == 0 {
            model.accumulate(&loss(&model)?)?
        } else {
            model.skip()?.backward()?
        })
    });
    assert_fails(ways, &["ranks disagree", "pass of accumulate"]);
}

#[test]
fn fp8_sends_about_a_quarter_of_the_bytes_in_the_units_that_ask_and_rounds_a_little() -> Result<()>
{
    on_mesh(2, 2, |mesh| {
        let run = |config| {
            let model = seeded(mesh, config, |vb| {
                Chain::new(2, vb, |vb| nn::linear_no_bias(128, 128, vb))
            })?;
            let mut gradient = None;
            let moved = sent(mesh, || {
                gradient = model.full_gradient(
                    &model.forward(&noise((9, 128), 0))?.sqr()?.sum_all()?.backward()?,
                    "1.weight",
                )?;
                Ok(())
            })?;
            anyhow::Ok((moved[1] as f64, gradient.unwrap()))
        };
        let fp8 = Policy::new().fp8(Fp8::new().min_elements(0));
        let (bytes, exact) = run(ShardConfig::new())?;
        for (config, share) in
            [(with(fp8), 0.26), (with(fp8).policy_for("0", Policy::new().fp8(None)), 0.63)]
        {
            let (fewer, rounded) = run(config)?;
            assert!(
                (fewer / bytes - share).abs() < 0.01 && values(&rounded) != values(&exact),
                "{fewer} of {bytes}"
            );
            assert_close(&rounded, &exact, 0.08, "the gradient");
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn building_and_dropping_a_model_twenty_times_does_not_grow_the_process() {
    // glibc would otherwise keep freed buffers in each new thread's arena, which is no leak of ours.
    succeeds(crate::processes::rank("rebuilding", 1).env("MALLOC_MMAP_THRESHOLD_", "65536"));
}

#[test]
fn shards_that_no_host_could_hold_are_refused_before_any_is_allocated() {
    let huge = on_mesh(2, 2, |mesh| {
        seeded(mesh, ShardConfig::new(), |vb| Chain::new(4096, vb, |vb| vb.get(1 << 35, "w")))
            .map(drop)
    });
    assert_fails(huge, &["262144.0 GiB", "more ranks"]);
}
