//! The micro-batches that a rehearsal runs on. Only their sizes matter.

use std::borrow::Borrow;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::data::{Dataset, LastBatch, Sampler};
use candle_fsdp::{ModelFiles, World};
use candle_fsdp_models::llama::LlamaConfig;
use candle_fsdp_models::wan::WanConfig;
use candle_fsdp_models::wan::flow::{Example, Noised};

use crate::args::{Args, ClipSize};
use crate::data::DataSource;
use crate::data::clips::media::Geometry;
use crate::data::tokens::{Rows, Tokens, default_seq_len};
use crate::task::Task;

/// The tokens that CLIP makes of an image for Wan 2.1.
const IMAGE_TOKENS: usize = 257;

/// Into how many lengths a row of text is cut, in the search for the longest that fits.
const ROW_LENGTHS: usize = 64;

/// A maker of micro-batches of type `B`, whose samples are as large as the run's largest.
pub struct Inputs<'a, B> {
    /// The tokens in one sample, if the task counts them.
    pub tokens: Option<usize>,
    /// Makes a micro-batch of this many samples.
    pub micro_batch: Box<dyn Fn(usize) -> candle_core::Result<B> + 'a>,
    /// The same for shorter samples, from the shortest up, each with the flag that asks for it.
    pub shorter: Vec<(String, Self)>,
}

impl<'a, B> Inputs<'a, B> {
    /// Copies of the sample that is in the highest bucket and has the most terms.
    pub fn largest_of<T: Task<Data: Dataset<MicroBatch = B>>>(
        data: impl Borrow<T::Data> + 'a,
    ) -> Result<Self> {
        let (samples, tokens) = (data.borrow().samples(), T::longest(data.borrow()));
        let size = |at: &usize| (data.borrow().bucket(*at), data.borrow().terms(*at));
        let sample = (0..samples).max_by_key(size).context("--data has no samples")?;
        let mut draws = Sampler::new(samples, 1, LastBatch::Fill)?.next_batch();
        draws.iter_mut().for_each(|draw| draw.sample = sample);
        let micro_batch = Box::new(move |samples| data.borrow().load(&draws.repeat(samples)));
        Ok(Self { tokens, micro_batch, shorter: Vec::new() })
    }
}

impl Inputs<'_, Rows> {
    /// Rows of zeros, as long as `--seq-len` or else as the longest row of `--data`.
    pub fn blank_rows(
        config: &LlamaConfig,
        args: &Args,
        files: &ModelFiles,
        world: &World,
    ) -> Result<Self> {
        ensure!(
            args.planning.clip_size.is_none(),
            "--clip-size is for a Wan, and this is a language model; give --seq-len"
        );
        let is_text = |path: &std::path::PathBuf| {
            path.extension().is_some_and(|end| end.eq_ignore_ascii_case("txt"))
        };
        let tokens = match args.data.seq_len {
            Some(tokens) => tokens as usize,
            None if args.data.paths.iter().all(is_text) => default_seq_len(config),
            None => {
                let longest = || -> Result<usize> {
                    let files = args.text.apply(files.clone(), world)?;
                    Ok(Tokens::open(&DataSource::training(args, &files, world), config)?.longest())
                };
                // A plan is often made on a machine that has only the model's config.
                longest().unwrap_or_else(|error| {
                    let tokens = default_seq_len(config);
                    candle_fsdp::warn!("the plan assumes rows of {tokens} tokens; --seq-len gives another length: {error:#}");
                    tokens
                })
            }
        };
        Ok(Self::rows(tokens, args))
    }

    /// Rows of zeros. Under `--micro-batch-tokens` they are joined, and the last is cut to fit.
    pub fn rows(tokens: usize, args: &Args) -> Self {
        let limit = args.data.micro_batch_tokens;
        let of = |tokens: usize| {
            let micro_batch = move |samples: usize| {
                let all = limit.map(|limit| limit.get().clamp(tokens, samples * tokens));
                let mut lengths = vec![tokens; samples];
                lengths[samples - 1] -= all.map_or(0, |all| samples * tokens - all);
                let shape = all.map_or((samples, tokens), |all| (1, all));
                let ids = Tensor::zeros(shape, DType::I64, &Device::Cpu)?;
                Ok(Rows { labels: ids.clone(), ids, lengths, is_packed: all.is_some() })
            };
            Self { tokens: Some(tokens), micro_batch: Box::new(micro_batch), shorter: Vec::new() }
        };
        let step = tokens.div_ceil(ROW_LENGTHS).max(2);
        let shorter = (step..tokens).step_by(step).map(|len| (format!("--seq-len {len}"), of(len)));
        Self { shorter: shorter.collect(), ..of(tokens) }
    }
}

