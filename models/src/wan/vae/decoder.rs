//! From latents to frames.

use candle_core::{DType, Module, Result, Tensor};
use candle_fsdp::nn::video::{CausalConv3d, Resample};
use candle_fsdp::nn::{Linear, ops};
use candle_fsdp::{Error, Group, Source};
use candle_nn::VarBuilder;

use super::VaeConfig;
use super::config::Level;
use super::layers::{Conv, Middle, NormConv, ResidualBlock, TAPS, pointwise, resampler};

/// The half of a [`super::Vae`] that makes frames.
#[derive(Clone)]
pub struct Decoder {
    post_quant_conv: Linear,
    conv_in: Conv,
    middle: Middle,
    levels: Vec<UpLevel>,
    head: NormConv,
    statistics: [Tensor; 2],
    config: VaeConfig,
}

impl Decoder {
    /// Loads this half of what [`super::open`] finds, onto each rank's device.
    pub fn load(source: Source, ranks: &Group) -> candle_fsdp::Result<Self> {
        super::load(source, ranks, Self::new)
    }

    /// `vb` is that of the whole VAE.
    pub fn new(config: &VaeConfig, vb: VarBuilder) -> Result<Self> {
        let (vb, levels) = (vb.to_dtype(DType::F32), config.decoder_levels());
        let (own, channels) = (vb.pp("decoder"), config.0.z_dim);
        let level = |(index, level): (usize, &Level)| {
            UpLevel::new(config, *level, own.pp("up_blocks").pp(index))
        };
        Ok(Self {
            post_quant_conv: pointwise(channels, channels, &[1; 3], vb.pp("post_quant_conv"))?,
            conv_in: Conv::new(channels, levels[0].inputs, own.pp("conv_in"))?,
            middle: Middle::new(levels[0].inputs, own.pp("mid_block"))?,
            levels: levels.iter().enumerate().map(level).collect::<Result<_>>()?,
            head: NormConv::new(
                levels[levels.len() - 1].width,
                config.patch_channels(),
                "_out",
                &own,
            )?,
            statistics: config.statistics(vb.device())?,
            config: config.clone(),
        })
    }

    /// The sizes.
    pub fn config(&self) -> &VaeConfig {
        &self.config
    }

    /// Decodes normalised `latents` of `[channels, n + 1, height, width]`, on any device, to 4n + 1 frames.
    ///
    /// `take` gets each frame as soon as it is made: `[3, 1, height · factor, width · factor]` in f32 on the VAE's
    /// device, with values from -1 to 1.
    pub fn decode(
        &self,
        latents: &Tensor,
        mut take: impl FnMut(Tensor) -> candle_fsdp::Result<()>,
    ) -> candle_fsdp::Result<()> {
        let (channels, patch) = (self.config.0.z_dim, self.config.0.patch_size);
        if latents.rank() != 4 || latents.dim(0)? != channels || latents.elem_count() == 0 {
            return Err(Error::Invalid(format!(
                "this VAE decodes latents of [{channels}, frames, height, width], not {:?}",
                latents.shape()
            )));
        }
        let (mut clip, [mean, deviation]) = (self.clone(), &self.statistics);
        let latents = latents.detach().to_device(mean.device())?.to_dtype(DType::F32)?;
        for index in 0..latents.dim(1)? {
            let x = latents.get_on_dim(1, index)?.permute((1, 2, 0))?;
            let x =
                clip.post_quant_conv.forward(&x.broadcast_mul(deviation)?.broadcast_add(mean)?)?;
            let x = clip.middle.forward(clip.conv_in.forward(x, None)?)?;
            ascend(&mut clip.levels, x, &mut |x| {
                let patches = clip.head.forward(x, None)?.clamp(-1f32, 1f32)?;
                let (height, width, _) = patches.dims3()?;
                // A patch's channels go by colour, then by column, then by row.
                let pixels =
                    patches.reshape((height, width, 3, patch, patch))?.permute((2, 0, 4, 1, 3))?;
                Ok(take(pixels.reshape((3, 1, height * patch, width * patch))?)?)
            })?;
        }
        Ok(())
    }
}

