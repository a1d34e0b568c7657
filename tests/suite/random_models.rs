//! Random trees of units, on random meshes and with random options, against the same model unsharded on candle's own ops.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Shape, Tensor, Var};
use candle_fsdp::{
    AutoWrap, BackwardPrefetch, CpuOffload, FullyShard, Hardware, Mesh, Placement, Policy, Reshard,
    ShardConfig, Sharder, Strategy, Unit, World, defer_all_reduce, no_sync,
};
use candle_nn::{Init, Optimizer, SGD, VarBuilder, VarMap};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

const WIDTH: usize = 3;
const MICRO_BATCHES: usize = 2;

/// What the units of one model may choose from.
#[derive(Clone, Copy)]
struct Options {
    may_fuse: bool,
    shard_size: usize,
    overlaps: bool,
    /// Units may then be replicated or offloaded beside others, so they cannot share a weight.
    mixes_replicas: bool,
}

fn pick<T: Copy>(random: &mut ChaCha8Rng, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())]
}

fn random_policy(random: &mut ChaCha8Rng, options: Options) -> Policy {
    let (full, sizes) = (Policy::new().strategy(Strategy::Full), 2..options.shard_size);
    let mut residencies = vec![
        Policy::new(),
        full,
        Policy::new().strategy(Strategy::GradOp),
        full.reshard_after_forward(Reshard::Never),
        full.reshard_after_backward(false),
    ];
    for size in sizes.filter(|size| options.shard_size.is_multiple_of(*size)) {
        residencies.extend([full.reshard_after_forward(Reshard::ToGroupOf(size)); 2]);
    }
    residencies.extend(options.mixes_replicas.then_some(Policy::new().strategy(Strategy::None)));
    let offloads = options.mixes_replicas && random.random_bool(0.4);
    let policy = pick(random, &residencies);
    let policy = if offloads { policy.cpu_offload(CpuOffload::new()) } else { policy };
    if !options.overlaps || random.random_bool(0.5) {
        return policy;
    }
    let backward =
        pick(random, &[BackwardPrefetch::Before, BackwardPrefetch::After, BackwardPrefetch::Off]);
    policy.forward_prefetch(random.random_range(0..4)).backward_prefetch(backward)
}

fn random_config(random: &mut ChaCha8Rng, options: Options) -> ShardConfig {
    let (salt, odds): (u64, _) = (random.random(), pick(random, &[0., 0.6]));
    let placement = move |name: &str, shape: &Shape| {
        let mut random = ChaCha8Rng::seed_from_u64(
            name.bytes().fold(salt, |hash, byte| hash.wrapping_mul(31) ^ u64::from(byte)),
        );
        match random.random_range(0..=shape.rank()) {
            _ if !random.random_bool(odds) => Placement::Elements,
            0 => Placement::Replicated,
            dim => Placement::Dimension(dim - 1),
        }
    };
    ShardConfig::new()
        .possibly_unused("*")
        .placement(placement)
        .fusion_and_overlap(options.overlaps)
        .gathered_budget(pick(random, &[0, 0, 120, usize::MAX]))
        .policy(random_policy(random, options))
}

/// Two tensors in and two out, with children that are called in any order, some twice, some never.
struct Layer {
    linear: Box<dyn Module + Send + Sync>,
    gain: Tensor,
    /// Ours makes its output again in the backward pass, from this weight, inside whichever child needs it.
    norm: Box<dyn Module + Send + Sync>,
    children: Vec<Unit<Layer>>,
    calls: Vec<usize>,
    sharded: bool,
    checkpointed: bool,
    policy: Policy,
}

