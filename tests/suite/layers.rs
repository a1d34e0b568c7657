//! Each fused layer against a composition of candle's own ops in f64, forward and backward.

use anyhow::Result;
use candle_core::{D, DType, Device, Module, Tensor, Var};
use candle_fsdp::nn::{self, loss, ops, rotary_emb};
use candle_nn::rotary_emb::{rope_i_slow, rope_slow};

use crate::support::*;

type Outcome = candle_core::Result<Tensor>;

/// f64 takes the path that a device without our kernels takes.
const DTYPES: [(DType, f64); 4] =
    [(DType::F32, 3e-6), (DType::BF16, 1.5e-2), (DType::F16, 2e-3), (DType::F64, 1e-6)];

#[track_caller]
pub fn check<const N: usize>(
    shapes: [&[usize]; N],
    ours: impl Fn(&[Tensor; N]) -> Outcome,
    plain: impl Fn(&[Tensor; N]) -> Outcome,
) -> Result<()> {
    for (dtype, limit) in DTYPES {
        let run = |layer: &dyn Fn(&[Tensor; N]) -> Outcome,
                   computed_in: DType|
         -> Result<Vec<Tensor>> {
            let input = |at: usize| {
                Var::from_tensor(
                    &(noise(shapes[at], at as u64) * 2.)?.to_dtype(dtype)?.to_dtype(computed_in)?,
                )
            };
            let inputs: [Tensor; N] = std::array::from_fn(|at| input(at).unwrap().into_inner());
            let output = layer(&inputs)?;
            assert!(
                output.dtype() == computed_in || output.rank() == 0,
                "{shapes:?} gave {output:?} for {computed_in:?}"
            );
            let gradients = (output.to_dtype(DType::F64)?
                * noise(output.shape(), 99).to_dtype(DType::F64)?)?
            .sum_all()?
            .backward()?;
            let of_inputs = inputs
                .iter()
                .map(|input| gradients.get(input).expect("an input got no gradient").clone());
            Ok([output].into_iter().chain(of_inputs).collect())
        };
        for (at, (got, want)) in run(&ours, dtype)?.iter().zip(run(&plain, DType::F64)?).enumerate()
        {
            assert_close(got, &want, limit, &format!("{shapes:?} in {dtype:?}, result {at}"));
        }
    }
    Ok(())
}

fn normalized(x: &Tensor, remove_mean: bool) -> Outcome {
    let x = if remove_mean { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x.clone() };
    x.broadcast_mul(&(x.sqr()?.mean_keepdim(D::Minus1)? + 0.25)?.powf(-0.5)?)
}

#[test]
fn grouped_linear() -> Result<()> {
    for (counts, inputs, outputs) in
        [(&[2, 0, 5, 0][..], 15, 7), (&[1], 1, 1), (&[0, 131, 40], 67, 41)]
    {
        let experts =
            counts.iter().enumerate().flat_map(|(expert, count)| vec![expert as u32; *count]);
        let experts = Tensor::from_iter(experts, &Device::Cpu)?;
        check(
            [&[experts.elem_count(), inputs], &[counts.len(), outputs, inputs]],
            // Twice, so that the second gradient is added to the first.
            |[x, w]| {
                ops::add(&ops::grouped_linear(x, w, counts)?, &ops::grouped_linear(x, w, counts)?)
            },
            |[x, w]| w.index_select(&experts, 0)?.matmul(&x.unsqueeze(2)?)?.squeeze(2)? * 2.,
        )?;
    }
    for counts in [&[1, 1][..], &[3], &[usize::MAX, 4]] {
        assert_fails(
            ops::grouped_linear(&noise((3, 4), 0), &noise((2, 5, 4), 1), counts),
            &["in groups of"],
        );
    }
    Ok(())
}

