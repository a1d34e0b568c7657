//! Each option of sharded training on a small Llama: it must train as one CPU rank does, and change what
//! it claims to. It takes a world of any back end, of one rank or of an even number.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
use candle_fsdp::optim::ParamsAdamW8bit;
use candle_fsdp::{
    AutoWrap, BaseDtype, Collective, CpuOffload, Fp8, Fp8Format, Lora, Mesh, MixedPrecision,
    Placement, Policy, Reshard, ShardConfig, ShardedVarBuilder, Strategy, World,
};
use candle_fsdp_models::llama::Llama;
use candle_fsdp_models::wan::Wan;

use crate::compare::{Tally, error};
use crate::networks::{Model, Sizes};
use crate::training::{EXACT, Manner, Recipe, Run, Sync};

/// Of the losses, the gradient norms and the update. Rounding to e4m3 is off by up to 6%.
const IN_FP8: [f64; 3] = [2e-2, 0.1, 0.3];
const IN_F16: [f64; 3] = [1e-3, 5e-3, 2e-2];

struct Case {
    name: &'static str,
    /// It is left out of a smaller world.
    ranks: usize,
    replicas: usize,
    config: ShardConfig,
    manner: Manner,
    limits: [f64; 3],
    /// Whether a run differs as it should from a plain one on the same mesh.
    shows: fn(&Run, &Run) -> bool,
}

impl Case {
    fn new(
        name: &'static str,
        ranks: usize,
        config: ShardConfig,
        shows: fn(&Run, &Run) -> bool,
    ) -> Self {
        Self { name, ranks, replicas: 1, config, manner: Manner::default(), limits: EXACT, shows }
    }

    fn hybrid(self) -> Self {
        Self { replicas: 2, ..self }
    }

    fn sync(self, sync: Sync) -> Self {
        Self { manner: Manner { sync, ..self.manner }, ..self }
    }

    fn within(self, limits: [f64; 3]) -> Self {
        Self { limits, ..self }
    }
}

/// The bytes of a run, as a share of the plain one's.
fn share(kind: Collective, run: &Run, plain: &Run) -> f64 {
    run.sent.of(kind).bytes as f64 / plain.sent.of(kind).bytes as f64
}

fn cases() -> Vec<Case> {
    let with = |policy| ShardConfig::new().policy(policy);
    let (plain, fp8) = (ShardConfig::new, Fp8::new().block_size(32).min_elements(100));
    let offloaded = Policy::new().cpu_offload(CpuOffload::new());
    let in_f16 = plain().mixed_precision(MixedPrecision::new(DType::F16).reduce_dtype(DType::F16));
    let by_shape = |_: &str, shape: &candle_core::Shape| match shape.rank() {
        1 => Placement::Replicated,
        _ => Placement::Dimension(1),
    };
    vec![
        Case::new(
            "the strategy GradOp",
            2,
            with(Policy::new().strategy(Strategy::GradOp)),
            |run, plain| share(AllGather, run, plain) < 0.7,
        ),
        Case::new(
            "the strategy None",
            2,
            with(Policy::new().strategy(Strategy::None)),
            |run, plain| share(AllGather, run, plain) == 0.,
        ),
        Case::new(
            "resharding to groups of two",
            4,
            with(Policy::new().reshard_after_forward(Reshard::ToGroupOf(2))),
            |run, plain| share(AllGather, run, plain) < 0.95,
        ),
        Case::new("placements", 2, plain().placement(by_shape), |run, plain| {
            share(AllReduce, run, plain) > 2. && run.shards.iter().any(|shard| shard.rank() == 2)
        }),
        Case::new("no_sync", 2, plain(), |run, plain| share(ReduceScatter, run, plain) < 0.6)
            .sync(Sync::Never),
        Case::new("a deferred all-reduce", 2, plain(), |run, plain| {
            share(AllReduce, run, plain) < 0.6
        })
        .hybrid()
        .sync(Sync::InShardGroup),
        Case::new("offload", 1, with(offloaded), |run, _| run.stepped_on_host == run.shards.len()),
        Case::new(
            "offload of the blocks, not pinned",
            1,
            plain().policy_for(
                "*layers*",
                Policy::new().cpu_offload(CpuOffload::new().pin_memory(false)),
            ),
            |run, plain| {
                (1..run.shards.len()).contains(&run.stepped_on_host) || plain.stepped_on_host > 0
            },
        ),
        Case::new("offload and a deferred all-reduce", 2, with(offloaded), |run, plain| {
            share(AllReduce, run, plain) < 0.6
        })
        .hybrid()
        .sync(Sync::InShardGroup),
        Case::new("fp8", 2, with(Policy::new().fp8(fp8.embeddings(true))), |run, plain| {
            share(AllGather, run, plain) < 0.5 && share(ReduceScatter, run, plain) < 0.5
        })
        .within(IN_FP8),
        Case::new(
            "offload, and gradients in e5m2 between replicas",
            2,
            with(offloaded.fp8(fp8.format(Fp8Format::E5m2).one_scale().gathers(false))),
            |run, plain| share(AllReduce, run, plain) < 0.5,
        )
        .hybrid()
        .within(IN_FP8),
        Case {
            manner: Manner { loss_scale: Some(2f64.powi(21)), ..Manner::default() },
            ..Case::new("f16 with loss scaling", 1, in_f16, |run, _| run.overflows > 0)
                .within(IN_F16)
        },
    ]
}

