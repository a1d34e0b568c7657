//! Downloads from the Hugging Face Hub, which behave as those of Python's `huggingface_hub` do.

mod cache;
mod client;
mod settings;

use std::path::PathBuf;
use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use self::cache::{Cache, is_commit};
use self::client::{Client, Failure, Found};
use self::settings::Settings;
use crate::error::{Error, Result};

/// How many times the Hub is asked about a file that the cache knows nothing of.
const TRIES: u32 = 3;
/// The characters that a URL must escape in a revision, and in a file's name.
const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');
const ESCAPED_IN_NAME: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

/// One revision of a model on the Hub.
pub(super) struct Repository {
    id: String,
    revision: String,
    client: Client,
    cache: Cache,
    /// The commit of the Hub's first answer. Every file comes from it, since a branch may move
    /// between one download and the next.
    commit: OnceLock<String>,
    /// Set, to the reason, once the Hub is no longer asked and only the cache is used.
    offline: OnceLock<String>,
}

impl Repository {
    pub fn open(id: &str, revision: Option<String>, token: Option<String>) -> Result<Self> {
        let (settings, revision) = (Settings::from_env(token)?, revision.unwrap_or("main".into()));
        if revision.split('/').any(|part| ["", ".", ".."].contains(&part)) {
            return Err(Error::Load(format!("`{revision}` cannot be a branch, a tag or a commit")));
        }
        let set_if = |is_set: bool, text: &str| {
            if is_set { text.to_owned().into() } else { OnceLock::new() }
        };
        Ok(Self {
            id: id.into(),
            commit: set_if(is_commit(&revision), &revision),
            offline: set_if(settings.offline, "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set"),
            cache: Cache::new(&settings.cache, id),
            client: Client::new(settings),
            revision,
        })
    }

    /// The reason that only the cache is used, or `None` if the Hub is still asked.
    pub fn offline(&self) -> Option<&str> {
        self.offline.get().map(String::as_str)
    }

    /// The folder of the files that the cache has.
    pub fn snapshot(&self) -> Option<PathBuf> {
        self.known_commit().map(|commit| self.cache.snapshot(&commit))
    }

    fn known_commit(&self) -> Option<String> {
        self.commit.get().cloned().or_else(|| self.cache.commit_of(&self.revision))
    }

    /// The path of a file in the cache, downloaded if need be; `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let cached = || Some(self.snapshot()?.join(name)).filter(|path| path.is_file());
        let is_absent = |commit: &String| self.cache.is_absent(commit, name);
        if self.offline().is_some() || self.commit.get().is_some_and(is_absent) {
            return Ok(cached());
        }
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Load(format!("cannot download {name} of {} from the Hub: {cause}", self.id))
        };
        let is_known = cached().is_some() || self.known_commit().as_ref().is_some_and(is_absent);
        match self.look_up(name, if is_known { 1 } else { TRIES }) {
            Ok(Found::File { commit, etag, size }) => {
                let commit = self.pin(commit);
                let download = |file: &mut _| {
                    self.client.download(&self.url(name), size, file, &self.bar(name, size))
                };
                let path = self.cache.get_or_download((commit, name), (&etag, size), download);
                path.map(Some).map_err(|cause| failed(&cause))
            }
            Ok(Found::Absent { commit }) => {
                // A cache that cannot be written still serves.
                let _ = commit.map(|commit| self.cache.set_absent(self.pin(commit), name));
                Ok(None)
            }
            // The cache may not know that a model lacks a file, such as an index, and still have all the rest.
            Err(Failure { cause, .. }) if self.snapshot().is_some_and(|folder| folder.is_dir()) => {
                crate::warn!(
                    "cannot ask the Hub for {name} of {}, so only the cache is used from here on: {cause}",
                    self.id
                );
                self.offline.get_or_init(|| format!("the Hub is out of reach: {cause}"));
                self.known_commit().map(|commit| self.commit.get_or_init(|| commit));
                Ok(cached())
            }
            Err(Failure { cause, .. }) => Err(failed(&cause)),
        }
    }

    fn look_up(&self, name: &str, tries: u32) -> std::result::Result<Found, Failure> {
        for tried in 1..tries {
            match self.client.head(&self.url(name)) {
                Err(failure) if failure.is_transient => client::pause(tried),
                outcome => return outcome,
            }
        }
        self.client.head(&self.url(name))
    }

    /// Fixes the commit for all later downloads, and notes it in the cache. Only the first call counts.
    fn pin(&self, commit: String) -> &str {
        self.commit.get_or_init(|| {
            if let Err(cause) = self.cache.set_commit(&self.revision, &commit) {
                crate::warn!("the Hub's cache cannot note the commit of {}: {cause}", self.id);
            }
            commit
        })
    }

    fn url(&self, name: &str) -> String {
        let revision =
            utf8_percent_encode(self.commit.get().unwrap_or(&self.revision), ESCAPED_IN_REVISION);
        let (endpoint, name) =
            (&self.client.settings.endpoint, utf8_percent_encode(name, ESCAPED_IN_NAME));
        format!("{endpoint}/{}/resolve/{revision}/{name}", self.id)
    }

    fn bar(&self, name: &str, size: u64) -> ProgressBar {
        let style = ProgressStyle::with_template(
            "{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        );
        match style {
            Ok(style) if self.client.settings.shows_progress => ProgressBar::new(size)
                .with_style(style)
                .with_prefix(name.to_owned())
                .with_finish(ProgressFinish::AndClear),
            _ => ProgressBar::hidden(),
        }
    }
}
