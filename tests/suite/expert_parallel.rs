//! Experts that are split over ranks, against the same model whole, on candle's own ops.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_fsdp::optim::grad_norm;
use candle_fsdp::{
    Collective, Experts, FullyShard, Mesh, ParallelPlan, Placement, Policy, Reshard, ShardConfig,
    Sharded, Sharder, Strategy, Unit, all_to_all, defer_all_reduce, no_sync, stack,
};
use candle_nn::{Init, VarBuilder};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

const EXPERTS: usize = 4;
const INIT: Init = Init::Randn { mean: 0., stdev: 0.5 };

struct Mlps {
    /// `[experts, 3, 5]`.
    up: Tensor,
    /// `[5, experts, 3]`.
    down: Tensor,
    /// One for all experts.
    bias: Tensor,
}

impl Experts for Mlps {
    fn forward(&self, rows: &Tensor, counts: &[usize]) -> candle_core::Result<Tensor> {
        let (mut results, mut start) = (vec![rows.narrow(0, 0, 0)?], 0);
        for (expert, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let down = self.down.narrow(1, expert, 1)?.squeeze(1)?.contiguous()?;
            let hidden = rows.narrow(0, start, count)?.matmul(&self.up.get(expert)?)?.tanh()?;
            results.push(hidden.matmul(&down)?.broadcast_add(&self.bias)?);
            start += count;
        }
        if start == 0 { Ok(rows.clone()) } else { Tensor::cat(&results[1..], 0) }
    }
}

struct Block(candle_nn::Linear, Unit<Mlps>);

struct Model {
    blocks: Vec<Unit<Block>>,
    shards_experts: bool,
}

impl Model {
    fn new(shards_experts: bool, vb: VarBuilder) -> candle_core::Result<Self> {
        let experts = |vb: VarBuilder| {
            let (up, down) = (
                stack(EXPERTS, (3, 5), "{}.up", INIT, &vb)?,
                vb.get_with_hints((5, EXPERTS, 3), "down", INIT)?,
            );
            Ok(Mlps { up, down, bias: vb.get_with_hints(3, "bias", INIT)? })
        };
        let block = |vb: VarBuilder| {
            Ok(Block(
                candle_nn::linear(3, 3, vb.pp("dense"))?,
                Unit::of_experts(vb.pp("experts"), experts)?,
            ))
        };
        Ok(Self {
            blocks: (0..2).map(|at| Unit::new(vb.pp(at), block)).collect::<Result<_, _>>()?,
            shards_experts,
        })
    }

    fn loss(&self, sample: u64) -> candle_core::Result<Tensor> {
        let mut random = ChaCha8Rng::seed_from_u64(sample);
        let tokens = random.random_range(1..6);
        let mut x = noise((tokens, 3), sample);
        for block in &self.blocks {
            // Few tokens, so that some experts and some ranks get none.
            let (mut counts, favourites) = ([0; EXPERTS], random.random_range(1..=EXPERTS));
            (0..tokens).for_each(|_| counts[random.random_range(0..favourites)] += 1);
            x = block.call_replayable(x, move |block, x| {
                block.1.dispatch(&x.apply(&block.0)?, &counts)? + x
            })?;
        }
        x.sin()?.sum_all()
    }
}

impl FullyShard for Model {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        for block in &self.blocks {
            if self.shards_experts {
                sharder.shard(&block.module().1)?;
            }
            sharder.shard(block)?;
        }
        Ok(())
    }
}

fn plan() -> ParallelPlan {
    ParallelPlan::new().shard("*.experts.down", 1).shard("*.experts.*.up", 0)
}

fn build(
    mesh: &Mesh,
    experts: usize,
    config: ShardConfig,
    shards_experts: bool,
) -> Result<Sharded<Model>> {
    seeded(&mesh.clone().with_experts(experts)?, config.possibly_unused("*"), |vb| {
        Model::new(shards_experts, vb)
    })
}

