//! Which videos and images a run takes, with their captions: from a folder, or from another trainer's dataset file.

mod diffusion_pipe;
mod folder;
mod musubi;
mod recipe;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use self::folder::Folder;
pub use self::recipe::{Cut, Geometry, Rate, Recipe};
use self::recipe::{Lengths, Sizes};
use crate::args::{Fps, MediaArgs};
use crate::data::source::cannot_train_on;
use crate::text_file;

/// The most bytes of a caption's file or a dataset file.
const SIZE_LIMIT: u64 = 1 << 20;

/// A video or an image, and what to make of it.
pub struct Item {
    pub path: PathBuf,
    /// Each clip of the file is a sample with each of these.
    pub captions: Vec<String>,
    pub mask: Option<PathBuf>,
    pub recipe: Recipe,
    pub repeats: usize,
}

/// What one path of `--data` holds.
#[derive(Default)]
pub struct Listing {
    pub items: Vec<Item>,
    /// A line for each file that cannot be used.
    pub faults: Vec<String>,
    /// The text files that were read.
    pub inputs: Vec<PathBuf>,
}

pub struct Options<'a> {
    pub flags: &'a MediaArgs,
    pub masks: Option<&'a Path>,
    /// The frames a second that the model was trained on.
    pub model_rate: f64,
    /// The folders that are not to be read as subfolders.
    pub others: &'a [PathBuf],
}

impl Options<'_> {
    fn rate_or(&self, default: Rate) -> Rate {
        match self.flags.fps {
            Some(Fps::Fixed(rate)) => Rate::Fixed(rate),
            Some(Fps::Source) => Rate::Share(1.),
            None => default,
        }
    }
}

pub fn is_dataset_file(path: &Path) -> bool {
    folder::extension(path) == "toml" && !path.is_dir()
}

/// Whether `path` is to be encoded. musubi-tuner puts its cache among the videos, and then that is what is meant.
pub fn needs_encoding(path: &Path, others: &[PathBuf]) -> bool {
    if is_dataset_file(path) {
        return true;
    }
    let has_media = folder::with_media(path, others).is_ok_and(|folders| !folders.is_empty());
    let has_clips = has_media && super::folder::holds_clips(path, others);
    if has_clips {
        let path = path.display();
        candle_fsdp::say(format_args!("{path} holds encoded clips, so its videos are not read"));
    }
    has_media && !has_clips
}

impl Listing {
    pub fn of(path: &Path, options: &Options) -> Result<Self> {
        let mut listing = Self::default();
        let add = if is_dataset_file(path) { Self::add_dataset_file } else { Self::add_folder };
        add(&mut listing, path, options).with_context(|| cannot_train_on(path))?;
        Ok(listing)
    }

    fn add_folder(&mut self, path: &Path, options: &Options) -> Result<()> {
        let recipe = Recipe {
            rate: options.rate_or(Rate::Fixed(options.model_rate)),
            sizes: Sizes::UpTo(options.flags.area()),
            lengths: Lengths::UpTo(options.flags.frames()),
        };
        let folders = folder::with_media(path, options.others)?;
        ensure!(!folders.is_empty(), "it has no videos or images");
        let masks = options.masks.map(Folder::read).transpose()?;
        for path in folders {
            let folder = Folder::read(&path)?;
            let files = folder.media(options.others);
            self.faults.extend(folder::namesakes(&files));
            for file in files {
                let caption = self.caption(&folder, file, ".txt").map(|caption| vec![caption]);
                let mask = masks.as_ref().and_then(|masks| masks.mask_of(file, None));
                self.add(file, caption, mask, &recipe, 1);
            }
        }
        Ok(())
    }

    fn add_dataset_file(&mut self, path: &Path, options: &Options) -> Result<()> {
        let text = self.read_small(path)?;
        let document = text_file::toml(&text)?;
        let top = table::Table::new(document.get_ref(), &text);
        match (top.has("datasets"), top.has("directory")) {
            (true, false) => musubi::add(self, path, &top, options),
            (false, true) => diffusion_pipe::add(self, path, &top, options),
            _ => bail!(
                "a dataset file has either musubi-tuner's [[datasets]] or diffusion-pipe's [[directory]]"
            ),
        }
    }

    fn add(
        &mut self,
        path: &Path,
        captions: Result<Vec<String>>,
        mask: Option<PathBuf>,
        recipe: &Recipe,
        repeats: usize,
    ) {
        // Rank 0 sends the paths to the others as text.
        let is_text = path.to_str().is_some() && mask.iter().all(|mask| mask.to_str().is_some());
        match captions {
            _ if !is_text => self.faults.push(format!("{}: its path is not UTF-8", path.display())),
            Err(cause) => self.faults.push(format!("{}: {cause:#}", path.display())),
            Ok(captions) => {
                let recipe = recipe.clone();
                self.items.push(Item { path: path.into(), captions, mask, recipe, repeats })
            }
        }
    }

    /// The text of the file beside `media` that has its stem and this `ending`.
    fn caption(&mut self, folder: &Folder, media: &Path, ending: &str) -> Result<String> {
        let stem = media.file_stem().unwrap_or_default().display();
        let path = folder.beside(media, ending);
        let path = path.with_context(|| format!("it has no caption in {stem}{ending}"))?;
        let text = self.read_small(path).with_context(|| format!("its caption {stem}{ending}"))?;
        if text.trim().is_empty() {
            candle_fsdp::warn!("the caption of {} is empty", media.display());
        }
        Ok(text.trim().into())
    }

    fn read_small(&mut self, path: &Path) -> Result<String> {
        let len = path.metadata()?.len();
        ensure!(len <= SIZE_LIMIT, "it is larger than the limit of {} MiB", SIZE_LIMIT >> 20);
        self.read(path)
    }

    fn read(&mut self, path: &Path) -> Result<String> {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        self.inputs.extend(path.to_str().map(Into::into));
        let text = text_file::read(path)?;
        ensure!(!text.contains('\0'), "it has zero bytes, as UTF-16 does; save the file as UTF-8");
        Ok(text)
    }
}