#[test]
fn a_mixture_of_experts() -> Result<()> {
    for (k, normalize) in [(1, false), (2, true), (3, false), (5, true)] {
        let sparse = |[x, logits, w]: &[Tensor; 3]| {
            let routing = nn::Routing::top_k(logits, k, normalize)?;
            routing.combine(&ops::grouped_linear(&routing.permute(x)?, w, routing.counts())?)
        };
        // Every token goes through every expert, and those past the first k count for nothing.
        let dense = |[x, logits, w]: &[Tensor; 3]| {
            let least = logits.sort_last_dim(false)?.0.narrow(2, k - 1, 1)?;
            let chosen = logits.broadcast_ge(&least)?.to_dtype(DType::F64)?;
            let mut weights = (candle_nn::ops::softmax(logits, 2)? * chosen)?;
            if normalize {
                weights = weights.broadcast_div(&weights.sum_keepdim(2)?)?;
            }
            let all = x.broadcast_matmul(&w.flatten_to(1)?.t()?)?.reshape((2, 3, 5, 7))?;
            all.broadcast_mul(&weights.unsqueeze(3)?)?.sum(2)
        };
        check([&[2, 3, 9], &[2, 3, 5], &[5, 7, 9]], sparse, dense)?;
    }
    let tied = nn::Routing::top_k(&Tensor::zeros((3, 4), DType::F32, &Device::Cpu)?, 2, true)?;
    assert_eq!(tied.counts(), [3, 3, 0, 0]);
    assert_fails(tied.permute(&noise((4, 2), 0)), &["[3] tokens"]);
    assert_fails(tied.combine(&noise((4, 2), 0)), &["6 rows"]);
    assert_fails(nn::Routing::top_k(&noise((3, 4), 0), 5, true), &["5 experts a token"]);
    Ok(())
}

#[test]
fn linear() -> Result<()> {
    for (x, outputs) in
        [(&[7, 15][..], 3), (&[2, 3, 41, 67], 131), (&[1, 1], 1), (&[301, 450], 259)]
    {
        let weight = [outputs, x[x.len() - 1]];
        check(
            [x, &weight, &[outputs]],
            |[x, w, b]| nn::Linear::new(w.clone(), Some(b.clone())).forward(x),
            |[x, w, b]| x.broadcast_matmul(&w.t()?)?.broadcast_add(b),
        )?;
    }
    check(
        [&[5, 9], &[5, 4]],
        |[x, w]| nn::Linear::new(w.t()?, None).forward(&x.t()?),
        |[x, w]| x.t()?.matmul(w),
    )
}

#[test]
fn a_frozen_weight_gets_no_gradient() -> Result<()> {
    let (x, weight) = (Var::from_tensor(&noise((3, 4), 0))?, noise((5, 4), 1));
    let gradients = nn::Linear::new(weight.clone(), None).forward(&x)?.sum_all()?.backward()?;
    assert!(gradients.get(&x).is_some() && gradients.get(&weight).is_none());
    Ok(())
}

#[test]
fn attention() -> Result<()> {
    let cases = [
        (2, 5, 5, 6, 2, 7, true),
        (1, 101, 277, 3, 3, 24, false),
        (2, 263, 263, 2, 1, 10, true),
        (1, 3, 9, 2, 2, 4, true),
    ];
    for (batch, queries, keys, heads, key_heads, size, causal) in cases {
        let (q, kv) = ([batch, queries, heads * size], [batch, keys, key_heads * size]);
        let plain = |[q, k, v]: &[Tensor; 3]| {
            let head = |head: usize| {
                let shared = head / (heads / key_heads) * size;
                let (q, k, v) = (
                    q.narrow(2, head * size, size)?,
                    k.narrow(2, shared, size)?,
                    v.narrow(2, shared, size)?,
                );
                let mut scores =
                    (q.contiguous()?.matmul(&k.t()?.contiguous()?)? / (size as f64).sqrt())?;
                if causal {
                    let seen = Tensor::tril2(keys, DType::F64, &Device::Cpu)?.narrow(
                        0,
                        keys - queries,
                        queries,
                    )?;
                    scores = scores.broadcast_add(&((seen - 1.)? * 1e9)?)?;
                }
                candle_nn::ops::softmax(&scores, 2)?.matmul(&v.contiguous()?)
            };
            Tensor::cat(&(0..heads).map(head).collect::<Result<Vec<_>, _>>()?, 2)
        };
        check(
            [&q, &kv, &kv],
            |[q, k, v]| nn::Attention::new(size).causal(causal).forward(q, k, v),
            plain,
        )?;
    }
    Ok(())
}

