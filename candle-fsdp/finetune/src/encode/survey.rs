//! Checking every file before any is encoded. The cache remembers what was found, until the file changes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp::Group;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::cache::{self, Cache};
use super::work::side_by_side;
use crate::data::clips::media::{Cut, Geometry, Item, Listing, Rate};
use crate::video::{Video, check_ffmpeg};

/// By how much the ratio of a mask's sides may differ from that of its file.
const MASK_TOLERANCE: f64 = 0.02;

/// A file, and the frames that are wanted of it.
#[derive(Serialize, Deserialize)]
pub struct Request {
    path: PathBuf,
    rate: Rate,
    most: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Survey {
    pub path: PathBuf,
    pub video: Video,
    /// A digest of all of the file's bytes.
    pub digest: String,
    state: State,
}

/// A file's inode, size and times. The last of those changes even if a copy has kept the others.
type State = (u64, u64, [i64; 4]);

fn state(path: &Path) -> Result<State> {
    let own = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    Ok((own.ino(), own.size(), [own.mtime(), own.mtime_nsec(), own.ctime(), own.ctime_nsec()]))
}

fn digest(path: &Path) -> std::io::Result<String> {
    let (mut file, mut sha, mut block) = (File::open(path)?, Sha256::new(), vec![0; 1 << 20]);
    while let len @ 1.. = file.read(&mut block)? {
        sha.update(&block[..len]);
    }
    Ok(cache::hex(&sha.finalize()))
}

impl Survey {
    /// What was read of a file that has changed would be cached under the wrong name.
    pub fn check_is_unchanged(&self) -> Result<()> {
        ensure!(
            state(&self.path)? == self.state,
            "{} changed while it was read",
            self.path.display()
        );
        Ok(())
    }
}

impl Request {
    fn of(item: &Item) -> (Self, Option<Self>) {
        let own = Self {
            path: item.path.clone(),
            rate: item.recipe.rate,
            most: item.recipe.frames_needed(),
        };
        (own, item.mask.clone().map(|path| Self { path, rate: Rate::Share(1.), most: 1 }))
    }

    pub fn all_of(listings: &[Listing]) -> Vec<Self> {
        let pairs = listings.iter().flat_map(|listing| &listing.items).map(Self::of);
        pairs.flat_map(|(own, mask)| [own].into_iter().chain(mask)).collect()
    }

    fn entry(&self, cache: &Cache) -> Result<PathBuf> {
        Ok(cache.path(json!([self, state(&self.path)?]), "json"))
    }

    fn remembered(&self, cache: &Cache) -> Option<Survey> {
        serde_json::from_slice(&std::fs::read(self.entry(cache).ok()?).ok()?).ok()
    }

    /// Without a cache to name files in, the file is not hashed.
    fn survey(&self, cache: Option<&Cache>) -> Result<Survey> {
        if let Some(survey) = cache.and_then(|cache| self.remembered(cache)) {
            return Ok(survey);
        }
        let (path, state) = (self.path.clone(), state(&self.path)?);
        let video = match self.rate {
            Rate::Fixed(rate) => Video::open(&path, Some(rate), self.most)?,
            Rate::Share(share) => {
                Video::open(&path, None, (self.most as f64 / share).ceil() as usize)?.thinned(share)
            }
        };
        let mut survey = Survey { path, video, digest: String::new(), state };
        if let Some(cache) = cache {
            survey.digest = digest(&self.path)
                .with_context(|| format!("cannot read {}", self.path.display()))?;
            let entry = self.entry(cache)?;
            survey.check_is_unchanged()?;
            // A full disk is no fault of this file, and shows when a clip is written.
            cache::write(&entry, &serde_json::to_vec(&survey)?).ok();
        }
        Ok(survey)
    }
}

/// Each rank surveys some files, and leaves the results in the cache. [`all`] meets the faults again, and reports them.
pub fn in_shares(requests: &[Request], cache: &Cache, ranks: &Group) -> Result<()> {
    let is_new = |at: &usize| requests[*at].remembered(cache).is_none();
    let new = ranks.share(|| anyhow::Ok(Vec::from_iter((0..requests.len()).filter(is_new))))?;
    if new.is_empty() {
        return Ok(());
    }
    check_ffmpeg()?;
    let own = Vec::from_iter(new.iter().skip(ranks.rank()).step_by(ranks.size()));
    side_by_side("checked", new.len(), ranks, |progress| {
        own.par_iter().try_for_each(|at| {
            requests[**at].survey(Some(cache)).ok();
            progress.advance()
        })
    })?;
    cache.refresh();
    Ok(())
}

/// A file that can be used.
pub struct Surveyed<'a> {
    pub item: &'a Item,
    pub own: Survey,
    pub mask: Option<Survey>,
}

impl<'a> Surveyed<'a> {
    fn new(item: &'a Item, cache: Option<&Cache>) -> Result<Self> {
        let (own, mask) = Request::of(item);
        let (own, mask) = (own.survey(cache)?, mask.map(|mask| mask.survey(cache)).transpose()?);
        if let Some(mask) = &mask {
            let [[width, height], [own_width, own_height]] =
                [mask, &own].map(|file| file.video.size());
            ensure!(
                ((width * own_height) as f64 / (height * own_width) as f64 - 1.).abs()
                    <= MASK_TOLERANCE,
                "{}: it is {own_width}x{own_height}, but its mask {} is {width}x{height}",
                own.path.display(),
                mask.path.display()
            );
        }
        Ok(Self { item, own, mask })
    }

    pub fn cuts(&self, geometry: Geometry) -> Vec<Cut> {
        self.item.recipe.cuts(self.own.video.frame_count(), self.own.video.size(), geometry)
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        [self.item.path.clone()].into_iter().chain(self.item.mask.clone())
    }
}

/// The usable files of each listing. The error lists every file that is not.
pub fn all<'a>(
    listings: &'a [Listing],
    cache: Option<&Cache>,
    skips_unusable: bool,
) -> Result<Vec<Vec<Surveyed<'a>>>> {
    if cache.is_none() && !listings.is_empty() {
        check_ffmpeg()?;
    }
    let (mut all, mut faults) = (Vec::new(), BTreeSet::new());
    for listing in listings {
        let outcomes: Vec<_> =
            listing.items.par_iter().map(|item| Surveyed::new(item, cache)).collect();
        faults.extend(listing.faults.iter().cloned());
        let keep =
            |outcome: Result<_>| outcome.map_err(|cause| faults.insert(format!("{cause:#}"))).ok();
        all.push(Vec::from_iter(outcomes.into_iter().filter_map(keep)));
    }
    let (count, lines) =
        (faults.len(), String::from_iter(faults.iter().map(|fault| format!("\n  {fault}"))));
    match count {
        0 => {}
        _ if skips_unusable => {
            candle_fsdp::warn!("{count} file(s) cannot be used, and are left out:{lines}")
        }
        _ => bail!("{count} file(s) cannot be used; --skip-unusable leaves them out:{lines}"),
    }
    Ok(all)
}
