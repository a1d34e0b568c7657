//! All that decides which tokens the data gets, and the name of the cached file that follows from it.

use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::store::VERSION;
use crate::args::Columns;
use crate::data::files::DataFile;
use crate::data::source::cannot_train_on;
use crate::data::text::{TemplateFiles, VocabularyFiles};

/// Data of fewer bytes is tokenised in a moment, so it is cached only if the user names a cache.
const SMALL: u64 = 1 << 20;

/// The part of a recipe that is not a file of data.
#[derive(Hash)]
pub struct Settings {
    pub vocabulary: Option<VocabularyFiles>,
    /// An error matters only if the data has a conversation.
    pub templates: Option<Result<TemplateFiles, String>>,
    pub columns: Columns,
    /// The tokens in a row of documents.
    pub row_len: usize,
    /// Where samples are cut. Without it, one that is longer than `model_limit` is refused.
    pub seq_len: Option<usize>,
    pub model_limit: usize,
    pub vocabulary_size: usize,
    pub skips_unusable: bool,
}

/// The files of data as they were before they were read.
pub struct Snapshot(Vec<Option<[i64; 3]>>);

impl Snapshot {
    pub fn new(files: &[DataFile]) -> Self {
        let state = |file: &DataFile| {
            let own = file.path.metadata().ok().filter(|own| own.is_file())?;
            Some([own.size() as i64, own.mtime(), own.mtime_nsec()])
        };
        Self(files.iter().map(state).collect())
    }

    /// Tokens of data that changed after it was hashed would be cached under the wrong name.
    pub fn check(&self, files: &[DataFile]) -> Result<()> {
        for ((before, now), file) in self.0.iter().zip(Self::new(files).0).zip(files) {
            ensure!(*before == now, "{} changed while it was read", file.path.display());
        }
        Ok(())
    }

    /// A pipe can be read only once, so it cannot be hashed first.
    pub fn is_worth_caching(&self, has_cache_dir: bool) -> bool {
        let bytes: Option<u64> = self.0.iter().map(|state| Some(state.as_ref()?[0] as u64)).sum();
        bytes.is_some_and(|bytes| has_cache_dir || bytes >= SMALL)
    }
}

/// The name covers the files' contents and not their paths, so data that is moved keeps its cache.
pub fn name(files: &[DataFile], settings: &Settings) -> Result<String> {
    let (mut sha, mut block) = (Sha(Sha256::new()), vec![0; 1 << 20]);
    (VERSION, env!("CARGO_PKG_VERSION"), settings).hash(&mut sha);
    for file in files {
        let mut add = || {
            let mut opened = File::open(&file.path)?;
            (file.kind, file.compression, opened.metadata()?.len()).hash(&mut sha);
            while let len @ 1.. = opened.read(&mut block)? {
                sha.write(&block[..len]);
            }
            std::io::Result::Ok(())
        };
        add().with_context(|| cannot_train_on(&file.path))?;
    }
    let digits = sha.0.finalize().into_iter().take(16).map(|byte| format!("{byte:02x}"));
    Ok(String::from_iter(digits) + ".tokens")
}

/// Lets a derived `Hash` feed SHA-256, so that no field of the settings can be forgotten.
struct Sha(Sha256);

impl Hasher for Sha {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.0.clone().finalize()[..size_of::<u64>()])
    }
}