impl Layer {
    fn new(
        random: &mut ChaCha8Rng,
        depth: usize,
        options: Options,
        vb: VarBuilder,
    ) -> candle_core::Result<Self> {
        // Some layers share their weight with others, wherever those are.
        let owner = if random.random_bool(0.3) && !options.mixes_replicas {
            vb.root().pp("tied")
        } else {
            vb.clone()
        };
        let weight =
            owner.get_with_hints((WIDTH, WIDTH), "weight", Init::Randn { mean: 0., stdev: 0.5 })?;
        let bias = Some(vb.get_with_hints(WIDTH, "bias", Init::Uniform { lo: -1., up: 1. })?);
        let count = if depth == 0 { 0 } else { random.random_range(1..=3) };
        let children = (0..count)
            .map(|at| Unit::new(vb.pp(at), |vb| Self::new(random, depth - 1, options, vb)))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            linear: match random.random_bool(0.5) && options.may_fuse {
                true => Box::new(candle_fsdp::nn::Linear::new(weight, bias)),
                false => Box::new(candle_nn::Linear::new(weight, bias)),
            },
            gain: vb.get_with_hints((), "gain", Init::Const(0.5))?,
            norm: {
                let scale = vb.get_with_hints(WIDTH, "scale", Init::Uniform { lo: 0.5, up: 1. })?;
                match options.may_fuse {
                    true => Box::new(candle_fsdp::nn::RmsNorm::new(scale, 0.5)),
                    false => {
                        Box::new(move |x: &Tensor| candle_nn::ops::rms_norm_slow(x, &scale, 0.5))
                    }
                }
            },
            children,
            calls: (0..count).map(|_| random.random_range(0..count)).collect(),
            sharded: random.random_bool(0.8),
            checkpointed: random.random_bool(0.3),
            policy: random_policy(random, options),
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
                pair.0 = self.norm.forward(&pair.0)?;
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
                sharder.shard_with(child, child.module().policy)?;
            }
            if child.module().checkpointed {
                sharder.checkpoint(child)?;
            }
        }
        Ok(())
    }
}

/// A root, and whether what it leaves unsharded is then wrapped automatically.
struct Tree(Layer, bool);

impl FullyShard for Tree {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        self.0.fully_shard(sharder)?;
        if self.1 { sharder.shard_by(&AutoWrap::by_size(WIDTH * WIDTH)) } else { Ok(()) }
    }
}

/// The loss of one micro-batch of one rank, or `None` if the rank has no data for it.
fn loss(
    forward: impl FnOnce((Tensor, Tensor), u64) -> candle_core::Result<(Tensor, Tensor)>,
    key: [usize; 4],
    device: &Device,
) -> Result<Option<Tensor>> {
    let luck = key.iter().fold(0, |luck, part| luck * 100 + *part as u64);
    if ChaCha8Rng::seed_from_u64(!luck).random_bool(0.25) {
        return Ok(None);
    }
    let input = |seed| noise((2, WIDTH), seed).to_device(device);
    let (a, b) = forward((input(luck)?, input(luck + 1)?), luck)?;
    Ok(Some((a.sqr()? + b.sin()?)?.mean_all()?))
}

