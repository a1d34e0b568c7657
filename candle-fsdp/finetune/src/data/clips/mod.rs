//! The data set of a Wan: encoded clips, noised for flow matching.

pub mod media;

mod clip;
mod encoded;
mod folder;
mod header;
mod musubi;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp::say;
use candle_fsdp_models::wan::flow::{self, Example, Noised, TIMESTEPS};
use candle_fsdp_models::wan::{Timesteps, WanConfig};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::clip::Clip;
pub use self::encoded::{Encoded, EncodedClip};
use super::source::DataSource;

/// Validation noise does not depend on `--seed`, so that the validation losses of all runs can be compared.
const VALIDATION_SEED: u64 = u64::MAX;

pub struct Clips {
    /// A clip is here once for each of its repeats.
    clips: Vec<Arc<Clip>>,
    /// For each clip, the place of its size among all sizes, from the least work to the most.
    buckets: Vec<usize>,
    timesteps: Timesteps,
    clean_first_frames: f64,
    /// The chance that a caption is dropped, and the encoded empty caption that then takes its place.
    caption_dropout: Option<(f64, Tensor)>,
    draws: Draws,
    /// The files that the clips were made from.
    inputs: Vec<PathBuf>,
    /// The tokens of the largest clip.
    pub longest: usize,
}

#[derive(Clone, Copy)]
enum Draws {
    /// Each use of a clip has noise and a timestep of its own.
    Fresh { seed: u64 },
    /// Each clip is this many samples, at evenly spaced timesteps and always with the same noise.
    Fixed { levels: usize },
}

impl Clips {
    /// Rank 0 checks every file's header. Each rank reads a clip when its turn comes. The folders that
    /// the run writes in hold no clips.
    pub fn open(source: &DataSource, config: &WanConfig, encoded: &Encoded) -> Result<Self> {
        let (args, world) = (&source.args.data, source.world());
        let (timesteps, clean_first_frames) =
            (args.clips.timesteps(config)?, args.clips.clean_first_frames(config)?);
        let others = source.args.folders_apart();
        let clips: Vec<Clip> = world.share(|| {
            let of_each = source.paths().iter().map(|path| match encoded.clips_of(path) {
                Some(clips) => clips.iter().map(|clip| clip.open(config)).collect(),
                None => folder::clips(path, &others, args.skip_unusable, config),
            });
            anyhow::Ok(of_each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
        })?;
        let repeated = |clip: Arc<Clip>| std::iter::repeat_n(clip.clone(), clip.repeats);
        let clips = Vec::from_iter(clips.into_iter().map(Arc::new).flat_map(repeated));
        let empty_caption = encoded.empty_caption.as_ref().filter(|_| !source.is_validation());
        let empty_caption = empty_caption.map(|path| musubi::tensor(path, "varlen_t5")?.read());
        let caption_dropout = args.clips.caption_dropout.zip(empty_caption.transpose()?);
        let largest = clips.iter().map(|clip| clip.size().iter().product::<usize>()).max();
        let longest = largest.unwrap_or(0) / config.patch_size().iter().product::<usize>();
        let draws = match source.is_validation() {
            true => Draws::Fixed { levels: args.validation.timesteps() },
            false => Draws::Fresh { seed: args.seed },
        };
        let opened = Self {
            buckets: buckets(&clips),
            clips,
            timesteps,
            clean_first_frames,
            caption_dropout,
            draws,
            inputs: encoded.inputs.clone(),
            longest,
        };
        if !source.is_validation() {
            ensure!(
                !args.clips.sets_timesteps()
                    || opened.clips.iter().any(|clip| clip.sigma.is_none()),
                "every clip of --data has its own `sigma`, so the flags for timesteps would do nothing"
            );
            if world.rank() == 0 {
                opened.describe(config);
            }
        }
        Ok(opened)
    }

    fn describe(&self, config: &WanConfig) {
        let (range, served) = (self.timesteps.range(), config.sigmas());
        let images = self.clips.iter().filter(|clip| clip.is_image()).count();
        say(format_args!(
            "{} clip(s) and {images} image(s) in {} size(s), at timesteps {:.0} to {:.0}",
            self.clips.len() - images,
            self.buckets.iter().max().map_or(0, |last| last + 1),
            range.start * TIMESTEPS,
            range.end * TIMESTEPS,
        ));
        let stored = self.clips.iter().filter_map(|clip| clip.sigma);
        let mut levels = stored.chain([range.start as f32, range.end as f32]);
        if levels.any(|level| !(served.start as f32..=served.end as f32).contains(&level)) {
            candle_fsdp::warn!(
                "this expert is used only at timesteps {:.0} to {:.0}, but is trained at others too",
                served.start * TIMESTEPS,
                served.end * TIMESTEPS
            );
        }
    }

    fn samples_per_clip(&self) -> usize {
        match self.draws {
            Draws::Fresh { .. } => 1,
            Draws::Fixed { levels } => levels,
        }
    }

    fn clip(&self, sample: usize) -> &Clip {
        &self.clips[sample / self.samples_per_clip()]
    }

    /// The order of the random draws must stay, or resumed runs would change.
    fn example(&self, draw: Draw) -> Result<Example> {
        let stream = |seed, number| {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(number);
            random
        };
        let (sigma, mut random) = match self.draws {
            Draws::Fresh { seed } => {
                let mut random = stream(seed, draw.position);
                (self.timesteps.quantile(random.random::<f32>().into()), random)
            }
            Draws::Fixed { levels } => {
                let share = ((draw.sample % levels) as f64 + 0.5) / levels as f64;
                let evenly = Timesteps::uniform().within(self.timesteps.range())?;
                (evenly.quantile(share), stream(VALIDATION_SEED, draw.sample as u64))
            }
        };
        let clip = self.clip(draw.sample);
        let latents = clip.latents.read()?;
        let noise = match &clip.noise {
            Some(noise) => noise.read()?,
            None => flow::noise(&mut random, latents.shape())?,
        };
        let clean_first_frame = !clip.is_image() && random.random_bool(self.clean_first_frames);
        let text = match &self.caption_dropout {
            Some((chance, empty)) if random.random_bool(*chance) => empty.clone(),
            _ => clip.text.read()?,
        };
        let mask = clip.mask.as_ref().map(|stored| anyhow::Ok((stored.read()? / 255.)?));
        Ok(Example {
            latents,
            noise,
            sigma: clip.sigma.unwrap_or(sigma as f32),
            clean_first_frame,
            mask: mask.transpose()?,
            text: text.pad_with_zeros(0, 0, clip.text_tokens.saturating_sub(text.dim(0)?))?,
            image_latents: clip.image_latents.as_ref().map(|stored| stored.read()).transpose()?,
            image_embeds: clip.image_embeds.as_ref().map(|stored| stored.read()).transpose()?,
        })
    }
}

fn buckets(clips: &[Arc<Clip>]) -> Vec<usize> {
    let key = |clip: &Arc<Clip>| (clip.size().iter().product::<usize>(), clip.size());
    let sizes = Vec::from_iter(BTreeSet::from_iter(clips.iter().map(key)));
    clips.iter().map(|clip| sizes.partition_point(|size| *size < key(clip))).collect()
}

impl Dataset for Clips {
    type MicroBatch = Noised;

