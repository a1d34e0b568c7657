//! What a task is told about the data that it is to open.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fsdp::{ModelFiles, World};
use soft_canonicalize::soft_canonicalize;

use super::checksum::{self, Checksum};
use crate::args::Args;

/// The `--data` or the `--validation-data` of a run, with what a task may need in order to open it.
pub struct DataSource<'a> {
    pub(crate) args: &'a Args,
    model: &'a ModelFiles,
    world: &'a World,
    is_validation: bool,
}

/// What a run trains on, and what it is scored on.
pub struct Splits<D> {
    pub training: D,
    pub validation: Option<D>,
}

impl<D> Splits<D> {
    pub fn open(
        args: &Args,
        model: &ModelFiles,
        world: &World,
        open: impl Fn(&DataSource) -> Result<D>,
    ) -> Result<Self> {
        let training = open(&DataSource::training(args, model, world))?;
        let held_out = DataSource::validation(args, model, world);
        let validation =
            (!held_out.paths().is_empty()).then(|| open(&held_out).context("--validation-data"));
        Ok(Self { training, validation: validation.transpose()? })
    }
}

impl<'a> DataSource<'a> {
    pub(crate) fn training(args: &'a Args, model: &'a ModelFiles, world: &'a World) -> Self {
        Self { args, model, world, is_validation: false }
    }

    pub(crate) fn validation(args: &'a Args, model: &'a ModelFiles, world: &'a World) -> Self {
        Self { args, model, world, is_validation: true }
    }

    /// The flag's values in their order: at least one, and more if it was repeated.
    pub fn paths(&self) -> &'a [PathBuf] {
        let data = &self.args.data;
        if self.is_validation { &data.validation.validation_data } else { &data.paths }
    }

    /// Reads a text file as people save them: in UTF-8 or UTF-16, with or without a byte-order mark.
    pub fn read_text(&self, path: &Path) -> Result<String> {
        crate::text_file::read(path)
    }

    /// Whether the flag is `--validation-data`, whose samples should get no random augmentation.
    pub fn is_validation(&self) -> bool {
        self.is_validation
    }

    /// The run's `--seed`. Random draws that depend only on it and on a
    /// [`Draw`](candle_fsdp::data::Draw) are the same on any number of ranks, and after a resume.
    pub fn seed(&self) -> u64 {
        self.args.data.seed
    }

    /// The files of `--model`, such as its tokenizer.
    pub fn model(&self) -> &'a ModelFiles {
        self.model
    }

    /// All ranks. With [`share`](candle_fsdp::Group::share), only rank 0 needs to see the files.
    pub fn world(&self) -> &'a World {
        self.world
    }

    /// On rank 0, every file at or under the paths, in a fixed order. It leaves out hidden files and the
    /// folders that the run writes in. A path that is neither a file nor a folder adds nothing.
    pub(crate) fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        self.world.share(|| self.files_under(self.paths()).map(|found| files = found))?;
        Ok(files)
    }

    /// [`files`](Self::files) for any `paths`, on the calling rank alone.
    pub(super) fn files_under(&self, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        self.check_holds_no_log(paths)?;
        let others = [&self.args.progress.tensorboard, &self.args.text.cache_dir];
        let written =
            self.args.written_folders().into_iter().chain(others.into_iter().flatten().cloned());
        let written = BTreeSet::from_iter(written.filter_map(|path| path.canonicalize().ok()));
        let mut files = Vec::new();
        for path in paths {
            list(path, &mut written.clone(), &mut files).with_context(|| cannot_train_on(path))?;
        }
        Ok(files)
    }

    /// Rank 0's checksum of the [files](Self::files). It leaves their names out, so the data may be moved.
    pub(crate) fn checksum(&self) -> Result<Checksum> {
        let (files, mut hasher) = (self.files()?, crc32fast::Hasher::new());
        let sum = self.world.share(|| {
            for path in &files {
                let mut add = || {
                    let (file, len) = (File::open(path)?, path.metadata()?.len());
                    hasher.update(&len.to_le_bytes());
                    hasher.update(&checksum::sampled(&file, 0..len)?.to_le_bytes());
                    std::io::Result::Ok(())
                };
                add().with_context(|| cannot_train_on(path))?;
            }
            anyhow::Ok(hasher.finalize())
        })?;
        Ok(sum.into())
    }

    /// A resumed run would take a log among the data for more data.
    fn check_holds_no_log(&self, paths: &[PathBuf]) -> Result<()> {
        let folders = paths.iter().filter(|path| path.is_dir());
        for (folder, (flag, log)) in
            folders.flat_map(|folder| self.args.logs().map(move |log| (folder, log)))
        {
            ensure!(
                !soft_canonicalize(log)?.starts_with(folder.canonicalize()?),
                "{flag} {} lies among the data in {}; choose another place",
                log.display(),
                folder.display()
            );
        }
        Ok(())
    }
}

/// Adds the files at or under `path`. It enters no folder that is in `seen`, since links may lead in a circle.
fn list(path: &Path, seen: &mut BTreeSet<PathBuf>, files: &mut Vec<PathBuf>) -> Result<()> {
    if path.is_file() {
        files.push(path.into());
    } else if path.is_dir() && seen.insert(path.canonicalize()?) {
        visible_entries(path)?.iter().try_for_each(|entry| list(entry, seen, files))?;
    }
    Ok(())
}

/// A folder's entries in order, without the hidden ones: macOS leaves one beside each file that it copies.
pub(super) fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with('.') {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

pub fn cannot_train_on(path: &Path) -> String {
    format!("cannot train on {}", path.display())
}
