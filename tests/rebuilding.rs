//! Building, training and dropping a model over and over, in a process that does nothing else.

use anyhow::{Context, Result, ensure};
use candle_core::{Module, Tensor};
use candle_fsdp::optim::{AdamW, Ema};
use candle_fsdp::{
    AutoWrap, Mesh, Policy, ShardConfig, ShardedVarBuilder, Strategy, World, nn, no_sync,
};
use candle_nn::Optimizer;

use crate::noise;

const ROUNDS: usize = 20;
/// The allocator's pools have settled by then.
const SETTLED: usize = 4;
const WIDTH: usize = 512;
/// A round allocates several times this on each rank, so a leak of any one buffer a round would pass it.
const MODEL_BYTES: usize = 4 * WIDTH * WIDTH * 4;

/// Each round has a world of its own, so its shared memory and threads must go too.
pub fn play() -> Result<()> {
    let mut settled = None;
    for round in 0..ROUNDS {
        World::threads(2, train_and_drop)?;
        let now = holdings()?;
        let [bytes, rest @ ..] = *settled.get_or_insert(now);
        ensure!(
            round <= SETTLED || now[0] < bytes + MODEL_BYTES && now[1..] == rest,
            "round {round} holds {now:?}, after {settled:?}"
        );
        settled = settled.filter(|_| round >= SETTLED);
    }
    Ok(())
}

/// It ends with as much as possible still held: kept weights, unreduced gradients and a graph.
fn train_and_drop(world: &World) -> Result<()> {
    let config = ShardConfig::new()
        .policy(Policy::new().strategy(Strategy::GradOp))
        .freeze("0.*")
        .gathered_budget(MODEL_BYTES / 4);
    let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, config)
        .init(|_, _| Some(candle_fsdp::Initial::Drawn(candle_nn::Init::Const(1e-3))))
        .build_auto(AutoWrap::by_size(1), |vb| {
            (0..4)
                .map(|at| nn::linear_no_bias(WIDTH, WIDTH, vb.pp(at)))
                .collect::<Result<Vec<_>, _>>()
        })?;
    let loss = || {
        model.run(|layers| {
            layers
                .iter()
                .try_fold(noise((2, WIDTH), 0), |x: Tensor, layer| layer.forward(&x))?
                .sum_all()
        })
    };
    let _average = Ema::new(&model, 0.9)?;
    AdamW::new(model.vars(), Default::default())?.backward_step(&loss()?)?;
    let _guard = no_sync(&[&model]);
    loss()?.backward()?;
    Ok(loss().map(drop)?)
}

/// Resident bytes, mappings of shared memory, open files and threads.
fn holdings() -> Result<[usize; 4]> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm")?
        .split(' ')
        .nth(1)
        .context("no size in statm")?
        .parse()?;
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let count = |folder| anyhow::Ok(std::fs::read_dir(folder)?.count());
    // A thread that has been joined can stay listed for a moment.
    std::thread::sleep(std::time::Duration::from_millis(20));
    Ok([
        pages * rustix::param::page_size(),
        maps.matches(" rw-s ").count(),
        count("/proc/self/fd")?,
        count("/proc/self/task")?,
    ])
}