    fn samples(&self) -> usize {
        self.clips.len() * self.samples_per_clip()
    }

    fn bucket(&self, sample: usize) -> usize {
        self.buckets[sample / self.samples_per_clip()]
    }

    fn fit_together(&self, sample: usize, other: usize) -> bool {
        let shapes = |sample| {
            let clip = self.clip(sample);
            (clip.size(), clip.text_tokens, clip.image_embeds.as_ref().map(|stored| &stored.shape))
        };
        shapes(sample) == shapes(other)
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Noised> {
        let examples = draws.iter().map(|draw| self.example(*draw)).collect::<Result<Vec<_>>>();
        Noised::new(&examples.map_err(|cause| candle_core::Error::Msg(format!("{cause:#}")))?)
    }
}

impl Clips {
    /// A checksum of the names and sizes of the clips.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for clip in &self.clips {
            hasher.update(clip.name.as_bytes());
            for dim in clip.size().into_iter().chain([clip.text.shape[0]]) {
                hasher.update(&(dim as u64).to_le_bytes());
            }
        }
        hasher.finalize()
    }

    /// A checksum of a sample of each clip's values.
    pub fn checksum_of_contents(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for clip in &self.clips {
            let words =
                clip.tensors().map(|stored| stored.checksum).chain(clip.sigma.map(f32::to_bits));
            words.for_each(|word| hasher.update(&word.to_le_bytes()));
        }
        hasher.finalize()
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        let paths = self.clips.iter().flat_map(|clip| clip.tensors()).map(|stored| &stored.path);
        BTreeSet::from_iter(paths.chain(&self.inputs)).into_iter().cloned().collect()
    }
}