/// Every rank must call it.
pub fn check(world: &World) -> Result<()> {
    // Two micro-batches, in the second of which most ranks are idle.
    let sizes = &Sizes::llama(6);
    let (recipe, mut tally) =
        (Recipe { sizes, steps: 2, batch: world.size() + 1 }, Tally::default());
    let train = |replicas: usize, config, manner| {
        recipe.train::<Llama>(&Mesh::hybrid(world, world.size() / replicas)?, config, manner)
    };
    let on_one_cpu = |config| {
        recipe.train::<Llama>(&Mesh::sharded(&World::single()?)?, config, Manner::default())
    };

    let want = on_one_cpu(ShardConfig::new())?;
    let plain = (1..=world.size().min(2))
        .map(|replicas| train(replicas, ShardConfig::new(), Manner::default()));
    let plain = plain.collect::<Result<Vec<_>>>()?;
    for case in cases().into_iter().filter(|case| case.ranks <= world.size()) {
        let run = train(case.replicas, case.config, case.manner)?;
        run.compare(&want, case.name, case.limits, &mut tally);
        tally.expect(
            &format!("the effect of {}", case.name),
            (case.shows)(&run, &plain[case.replicas - 1]),
        );
    }

    let adapted = ShardConfig::new().lora(Lora::new(2));
    let run = train(1, adapted.clone(), Manner::default())?;
    let want = on_one_cpu(adapted.clone())?;
    run.compare(&want, "LoRA", EXACT, &mut tally);
    // A GPU multiplies the adapters in the compute dtype.
    let in_bf16 = train(1, adapted.mixed_precision(MixedPrecision::bf16()), Manner::default())?;
    in_bf16.compare(&want, "LoRA in bf16", [5e-3, 3e-2, 0.1], &mut tally);
    tally.expect(
        "the effect of LoRA",
        world.size() == 1 || share(ReduceScatter, &run, &plain[0]) < 0.7,
    );
    if world.size() > 1 {
        tally.add("a weight in fp8", fp8_against_candles(world), 1e-6);
    }
    check_long_samples::<Wan>("Wan", &Sizes::wan(16), world, &mut tally)?;
    check_long_samples::<Llama>("Llama", &Sizes::llama(16), world, &mut tally)?;
    check_8_bits(world, &mut tally)?;
    tally.finish()
}

/// Sequence parallelism, tiles and offloaded activations. On four ranks, some have no head.
fn check_long_samples<M: Model>(
    name: &str,
    sizes: &Sizes,
    world: &World,
    tally: &mut Tally,
) -> Result<()> {
    let train = |mesh: Mesh, config| {
        Recipe { sizes, steps: 2, batch: 2 }.train::<M>(&mesh, config, Manner::default())
    };
    let want = train(Mesh::sharded(&World::single()?)?, ShardConfig::new())?;
    let lean = ShardConfig::new()
        .activation_checkpointing(true)
        .keep_attention(true)
        .offload_activations(true)
        .token_tiles(2);
    let in_bf16 = lean.clone().mixed_precision(MixedPrecision::bf16());
    for (settings, config, limits) in [("f32", lean, EXACT), ("bf16", in_bf16, [5e-3, 3e-2, 0.1])] {
        let case = format!("{name} on shared samples, in tiles and offloaded, in {settings}");
        let run = train(Mesh::sharded(world)?.with_sequence(world.size())?, config)?;
        run.compare(&want, &case, limits, tally);
        tally.expect(
            &format!("the exchanges of {case}"),
            world.size() == 1 || run.sent.of(AllToAll).bytes > 0,
        );
    }
    Ok(())
}

/// Each against one CPU rank with the same settings.
fn check_8_bits(world: &World, tally: &mut Tally) -> Result<()> {
    let (sizes, alone) = (&Sizes::llama(128), World::single()?);
    let base = |dtype| ShardConfig::new().lora(Lora::new(2)).base_dtype(dtype);
    let offloaded = Policy::new().cpu_offload(CpuOffload::new());
    for (case, config, moments_in_8_bits) in [
        ("an int8 base", base(BaseDtype::Int8), false),
        ("an offloaded fp8 base", base(BaseDtype::Fp8).policy(offloaded), false),
        ("8-bit moments", ShardConfig::new().placement(ParamsAdamW8bit::placement), true),
    ] {
        let (recipe, manner) = (
            Recipe { sizes, steps: 3, batch: 2 },
            Manner { moments_in_8_bits, ..Manner::default() },
        );
        let train = |world| recipe.train::<Llama>(&Mesh::sharded(world)?, config.clone(), manner);
        train(world)?.compare(&train(&alone)?, case, EXACT, tally);
    }
    Ok(())
}

/// A linear layer's product with the identity is the weight that was gathered.
fn fp8_against_candles(world: &World) -> Result<f64> {
    const BLOCK: usize = 32;
    let config =
        ShardConfig::new().policy(Policy::new().fp8(Fp8::new().block_size(BLOCK).min_elements(0)));
    let layer = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, config)
        .build_auto(AutoWrap::by_size(usize::MAX), |vb| {
            candle_nn::linear_no_bias(BLOCK, 4 * world.size(), vb)
        })?;
    let weight = layer.full_tensor("weight")?.to_device(&Device::Cpu)?;
    let scales = (weight.abs()?.max_keepdim(1)? / 448.)?;
    let rounded = weight.broadcast_div(&scales)?.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)?;
    let want = rounded.broadcast_mul(&scales)?;
    ensure!(error(&want, &weight)? > 0.01, "the reference is not rounded");
    error(&layer.forward(&Tensor::eye(BLOCK, DType::F32, &world.device())?)?.t()?, &want)
}