#[test]
fn attention_to_padded_keys_is_that_of_each_sample_without_its_padding() -> Result<()> {
    const LENGTHS: [usize; 4] = [1, 277, 130, 16];
    let (q, kv) = ([4, 70, 4 * 6], [4, 277, 2 * 6]);
    let layer = nn::Attention::new(6);
    let apart = |[q, k, v]: &[Tensor; 3]| {
        let sample = |(at, len): (usize, usize)| {
            let unpadded = |tensor: &Tensor| tensor.narrow(0, at, 1)?.narrow(1, 0, len);
            layer.forward(&q.narrow(0, at, 1)?, &unpadded(k)?, &unpadded(v)?)
        };
        Tensor::cat(&LENGTHS.into_iter().enumerate().map(sample).collect::<Result<Vec<_>, _>>()?, 0)
    };
    check(
        [&q, &kv, &kv],
        |[q, k, v]| layer.forward_masked(q, k, v, &nn::Mask::key_lengths(&LENGTHS)),
        apart,
    )?;
    let x = noise((2, 5, 6), 0);
    for lengths in [&[5][..], &[0, 5], &[5, 6]] {
        assert_fails(
            layer.forward_masked(&x, &x, &x, &nn::Mask::key_lengths(lengths)),
            &["2 length(s) from 1 to 5"],
        );
    }
    Ok(())
}

#[test]
fn norms() -> Result<()> {
    for x in [&[7, 15][..], &[3, 901, 67]] {
        let width = &x[x.len() - 1..];
        check(
            [x, width],
            |[x, w]| nn::RmsNorm::new(w.clone(), 0.25).forward(x),
            |[x, w]| normalized(x, false)?.broadcast_mul(w),
        )?;
        check(
            [x, width],
            |[x, w]| nn::RmsNorm::zero_centered(w.clone(), 0.25).forward(x),
            |[x, w]| normalized(x, false)?.broadcast_mul(&(w + 1.)?),
        )?;
        let plain =
            |[x, w, b]: &[Tensor; 3]| normalized(x, true)?.broadcast_mul(w)?.broadcast_add(b);
        check([x, width, width], |[x, w, b]| ops::layer_norm(x, w, b, 0.25), plain)?;
    }
    Ok(())
}

#[test]
fn modulation_and_gates() -> Result<()> {
    let x = &[3, 37, 45][..];
    for row in [&[3, 1, 45][..], &[3, 37, 45], &[1, 1, 45], &[45]] {
        for (ours, remove_mean) in [
            (ops::modulated_layer_norm as fn(&_, &_, &_, _) -> _, true),
            (ops::modulated_rms_norm, false),
        ] {
            let plain = |[x, shift, scale]: &[Tensor; 3]| {
                normalized(x, remove_mean)?.broadcast_mul(&(scale + 1.)?)?.broadcast_add(shift)
            };
            check([x, row, row], |[x, shift, scale]| ours(x, shift, scale, 0.25), plain)?;
        }
        check(
            [x, x, row],
            |[a, b, gate]| ops::gated_add(a, b, gate),
            |[a, b, gate]| a + b.broadcast_mul(gate)?,
        )?;
    }
    check([x, x], |[a, b]| ops::add(a, b), |[a, b]| a + b)
}

