//! Downloads from the Hugging Face Hub.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Error, Result};

pub(super) struct Repository {
    id: String,
    repository: HFRepositorySync<RepoTypeModel>,
    revision: Option<String>,
    /// That of the first file. A branch may move between one download and the next.
    commit: OnceLock<String>,
    offline: AtomicBool,
}

impl Repository {
    pub fn open(id: &str, revision: Option<String>, token: Option<String>) -> Result<Self> {
        let builder =
            token.into_iter().fold(HFClient::builder(), |builder, token| builder.token(token));
        let client = builder
            .build_sync()
            .map_err(|cause| Error::Load(format!("cannot set up a client for the Hub: {cause}")))?;
        let (owner, name) = hf_hub::split_id(id);
        // The hf-hub crate reads the other variables, but not this one.
        Ok(Self {
            id: id.into(),
            repository: client.model(owner, name),
            revision,
            commit: OnceLock::new(),
            offline: is_on("HF_HUB_OFFLINE").into(),
        })
    }

    /// Whether only the cache is looked in.
    pub fn is_offline(&self) -> bool {
        self.offline.load(Ordering::Relaxed)
    }

    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let bar = (!is_on("HF_HUB_DISABLE_PROGRESS_BARS"))
            .then(|| Bar { name: name.into(), bar: OnceLock::new() });
        let download = self
            .repository
            .download_file()
            .filename(name)
            .maybe_revision(self.commit.get().or(self.revision.as_ref()).cloned());
        let hint = match download.local_files_only(self.is_offline()).maybe_progress(bar).send() {
            Ok(path) => {
                // The cache has it at `snapshots/<commit>/<name>`.
                if let Some(commit) = path.iter().nth_back(Path::new(name).iter().count()) {
                    self.commit.get_or_init(|| commit.to_string_lossy().into());
                }
                return Ok(Some(path));
            }
            // The cache cannot tell that a model lacks a file, such as an index, but it may have all the rest.
            Err(cause) if is_outage(&cause) && self.commit.get().is_some() => {
                tracing::warn!(
                    "cannot download {name} of {}, so only the cache is used from here on: {cause}",
                    self.id
                );
                self.offline.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => {
                return Ok(None);
            }
            Err(cause @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. })) => {
                format!(
                    "{cause}. The model is gated, private or unknown: check the id, and set HF_TOKEN"
                )
            }
            Err(cause) => cause.to_string(),
        };
        Err(Error::Load(format!("cannot download {name} of {} from the Hub: {hint}", self.id)))
    }
}

fn is_outage(error: &HFError) -> bool {
    matches!(error, HFError::Request { .. })
        || matches!(error, HFError::Http { context } if context.status.is_server_error())
}

/// As Python's `huggingface_hub` reads a switch.
fn is_on(variable: &str) -> bool {
    std::env::var(variable)
        .is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

struct Bar {
    name: String,
    bar: OnceLock<ProgressBar>,
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                let style = ProgressStyle::with_template(
                    "{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
                );
                let bar = ProgressBar::new(*total_bytes)
                    .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
                self.bar.get_or_init(|| {
                    bar.with_prefix(self.name.clone()).with_finish(ProgressFinish::AndClear)
                });
                return;
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        if let Some(bar) = self.bar.get() {
            bar.set_position(done);
        }
    }
}
