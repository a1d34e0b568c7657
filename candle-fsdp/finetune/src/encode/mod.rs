//! From videos, images and captions to the clips that a Wan trains on.
//!
//! Rank 0 lists the files, all ranks survey them, rank 0 works out what the cache lacks, and all ranks encode that.

mod cache;
mod jobs;
mod program;
mod publish;
mod survey;
mod work;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp::Group;
use candle_fsdp_models::wan::WanConfig;

use self::cache::Cache;
use self::jobs::{Encoders, Jobs};
pub use self::program::run_wan_encode;
use self::survey::Request;
use crate::args::{Args, ClipSize, PartArgs};
use crate::data::cannot_train_on;
use crate::data::clips::media::{self, Geometry, Listing, Options};
use crate::data::clips::{Encoded, EncodedClip};
use crate::pipeline::Pipeline;

/// What is to be encoded.
struct Order<'a> {
    /// Folders of videos and images, and dataset files.
    paths: &'a [PathBuf],
    options: Options<'a>,
    skips_unusable: bool,
    needs_empty_caption: bool,
    /// May refuse the clips of a path before they are encoded.
    check: fn(&[EncodedClip]) -> Result<()>,
}

/// Encodes what the cache lacks of a run's `--data` and `--validation-data`. Every rank must call it. The encoders
/// are freed when it returns.
pub fn encode_data(args: &Args, config: &WanConfig, ranks: &Group) -> Result<Encoded> {
    // These would otherwise be refused only after the long work.
    if !(args.data.paths.is_empty() && args.data.validation.validation_data.is_empty()) {
        args.data.check_suit_clips(config)?;
    }
    let others = args.folders_apart();
    let paths = ranks.share(|| paths_to_encode(args, &others))?;
    let order = Order::of_run(args, config, &paths, &others);
    if paths.is_empty() && !order.needs_empty_caption {
        ensure!(
            args.text.cache_dir.is_none(),
            "--cache-dir is for videos, and the data is encoded already"
        );
        ensure!(
            args.parts == PartArgs::default() || args.previews.sample_prompts.is_some(),
            "the flags for a pipeline's parts are for videos and previews, and this run has neither"
        );
        return Ok(Encoded::default());
    }
    let usual = || Some(dirs::cache_dir()?.join("candle-fsdp/data"));
    let folder = args.text.cache_dir.clone().or_else(usual).context("give a --cache-dir")?;
    let pipeline = Pipeline::new(&args.model, &args.parts, config, ranks)?;
    order.encode(folder.join("clips"), &pipeline, config, ranks)
}

/// The largest clip that `--data` would be cut into, if it is not encoded yet. Nothing is encoded or written.
pub fn largest_clip(args: &Args, config: &WanConfig) -> Result<Option<ClipSize>> {
    let others = args.folders_apart();
    let mut paths = paths_to_encode(args, &others)?;
    paths.retain(|path| args.data.paths.contains(path));
    let order = Order::of_run(args, config, &paths, &others);
    let geometry = Geometry::released(config);
    let listings = order.list()?;
    let surveyed = survey::all(&listings, None, order.skips_unusable)?;
    let cuts = surveyed.iter().flatten().flat_map(|file| file.cuts(geometry));
    let largest = cuts.max_by_key(|cut| geometry.latent_size(cut).iter().product::<usize>());
    let size = largest.map(|cut| [cut.frames.len(), cut.size[1], cut.size[0]]);
    Ok(size.map(|size| size.map(|len| len.try_into().unwrap_or(u16::MAX))))
}

fn paths_to_encode(args: &Args, others: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (data, flags) = (&args.data, &args.data.clips.media);
    let exist = |paths: &[PathBuf]| {
        paths
            .iter()
            .try_for_each(|path| path.metadata().map(drop).with_context(|| cannot_train_on(path)))
    };
    exist(&data.paths)?;
    exist(&data.validation.validation_data).context("--validation-data")?;
    let all = BTreeSet::from_iter(data.paths.iter().chain(&data.validation.validation_data));
    let paths =
        Vec::from_iter(all.into_iter().filter(|path| media::needs_encoding(path, others)).cloned());
    let for_folders = flags.flag_for_folders().or(data.clips.masks.as_ref().map(|_| "--masks"));
    if let Some(flag) =
        for_folders.filter(|_| paths.iter().all(|path| media::is_dataset_file(path)))
    {
        bail!("{flag} is for a folder of videos and images, and the data has none");
    }
    ensure!(
        flags.fps.is_none() || !paths.is_empty(),
        "--fps is for videos, and the data is encoded already"
    );
    Ok(paths)
}

impl<'a> Order<'a> {
    fn of_run(
        args: &'a Args,
        config: &WanConfig,
        paths: &'a [PathBuf],
        others: &'a [PathBuf],
    ) -> Self {
        let clips = &args.data.clips;
        Self {
            paths,
            options: Options {
                flags: &clips.media,
                masks: clips.masks.as_deref(),
                model_rate: config.frame_rate(),
                others,
            },
            skips_unusable: args.data.skip_unusable,
            needs_empty_caption: clips.caption_dropout.is_some_and(|share| share > 0.),
            check: |_| Ok(()),
        }
    }

    fn list(&self) -> Result<Vec<Listing>> {
        self.paths.iter().map(|path| Listing::of(path, &self.options)).collect()
    }

    fn encode(
        &self,
        cache: PathBuf,
        pipeline: &Pipeline,
        config: &WanConfig,
        ranks: &Group,
    ) -> Result<Encoded> {
        // Only rank 0 has the listings.
        let mut listings = Vec::new();
        let requests = ranks.share(|| {
            listings = self.list()?;
            anyhow::Ok(Request::all_of(&listings))
        })?;
        let cache = Cache::open(cache, ranks)?;
        survey::in_shares(&requests, &cache, ranks)?;
        let mut surveyed = Vec::new();
        ranks.share(|| {
            survey::all(&listings, Some(&cache), self.skips_unusable).map(|all| surveyed = all)
        })?;

        let encoders = Encoders::identify(pipeline, config, !self.paths.is_empty())?;
        let (jobs, encoded) = ranks.share(|| {
            let (mut jobs, mut encoded) = (Jobs::default(), Encoded::default());
            for ((path, files), listing) in self.paths.iter().zip(&surveyed).zip(&listings) {
                let clips = jobs.add_files(files, config, &encoders, &cache)?;
                (self.check)(&clips)?;
                encoded.add(path, clips).with_context(|| cannot_train_on(path))?;
                encoded.inputs.extend(listing.inputs.iter().cloned());
                encoded.inputs.extend(files.iter().flat_map(|file| file.paths()));
            }
            encoded.empty_caption =
                self.needs_empty_caption.then(|| jobs.add_caption("", &encoders, &cache));
            anyhow::Ok((jobs, encoded))
        })?;
        work::run(&jobs, pipeline, config, &cache, ranks)?;
        Ok(encoded)
    }
}