#[test]
fn rope() -> Result<()> {
    for table in [&[9, 5][..], &[2, 7, 5]] {
        let angles = (noise(table, 5) * 3.)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let cases = [
            (
                rotary_emb::rope as fn(&_, &_, &_) -> _,
                rotary_emb::rope_thd as fn(&_, &_, &_) -> _,
                rope_slow as fn(&_, &_, &_) -> _,
            ),
            (rotary_emb::rope_i, rotary_emb::rope_i_thd, rope_i_slow),
        ];
        for (heads_first, tokens_first, slow) in cases {
            let plain = |x: &Tensor| {
                let of = |table: &Tensor, sample| {
                    (if table.rank() == 3 { table.get(sample)? } else { table.clone() })
                        .to_dtype(DType::F64)
                };
                let sample = |at| slow(&x.narrow(0, at, 1)?, &of(&cos, at)?, &of(&sin, at)?);
                Tensor::cat(&[sample(0)?, sample(1)?], 0)
            };
            check([&[2, 3, 7, 10]], |[x]| heads_first(x, &cos, &sin), |[x]| plain(x))?;
            let packed = |[x]: &[Tensor; 1]| {
                plain(&x.reshape((2, 7, 3, 10))?.transpose(1, 2)?)?
                    .transpose(1, 2)?
                    .reshape((2, 7, 30))
            };
            check([&[2, 7, 30]], |[x]| tokens_first(x, &cos, &sin), packed)?;
        }
    }
    check(
        [&[1, 2, 3, 4], &[3, 2], &[3, 2]],
        |[x, cos, sin]| rotary_emb::rope(x, cos, sin),
        |[x, cos, sin]| rope_slow(x, cos, sin),
    )
}

#[test]
fn partial_rope_copies_the_rest_of_each_head() -> Result<()> {
    let angles = (noise((7, 3), 5) * 3.)?;
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let plain = |[x]: &[Tensor; 1]| {
        let heads = x.reshape((2, 7, 3, 10))?.transpose(1, 2)?;
        let (cos, sin) = (cos.to_dtype(DType::F64)?, sin.to_dtype(DType::F64)?);
        let turned = rope_slow(&heads.narrow(3, 0, 6)?, &cos, &sin)?;
        Tensor::cat(&[turned, heads.narrow(3, 6, 4)?], 3)?.transpose(1, 2)?.reshape(x.shape())
    };
    let x = noise((2, 7, 12), 0);
    assert_fails(rotary_emb::partial_rope_thd(&x, &cos, &sin, 4), &["tables of [7, 3]"]);
    check([&[2, 7, 30]], |[x]| rotary_emb::partial_rope_thd(x, &cos, &sin, 10), plain)
}

#[test]
fn split_with_a_part_that_goes_unused() -> Result<()> {
    let ours = |[x]: &[Tensor; 1]| {
        let [first, _, last] = ops::split(x, [4, 3, 4])?;
        ops::silu_mul(&first, &last)
    };
    assert_fails(ops::split(&noise((2, 5), 0), [2, 2]), &["[2, 5]", "widths [2, 2]"]);
    check([&[2, 5, 11]], ours, |[x]| x.narrow(2, 0, 4)?.silu()? * x.narrow(2, 7, 4)?)
}

#[test]
fn activations() -> Result<()> {
    for x in [&[3, 14][..], &[259, 262]] {
        let tanh_form = |[x]: &[Tensor; 1]| {
            let inner = ((x + (x.sqr()? * x)? * 0.044715)? * (2. / std::f64::consts::PI).sqrt())?;
            (inner.tanh()? + 1.)? * (x * 0.5)?
        };
        check([x], |[x]| ops::gelu(x), tanh_form)?;
        check([x, x], |[gate, up]| ops::silu_mul(gate, up), |[gate, up]| gate.silu()? * up)?;
        let exact_form = |[x]: &[Tensor; 1]| ((x / 2f64.sqrt())?.erf()? + 1.)? * (x * 0.5)?;
        check([x], |[x]| ops::gelu_erf(x), exact_form)?;
        check(
            [x, x],
            |[gate, up]| ops::gelu_mul(gate, up),
            |[gate, up]| tanh_form(std::array::from_ref(gate))? * up,
        )?;
        check([x], |[x]| ops::scale(x, 0.22), |[x]| x * 0.22)?;
        check([x], |[x]| ops::swiglu(x), |[x]| candle_nn::ops::swiglu(x))?;
        check([x], |[x]| ops::softmax_last_dim(x), |[x]| candle_nn::ops::softmax(x, D::Minus1))?;
    }
    Ok(())
}

