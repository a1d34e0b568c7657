//! The layers of `nn::video`, and a small VAE of each generation, on the GPU against the CPU.

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use candle_fsdp::nn::video::{CausalConv3d, Resample, norm_silu};
use candle_fsdp_models::wan::vae::Vae;
use candle_fsdp_tests::compare::{Tally, error};
use candle_fsdp_tests::noise;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use serde_json::json;

pub fn check(device: &Device, small: bool, tally: &mut Tally) {
    let mut compare = |case: String, run: &dyn Fn(&Device) -> Result<Tensor>| {
        let worst = || error(&run(device)?, &run(&Device::Cpu)?);
        tally.add(&case, worst(), 1e-5);
    };
    // The height, width, inputs, outputs, frames and resampling. The last is too large for one run of tiles.
    let mut sizes = vec![(2, 3, 1, 1, 1, Resample::Same)];
    for (frames, resample) in [(3, Resample::Same), (2, Resample::Down), (1, Resample::Up)] {
        sizes.push((7, 10, 19, 37, frames, resample));
        sizes.extend((!small).then_some((61, 104, 192, 96, frames, resample)));
    }
    sizes.extend((!small).then_some((125, 125, 12, 500, 2, Resample::Up)));
    for case @ (height, width, inputs, outputs, frames, resample) in sizes {
        compare(format!("causal convolution of {case:?}"), &|device| {
            let on = |shape: &[usize], seed| noise(shape, seed).to_device(device);
            let conv = CausalConv3d::new(
                &on(&[outputs, inputs, 3, 3, 3], 1)?,
                &on(&[outputs], 2)?,
                resample,
            )?;
            let frames = (3..3 + frames).map(|seed| on(&[height, width, inputs], seed));
            let frames = frames.collect::<Result<Vec<_>, _>>()?;
            let y = conv.forward(&frames, Some(&conv.forward(&frames[..1], None)?))?;
            // Every 61st pixel reaches all places in a tile, and keeps the comparison short.
            let pixels = Tensor::arange_step(
                0,
                (y.elem_count() / outputs) as u32,
                if height > 99 { 61 } else { 1 },
                device,
            )?;
            Ok(y.flatten_to(1)?.index_select(&pixels, 0)?)
        });
    }
    for channels in [7, 96, 1024] {
        compare(format!("norm_silu of {channels} channels"), &|device| {
            let x = noise((3, 5, channels), 1).pad_with_zeros(1, 1, 0)?;
            Ok(norm_silu(&x.to_device(device)?, &noise(channels, 2).to_device(device)?)?)
        });
    }
    for is_residual in [false, true] {
        compare(format!("a VAE with is_residual {is_residual}"), &|device| {
            round_trip(is_residual, device)
        });
    }
}

fn round_trip(is_residual: bool, device: &Device) -> Result<Tensor> {
    let config = json!({"base_dim": 8, "dim_mult": [1, 2, 2], "temperal_downsample": [true, true], "num_res_blocks": 1, "is_residual": is_residual});
    let weights = VarBuilder::from_backend(Box::new(Noise), DType::F32, device.clone());
    let vae = Vae::new(&serde_json::from_value(config)?, weights)?;
    let (latents, mut frames) =
        (vae.encode((0..5).map(|at| Ok(noise((3, 8, 12), at))))?, Vec::new());
    vae.decode(&latents, |frame| {
        frames.push(frame);
        Ok(())
    })?;
    Ok(Tensor::cat(&frames, 1)?)
}

/// Weights that keep the activations near one.
struct Noise;

impl SimpleBackend for Noise {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        _: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let inputs = shape.elem_count() / shape.dims()[0];
        (noise(shape, name.bytes().map(u64::from).sum()) / (inputs as f64).sqrt())?
            .to_device(device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} was asked for without a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}