/// Runs a frame through `levels`. Where it becomes two, the first goes all the way before the second starts.
fn ascend(
    levels: &mut [UpLevel],
    x: Tensor,
    take: &mut dyn FnMut(Tensor) -> Result<()>,
) -> Result<()> {
    let Some((level, rest)) = levels.split_first_mut() else { return take(x) };
    let input = (!level.shortcuts.is_empty()).then(|| x.clone());
    let x = level.blocks.iter_mut().try_fold(x, |x, block| block.forward(x))?;
    let frames = level.in_time(x)?;
    // The clip's first frame stays single, and counts as the second of a pair.
    let first = level.sizes.time - frames.len();
    for (place, mut x) in (first..).zip(frames) {
        if let Some(upsampler) = &level.upsampler {
            let shortcut = input.as_ref().map(|input| repeated(input, &level.shortcuts[place]));
            x = upsampler.forward(&[x], shortcut.transpose()?.as_ref())?;
        }
        ascend(rest, x, take)?;
    }
    Ok(())
}

#[derive(Clone)]
struct UpLevel {
    sizes: Level,
    blocks: Vec<ResidualBlock>,
    time_conv: Option<Linear>,
    /// The last two frames that `time_conv` took. It is empty until the clip's first frame has passed.
    history: Vec<Tensor>,
    upsampler: Option<CausalConv3d>,
    /// For Wan 2.2's shortcut, the [`sources`] of each frame that one becomes.
    shortcuts: Vec<Tensor>,
}

impl UpLevel {
    fn new(config: &VaeConfig, sizes: Level, vb: VarBuilder) -> Result<Self> {
        let (count, width, is_residual) =
            (config.0.num_res_blocks + 1, sizes.width, config.0.is_residual);
        let (up, outputs) = if is_residual {
            (vb.pp("upsampler"), width)
        } else {
            (vb.pp("upsamplers.0"), width / 2)
        };
        let time_conv = || pointwise(width, 2 * width, &[TAPS, 1, 1], up.pp("time_conv"));
        let upsampler = || resampler(width, outputs, Resample::Up, &up);
        let shortcuts = (0..sizes.time).filter(|_| is_residual && sizes.space == 2);
        Ok(Self {
            sizes,
            blocks: ResidualBlock::run(count, sizes.inputs, width, |index| {
                vb.pp("resnets").pp(index)
            })?,
            time_conv: (sizes.time == 2).then(time_conv).transpose()?,
            history: Vec::new(),
            upsampler: (sizes.space == 2).then(upsampler).transpose()?,
            shortcuts: shortcuts
                .map(|frame| Tensor::new(sources(sizes, frame), vb.device()))
                .collect::<Result<_>>()?,
        })
    }

    /// The frames that `x` becomes.
    fn in_time(&mut self, x: Tensor) -> Result<Vec<Tensor>> {
        let Some(time_conv) = &self.time_conv else { return Ok(vec![x]) };
        if self.history.is_empty() {
            // The first frame skips the convolution, and later frames see zeros in its place.
            self.history = vec![x.zeros_like()?; TAPS - 1];
            return Ok(vec![x]);
        }
        self.history.push(x);
        let both = time_conv.forward(&Tensor::cat(&self.history, 2)?)?;
        self.history.remove(0);
        Ok(ops::split(&both, [self.sizes.width; 2])?.into())
    }
}

/// Wan 2.2's shortcut repeats each input channel, and deals the copies out by channel, frame, row and column. This
/// gives the input channel for each row, column and channel of the 2×2 pixels in one frame.
fn sources(sizes: Level, frame: usize) -> Vec<u32> {
    let repeats = sizes.width * sizes.factor() / sizes.inputs;
    let source =
        |at: usize| (at % sizes.width * sizes.factor() + 4 * frame + at / sizes.width) / repeats;
    (0..4 * sizes.width).map(|at| source(at) as u32).collect()
}

fn repeated(x: &Tensor, sources: &Tensor) -> Result<Tensor> {
    let (height, width, _) = x.dims3()?;
    let pixels = x.index_select(sources, 2)?.reshape((height, width, 2, ()))?;
    pixels.transpose(1, 2)?.reshape((2 * height, 2 * width, ()))
}