#[test]
fn embedding() -> Result<()> {
    let ids = Tensor::new(&[[3u32, 0, 3], [10, 5, 3]], &Device::Cpu)?;
    check(
        [&[11, 7]],
        |[w]| nn::Embedding::new(w.clone(), 7).forward(&ids),
        |[w]| candle_nn::Embedding::new(w.clone(), 7).forward(&ids),
    )?;
    let row_3_detached = |[w]: &[Tensor; 1]| {
        let table =
            Tensor::cat(&[w.narrow(0, 0, 3)?, w.narrow(0, 3, 1)?.detach(), w.narrow(0, 4, 7)?], 0)?;
        candle_nn::Embedding::new(table, 7).forward(&ids)
    };
    check(
        [&[11, 7]],
        |[w]| nn::Embedding::new(w.clone(), 7).with_padding_id(Some(3)).forward(&ids),
        row_3_detached,
    )
}

#[test]
fn cross_entropy() -> Result<()> {
    let targets = Tensor::new(&[4i64, loss::IGNORED, 0, 1030, loss::IGNORED], &Device::Cpu)?;
    let (rows, classes) =
        (Tensor::new(&[0u32, 2, 3], &Device::Cpu)?, Tensor::new(&[4u32, 0, 1030], &Device::Cpu)?);
    let plain =
        |logits: &Tensor| candle_nn::loss::cross_entropy(&logits.index_select(&rows, 0)?, &classes);
    check(
        [&[5, 1031]],
        |[logits]| loss::cross_entropy(logits, &targets),
        |[logits]| plain(logits),
    )?;
    check(
        [&[5, 9], &[1031, 9]],
        |[x, w]| loss::linear_cross_entropy_sum(x, w, &targets),
        |[x, w]| plain(&x.matmul(&w.t()?)?)? * 3.,
    )?;
    for cap in [None, Some(2.5)] {
        let scale = loss::LogitScale::new(0.75, cap)?;
        check(
            [&[5, 9], &[1031, 9]],
            |[x, w]| nn::Linear::new(w.clone(), None).cross_entropy_sum_with(x, &targets, scale),
            |[x, w]| {
                let logits = (x.matmul(&w.t()?)? * 0.75)?;
                plain(&cap.into_iter().try_fold(logits, |x, cap| (x / cap)?.tanh()? * cap)?)? * 3.
            },
        )?;
    }
    assert_fails(loss::LogitScale::new(1., Some(0.)), &["a positive cap"]);

    let none = Tensor::new(&[loss::IGNORED; 5], &Device::Cpu)?;
    check(
        [&[5, 9], &[3, 9]],
        |[x, w]| loss::linear_cross_entropy_sum(x, w, &none),
        |[x, w]| (x.sum_all()? + w.sum_all()?)? * 1e-30,
    )
}

#[test]
fn a_head_too_large_for_one_batch_of_logits_equals_its_parts() -> Result<()> {
    let (x, weight) =
        (Var::from_tensor(&noise((301, 3), 0))?, Var::from_tensor(&noise((120_000, 3), 1))?);
    let targets = Tensor::arange_step(0u32, 301 * 300, 300, &Device::Cpu)?;
    let part = |start, len| {
        loss::linear_cross_entropy_sum(
            &x.narrow(0, start, len)?,
            &weight,
            &targets.narrow(0, start, len)?,
        )
    };
    let (whole, parts) = (part(0, 301)?, (part(0, 100)? + part(100, 201)?)?);
    assert_close(&whole, &parts, 1e-6, "the loss");
    let (whole, parts) = (whole.backward()?, parts.backward()?);
    for input in [&x, &weight] {
        assert_close(whole.get(input).unwrap(), parts.get(input).unwrap(), 1e-6, "a gradient");
    }
    Ok(())
}

