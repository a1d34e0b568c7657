//! `nn` in the place of `candle_nn`: its other layers against their definitions or candle's own, in every dtype.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, Module, ModuleT, Tensor};
use candle_fsdp::nn::{self, RNN, VarBuilder, loss, ops};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::layers::check;
use crate::support::*;

type Outcome = candle_core::Result<Tensor>;

/// Names each path in both crates, so it compiles only while `nn` has all of them.
macro_rules! in_both {
    ($($paths:tt)*) => {
        #[allow(unused_imports)]
        mod stock { use candle_nn::{$($paths)*}; }
        #[allow(unused_imports)]
        mod ours { use candle_fsdp::nn::{$($paths)*}; }
    };
}

in_both! {
    AdamW, Func, Init, Module, Optimizer, SGD, Sequential, VarMap,
    activation::{Activation, PReLU, prelu},
    attention::varlen,
    batch_norm::{BatchNorm, BatchNormConfig, batch_norm},
    conv::{Conv1d, Conv2dConfig, ConvTranspose2d, conv_transpose1d_no_bias, conv2d},
    embedding::{Embedding, embedding},
    encoding::one_hot,
    group_norm::{GroupNorm, group_norm},
    init::DEFAULT_KAIMING_NORMAL,
    kv_cache::KvCache,
    layer_norm::{LayerNorm, LayerNormConfig, RmsNorm, layer_norm, rms_norm},
    linear::{Linear, linear_b},
    loss::{binary_cross_entropy_with_logit, cross_entropy, huber, mse, nll},
    ops::{Dropout, Identity, log_softmax, pixel_shuffle, sigmoid, silu, softmax},
    rnn::{Direction, GRU, GRUState, LSTM, LSTMState, RNN, gru, lstm},
    rotary_emb::{rope, rope_i_slow, rope_slow},
    var_builder::SimpleBackend,
}

#[derive(Clone, Copy, Debug)]
struct Geometry {
    stride: usize,
    padding: usize,
    dilation: usize,
    groups: usize,
    /// The output padding, if the convolution is transposed.
    transposed: Option<usize>,
}

impl Geometry {
    fn layer(self, [x, weight, bias]: &[Tensor; 3]) -> Outcome {
        let Self { stride, padding, dilation, groups, transposed } = self;
        let (weight, bias, cudnn_fwd_algo) = (weight.clone(), Some(bias.clone()), None);
        match (x.rank(), transposed) {
            (3, None) => {
                let config = nn::Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo };
                nn::Conv1d::new(weight, bias, config).forward(x)
            }
            (_, None) => {
                let config = nn::Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo };
                nn::Conv2d::new(weight, bias, config).forward(x)
            }
            (3, Some(output_padding)) => {
                let config =
                    nn::ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
                nn::ConvTranspose1d::new(weight, bias, config).forward(x)
            }
            (_, Some(output_padding)) => {
                let config =
                    nn::ConvTranspose2dConfig { padding, output_padding, stride, dilation };
                nn::ConvTranspose2d::new(weight, bias, config).forward(x)
            }
        }
    }

    /// For each tap of a kernel along one axis, the matrix of ones that takes inputs to outputs.
    fn taps(self, inputs: usize, kernel: usize) -> candle_core::Result<Vec<Tensor>> {
        let Self { stride, padding, dilation, transposed, .. } = self;
        let outputs = match transposed {
            None => (inputs + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1,
            Some(more) => (inputs - 1) * stride + dilation * (kernel - 1) + 1 + more - 2 * padding,
        };
        let tap = |tap: usize| {
            let meet = |at: usize| {
                let (from, to) = (at / outputs, at % outputs);
                let (position, pixel) = if transposed.is_some() { (from, to) } else { (to, from) };
                f64::from(position * stride + tap * dilation == pixel + padding)
            };
            Tensor::from_iter((0..inputs * outputs).map(meet), &Device::Cpu)?
                .reshape((inputs, outputs))
        };
        (0..kernel).map(tap).collect()
    }

    fn definition(self, [x, weight, bias]: &[Tensor; 3]) -> Outcome {
        let is_flat = x.rank() == 3;
        let planar = |of: &Tensor| if is_flat { of.unsqueeze(2) } else { Ok(of.clone()) };
        let (x, weight) = (planar(x)?, planar(weight)?);
        let ((batch, _, height, width), (rows, columns, down, across)) =
            (x.dims4()?, weight.dims4()?);
        let still = Self { stride: 1, padding: 0, transposed: None, ..self };
        let mut terms = Vec::new();
        for (i, vertical) in
            (if is_flat { still } else { self }).taps(height, down)?.iter().enumerate()
        {
            for (j, horizontal) in self.taps(width, across)?.iter().enumerate() {
                let moved = vertical.t()?.broadcast_matmul(&x.broadcast_matmul(horizontal)?)?;
                let tap = weight.narrow(2, i, 1)?.narrow(3, j, 1)?;
                let tap = tap.reshape((self.groups, rows / self.groups, columns))?;
                let tap = if self.transposed.is_some() { tap.t()?.contiguous()? } else { tap };
                let mixed =
                    tap.broadcast_matmul(&moved.reshape((batch, self.groups, tap.dim(2)?, ()))?)?;
                terms.push(mixed.reshape((batch, (), moved.dim(2)?, moved.dim(3)?))?);
            }
        }
        let y = Tensor::stack(&terms, 0)?.sum(0)?.broadcast_add(&bias.reshape(((), 1, 1))?)?;
        if is_flat { y.squeeze(2) } else { Ok(y) }
    }
}