#[test]
fn split_experts_give_the_gradients_and_the_norm_of_whole_ones_on_every_mesh() -> Result<()> {
    let strategy = |strategy| ShardConfig::new().policy(Policy::new().strategy(strategy));
    let cases = [
        (1, 1, 1, ShardConfig::new()),
        (2, 2, 2, ShardConfig::new().activation_checkpointing(true)),
        (4, 4, 2, strategy(Strategy::GradOp)),
        (4, 4, 4, ShardConfig::new().activation_checkpointing_when(|_| true)),
        (4, 2, 2, ShardConfig::new().freeze("0.*")),
        (
            6,
            6,
            2,
            ShardConfig::new().policy(Policy::new().reshard_after_forward(Reshard::ToGroupOf(2))),
        ),
        (4, 4, 2, strategy(Strategy::None)),
        (8, 4, 2, ShardConfig::new().fusion_and_overlap(false)),
    ];
    for (case, (ranks, shard_size, experts, config)) in cases.into_iter().enumerate() {
        on_mesh(ranks, shard_size, |mesh| {
            let model = build(mesh, experts, config.clone().parallel_plan(plan()), case % 2 == 0)?;
            let weights: HashMap<String, Var> = build(mesh, 1, ShardConfig::new(), true)?
                .with_full_weights(|weights| {
                    weights
                        .iter()
                        .map(|(name, weight)| Ok((name.clone(), Var::from_tensor(weight)?)))
                        .collect()
                })?;
            let tensors =
                weights.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect();
            let whole =
                Model::new(false, VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu))?;

            // In the first micro-batch only the last rank has data, so whole expert groups have none.
            let sample = |micro: usize, rank: usize| {
                (micro > 0 && rank != 1 || rank + 1 == ranks)
                    .then_some((100 * case + 10 * micro + rank) as u64)
            };
            let samples =
                (0..3).flat_map(|micro| (0..ranks).filter_map(move |rank| sample(micro, rank)));
            let losses = samples.map(|sample| whole.loss(sample)).collect::<Result<Vec<_>, _>>()?;
            let want = (Tensor::stack(&losses, 0)?.sum_all()? / ranks as f64)?.backward()?;
            for micro in 0..3 {
                let _guard = match micro {
                    0 if ranks > shard_size => Some(defer_all_reduce(&[&model])?),
                    1 => Some(no_sync(&[&model])),
                    _ => None,
                };
                let own = sample(micro, mesh.all().rank());
                model.accumulate(&own.map_or_else(
                    || model.skip(),
                    |sample| model.run(|model| model.loss(sample)),
                )?)?;
            }
            let (got, mut squares) = (model.take_gradients()?, 0.);
            for name in model.records().iter().map(|record| &record.name) {
                assert_eq!(
                    values(&model.full_tensor(name)?),
                    values(&weights[name]),
                    "`{name}` depends on the mesh"
                );
                match model.full_gradient(&got, name)? {
                    Some(got) => {
                        assert_close(
                            &got,
                            want.get(&weights[name]).unwrap(),
                            1e-5,
                            &format!("case {case}, `{name}`"),
                        );
                        squares += values(&got.sqr()?.sum_all()?)[0];
                    }
                    None => {
                        assert!(case == 4 && name.starts_with("0."), "`{name}` has no gradient")
                    }
                }
            }
            assert!((grad_norm(&got, &model.vars(), mesh)? / squares.sqrt() - 1.).abs() < 1e-5);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_rank_gathers_only_its_own_experts_and_each_weight_has_a_record() -> Result<()> {
    on_mesh(4, 4, |mesh| {
        let (model, rank) =
            (build(mesh, 2, ShardConfig::new().parallel_plan(plan()), true)?, mesh.all().rank());
        let seen: Vec<_> = model
            .records()
            .into_iter()
            .filter(|record| record.name.starts_with("1.experts"))
            .map(|record| {
                (
                    record.shape.dims().to_vec(),
                    record.expert_dim,
                    record.placement,
                    record.mesh.shard_group().size(),
                )
            })
            .collect();
        let cut = Placement::Elements;
        assert_eq!(
            seen,
            [
                (vec![3], None, cut, 4),
                (vec![5, 4, 3], Some(1), cut, 2),
                (vec![4, 3, 5], Some(0), cut, 2)
            ]
        );
        assert_eq!(
            (model.mesh().expert_group().rank(), model.mesh().expert_shard_group().rank()),
            (rank % 2, rank / 2)
        );

        let experts = &model.module().blocks[0].module().1;
        experts.unshard()?;
        assert_eq!(
            values(&experts.module().up),
            values(&model.full_tensor("0.experts.{}.up")?.narrow(0, rank % 2 * 2, 2)?)
        );
        assert_eq!(model.stats().gathered_bytes, 4 * (30 + 30 + 3));

        // Every rank sends its five tokens to the last expert, which the odd ranks have.
        let before = mesh.all().total_traffic()?;
        experts.dispatch(&noise((5, 3), 0), &[0, 0, 0, 5])?;
        assert_eq!(
            (mesh.all().total_traffic()? - before).of(Collective::AllToAll).bytes,
            5 * 3 * 4
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_plan_or_a_mesh_that_does_not_fit_is_an_error() {
    let with = |pattern: &str, dim| {
        ShardConfig::new().parallel_plan(ParallelPlan::new().shard(pattern, dim))
    };
    let cases: [(usize, ShardConfig, &[&str]); 7] = [
        (1, with("*.down", 1), &["`0.experts.{}.up`", "not that stack"]),
        (3, ShardConfig::new(), &["size of 3", "shard size of 4", "[1, 2, 4]"]),
        (2, with("*.down", 0), &["`0.experts.down`", "`*.down`", "dimension 0", "2 ranks"]),
        (2, with("*.down", 3), &["`0.experts.down`", "dimension 3"]),
        (2, with("experts.*", 0), &["`experts.*`", "matches nothing"]),
        (1, with("*.dense.bias", 0), &["`0.dense.bias`", "Unit::of_experts"]),
        (
            2,
            with("*.up", 0).placement(|_, _| Placement::Dimension(0)),
            &["`0.experts.{}.up`", "Placement::Dimension"],
        ),
    ];
    for (experts, config, says) in cases {
        assert_fails(
            on_mesh(4, 4, |mesh| build(mesh, experts, config.clone(), true).map(drop)),
            says,
        );
    }
    let reordered = on_mesh(2, 2, |mesh| {
        let model = build(mesh, 2, ShardConfig::new().parallel_plan(plan()), true)?;
        let mut losses = [model.run(|model| model.loss(0))?, model.run(|model| model.loss(0))?];
        losses.rotate_left(mesh.all().rank());
        Ok((&losses[0] + &losses[1])?.backward()?)
    });
    assert_fails(reordered, &["backward pass of call 1", "backward pass of call 2"]);
    let dispatch = |call: fn(&Unit<Mlps>, usize) -> candle_core::Result<Tensor>| {
        on_mesh(2, 2, |mesh| {
            let model = build(mesh, 2, ShardConfig::new().parallel_plan(plan()), true)?;
            Ok(call(&model.module().blocks[0].module().1, mesh.all().rank())?)
        })
    };
    assert_fails(
        dispatch(|unit, _| unit.dispatch(&noise((2, 3), 0), &[1, 0, 0, 0])),
        &["do not add up"],
    );
    assert_fails(
        dispatch(|unit, rank| unit.dispatch(&noise((1, 3 + rank), 0), &[1, 0, 0, 0])),
        &["rows of 3 f32", "rows of 4 f32"],
    );
    assert_fails(
        dispatch(|unit, _| unit.call(noise((1, 3), 0), |mlps, x| mlps.forward(&x, &[1, 0]))),
        &["dispatch"],
    );
}

#[test]
fn the_gradient_of_an_all_to_all_goes_back_the_way_its_rows_came() -> Result<()> {
    on_mesh(3, 3, |mesh| {
        let rank = mesh.all().rank();
        let counts = [[0, 2, 1], [0, 0, 0], [0, 3, 1]][rank];
        let rows = Var::from_tensor(&noise((counts.iter().sum::<usize>(), 2), rank as u64))?;
        let (arrived, from) = all_to_all(mesh.all(), &rows, &counts)?;
        assert_eq!(from, [[0, 0, 0], [2, 0, 3], [1, 0, 1]][rank]);
        let loss = candle_fsdp::nn::Linear::new(
            Tensor::full(rank as f32 + 1., (1, 2), &Device::Cpu)?,
            None,
        );
        let padded = Tensor::cat(&[&arrived, &noise((1, 2), 0)], 0)?;
        let gradients = padded.apply(&loss)?.sum_all()?.backward()?;
        let want: Vec<f64> =
            counts.iter().zip(1..).flat_map(|(count, to)| vec![f64::from(to); 2 * count]).collect();
        assert_eq!(gradients.get(&rows).map_or(Vec::new(), values), want);
        Ok(())
    })?;
    Ok(())
}