impl Inputs<'_, Noised> {
    /// Clips of zeros, of the `--clip-size`.
    pub fn blank_clips(config: &WanConfig, args: &Args) -> Result<Self> {
        args.refuse_flags_of_text()?;
        ensure!(
            args.data.seq_len.is_none(),
            "--seq-len is for a language model, and this is a Wan; give --clip-size"
        );
        let size = args.planning.clip_size.context(
            "the plan of a Wan needs --clip-size: frames, height and width in pixels, as in 81x480x832; or videos as --data",
        )?;
        let clean_first_frames = args.data.clips.clean_first_frames(config)? > 0.;
        let of = |size: ClipSize| {
            let (size, config) = (latent_size(size, config)?, config.clone());
            let tokens = Some(config.grid(size)?.iter().product());
            let micro_batch = move |samples| {
                let clips = (0..samples)
                    .map(|_| blank_clip(&config, size, clean_first_frames && size[0] > 1));
                Noised::new(&clips.collect::<candle_core::Result<Vec<_>>>()?)
            };
            anyhow::Ok(Self { tokens, micro_batch: Box::new(micro_batch), shorter: Vec::new() })
        };
        let [frames, height, width] = size;
        let shorter = (1..frames).step_by(4).filter_map(|frames| {
            Some((
                format!("--clip-size {frames}x{height}x{width}"),
                of([frames, height, width]).ok()?,
            ))
        });
        Ok(Self { shorter: shorter.collect(), ..of(size)? })
    }
}

/// Wan's VAEs keep the first frame and one of every four after it.
fn latent_size(size: ClipSize, config: &WanConfig) -> Result<[usize; 3]> {
    let ([frames, height, width], [_, patch_height, patch_width]) =
        (size.map(usize::from), config.patch_size());
    let stride = Geometry::released(config).factor;
    let (rows, columns) = (stride * patch_height, stride * patch_width);
    ensure!(
        frames % 4 == 1 && height.is_multiple_of(rows) && width.is_multiple_of(columns),
        "--clip-size is {frames}x{height}x{width}, but this model takes 1, 5, 9 … frames, a height that \
         is a multiple of {rows} pixels and a width that is a multiple of {columns}"
    );
    Ok([frames.div_ceil(4), height / stride, width / stride])
}

fn blank_clip(
    config: &WanConfig,
    [frames, height, width]: [usize; 3],
    clean_first_frame: bool,
) -> candle_core::Result<Example> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, &Device::Cpu);
    let latents = |channels| zeros(&[channels, frames, height, width]);
    let conditioning = Some(config.conditioning_channels()).filter(|channels| *channels > 0);
    Ok(Example {
        latents: latents(config.out_channels())?,
        noise: latents(config.out_channels())?,
        sigma: 0.,
        clean_first_frame,
        mask: None,
        text: zeros(&[config.text_len(), config.text_dim()])?,
        image_latents: conditioning.map(latents).transpose()?,
        image_embeds: config.image_dim().map(|dim| zeros(&[IMAGE_TOKENS, dim])).transpose()?,
    })
}
