//! Selective activation checkpointing: attention runs once, and nothing else changes.

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_fsdp::nn::{self, Attention, Linear, ops};
use candle_fsdp::{FullyShard, Mesh, RandomState, ShardConfig, Sharder, Unit};
use candle_nn::VarBuilder;

use crate::support::*;

struct InnerBlock(Linear);

impl Module for InnerBlock {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let q = ops::dropout(&x.apply(&self.0)?, 0.3)?;
        Attention::new(4).causal(true).forward(&q, x, x)
    }
}

/// It attends before and after its inner unit, which it calls twice: four times in all.
struct OuterBlock(Unit<InnerBlock>);

impl Module for OuterBlock {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let inner = Attention::new(2).forward(x, x, x)?.apply(&self.0)?.apply(&self.0)?;
        x + Attention::new(8).forward(x, &inner, &inner)?
    }
}

struct Nested(Chain<OuterBlock>);

impl FullyShard for Nested {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        self.0.0.iter().try_for_each(|outer| sharder.shard(&outer.module().0))?;
        self.0.fully_shard(sharder)
    }
}

/// The gradients of two steps, each with two calls that wait for one backward pass.
fn train(mesh: &Mesh, config: ShardConfig) -> Result<Vec<Vec<f64>>> {
    let inner = |vb: VarBuilder| nn::linear(8, 8, vb).map(InnerBlock);
    let outer = |vb: VarBuilder| Unit::new(vb.pp("inner"), inner).map(OuterBlock);
    let model = seeded(mesh, config, |vb| Chain::new(2, vb, outer).map(Nested))?;
    RandomState::new(5).install();
    let loss = |tokens: usize| {
        let x = mesh.all().upload(&noise((2, tokens, 8), tokens as u64))?;
        model.run(|model| model.0.forward(&x))?.sqr()?.sum_all()
    };
    let mut all = Vec::new();
    for tokens in [3, 5] {
        let gradients = (loss(tokens)? + loss(tokens + 1)?)?.backward()?;
        all.extend(model.vars().iter().map(|var| values(gradients.get(var).unwrap())));
    }
    Ok(all)
}

fn checkpointed() -> ShardConfig {
    ShardConfig::new().activation_checkpointing(true)
}

fn has_the_same_gradients(mesh: &Mesh) -> Result<()> {
    let plain = train(mesh, ShardConfig::new())?;
    for every in [1, 2, 3] {
        let config = checkpointed().activation_checkpointing_every(every).keep_attention(true);
        assert_eq!(train(mesh, config)?, plain);
    }
    Ok(())
}

#[test]
fn nested_units_called_twice_get_the_same_gradients() -> Result<()> {
    on_mesh(2, 2, has_the_same_gradients).map(drop)
}

#[cfg(feature = "cuda")]
#[test]
fn nested_units_called_twice_get_the_same_gradients_on_gpus() -> Result<()> {
    on_gpus(2, 2, has_the_same_gradients).map(drop)
}

/// Its random numbers reach its output only through attention.
struct NoisyBlock(Linear);

impl Module for NoisyBlock {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Attention::new(4).forward(&(x.apply(&self.0)? + x.rand_like(0., 1.)?)?, x, x)
    }
}

#[test]
fn a_kept_output_does_not_hide_random_numbers() {
    let outcome = on_mesh(1, 1, |mesh| {
        let block = |vb: VarBuilder| nn::linear(8, 8, vb).map(NoisyBlock);
        let config = checkpointed().keep_attention(true);
        let model = seeded(mesh, config, |vb| Chain::new(1, vb, block))?;
        Ok(model.forward(&noise((1, 3, 8), 0))?.sum_all()?.backward().map(drop)?)
    });
    assert_fails(outcome, &["unit `0`", "attention got other inputs", "random"]);
}
