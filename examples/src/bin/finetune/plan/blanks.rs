//! Micro-batches of zeros, in the sizes that the flags give.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::{ModelFiles, World};
use candle_fsdp_examples::flow::{Example, Noised};
use candle_fsdp_models::llama::LlamaConfig;
use candle_fsdp_models::wan::WanConfig;

use crate::args::{Args, ClipSize};
use crate::task::{Data, Task};
use crate::tokens::{Rows, Tokens, default_seq_len};

/// What CLIP makes of an image for Wan 2.1.
const IMAGE_TOKENS: usize = 257;

pub trait Blanks {
    type Task: Task;

    /// In one sample.
    fn tokens(&self) -> usize;

    fn micro_batch(&self, samples: usize) -> candle_core::Result<<Self::Task as Task>::MicroBatch>;
}

pub struct BlankRows(usize);

impl BlankRows {
    pub fn new(
        args: &Args,
        config: &LlamaConfig,
        files: ModelFiles,
        world: &World,
    ) -> Result<Self> {
        ensure!(
            args.planning.clip_size.is_none(),
            "--clip-size is for a Wan, and this is a language model; give --seq-len"
        );
        let is_packed = |path: &std::path::PathBuf| {
            path.extension().is_none_or(|end| end.eq_ignore_ascii_case("txt"))
        };
        Ok(Self(match args.data.seq_len {
            Some(tokens) => tokens as usize,
            None if args.data.paths.iter().all(is_packed) => default_seq_len(config),
            None => {
                let files = args.text.apply(files, world)?;
                let data = Tokens::open(&args.data, config, &files, world, &args.text);
                data.context("the plan needs the longest row of --data, or --seq-len")?.longest()
            }
        }))
    }
}

impl Blanks for BlankRows {
    type Task = LlamaConfig;

    fn tokens(&self) -> usize {
        self.0
    }

    fn micro_batch(&self, samples: usize) -> candle_core::Result<Rows> {
        let ids = Tensor::zeros((samples, self.0), DType::I64, &Device::Cpu)?;
        Ok(Rows { labels: ids.clone(), ids, lengths: vec![self.0; samples] })
    }
}

pub struct BlankClips {
    config: WanConfig,
    /// Frames, height and width.
    latents: [usize; 3],
    tokens: usize,
    clean_first_frame: bool,
}

impl BlankClips {
    pub fn new(args: &Args, config: &WanConfig) -> Result<Self> {
        ensure!(
            args.data.seq_len.is_none(),
            "--seq-len is for a language model, and this is a Wan; give --clip-size"
        );
        let size = args.planning.clip_size.context(
            "the plan of a Wan needs --clip-size: frames, height and width in pixels, as in 81x480x832",
        )?;
        let latents = latents_of(size, config)?;
        Ok(Self {
            config: config.clone(),
            latents,
            tokens: config.grid(latents)?.iter().product(),
            clean_first_frame: args.data.clips.clean_first_frames(config)? > 0. && latents[0] > 1,
        })
    }
}

/// Wan's VAEs keep the first frame and one of every four after it. That of 48 channels, which TI2V-5B
/// has, shrinks the height and width by 16, and the other by 8.
fn latents_of(size: ClipSize, config: &WanConfig) -> Result<[usize; 3]> {
    let ([frames, height, width], [_, patch_height, patch_width]) =
        (size.map(usize::from), config.patch_size());
    let stride = if config.out_channels() == 48 { 16 } else { 8 };
    let (rows, columns) = (stride * patch_height, stride * patch_width);
    ensure!(
        frames % 4 == 1 && height.is_multiple_of(rows) && width.is_multiple_of(columns),
        "--clip-size is {frames}x{height}x{width}, but this model takes 1, 5, 9 … frames, a height that \
         is a multiple of {rows} pixels and a width that is a multiple of {columns}"
    );
    Ok([frames.div_ceil(4), height / stride, width / stride])
}

impl Blanks for BlankClips {
    type Task = WanConfig;

    fn tokens(&self) -> usize {
        self.tokens
    }

    fn micro_batch(&self, samples: usize) -> candle_core::Result<Noised> {
        let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, &Device::Cpu);
        let (config, [frames, height, width]) = (&self.config, self.latents);
        let latents = |channels| zeros(&[channels, frames, height, width]);
        let conditioning = Some(config.conditioning_channels()).filter(|channels| *channels > 0);
        let example = |_| {
            Ok(Example {
                latents: latents(config.out_channels())?,
                noise: latents(config.out_channels())?,
                sigma: 0.,
                clean_first_frame: self.clean_first_frame,
                text: zeros(&[config.text_len(), config.text_dim()])?,
                image_latents: conditioning.map(latents).transpose()?,
                image_embeds: config
                    .image_dim()
                    .map(|dim| zeros(&[IMAGE_TOKENS, dim]))
                    .transpose()?,
            })
        };
        Noised::new(&(0..samples).map(example).collect::<candle_core::Result<Vec<_>>>()?)
    }
}
