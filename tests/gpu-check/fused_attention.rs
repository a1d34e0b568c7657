//! Each form of graph that cuDNN is given, against the CPU.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::{RandomState, nn};
use candle_fsdp_kernels::gpu::attention_paths;
use candle_fsdp_tests::compare::Tally;

use crate::layers::{DTYPES, case, compare};

/// With as many tokens as a head has channels, the output of attention can hold its weights.
const SQUARE: usize = 64;
const HEADS: usize = 8;
/// A kernel that rounds this to sixteenths is off by at least 0.025.
const DROP_P: f64 = 0.1;

/// The compute capability, such as 90, which decides what cuDNN is given.
fn capability(device: &Device) -> Result<i32> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => {
            let (major, minor) = gpu.cuda_stream().context().compute_capability()?;
            Ok(10 * major + minor)
        }
        _ => anyhow::bail!("{device:?} is no GPU"),
    }
}

pub fn check(device: &Device) -> Result<()> {
    let capability = capability(device)?;
    let attention = |name,
                     size: usize,
                     [queries, keys, key_heads]: [usize; 3],
                     causal,
                     lengths: &'static [usize]| {
        let (q, kv) = (&[2, queries, 4 * size][..], &[2, keys, key_heads * size][..]);
        let layer = nn::Attention::new(size).causal(causal);
        case(name, &[q, kv, kv], move |t| match lengths {
            [] => layer.forward(&t[0], &t[1], &t[2]),
            _ => layer.forward_masked(&t[0], &t[1], &t[2], &nn::Mask::key_lengths(lengths)),
        })
    };
    let mut cases = vec![
        attention("self-attention", 128, [75, 75, 4], false, &[]),
        attention("cross attention", 128, [75, 19, 4], false, &[]),
        attention("causal attention", 64, [128, 128, 4], true, &[]),
        attention("causal grouped attention, padded", 64, [45, 45, 2], true, &[]),
        attention("causal attention to more keys", 64, [21, 45, 1], true, &[]),
        attention("cross attention to padded keys", 128, [75, 19, 2], false, &[19, 2]),
        attention("causal attention to padded keys", 64, [45, 45, 4], true, &[7, 45]),
    ];
    cases.push(case("attention to itself", &[&[1, 9, 128]], |t| {
        nn::Attention::new(64).forward(&t[0], &t[0], &t[0])
    }));
    for (name, causal, window) in
        [("documents", false, None), ("causal documents in a window", true, Some(9))]
    {
        cases.push(case(name, &[&[2, 45, 256], &[2, 45, 128]], move |t| {
            let layer = nn::Attention::new(64).causal(causal).window(window);
            layer.forward_masked(&t[0], &t[1], &t[1], &nn::Mask::documents(&[1, 30, 14, 45]))
        }));
    }
    // The scale makes the scores large enough for the cap to bend them.
    let capped =
        |size: usize| nn::Attention::new(size).scale(4. / (size as f64).sqrt()).cap(Some(2.));
    let plain = nn::Attention::new(SQUARE);
    let (padding, documents) =
        (nn::Mask::key_lengths(&[64, 37]), nn::Mask::documents(&[9, 55, 9, 55]));
    let mut dropping = Vec::new();
    if capability <= 90 {
        dropping.push(("dropout on padded keys", plain, padding));
        dropping.push(("dropout on documents", plain.causal(true), documents.clone()));
    }
    if capability == 90 {
        dropping.push(("dropout with a cap", capped(SQUARE).causal(true), documents));
        cases.push(attention("causal attention with heads of 256", 256, [45, 45, 2], true, &[]));
        let windowed = capped(256).causal(true).window(Some(9));
        for (name, layer) in [("a cap", capped(64)), ("a cap in a window", windowed)] {
            let shapes: [&[usize]; 3] = [&[2, 45, 512], &[2, 45, 256], &[2, 45, 256]];
            cases.push(case(name, &shapes, move |t| layer.forward(&t[0], &t[1], &t[2])));
        }
    }
    let mut tally = Tally::default();
    for (dtype, deterministic) in [(DTYPES[1], false), (DTYPES[1], true), (DTYPES[2], false)] {
        candle_fsdp::use_deterministic_algorithms(deterministic);
        for case in &cases {
            let before = attention_paths();
            compare(case, dtype, device, &mut tally);
            tally.expect_attention(case.0, before, true);
        }
        for case in &dropping {
            let before = attention_paths();
            check_dropout(case.clone(), dtype, device, &mut tally)?;
            tally.expect_attention(case.0, before, true);
        }
    }
    tally.finish()
}

/// Attention to these values gives its weights, as `[2, tokens, heads · tokens]`.
fn weights(
    layer: nn::Attention,
    q: &Tensor,
    k: &Tensor,
    mask: &nn::Mask,
) -> candle_core::Result<Tensor> {
    let identity = Tensor::eye(SQUARE, q.dtype(), &Device::Cpu)?.repeat((2, 1, HEADS))?;
    layer.forward_masked(q, k, &identity.to_device(q.device())?, mask)
}

/// cuDNN draws masks of its own. So this reads a mask off the GPU's weights, and the CPU applies it to its own.
fn check_dropout(
    (name, layer, mask): (&'static str, nn::Attention, nn::Mask),
    (dtype, limit): (DType, f64),
    device: &Device,
    tally: &mut Tally,
) -> Result<()> {
    let (shape, dropping) = ([2, SQUARE, HEADS * SQUARE], layer.dropout(DROP_P as f32));
    let zeros = Tensor::zeros(&shape, dtype, &Device::Cpu)?.to_device(device)?;
    let nonzero = |layer, seed| {
        RandomState::new(seed).install();
        let weights = weights(layer, &zeros, &zeros, &mask)?.to_device(&Device::Cpu)?;
        weights.to_dtype(DType::F32)?.ne(0f32)?.to_dtype(DType::F32)
    };
    let (seen, kept, again) = (nonzero(layer, 0)?, nonzero(dropping, 0)?, nonzero(dropping, 1)?);
    let sum = |tensor: Tensor| tensor.sum_all()?.to_scalar::<f32>().map(f64::from);
    // Masks that are drawn independently both keep the square of the share that each keeps.
    let both = |tensor: &Tensor| sum((tensor.get(0)? * tensor.get(1)?)?);
    for (what, got, want) in [
        ("the share kept", sum(kept.clone())? / sum(seen.clone())?, 1. - DROP_P),
        ("two seeds", sum((&kept * again)?)? / sum(seen.clone())?, (1. - DROP_P).powi(2)),
        ("two samples", both(&kept)? / both(&seen)?, (1. - DROP_P).powi(2)),
    ] {
        tally.add(&format!("{what} in {name}"), Ok((got - want).abs()), 0.015);
    }

    let case = case(name, &[&shape, &shape, &shape], move |t| {
        if !t[0].device().is_cpu() {
            RandomState::new(0).install();
            return dropping.forward_masked(&t[0], &t[1], &t[2], &mask);
        }
        let [q, k, v] = [0, 1, 2].map(|at| t[at].to_dtype(DType::F32));
        let by_head =
            |x: Tensor| x.reshape((2, SQUARE, HEADS, SQUARE))?.transpose(1, 2)?.contiguous();
        let dropped = ((weights(layer, &q?, &k?, &mask)? * &kept)? / (1. - DROP_P))?;
        by_head(dropped)?.matmul(&by_head(v?)?)?.transpose(1, 2)?.reshape(&shape)?.to_dtype(dtype)
    });
    compare(&case, (dtype, limit), device, tally);
    Ok(())
}