#[test]
fn random_convolutions_follow_the_definition() -> Result<()> {
    for seed in 0..48 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (axes, mut draw) =
            (1 + seed as usize % 2, |least, most| rng.random_range(least..=most));
        let stride = draw(1, 3);
        let transposed = (seed % 4 > 1).then(|| draw(0, stride - 1));
        let groups = if seed % 4 == 3 { 1 } else { draw(1, 3) };
        let geometry =
            Geometry { stride, padding: draw(0, 2), dilation: draw(1, 2), groups, transposed };
        let (rows, columns) = (groups * draw(1, 3), draw(1, 3));
        let [inputs, outputs] =
            if transposed.is_some() { [rows, groups * columns] } else { [groups * columns, rows] };
        let (x, weight) = (
            [draw(1, 3), inputs, draw(7, 12), draw(7, 12)],
            [rows, columns, draw(1, 4), draw(1, 4)],
        );
        println!("seed {seed}: {geometry:?}");
        check(
            [&x[..2 + axes], &weight[..2 + axes], &[outputs]],
            |t| geometry.layer(t),
            |t| geometry.definition(t),
        )?;
    }
    Ok(())
}

#[test]
fn a_batch_too_large_to_unfold_at_once_equals_its_samples() -> Result<()> {
    let config = nn::Conv2dConfig { padding: 8, ..Default::default() };
    let run = |at_once: usize| {
        let (x, weight) = (noise((3, 1, 150, 150), 0), noise((2, 1, 17, 17), 1));
        let (x, weight) =
            (candle_core::Var::from_tensor(&x)?, candle_core::Var::from_tensor(&weight)?);
        let layer = nn::Conv2d::new(weight.as_tensor().clone(), None, config);
        let parts = (0..3).step_by(at_once).map(|at| layer.forward(&x.narrow(0, at, at_once)?));
        let y = Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?;
        let gradients = y.sqr()?.sum_all()?.backward()?;
        anyhow::Ok([y, gradients.get(&x).unwrap().clone(), gradients.get(&weight).unwrap().clone()])
    };
    for (got, want) in run(3)?.iter().zip(&run(1)?) {
        assert_close(got, want, 1e-5, "in chunks");
    }
    Ok(())
}

#[test]
fn convolutions_that_do_not_fit_are_refused() {
    let fine = Geometry { stride: 1, padding: 0, dilation: 1, groups: 1, transposed: None };
    let tensors = |x: &[usize], bias| [noise(x, 0), noise((4, 2, 3), 1), noise(bias, 2)];
    assert!(fine.layer(&tensors(&[1, 2, 3], 4)).is_ok());
    for (geometry, x, bias) in [
        (fine, &[1, 3, 5][..], 4),
        (fine, &[1, 2, 2], 4),
        (fine, &[1, 2, 5, 5], 4),
        (fine, &[1, 2, 5], 3),
        (Geometry { stride: 0, ..fine }, &[1, 2, 5], 4),
        (Geometry { groups: 3, ..fine }, &[1, 6, 5], 4),
    ] {
        assert_fails(geometry.layer(&tensors(x, bias)), &["a weight of [4, 2, 3]", "cannot take"]);
    }
}

/// A builder that hands out `tensors` under `names`.
fn builder(names: &[&str], tensors: &[Tensor]) -> VarBuilder<'static> {
    let named =
        HashMap::from_iter(names.iter().map(|name| name.to_string()).zip(tensors.iter().cloned()));
    VarBuilder::from_tensors(named, tensors[0].dtype(), &Device::Cpu)
}

