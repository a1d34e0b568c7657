//! diffusion-pipe's dataset file: its top level gives defaults to each `[[directory]]`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::folder::Folder;
use super::recipe::{Lengths, Rate, Recipe, Sizes};
use super::table::{self, COUNT, COUNTS, Kind, NUMBER, PATH, REPEATS, SWITCH, TEXT, Table};
use super::{Listing, Options};

/// It has a list of captions for each file's name, and takes the place of the folder's `.txt` files.
const CAPTIONS: &str = "captions.json";
/// How many times as wide as it is high, or the reverse, a bucket may be.
const MAX_RATIO: f64 = 100.;

const SIZES: Kind<Vec<[usize; 2]>> =
    Kind("a list of sides or of [width, height], each from 1 to 65535", |value| {
        table::list(value, table::size)
    });
const RATIOS: Kind<Vec<f64>> = Kind("a list of ratios or of [width, height]", |value| {
    table::list(value, |item| {
        table::number(item)
            .or_else(|| table::size(item).map(|[width, height]| width as f64 / height as f64))
    })
});
const BUCKETS: Kind<Vec<[usize; 3]>> =
    Kind("a list of [width, height, frames], each from 1 to 65535", |value| {
        table::list(value, |item| table::list(item, table::count)?.try_into().ok())
    });

pub fn add<'a>(
    listing: &mut Listing,
    file: &Path,
    top: &'a Table<'a>,
    options: &Options,
) -> Result<()> {
    for (at, directory) in top.tables("directory", Some(top))?.iter().enumerate() {
        add_directory(listing, directory, options)
            .with_context(|| format!("directory {}", at + 1))?;
        directory.name_the_rest(file)?;
    }
    top.name_the_rest(file)
}

fn add_directory(listing: &mut Listing, directory: &Table, options: &Options) -> Result<()> {
    let (path, recipe) = (directory.require("path", PATH)?, recipe(directory, options)?);
    let repeats = directory.get("num_repeats", REPEATS)?.unwrap_or(1);
    let prefix = directory.get("caption_prefix", TEXT)?.unwrap_or_default();
    let skips_uncaptioned = directory.get("skip_empty_caption", SWITCH)?;
    let (mask_path, default_mask) =
        (directory.get("mask_path", PATH)?, directory.get("default_mask_file", PATH)?);
    let masks = mask_path.as_deref().map(Folder::read).transpose()?;

    let (folder, json) = (Folder::read(&path)?, path.join(CAPTIONS));
    let mut read_json = || anyhow::Ok(serde_json::from_str(&listing.read(&json)?)?);
    let listed: Option<BTreeMap<String, Vec<String>>> = json
        .exists()
        .then(&mut read_json)
        .transpose()
        .with_context(|| json.display().to_string())?;
    let files = folder.media(&Vec::from_iter(options.others.iter().cloned().chain(mask_path)));
    ensure!(!files.is_empty(), "{} has no videos or images", path.display());
    for file in files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let own = match &listed {
            Some(listed) => listed.get(&*name).filter(|own| !own.is_empty()).cloned().map(Ok),
            None => folder
                .beside(file, ".txt")
                .map(|_| Ok(vec![listing.caption(&folder, file, ".txt")?])),
        };
        let captions = match (own, skips_uncaptioned) {
            (Some(own), _) => own,
            (None, Some(false)) => Ok(vec![String::new()]),
            (None, Some(true)) => {
                candle_fsdp::warn!("{} has no caption, and is left out", file.display());
                continue;
            }
            (None, None) => Err(anyhow!("it has no caption, and `skip_empty_caption` is not set")),
        };
        let captions =
            captions.map(|own| own.iter().map(|caption| format!("{prefix}{caption}")).collect());
        let mask = masks
            .as_ref()
            .map_or(default_mask.clone(), |masks| masks.mask_of(file, default_mask.as_deref()));
        listing.add(file, captions, mask, &recipe, repeats);
    }
    Ok(())
}

fn recipe(directory: &Table, options: &Options) -> Result<Recipe> {
    let rate = options.rate_or(Rate::Fixed(options.model_rate));
    if let Some(mut listed) = directory.get("size_buckets", BUCKETS)? {
        listed.sort_by_key(|[.., frames]| Reverse(*frames));
        let lengths = Lengths::Longest(listed.iter().map(|[.., frames]| *frames).collect());
        return Ok(Recipe { rate, sizes: Sizes::Listed(listed), lengths });
    }
    let ratios = if directory.get("enable_ar_bucket", SWITCH)? != Some(true) {
        vec![1.]
    } else if let Some(ratios) = directory.get("ar_buckets", RATIOS)? {
        ratios
    } else {
        let (least, most) =
            (directory.require("min_ar", NUMBER)?, directory.require("max_ar", NUMBER)?);
        let count = directory.require("num_ar_buckets", COUNT)?;
        (0..count)
            .map(|nth| least * (most / least).powf(nth as f64 / (count - 1).max(1) as f64))
            .collect()
    };
    ensure!(
        ratios.iter().all(|ratio| (1. / MAX_RATIO..=MAX_RATIO).contains(ratio)),
        "a bucket's width over its height must be from 1/{MAX_RATIO} to {MAX_RATIO}"
    );
    let sides = directory
        .require("resolutions", SIZES)?
        .into_iter()
        .map(|[width, height]| ((width * height) as f64).sqrt());
    let areas = distinct(sides).into_iter().map(|side| side * side).collect();
    let lengths = Lengths::Longest(directory.get("frame_buckets", COUNTS)?.unwrap_or_default());
    Ok(Recipe { rate, sizes: Sizes::Ratios { ratios: distinct(ratios), areas }, lengths })
}

/// In order, and rounded to three places as diffusion-pipe rounds them.
fn distinct(numbers: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut numbers =
        Vec::from_iter(numbers.into_iter().map(|number| (number * 1e3).round() / 1e3));
    numbers.sort_by(f64::total_cmp);
    numbers.dedup();
    numbers
}
