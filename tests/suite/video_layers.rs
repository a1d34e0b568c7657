//! The layers of `nn::video` against candle's own ops in f64.

use candle_core::{D, DType, Result, Tensor, Var};
use candle_fsdp::nn::video::{CausalConv3d, Resample, norm_silu};
use candle_fsdp_tests::noise;

use crate::support::*;

/// A sum of one plain convolution for each frame.
fn plain(weight: &Tensor, frames: &[Tensor], resample: Resample) -> Result<Tensor> {
    let mut terms = Vec::new();
    for (frame, tap) in frames.iter().rev().zip((0..weight.dim(2)?).rev()) {
        let (height, width, _) = frame.dims3()?;
        let x = frame.to_dtype(DType::F64)?.permute((2, 0, 1))?.unsqueeze(0)?.contiguous()?;
        let filters = weight.get_on_dim(2, tap)?.to_dtype(DType::F64)?.contiguous()?;
        terms.push(match resample {
            Resample::Same => x.conv2d(&filters, 1, 1, 1, 1)?,
            Resample::Down => {
                x.pad_with_zeros(2, 0, 1)?.pad_with_zeros(3, 0, 1)?.conv2d(&filters, 0, 2, 1, 1)?
            }
            Resample::Up => {
                x.upsample_nearest2d(2 * height, 2 * width)?.conv2d(&filters, 1, 1, 1, 1)?
            }
        });
    }
    Tensor::cat(&terms, 0)?.sum(0)?.permute((1, 2, 0))
}

#[test]
fn a_causal_convolution_is_a_sum_of_plain_ones_with_the_same_bits_on_any_number_of_threads()
-> Result<()> {
    // The height, width, inputs, outputs and taps. The larger ones pass each size at which the work is cut.
    let sizes = [
        (2, 3, 1, 1, 1),
        (7, 10, 3, 37, 3),
        (5, 6, 210, 96, 3),
        (4, 5, 17, 420, 2),
        (61, 66, 16, 20, 3),
        (3, 900, 2, 3, 1),
    ];
    for (height, width, inputs, outputs, taps) in sizes {
        let (weight, bias) = (noise((outputs, inputs, taps, 3, 3), 1), noise(outputs, 2));
        let frames =
            Vec::from_iter((0..taps).map(|at| noise((height, width, inputs), 3 + at as u64)));
        for resample in [Resample::Same, Resample::Down, Resample::Up] {
            let conv = CausalConv3d::new(&weight, &bias, resample)?;
            for frames in (1..=taps).map(|count| &frames[..count]) {
                let case = format!(
                    "{:?}, {} frames of {height}x{width}, {resample:?}",
                    weight.shape(),
                    frames.len()
                );
                let want =
                    plain(&weight, frames, resample)?.broadcast_add(&bias.to_dtype(DType::F64)?)?;
                assert_close(&conv.forward(frames, None)?, &want, 3e-6, &case);

                let residual = noise(want.dims(), 9);
                let [one, three] = [1, 3].map(|threads| {
                    let pool =
                        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                    pool.install(|| conv.forward(frames, Some(&residual)).unwrap())
                });
                assert_close(&one, &(want + residual.to_dtype(DType::F64)?)?, 3e-6, &case);
                assert_eq!(values(&one), values(&three), "{case}");
            }
        }
    }
    Ok(())
}

#[test]
fn norm_silu_is_its_formula_even_for_a_pixel_of_zeros() -> Result<()> {
    for channels in [1, 7, 96] {
        let (x, scale) = (noise((3, 5, channels), 1).pad_with_zeros(1, 1, 0)?, noise(channels, 2));
        let wide = x.to_dtype(DType::F64)?;
        let normal =
            wide.broadcast_div(&wide.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?.maximum(1e-12)?)?;
        let want = normal
            .broadcast_mul(&(scale.to_dtype(DType::F64)? * (channels as f64).sqrt())?)?
            .silu()?;
        assert_close(&norm_silu(&x, &scale)?, &want, 1e-6, "norm_silu");
    }
    Ok(())
}

#[test]
fn wrong_shapes_and_tensors_that_need_gradients_are_refused() -> Result<()> {
    let (weight, bias, frame) = (noise((4, 2, 2, 3, 3), 1), noise(4, 2), noise((1, 6, 2), 3));
    let new = |weight: &Tensor, bias: &Tensor| CausalConv3d::new(weight, bias, Resample::Same);
    assert_fails(new(&noise((4, 2, 3, 5, 5), 1), &bias), &["[4, 2, 3, 5, 5]"]);
    assert_fails(new(&weight, &noise(3, 2)), &["4 outputs", "[3]"]);
    assert_fails(new(Var::from_tensor(&weight)?.as_tensor(), &bias), &["no backward"]);
    let conv = new(&weight, &bias)?;
    for frames in [
        vec![],
        vec![frame.clone(); 3],
        vec![noise((1, 6, 3), 3)],
        vec![frame.clone(), noise((6, 1, 2), 3)],
    ] {
        assert_fails(conv.forward(&frames, None), &["1 to 2 frames of one [height, width, 2]"]);
    }
    assert_fails(norm_silu(&frame, &bias), &["a scale of [4]"]);
    let frames = [frame];
    assert_fails(conv.forward(&frames, Some(&frames[0])), &["gives [1, 6, 4]", "[1, 6, 2]"]);
    assert_fails(
        CausalConv3d::new(&weight, &bias, Resample::Down)?.forward(&frames, None),
        &["cannot halve"],
    );
    Ok(())
}