/// Compares `body` on our layers with `body` on candle's in f64. The shapes are long enough for a sum in bf16 to fail.
macro_rules! like_candles {
    ($shapes:expr, |$t:pat_param| $body:expr) => {
        check(
            $shapes,
            |$t| $body,
            |$t| {
                use candle_nn as nn;
                $body
            },
        )
    };
}

#[test]
fn norms_of_channels_and_prelu_are_candles() -> Result<()> {
    let shapes: [&[usize]; 3] = [&[3, 6, 21, 19], &[6], &[6]];
    like_candles!(shapes, |t| nn::group_norm(2, 6, 1e-2, builder(&["weight", "bias"], &t[1..]))?
        .forward(&t[0]))?;
    like_candles!([shapes[0], &[6]], |[x, weight]| nn::PReLU::new(weight.clone(), false)
        .forward(x))?;
    like_candles!(shapes, |[x, weight, bias]| {
        let statistics = [weight.zeros_like()?, weight.ones_like()?];
        let tensors = [[weight.clone(), bias.clone()], statistics].concat();
        let norm = nn::batch_norm(
            6,
            1e-2,
            builder(&["weight", "bias", "running_mean", "running_var"], &tensors),
        )?;
        // The second call uses the statistics that the first has left.
        norm.forward_t(x, true)? + norm.forward_t(x, false)?
    })
}

#[test]
fn batch_norm_learns_nothing_in_evaluation() -> Result<()> {
    let vb = VarBuilder::from_varmap(&nn::VarMap::new(), DType::BF16, &Device::Cpu);
    let (norm, x) = (nn::batch_norm(2, 1e-5, vb)?, (noise((9, 2), 0) + 3.)?.to_dtype(DType::BF16)?);
    let evaluating = candle_fsdp::eval_mode();
    norm.forward_t(&x, true)?;
    assert_eq!(values(norm.running_mean()), [0.; 2]);
    drop(evaluating);
    norm.forward_t(&x, true)?;
    assert!(values(norm.running_mean()).iter().all(|mean| *mean > 0.2));
    Ok(())
}

#[test]
fn recurrent_layers_are_candles() -> Result<()> {
    let names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"];
    let small = |t: &[Tensor]| t.iter().map(|weight| weight * 0.25).collect::<Result<Vec<_>, _>>();
    like_candles!([&[7, 4, 5], &[44, 5], &[44, 11], &[44], &[44]], |t| {
        let layer = nn::lstm(5, 11, Default::default(), builder(&names, &small(&t[1..])?))?;
        layer.states_to_tensor(&layer.seq(&t[0])?)
    })?;
    like_candles!([&[7, 4, 5], &[33, 5], &[33, 11], &[33], &[33]], |t| {
        let layer = nn::gru(5, 11, Default::default(), builder(&names, &small(&t[1..])?))?;
        layer.states_to_tensor(&layer.seq(&t[0])?)
    })
}

#[test]
fn softmaxes_and_losses_are_candles() -> Result<()> {
    let long: &[usize] = &[700, 3];
    like_candles!([long], |[x]| nn::ops::softmax(x, 0)? * 700.)?;
    like_candles!([long], |[x]| nn::ops::log_softmax(x, 0))?;
    like_candles!([long, long], |[x, y]| nn::loss::mse(x, y)? * 100.)?;
    like_candles!([long, long], |[x, y]| nn::loss::huber(x, y, 0.5)? * 100.)?;
    like_candles!([long, long], |[x, y]| nn::loss::binary_cross_entropy_with_logit(x, y)? * 100.)?;
    let targets = Tensor::from_iter((0..700u32).map(|at| at % 3), &Device::Cpu)?;
    like_candles!([long], |[x]| nn::loss::nll(&x.abs()?, &targets)? * 100.)?;

    let (logits, labels) =
        (Tensor::new(&[200f32, -200.], &Device::Cpu)?, Tensor::new(&[0f32, 0.], &Device::Cpu)?);
    assert_eq!(values(&loss::binary_cross_entropy_with_logit(&logits, &labels)?), [100.]);
    Ok(())
}

#[test]
fn in_f32_cures_what_candle_cannot_do_in_bf16() -> Result<()> {
    let body = |[x, shift]: [Tensor; 2]| {
        let larger = x.broadcast_add(&shift)?.upsample_nearest2d(40, 40)?;
        larger.matmul(&larger)
    };
    check([&[2, 3, 20, 20], &[1]], |[x, shift]| ops::in_f32([x, shift], body), |t| body(t.clone()))
}
