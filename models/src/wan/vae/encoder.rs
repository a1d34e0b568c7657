//! From frames to latents.

use candle_core::{DType, Module, Result, Tensor};
use candle_fsdp::nn::video::{CausalConv3d, Resample};
use candle_fsdp::nn::{Linear, ops};
use candle_fsdp::{Error, Group, Source};
use candle_nn::VarBuilder;

use super::VaeConfig;
use super::config::Level;
use super::layers::{Conv, Middle, NormConv, ResidualBlock, TAPS, pointwise, resampler};

/// The half of a [`super::Vae`] that makes latents.
#[derive(Clone)]
pub struct Encoder {
    conv_in: Conv,
    levels: Vec<DownLevel>,
    middle: Middle,
    head: NormConv,
    quant_conv: Linear,
    statistics: [Tensor; 2],
    config: VaeConfig,
}

impl Encoder {
    /// Loads this half of what [`super::open`] finds, onto each rank's device.
    pub fn load(source: Source, ranks: &Group) -> candle_fsdp::Result<Self> {
        super::load(source, ranks, Self::new)
    }

    /// `vb` is that of the whole VAE.
    pub fn new(config: &VaeConfig, vb: VarBuilder) -> Result<Self> {
        let (vb, levels) = (vb.to_dtype(DType::F32), config.encoder_levels());
        let (own, width, moments) =
            (vb.pp("encoder"), levels[levels.len() - 1].width, 2 * config.0.z_dim);
        let level = |(index, level): (usize, &Level)| {
            DownLevel::new(config, index, *level, own.pp("down_blocks"))
        };
        Ok(Self {
            conv_in: Conv::new(config.patch_channels(), levels[0].inputs, own.pp("conv_in"))?,
            levels: levels.iter().enumerate().map(level).collect::<Result<_>>()?,
            middle: Middle::new(width, own.pp("mid_block"))?,
            head: NormConv::new(width, moments, "_out", &own)?,
            quant_conv: pointwise(moments, moments, &[1; 3], vb.pp("quant_conv"))?,
            statistics: config.statistics(vb.device())?,
            config: config.clone(),
        })
    }

    /// The sizes.
    pub fn config(&self) -> &VaeConfig {
        &self.config
    }

    /// Encodes 4n + 1 frames of `[3, height, width]`, with values from -1 to 1, on any device. The sides must be
    /// multiples of [`VaeConfig::spatial_factor`].
    ///
    /// It returns the mean of the latents, `[channels, n + 1, height / factor, width / factor]` in f32 on the
    /// VAE's device, normalised as the transformer takes it.
    pub fn encode(
        &self,
        frames: impl IntoIterator<Item = candle_fsdp::Result<Tensor>>,
    ) -> candle_fsdp::Result<Tensor> {
        let (mut clip, mut latents, mut count, mut first) = (self.clone(), Vec::new(), 0, None);
        let factor = self.config.spatial_factor();
        for frame in frames {
            let frame = frame?.detach();
            let (shape, first) =
                (frame.shape(), first.get_or_insert_with(|| frame.shape().clone()));
            let fits = |side: usize| side > 0 && side.is_multiple_of(factor);
            if !matches!(*shape.dims(), [3, height, width] if fits(height) && fits(width))
                || !frame.dtype().is_float()
            {
                return Err(Error::Invalid(format!(
                    "the VAE encodes frames of floats, as [3, height, width] with sides that are multiples of {factor}, \
                     but frame {count} is {shape:?} of {}",
                    frame.dtype().as_str()
                )));
            }
            if shape != first {
                return Err(Error::Invalid(format!(
                    "frame {count} of the clip is {shape:?}, but its first is {first:?}"
                )));
            }
            latents.extend(clip.push(&frame)?);
            count += 1;
        }
        if count % self.config.temporal_factor() != 1 {
            return Err(Error::Invalid(format!(
                "the VAE encodes clips of 4n + 1 frames, but this one has {count}"
            )));
        }
        Ok(Tensor::stack(&latents, 0)?.permute((3, 0, 1, 2))?.contiguous()?)
    }

    /// Takes the next frame, and returns a latent frame if that completes one.
    fn push(&mut self, frame: &Tensor) -> Result<Option<Tensor>> {
        let ([mean, deviation], patch) = (&self.statistics, self.config.0.patch_size);
        let frame = frame.to_device(mean.device())?.to_dtype(DType::F32)?;
        let (_, height, width) = frame.dims3()?;
        // A patch's channels go by colour, then by column, then by row.
        let patches = frame.reshape((3, height / patch, patch, width / patch, patch))?;
        let mut x =
            self.conv_in.forward(patches.permute((1, 3, 0, 4, 2))?.flatten_from(2)?, None)?;
        for level in &mut self.levels {
            let Some(y) = level.push(x)? else { return Ok(None) };
            x = y;
        }
        let moments =
            self.quant_conv.forward(&self.head.forward(self.middle.forward(x)?, None)?)?;
        moments
            .narrow(2, 0, self.config.0.z_dim)?
            .broadcast_sub(mean)?
            .broadcast_div(deviation)
            .map(Some)
    }
}

