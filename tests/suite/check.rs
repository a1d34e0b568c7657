//! `check_against_unsharded` must fail where something is wrong, and only there.

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_fsdp::nn::{self, Linear};
use candle_fsdp::{Agreement, ShardConfig, ShardedVarBuilder, check_against_unsharded};
use candle_nn::VarBuilder;

use crate::support::*;

type Op = fn(&Tensor) -> candle_core::Result<Tensor>;

/// Attention with a fused projection, whose values reach every weight that a cut softmax does not.
struct Block(Linear, Op);

impl Module for Block {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let qkv = x.apply(&self.0)?.chunk(3, 1)?;
        let scores = (qkv[0].contiguous()?.matmul(&qkv[1].contiguous()?.t()?)? / 2.)?;
        x + self.1(&scores)?.matmul(&qkv[2].contiguous()?)?
    }
}

fn check(seed: u64, sharded: Op, unsharded: Op) -> Result<Agreement> {
    let construct =
        |op| move |vb: VarBuilder| Chain::new(2, vb, |vb| Ok(Block(nn::linear(4, 12, vb)?, op)));
    let mut results = on_mesh(2, 2, |mesh| {
        // The first backward pass would otherwise stop the cuts that this is to find.
        let mut model =
            ShardedVarBuilder::from_seed(seed, mesh, ShardConfig::new().possibly_unused("*"))
                .build(construct(sharded))?;
        let x = noise((5, 4), seed + mesh.all().rank() as u64);
        Ok(check_against_unsharded(
            &mut model,
            construct(unsharded),
            |chain| chain.forward(&x),
            1e-4,
        ))
    })?;
    assert_eq!(format!("{:?}", results[0]), format!("{:?}", results[1]));
    Ok(results.remove(0)?)
}

#[test]
fn a_cut_that_the_first_backward_lets_pass_is_found() {
    let cut = candle_nn::ops::softmax_last_dim;
    for seed in 0..10 {
        assert_fails(check(seed, cut, cut), &["`1.weight`", "is cut", "candle_fsdp::nn"]);
    }
}

#[test]
fn a_difference_in_outputs_or_gradients_is_named() {
    let softmax = nn::ops::softmax_last_dim;
    assert_fails(check(0, |x| nn::ops::softmax_last_dim(&(x * 1.01)?), softmax), &["the outputs"]);
    assert_fails(check(0, candle_nn::ops::softmax_last_dim, softmax), &["most of all that of `"]);
    assert_fails(check(0, |x| x * f64::NAN, softmax), &["the outputs", "inf"]);
}

#[test]
fn kinks_jumps_and_dropout_are_not_taken_for_cuts() -> Result<()> {
    let ops: [Op; 4] = [
        nn::ops::softmax_last_dim,
        Tensor::relu,
        |x| x * x.gt(0.3)?.to_dtype(x.dtype())?,
        |x| nn::ops::dropout(&x.tanh()?, 0.5),
    ];
    for seed in 0..40 {
        let op = ops[seed as usize % ops.len()];
        assert!(check(seed, op, op)?.gradient_error < 1e-5);
    }
    Ok(())
}

/// A class token that starts at zero, as a vision transformer's may, in front of a norm.
struct ZeroToken(Tensor, nn::LayerNorm);

impl Module for ZeroToken {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Tensor::cat(&[&self.0, x], 0)?.apply(&self.1)
    }
}

#[test]
fn a_weight_of_zeros_before_a_norm_is_not_taken_for_a_cut() -> Result<()> {
    let construct = |vb: VarBuilder| {
        let token = vb.get_with_hints((1, 8), "token", candle_nn::init::ZERO)?;
        Ok(Whole(ZeroToken(token, nn::layer_norm(8, 1e-12, vb.pp("norm"))?)))
    };
    on_mesh(2, 2, |mesh| {
        let mut model =
            ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new()).build(construct)?;
        let x = noise((5, 8), mesh.all().rank() as u64);
        Ok(check_against_unsharded(&mut model, construct, |whole| whole.0.forward(&x), 1e-4)?)
    })?;
    Ok(())
}