fn check(seed: usize, hardware: Hardware) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
    let (ranks, shard_size) =
        [(1, 1), (2, 2), (2, 1), (3, 3), (4, 2), (5, 5), (4, 4), (6, 3)][seed % 8];
    let depth = random.random_range(1..=3);
    let options = Options {
        may_fuse: false,
        shard_size,
        overlaps: random.random_bool(0.85),
        mixes_replicas: random.random_bool(0.4),
    };
    let (config, wraps_layers) = (random_config(&mut random, options), random.random_bool(0.25));
    let (ignores, deferral) = (random.random_bool(0.3), random.random_range(0..3));
    let build = |may_fuse, vb: VarBuilder| {
        Layer::new(&mut random.clone(), depth, Options { may_fuse, ..options }, vb)
    };
    let names: BTreeSet<String> = {
        let all = VarMap::new();
        build(false, VarBuilder::from_varmap(&all, DType::F32, &Device::Cpu))?;
        all.data().lock().unwrap().keys().cloned().collect()
    };
    let is_frozen = |name: &str| {
        seed % 7 == 1 && name.starts_with("0.") || seed % 5 == 2 && name.ends_with("weight")
    };
    let config = names.iter().filter(|name| is_frozen(name)).fold(config, ShardConfig::freeze);
    let is_ignored = |name: &str| ignores && name.ends_with("0.bias");
    let config = if ignores { config.ignore("*0.bias") } else { config };

    let train = |world: &World| {
        let mesh = &Mesh::hybrid(world, shard_size)?;
        let model = seeded(mesh, config.clone(), |vb| Ok(Tree(build(true, vb)?, wraps_layers)))?;
        let vars = VarMap::new();
        for name in &names {
            vars.data().lock().unwrap().insert(
                name.clone(),
                Var::from_tensor(&model.full_tensor(name)?.to_device(&Device::Cpu)?)?,
            );
        }
        let plain = build(false, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
        let vars = vars.data().lock().unwrap();
        let trained = names.iter().filter(|name| !is_frozen(name)).map(|name| vars[name].clone());
        let (mut optimizer, mut plain_optimizer) = (
            SGD::new([model.vars(), model.ignored_vars()].concat(), 0.1)?,
            SGD::new(trained.collect(), 0.1)?,
        );

        for step in 0..3 {
            let mut total = Tensor::zeros((), DType::F32, &Device::Cpu)?;
            for (micro, rank) in
                (0..MICRO_BATCHES).flat_map(|micro| (0..ranks).map(move |rank| (micro, rank)))
            {
                total = loss(
                    |pair, luck| plain.forward(pair, luck),
                    [seed, step, micro, rank],
                    &Device::Cpu,
                )?
                .iter()
                .try_fold(total, |sum, loss| sum + loss)?;
            }
            let want = (total / ranks as f64)?.backward()?;

            let own_loss = |micro| {
                let forward =
                    |pair, luck| model.call(pair, |tree, pair| tree.0.forward(pair, luck));
                loss(forward, [seed, step, micro, mesh.all().rank()], &world.device())?
                    .map_or_else(|| anyhow::Ok(model.skip()?), Ok)
            };
            let deferred = || match deferral {
                0 => Ok(None),
                1 if ranks > shard_size => defer_all_reduce(&[&model]).map(Some),
                _ => Ok(Some(no_sync(&[&model]))),
            };
            // The three ways to accumulate.
            let mut got = match step {
                0 => {
                    match deferred()? {
                        Some(_guard) => own_loss(0)?.backward()?,
                        None => model.accumulate(&own_loss(0)?)?,
                    };
                    own_loss(1)?.backward()?
                }
                1 => (own_loss(0)? + own_loss(1)?)?.backward()?,
                _ => {
                    let _guard = deferred()?;
                    for micro in 0..MICRO_BATCHES {
                        model.accumulate(&own_loss(micro)?)?;
                    }
                    model.take_gradients()?
                }
            };
            // An ignored weight's gradient is the rank's own, so averaging it is up to the caller.
            for var in model.ignored_vars() {
                let own = got.remove(&var);
                let users =
                    mesh.all().all_reduce(&Tensor::new(u32::from(own.is_some()), &Device::Cpu)?)?;
                let sum = mesh.all().all_reduce(&own.unwrap_or(var.zeros_like()?))?;
                if users.to_scalar::<u32>()? > 0 {
                    got.insert(&var, (sum / ranks as f64)?);
                }
            }
            assert_eq!(
                model.ignored_vars().len(),
                names.iter().filter(|name| is_ignored(name) && !is_frozen(name)).count()
            );
            for name in &names {
                match (
                    model.full_gradient(&got, name)?,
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
        anyhow::Ok(())
    };
    World::threads_on(hardware, ranks, train)?;
    Ok(())
}

/// `SEEDS` asks for another number.
fn check_seeds(count: usize, hardware: Hardware) -> Result<()> {
    (0..std::env::var("SEEDS").map_or(Ok(count), |seeds| seeds.parse())?)
        .try_for_each(|seed| check(seed, hardware).with_context(|| format!("seed {seed}")))
}

#[test]
fn sharded_training_equals_unsharded_training() -> Result<()> {
    check_seeds(48, Hardware::Cpu)
}

#[cfg(feature = "cuda")]
#[test]
fn sharded_training_on_gpus_equals_unsharded_training() -> Result<()> {
    check_seeds(12, Hardware::Cuda)
}
