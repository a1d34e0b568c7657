//! Random trees of units, on random meshes, against the same model unsharded on candle's own ops.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::{FullyShard, ShardConfig, Sharder, Unit};
use candle_nn::{Init, Optimizer, SGD, VarBuilder, VarMap};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

const WIDTH: usize = 3;
const MICRO_BATCHES: usize = 2;

/// Two tensors in and two out, with children that are called in any order, some twice, some never.
struct Layer {
    linear: Box<dyn Module + Send + Sync>,
    gain: Tensor,
    children: Vec<Unit<Layer>>,
    calls: Vec<usize>,
    sharded: bool,
    checkpointed: bool,
}

impl Layer {
    fn new(
        random: &mut ChaCha8Rng,
        depth: usize,
        may_fuse: bool,
        vb: VarBuilder,
    ) -> candle_core::Result<Self> {
        // Some layers share their weight with others, wherever those are.
        let owner = if random.random_bool(0.3) { vb.root().pp("tied") } else { vb.clone() };
        let weight =
            owner.get_with_hints((WIDTH, WIDTH), "weight", Init::Randn { mean: 0., stdev: 0.5 })?;
        let bias = Some(vb.get_with_hints(WIDTH, "bias", Init::Uniform { lo: -1., up: 1. })?);
        let count = if depth == 0 { 0 } else { random.random_range(1..=3) };
        let children = (0..count)
            .map(|at| Unit::new(vb.pp(at), |vb| Self::new(random, depth - 1, may_fuse, vb)))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            linear: match random.random_bool(0.5) && may_fuse {
                true => Box::new(candle_fsdp::nn::Linear::new(weight, bias)),
                false => Box::new(candle_nn::Linear::new(weight, bias)),
            },
            gain: vb.get_with_hints((), "gain", Init::Const(0.5))?,
            children,
            calls: (0..count).map(|_| random.random_range(0..count)).collect(),
            sharded: random.random_bool(0.8),
            checkpointed: random.random_bool(0.3),
        })
    }

    /// `luck` decides which calls this rank has no data for.
    fn forward(
        &self,
        (x, y): (Tensor, Tensor),
        luck: u64,
    ) -> candle_core::Result<(Tensor, Tensor)> {
        let mut random = ChaCha8Rng::seed_from_u64(luck);
        let mut pair = ((self.linear.forward(&x)?.tanh()? + &y)?, y);
        for child in self.calls.iter().map(|at| &self.children[*at]) {
            let luck = random.random();
            if random.random_bool(0.2) && child.module().sharded {
                child.skip()?;
            } else {
                pair = child.call_replayable(pair, move |child, pair| child.forward(pair, luck))?;
            }
        }
        Ok((pair.1, pair.0.broadcast_mul(&self.gain)?))
    }
}

impl FullyShard for Layer {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        for child in &self.children {
            child.module().fully_shard(sharder)?;
            if child.module().sharded {
                sharder.shard(child)?;
                if child.module().checkpointed {
                    sharder.checkpoint(child)?;
                }
            }
        }
        Ok(())
    }
}

/// The loss of one micro-batch of one rank, or `None` if the rank has no data for it.
fn loss(
    forward: impl FnOnce((Tensor, Tensor), u64) -> candle_core::Result<(Tensor, Tensor)>,
    key: [usize; 4],
) -> Result<Option<Tensor>> {
    let luck = key.iter().fold(0, |luck, part| luck * 100 + *part as u64);
    if ChaCha8Rng::seed_from_u64(!luck).random_bool(0.25) {
        return Ok(None);
    }
    let (a, b) = forward((noise((2, WIDTH), luck), noise((2, WIDTH), luck + 1)), luck)?;
    Ok(Some((a.sqr()? + b.sin()?)?.mean_all()?))
}

fn check(seed: usize) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
    let (ranks, shard_size) = [(1, 1), (2, 2), (2, 1), (3, 3), (4, 2), (5, 5)][seed % 6];
    let depth = random.random_range(1..=3);
    let build = |may_fuse, vb: VarBuilder| Layer::new(&mut random.clone(), depth, may_fuse, vb);
    let names: BTreeSet<String> = {
        let all = VarMap::new();
        build(false, VarBuilder::from_varmap(&all, DType::F32, &Device::Cpu))?;
        all.data().lock().unwrap().keys().cloned().collect()
    };
    let is_frozen = |name: &str| {
        seed % 4 == 1 && name.starts_with("0.") || seed % 5 == 2 && name.ends_with("weight")
    };
    let config = names
        .iter()
        .filter(|name| is_frozen(name))
        .fold(ShardConfig::new().possibly_unused("*"), ShardConfig::freeze);

    on_mesh(ranks, shard_size, |mesh| {
        let model = seeded(mesh, config.clone(), |vb| build(true, vb))?;
        let vars = VarMap::new();
        for name in &names {
            vars.data()
                .lock()
                .unwrap()
                .insert(name.clone(), Var::from_tensor(&model.full_tensor(name)?)?);
        }
        let plain = build(false, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
        let vars = vars.data().lock().unwrap();
        let trained = names.iter().filter(|name| !is_frozen(name)).map(|name| vars[name].clone());
        let (mut optimizer, mut plain_optimizer) =
            (SGD::new(model.vars(), 0.1)?, SGD::new(trained.collect(), 0.1)?);

        for step in 0..3 {
            let mut total = Tensor::zeros((), DType::F32, &Device::Cpu)?;
            for (micro, rank) in
                (0..MICRO_BATCHES).flat_map(|micro| (0..ranks).map(move |rank| (micro, rank)))
            {
                total = loss(|pair, luck| plain.forward(pair, luck), [seed, step, micro, rank])?
                    .iter()
                    .try_fold(total, |sum, loss| sum + loss)?;
            }
            let want = (total / ranks as f64)?.backward()?;

            let own_loss = |micro| {
                let forward =
                    |pair, luck| model.call(pair, |layer, pair| layer.forward(pair, luck));
                loss(forward, [seed, step, micro, mesh.all().rank()])?
                    .map_or_else(|| anyhow::Ok(model.skip()?), Ok)
            };
            // The three ways to accumulate.
            let got = match step {
                0 => {
                    model.accumulate(&own_loss(0)?)?;
                    own_loss(1)?.backward()?
                }
                1 => (own_loss(0)? + own_loss(1)?)?.backward()?,
                _ => {
                    for micro in 0..MICRO_BATCHES {
                        model.accumulate(&own_loss(micro)?)?;
                    }
                    model.take_gradients()?
                }
            };
            for name in &names {
                match (
                    whole_gradient(&model, &got, name)?,
                    want.get(&vars[name]).filter(|_| !is_frozen(name)),
                ) {
                    (Some(got), Some(want)) => assert_close(
                        &got,
                        want,
                        1e-4,
                        &format!("seed {seed}, step {step}, `{name}`"),
                    ),
                    (got, want) => assert_eq!(
                        got.is_some(),
                        want.is_some(),
                        "seed {seed}, step {step}, `{name}`"
                    ),
                }
            }
            optimizer.step(&got)?;
            plain_optimizer.step(&want)?;
        }
        for name in &names {
            assert_close(
                &model.full_tensor(name)?,
                &vars[name],
                1e-5,
                &format!("seed {seed}, `{name}` after training"),
            );
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn sharded_training_equals_unsharded_training() -> Result<()> {
    (0..60).try_for_each(|seed| check(seed).with_context(|| format!("seed {seed}")))
}
