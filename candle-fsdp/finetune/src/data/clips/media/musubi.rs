//! musubi-tuner's dataset file: `[general]` gives defaults to each of its `[[datasets]]`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::folder::{self, Folder};
use super::recipe::{Lengths, Rate, Recipe, Sizes, Starts};
use super::table::{self, COUNT, COUNTS, Kind, NUMBER, PATH, REPEATS, SWITCH, TEXT, Table};
use super::{Listing, Options};
use crate::text_file::quoted;

const SIZE: Kind<[usize; 2]> = Kind("a side or [width, height], each from 1 to 65535", table::size);

pub fn add(listing: &mut Listing, file: &Path, top: &Table, options: &Options) -> Result<()> {
    let general = top.tables("general", None)?;
    for (at, dataset) in top.tables("datasets", general.first())?.iter().enumerate() {
        add_dataset(listing, dataset, options).with_context(|| format!("dataset {}", at + 1))?;
        dataset.name_the_rest(file)?;
    }
    general.iter().chain([top]).try_for_each(|table| table.name_the_rest(file))
}

fn add_dataset(listing: &mut Listing, dataset: &Table, options: &Options) -> Result<()> {
    let places = ["video_directory", "video_jsonl_file", "image_directory", "image_jsonl_file"];
    let [key] = Vec::from_iter(places.into_iter().filter(|key| dataset.has(key)))[..] else {
        bail!("it must have exactly one of {}", places.join(", "));
    };
    let (place, is_of_images) = (dataset.require(key, PATH)?, key.starts_with("image"));
    let recipe = if is_of_images { of_images(dataset) } else { of_videos(dataset, options) }?;
    let repeats = dataset.get("num_repeats", REPEATS)?.unwrap_or(1);
    let ending = dataset.get("caption_extension", TEXT)?.unwrap_or(".txt".into());
    if key.ends_with("jsonl_file") {
        let column = if is_of_images { "image_path" } else { "video_path" };
        for (path, caption) in
            lines(listing, &place, column).with_context(|| place.display().to_string())?
        {
            listing.add(&path, Ok(vec![caption]), None, &recipe, repeats);
        }
        return Ok(());
    }
    let folder = Folder::read(&place)?;
    let mut files = folder.media(options.others);
    files.retain(|file| folder::is_image(file) == is_of_images);
    ensure!(!files.is_empty(), "{} has no {}s", place.display(), &key[..5]);
    for file in files {
        let caption = listing.caption(&folder, file, &ending).map(|caption| vec![caption]);
        listing.add(file, caption, None, &recipe, repeats);
    }
    Ok(())
}

fn resolution(dataset: &Table) -> Result<[usize; 2]> {
    Ok(dataset.get("resolution", SIZE)?.unwrap_or([960, 544]))
}

fn of_images(dataset: &Table) -> Result<Recipe> {
    let (size, no_upscale) = (resolution(dataset)?, dataset.get("bucket_no_upscale", SWITCH)?);
    let sizes = match dataset.get("enable_bucket", SWITCH)? {
        Some(true) => {
            Sizes::Buckets { area: size[0] * size[1], upscales: no_upscale != Some(true) }
        }
        _ => Sizes::Exact(size),
    };
    Ok(Recipe { rate: Rate::Share(1.), sizes, lengths: Lengths::UpTo(1) })
}

/// musubi-tuner puts videos in buckets and scales them up, whatever the file says.
fn of_videos(dataset: &Table, options: &Options) -> Result<Recipe> {
    let [width, height] = resolution(dataset)?;
    for (key, as_done) in [("enable_bucket", true), ("bucket_no_upscale", false)] {
        if dataset.get(key, SWITCH)?.is_some_and(|given| given != as_done) {
            candle_fsdp::warn!("`{key}` is ignored for videos, as it is in musubi-tuner");
        }
    }
    let each = |starts| {
        anyhow::Ok(Lengths::Each(dataset.get("target_frames", COUNTS)?.unwrap_or(vec![1]), starts))
    };
    let lengths = match dataset.get("frame_extraction", TEXT)?.as_deref().unwrap_or("head") {
        "head" => each(Starts::First)?,
        "chunk" => each(Starts::EndToEnd)?,
        "slide" => each(Starts::Every(dataset.get("frame_stride", COUNT)?.unwrap_or(1)))?,
        "uniform" => each(Starts::Even(dataset.get("frame_sample", COUNT)?.unwrap_or(1)))?,
        "full" => Lengths::UpTo(dataset.get("max_frames", COUNT)?.unwrap_or(129)),
        other => bail!(
            "`frame_extraction` is {}, and not head, chunk, slide, uniform or full",
            quoted(other)
        ),
    };
    let source_rate =
        if options.flags.fps.is_none() { dataset.get("source_fps", NUMBER)? } else { None };
    let share = source_rate.map_or(1., |rate| (options.model_rate / rate).min(1.));
    let sizes = Sizes::Buckets { area: width * height, upscales: true };
    Ok(Recipe { rate: options.rate_or(Rate::Share(share)), sizes, lengths })
}

/// The path in `column` and the caption of each line of a JSON Lines file.
fn lines(listing: &mut Listing, file: &Path, column: &str) -> Result<Vec<(PathBuf, String)>> {
    let (mut found, mut ignored) = (Vec::new(), BTreeSet::new());
    for (at, line) in
        listing.read(file)?.lines().enumerate().filter(|(_, line)| !line.trim().is_empty())
    {
        let mut read = || {
            let mut row: Map<String, Value> = serde_json::from_str(line)?;
            let mut take = |key: &str| match row.remove(key) {
                Some(Value::String(text)) => Ok(text),
                _ => bail!("it has no string `{key}`"),
            };
            let pair = (take(column)?.into(), take("caption")?.trim().into());
            ensure!(
                !row.contains_key("control_path"),
                "`control_path` is for control videos, which are not implemented"
            );
            ignored.extend(row.into_iter().map(|(key, _)| key));
            Ok(pair)
        };
        found.push(read().with_context(|| format!("line {}", at + 1))?);
    }
    ignored
        .iter()
        .for_each(|key| candle_fsdp::warn!("{}: {} is ignored", file.display(), quoted(key)));
    Ok(found)
}
