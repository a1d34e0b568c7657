//! Each layer on the GPU against the CPU's kernel, forward and backward, in each dtype.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::nn::{self, loss, ops, rotary_emb};
use candle_fsdp_tests::compare::{Tally, error};
use candle_fsdp_tests::noise;

/// Attention's weights and the logits' gradients may be rounded to a narrow dtype too.
pub const DTYPES: [(DType, f64); 3] =
    [(DType::F32, 1e-5), (DType::BF16, 1.5e-2), (DType::F16, 2e-3)];

type Layer = Box<dyn Fn(&[Tensor]) -> candle_core::Result<Tensor> + Sync>;
pub type Case = (&'static str, Vec<Vec<usize>>, Layer);

pub fn case(
    name: &'static str,
    shapes: &[&[usize]],
    layer: impl Fn(&[Tensor]) -> candle_core::Result<Tensor> + Sync + 'static,
) -> Case {
    (name, shapes.iter().map(|shape| shape.to_vec()).collect(), Box::new(layer))
}

fn linear(t: &[Tensor]) -> candle_core::Result<Tensor> {
    nn::Linear::new(t[1].clone(), t.get(2).cloned()).forward(&t[0])
}

/// `[batch, tokens]` of ids below `count`, some repeated, and every fifth `fifth`.
fn ids(batch: usize, tokens: usize, count: usize, fifth: i64) -> candle_core::Result<Tensor> {
    let id = |at: usize| if at % 5 == 4 { fifth } else { (at * at % count) as i64 };
    Tensor::from_iter((0..batch * tokens).map(id), &Device::Cpu)?.reshape((batch, tokens))
}

fn cases(batch: usize, tokens: usize, width: usize) -> Vec<Case> {
    let (x, row, per_sample, classes) =
        (&[batch, tokens, width][..], &[width][..], &[batch, 1, width][..], 2 * width + 1);
    let rope = |rotate: fn(&Tensor, &Tensor, &Tensor) -> _, table: Vec<usize>| {
        move |t: &[Tensor]| {
            rotate(
                &t[0],
                &noise(&*table, 7).to_device(t[0].device())?,
                &noise(&*table, 8).to_device(t[0].device())?,
            )
        }
    };
    let attention = |size, causal| {
        move |t: &[Tensor]| nn::Attention::new(size).causal(causal).forward(&t[0], &t[1], &t[2])
    };
    let (text, grouped) = (&[batch, 19, 48][..], &[batch, tokens + 3, 14][..]);
    let (pairs, outputs) = if width.is_multiple_of(8) { (16, 40) } else { (5, 37) };
    let heads = &[batch, tokens, 6 * pairs][..];
    vec![
        case("linear", &[x, &[outputs, width], &[outputs]], linear),
        case("linear without a bias", &[x, &[1, width]], linear),
        case("linear twice", &[x, &[width, width]], |t| ops::add(&linear(t)?, &linear(t)?)),
        case("linear with an f32 weight", &[x, &[5, width]], |t| {
            linear(&[t[0].clone(), t[1].to_dtype(DType::F32)?])
        }),
        case("experts, one of them idle", &[x, &[4, 5, width]], move |t| {
            // Fixed, since rounding could send a token elsewhere.
            let logits = (noise((batch, tokens, 4), 7)
                .broadcast_sub(&Tensor::new(&[0f32, 9., 0., 0.], &Device::Cpu)?))?;
            let routing = nn::Routing::top_k(&logits.to_device(t[0].device())?, 2, true)?;
            routing.combine(&ops::grouped_linear(
                &routing.permute(&t[0])?,
                &t[1],
                routing.counts(),
            )?)
        }),
        case("dropout", &[x], |t| {
            candle_fsdp::RandomState::new(0).install();
            ops::dropout(&t[0], 0.3)
        }),
        case("rms norm", &[x, row], |t| ops::rms_norm(&t[0], &t[1], 0.1)),
        case("layer norm", &[x, row, row], |t| ops::layer_norm(&t[0], &t[1], &t[2], 0.1)),
        case("modulated layer norm", &[x, per_sample, per_sample], |t| {
            ops::modulated_layer_norm(&t[0], &t[1], &t[2], 0.1)
        }),
        case("rms norm modulated by token", &[x, x, x], |t| {
            ops::modulated_rms_norm(&t[0], &t[1], &t[2], 0.1)
        }),
        case("gated add", &[x, x, per_sample], |t| ops::gated_add(&t[0], &t[1], &t[2])),
        case("gelu", &[x], |t| ops::gelu(&t[0])),
        case("exact gelu", &[x], |t| ops::gelu_erf(&t[0])),
        case("gelu_mul", &[x, x], |t| ops::gelu_mul(&t[0], &t[1])),
        case("split and scale", &[&[batch, tokens, 3 * width]], move |t| {
            let [first, _, last] = ops::split(&t[0], [width; 3])?;
            ops::add(&ops::scale(&first, 0.3)?, &last)
        }),
        case("zero-centered rms norm", &[x, row], |t| {
            nn::RmsNorm::zero_centered(t[1].clone(), 0.1).forward(&t[0])
        }),
        case("partial rope", &[heads], move |t| {
            let table = |seed| noise((tokens, pairs / 2), seed).to_device(t[0].device());
            rotary_emb::partial_rope_thd(&t[0], &table(7)?, &table(8)?, 2 * pairs)
        }),
        case("cross-entropy of capped logits", &[x, &[2 * width, width]], move |t| {
            let (head, targets) =
                (nn::Linear::new(t[1].clone(), None), ids(batch, tokens, width, loss::IGNORED)?);
            let sum = |cap| {
                head.cross_entropy_sum_with(&t[0], &targets, loss::LogitScale::new(0.7, cap)?)
            };
            sum(Some(1.5))? + sum(None)?
        }),
        case("silu_mul", &[x, x], |t| ops::silu_mul(&t[0], &t[1])),
        case("softmax", &[x], |t| ops::softmax_last_dim(&t[0])),
        case(
            "rope",
            &[&[batch, 3, tokens, 2 * pairs]],
            rope(rotary_emb::rope, vec![batch, tokens + 1, pairs]),
        ),
        case("rope_thd", &[heads], rope(rotary_emb::rope_thd, vec![tokens, pairs])),
        case("rope_i_thd", &[heads], rope(rotary_emb::rope_i_thd, vec![tokens, pairs])),
        case("cross attention", &[&[batch, tokens, 48], text, text], attention(16, false)),
        case(
            "causal grouped attention",
            &[&[batch, tokens, 42], grouped, grouped],
            attention(7, true),
        ),
        case(
            "causal attention to padded keys",
            &[&[batch, tokens, 42], grouped, grouped],
            move |t| {
                let lengths =
                    Vec::from_iter((0..batch).map(|sample| 1 + (tokens + 2) / (1 + sample)));
                nn::Attention::new(7).causal(true).forward_masked(
                    &t[0],
                    &t[1],
                    &t[2],
                    &nn::Mask::key_lengths(&lengths),
                )
            },
        ),
        case("attention to itself", &[&[batch, 9, 24]], |t| {
            nn::Attention::new(4).causal(true).forward(&t[0], &t[0], &t[0])
        }),
        case("attention with every option", &[&[2, 21, 28], &[2, 21, 14], &[4, 21, 21]], |t| {
            candle_fsdp::RandomState::new(1).install();
            let layer =
                nn::Attention::new(7).causal(true).window(Some(6)).cap(Some(0.5)).dropout(0.3);
            layer.forward_with_bias(
                &t[0],
                &t[1],
                &t[1],
                &nn::Mask::documents(&[9, 12, 1, 20]),
                &t[2],
            )
        }),
        case("a window on keys padded at both ends", &[&[2, 290, 8], &[2, 300, 8]], |t| {
            let is_kept = |at| u8::from((270..280).contains(&at) || (300..330).contains(&at));
            let kept = Tensor::from_iter((0..600).map(is_kept), &Device::Cpu)?.reshape((2, 300))?;
            let (mask, bias) =
                (nn::Mask::from_attention_mask(&kept)?, noise(300, 3).to_device(t[0].device())?);
            nn::Attention::new(8)
                .window(Some(5))
                .forward_with_bias(&t[0], &t[1], &t[1], &mask, &bias)
        }),
        case("convolution", &[&[batch, 6, 9, 11], &[4, 3, 3, 2], &[4]], |t| {
            let config = nn::Conv2dConfig {
                padding: 2,
                stride: 2,
                dilation: 2,
                groups: 2,
                cudnn_fwd_algo: None,
            };
            nn::Conv2d::new(t[1].clone(), Some(t[2].clone()), config).forward(&t[0])
        }),
        case("transposed convolution", &[&[batch, 4, tokens], &[4, 3, 5]], |t| {
            let config =
                nn::ConvTranspose1dConfig { stride: 3, output_padding: 1, ..Default::default() };
            nn::ConvTranspose1d::new(t[1].clone(), None, config).forward(&t[0])
        }),
        case("group norm", &[&[batch, 6, tokens], &[6], &[6]], |t| {
            nn::GroupNorm::new(t[1].clone(), t[2].clone(), 6, 2, 1e-2)?.forward(&t[0])
        }),
        case("embedding", &[&[11, width]], move |t| {
            nn::Embedding::new(t[0].clone(), width)
                .with_padding_id(Some(2))
                .forward(&ids(batch, tokens, 11, 2)?)
        }),
        // Scaled up, or its gradients would be too small for f16.
        case("cross-entropy", &[x], move |t| {
            loss::cross_entropy(&t[0], &ids(batch, tokens, width, loss::IGNORED)?)?
                * (batch * tokens) as f64
        }),
        case("cross-entropy with its head", &[x, &[classes, width]], move |t| {
            loss::linear_cross_entropy_sum(
                &t[0],
                &t[1],
                &ids(batch, tokens, classes, loss::IGNORED)?,
            )
        }),
    ]
}

/// The output, then the gradient of each input.
fn results((_, shapes, layer): &Case, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let input = |(at, shape): (usize, &Vec<usize>)| {
        Var::from_tensor(&noise(&**shape, at as u64).to_dtype(dtype)?.to_device(device)?)
            .map(Var::into_inner)
    };
    let inputs = shapes.iter().enumerate().map(input).collect::<Result<Vec<_>, _>>()?;
    let output = layer(&inputs)?;
    let gradients = (output.to_dtype(DType::F32)?
        * noise(output.shape(), 99).to_device(device)?)?
    .sum_all()?
    .backward()?;
    let of_inputs = inputs
        .iter()
        .map(|input| gradients.get(input).cloned().context("an input got no gradient"));
    [Ok(output)].into_iter().chain(of_inputs).collect()
}

pub fn compare(case: &Case, (dtype, limit): (DType, f64), device: &Device, tally: &mut Tally) {
    let worst = || {
        let (got, want) = (results(case, dtype, device)?, results(case, dtype, &Device::Cpu)?);
        got.iter().zip(&want).try_fold(0., |worst, (got, want)| Ok(error(got, want)?.max(worst)))
    };
    tally.add(&format!("{} of {:?} in {dtype:?}", case.0, case.1[0]), worst(), limit);
}

pub fn check(device: &Device, small: bool) -> Result<()> {
    // An odd width takes an element at a time, and the next multiple of 8 whole vectors. Both have more
    // rows than one stage of a column's sum takes.
    let (batch, tokens, odd) = if small { (2, 67, 71) } else { (3, 1031, 523) };
    let mut tally = Tally::default();
    for (batch, tokens, width) in
        [(1, 2, 3), (batch, tokens, odd), (batch, tokens, odd + 8 - odd % 8)]
    {
        for case in cases(batch, tokens, width) {
            DTYPES.into_iter().for_each(|dtype| compare(&case, dtype, device, &mut tally));
        }
    }
    crate::video::check(device, small, &mut tally);
    tally.finish()
}
