//! The environment variables of Python's `huggingface_hub`, read as it reads them.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub shows_progress: bool,
    /// How long the Hub may be silent when it is asked about a file, and when it sends one.
    pub head_timeout: Duration,
    pub download_timeout: Duration,
}

impl Settings {
    /// A `token` takes the place of the user's own.
    pub fn from_env(token: Option<String>) -> Result<Self> {
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
        let saved = || std::fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let own = || text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
        let token = token.or_else(|| own().filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")));
        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim().trim_end_matches('/').into(),
            cache: cache
                .ok_or(Error::Load("the Hub's cache needs a home folder, or HF_HOME".into()))?,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: is_on("HF_HUB_OFFLINE")
                || (text("HF_HUB_OFFLINE").is_none() && is_on("TRANSFORMERS_OFFLINE")),
            shows_progress: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
            head_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn text(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|text| !text.trim().is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// The path in a variable, with `~` and `$NAME` expanded.
fn path(variable: &str) -> Option<PathBuf> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty())?;
    let Some(typed) = value.to_str() else { return Some(value.into()) };
    let home = || dirs::home_dir()?.into_os_string().into_string().ok();
    Some((&*shellexpand::full_with_context_no_errors(typed, home, text)).into())
}

fn seconds(variable: &str) -> Result<Duration> {
    let Some(typed) = text(variable) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = typed.trim().parse::<f64>().ok().filter(|seconds| *seconds > 0.);
    seconds.map(|seconds| Duration::from_secs_f64(seconds.min(u32::MAX.into()))).ok_or_else(|| {
        Error::Invalid(format!("{variable} is {typed:?}, not a positive number of seconds"))
    })
}