#[derive(Clone)]
struct DownLevel {
    sizes: Level,
    blocks: Vec<ResidualBlock>,
    downsampler: Option<CausalConv3d>,
    time_conv: Option<Linear>,
    /// The frames for `time_conv`, from the last one of its previous window on.
    window: Vec<Tensor>,
    shortcut: Option<Averaging>,
}

impl DownLevel {
    fn new(config: &VaeConfig, index: usize, sizes: Level, vb: VarBuilder) -> Result<Self> {
        let (count, width, is_residual) =
            (config.0.num_res_blocks, sizes.width, config.0.is_residual);
        // Wan 2.1 numbers the blocks and the downsamplers of all levels in one list.
        let at = |place: usize| match is_residual {
            true if place == count => vb.pp(index).pp("downsampler"),
            true => vb.pp(index).pp("resnets").pp(place),
            false => vb.pp(index * (count + 1) + place),
        };
        let downsampler = || resampler(width, width, Resample::Down, &at(count));
        let time_conv = || pointwise(width, width, &[TAPS, 1, 1], at(count).pp("time_conv"));
        Ok(Self {
            sizes,
            blocks: ResidualBlock::run(count, sizes.inputs, width, at)?,
            downsampler: (sizes.space == 2).then(downsampler).transpose()?,
            time_conv: (sizes.time == 2).then(time_conv).transpose()?,
            window: Vec::new(),
            shortcut: is_residual.then(Averaging::default),
        })
    }

    fn push(&mut self, x: Tensor) -> Result<Option<Tensor>> {
        self.shortcut.iter_mut().try_for_each(|shortcut| shortcut.push(&x, self.sizes))?;
        let mut x = self.blocks.iter_mut().try_fold(x, |x, block| block.forward(x))?;
        if let Some(downsampler) = &self.downsampler {
            x = downsampler.forward(&[x], None)?;
        }
        if let Some(time_conv) = &self.time_conv {
            self.window.push(x.clone());
            // The clip's first frame passes as it is. The windows are then frames 0 to 2, 2 to 4, and so on.
            match self.window.len() {
                1 => {}
                TAPS => {
                    x = time_conv.forward(&Tensor::cat(&self.window, 2)?)?;
                    self.window.drain(..TAPS - 1);
                }
                _ => return Ok(None),
            }
        }
        match &mut self.shortcut {
            Some(shortcut) => ops::add(&x, &shortcut.take(self.sizes)?).map(Some),
            None => Ok(Some(x)),
        }
    }
}

/// Wan 2.2's shortcut round a level. It lists the inputs under an output pixel by channel, frame, row and column,
/// and each output channel is the mean of a run of that list.
#[derive(Clone, Default)]
struct Averaging {
    /// The inputs since the last output, by frame, row and column. Neighbours that share a run are summed already.
    parts: Vec<Tensor>,
}

impl Averaging {
    fn push(&mut self, x: &Tensor, sizes: Level) -> Result<()> {
        let ((height, width, channels), side) = (x.dims3()?, sizes.space);
        let x = x.reshape((height / side, side, width / side, side, channels))?;
        let part = |at: usize| x.get_on_dim(3, at % side)?.get_on_dim(1, at / side)?.contiguous();
        let parts = (0..side * side).map(part).collect::<Result<Vec<_>>>()?;
        for run in parts.chunks(Self::summed(sizes)) {
            self.parts
                .push(run[1..].iter().try_fold(run[0].clone(), |sum, part| ops::add(&sum, part))?);
        }
        Ok(())
    }

    fn take(&mut self, sizes: Level) -> Result<Tensor> {
        let (height, width, _) = self.parts[0].dims3()?;
        let mut parts = std::mem::take(&mut self.parts);
        // A frame of zeros stands before the clip's first.
        while parts.len() < sizes.factor() / Self::summed(sizes) {
            parts.insert(0, parts[0].zeros_like()?);
        }
        let runs = Tensor::stack(&parts, 3)?.reshape((height, width, sizes.width, ()))?;
        let sums = if runs.dim(3)? == 1 { runs.squeeze(3)? } else { runs.sum(3)? };
        ops::scale(&sums, 1. / Self::run(sizes) as f64)
    }

    fn run(sizes: Level) -> usize {
        sizes.inputs * sizes.factor() / sizes.width
    }

    /// How many neighbouring pixels always fall in one run.
    fn summed(sizes: Level) -> usize {
        (1 << Self::run(sizes).trailing_zeros()).min(sizes.space * sizes.space)
    }
}