#[test]
fn a_tensor_used_by_our_layers_and_by_candles_gets_the_sum() -> Result<()> {
    let ours = |[x, w]: &[Tensor; 2]| {
        let y = nn::Linear::new(w.clone(), None).forward(x)?;
        ops::add(
            &ops::silu_mul(&y, &y)?,
            &(y.tanh()? + nn::Linear::new(w.clone(), None).forward(&ops::add(&y, x)?)?)?,
        )
    };
    let plain = |[x, w]: &[Tensor; 2]| {
        let y = x.matmul(&w.t()?)?;
        (y.silu()? * &y)? + (y.tanh()? + (&y + x)?.matmul(&w.t()?)?)?
    };
    check([&[5, 3], &[3, 3]], ours, plain)
}

#[test]
fn f32_weights_take_bf16_inputs() -> Result<()> {
    let (x, weight) = (noise((5, 9), 0).to_dtype(DType::BF16)?, noise((4, 9), 1));
    let y = nn::Linear::new(weight.clone(), None).forward(&x)?;
    assert_eq!(y.dtype(), DType::BF16);
    assert_close(&y, &x.to_dtype(DType::F32)?.matmul(&weight.t()?)?, 4e-3, "a mixed linear layer");
    Ok(())
}

#[test]
fn empty_batches_have_empty_results_and_zero_gradients() -> Result<()> {
    let (weight, gain) = (Var::from_tensor(&noise((4, 4), 0))?, Var::from_tensor(&noise(4, 0))?);
    let x = nn::Linear::new(weight.as_tensor().clone(), Some(gain.as_tensor().clone()))
        .forward(&noise((0, 3, 4), 0))?;
    let x = ops::gelu(&ops::softmax_last_dim(&ops::rms_norm(&x, &gain, 1e-5)?)?)?;
    let x = nn::Attention::new(2).forward(
        &rotary_emb::rope_thd(&x, &noise((3, 1), 0), &noise((3, 1), 1))?,
        &x,
        &x,
    )?;
    let gradients =
        loss::cross_entropy(&x, &Tensor::zeros((0, 3), DType::U32, &Device::Cpu)?)?.backward()?;
    assert_eq!(values(gradients.get(&weight).unwrap()), [0.; 16]);
    Ok(())
}

#[test]
fn shapes_and_ids_that_do_not_fit_are_errors() -> Result<()> {
    let (x, ids) = (noise((2, 3, 4), 0), Tensor::new(&[[1i64, 2, 4], [0, 0, -1]], &Device::Cpu)?);
    assert_fails(nn::Linear::new(noise((4, 5), 0), None).forward(&x), &["5 inputs", "[2, 3, 4]"]);
    assert_fails(nn::Linear::new(noise((5, 4), 0), Some(noise(4, 0))).forward(&x), &["bias"]);
    assert_fails(nn::Embedding::new(noise((4, 2), 0), 2).forward(&ids), &["id 4", "4 rows"]);
    assert_fails(loss::cross_entropy(&x, &ids), &["target 4"]);
    assert_fails(ops::rms_norm(&x, &noise(3, 0), 1e-5), &["[2, 3, 4]", "[3]"]);
    assert_fails(ops::gated_add(&x, &x, &noise((1, 3, 4), 0)), &["[1, 3, 4]"]);
    assert_fails(
        rotary_emb::rope_thd(&x, &noise((2, 2), 0), &noise((2, 2), 0)),
        &["tables of [2, 2]"],
    );
    assert_fails(nn::Attention::new(3).forward(&x, &x, &x), &["heads of 3"]);
    assert_fails(
        nn::Attention::new(2).causal(true).forward(&x, &noise((2, 2, 4), 0), &noise((2, 2, 4), 0)),
        &["a key for every query"],
    );
    Ok(())
}
