//! Shards a model of stock `candle_nn` layers: `candle-fsdp-run --nproc 2 own-model`.

use candle_core::{Device, Module, Result, Tensor};
use candle_fsdp::{FullyShard, Mesh, ShardConfig, ShardedVarBuilder, Sharder, Unit, World};
use candle_nn::{AdamW, Linear, Optimizer, VarBuilder, linear, loss};

struct Block(Linear, Linear);

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + (x.apply(&self.0)?.relu()?.apply(&self.1)? * 0.1)?
    }
}

struct Net {
    blocks: Vec<Unit<Block>>, // a Unit's weights exist only while it runs
    head: Linear,
}

impl Net {
    fn new(vb: VarBuilder) -> Result<Self> {
        let block = |vb: VarBuilder| {
            Ok(Block(linear(16, 64, vb.pp("up"))?, linear(64, 16, vb.pp("down"))?))
        };
        let blocks = (0..4).map(|at| Unit::new(vb.pp("blocks").pp(at), block));
        Ok(Self { blocks: blocks.collect::<Result<_>>()?, head: linear(16, 1, vb.pp("head"))? })
    }
}

impl Module for Net {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.blocks.iter().try_fold(x.clone(), |x, block| x.apply(block))?.apply(&self.head)
    }
}

impl FullyShard for Net {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.blocks.iter().try_for_each(|block| sharder.shard(block)) // the root takes the head
    }
}

fn main() -> Result<()> {
    let world = World::from_env()?;
    let mesh = Mesh::sharded(&world)?;
    let net = ShardedVarBuilder::from_seed(0, &mesh, ShardConfig::new()).build(Net::new)?;
    let mut optimizer = AdamW::new_lr(net.vars(), 3e-3)?; // it sees only this rank's shards

    for step in 0..=300 {
        let x = Tensor::randn(0f32, 1., (64, 16), &Device::Cpu)?; // each rank has its own batch
        let loss = loss::mse(&net.forward(&x)?, &x.abs()?.max_keepdim(1)?)?;
        optimizer.backward_step(&loss)?;
        if world.rank() == 0 && step % 100 == 0 {
            println!("step {step}: loss {:.3}", loss.to_scalar::<f32>()?);
        }
    }
    Ok(())
}
