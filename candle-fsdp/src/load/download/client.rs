//! Asking the Hub about a file, and getting its bytes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use indicatif::ProgressBar;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::is_commit;
use super::settings::Settings;

const MAX_REDIRECTS: usize = 10;
/// A transfer is tried this many times in a row without getting any further.
const TRIES: u32 = 5;
/// The pause before the second try. Each later pause is twice as long.
const PAUSE: Duration = Duration::from_millis(250);
/// The Hub's content network serves no more than 50 GB at once.
const MAX_REQUEST_BYTES: u64 = 32 << 30;

pub(super) struct Client {
    pub settings: Settings,
    agent: Agent,
}

pub(super) enum Found {
    File {
        commit: String,
        etag: String,
        size: u64,
    },
    /// There is no such file. `commit` is the one that lacks it, if the revision exists.
    Absent {
        commit: Option<String>,
    },
}

/// Why the Hub gave no answer that can be used.
pub(super) struct Failure {
    pub cause: String,
    /// Whether asking again may help.
    pub is_transient: bool,
}

impl Failure {
    fn transient(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_transient: true }
    }

    fn permanent(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_transient: false }
    }

    fn of(status: StatusCode) -> Self {
        let cause = format!("it answered {status}");
        match status.as_u16() {
            401 | 403 | 404 => Self::permanent(format!(
                "{cause}. The model is gated, private or unknown: check the id, and set HF_TOKEN"
            )),
            408 | 429 | 500.. => Self::transient(cause),
            _ => Self::permanent(cause),
        }
    }
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .user_agent(concat!("candle-fsdp/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .tls_config(tls.build());
        Self { settings, agent: config.build().into() }
    }

    pub fn head(&self, url: &str) -> Result<Found, Failure> {
        let response = self.send(Method::HEAD, url, None)?;
        let (status, header) = (response.status(), |name| header_of(&response, name));
        let commit = header("x-repo-commit").filter(|commit| is_commit(commit)).map(String::from);
        if status == StatusCode::NOT_FOUND && header("x-error-code") != Some("RepoNotFound") {
            return Ok(Found::Absent { commit });
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(Failure::of(status));
        }
        // The ETag becomes the name of a file, so it must not be able to leave the cache's folder.
        let is_plain = |etag: &&str| {
            !etag.is_empty()
                && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let etag = header("x-linked-etag").or(header("etag"));
        let etag =
            etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(is_plain);
        let size =
            header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
        match (commit, etag, size.and_then(|size| size.parse().ok())) {
            (Some(commit), Some(etag), Some(size)) => {
                Ok(Found::File { commit, etag: etag.into(), size })
            }
            _ => Err(Failure::permanent(
                "its answer lacks the file's commit, ETag or size; check HF_ENDPOINT and any proxy",
            )),
        }
    }

    /// Writes the `size` bytes at `url`. A transfer that breaks off goes on from where it got to.
    pub fn download(
        &self,
        url: &str,
        size: u64,
        to: &mut File,
        bar: &ProgressBar,
    ) -> io::Result<()> {
        let (mut furthest, mut tries) = (0, 0);
        while to.stream_position()? < size {
            let outcome = self.transfer(url, size, to, bar)?;
            let reached = to.stream_position()?;
            tries = if reached > furthest { 1 } else { tries + 1 };
            furthest = furthest.max(reached);
            match outcome {
                _ if reached == size => {}
                Err(failure) if tries == TRIES || !failure.is_transient => {
                    return Err(io::Error::other(failure.cause));
                }
                Err(_) => pause(tries),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Makes one request, from the position of `to` on. The outer error is the disk's, and the
    /// inner the Hub's.
    fn transfer(
        &self,
        url: &str,
        size: u64,
        to: &mut File,
        bar: &ProgressBar,
    ) -> io::Result<Result<(), Failure>> {
        let from = to.stream_position()?;
        let end = size.min(from + MAX_REQUEST_BYTES);
        let range = (end - from < size).then(|| format!("{from}-{}", end - 1));
        let response = match self.send(Method::GET, url, range.as_deref()) {
            Ok(response) => response,
            Err(failure) => return Ok(Err(failure)),
        };
        let is_asked_for = |given: &str| {
            given.starts_with(&format!("bytes {from}-")) && given.ends_with(&format!("/{size}"))
        };
        let (mut at, end) = match response.status() {
            StatusCode::PARTIAL_CONTENT
                if header_of(&response, "content-range").is_some_and(is_asked_for) =>
            {
                (from, end)
            }
            // A server may ignore the range.
            StatusCode::OK => (0, size),
            status => return Ok(Err(Failure::of(status))),
        };
        let wrong_size =
            || Failure::transient(format!("it sent something other than the file's {size} bytes"));
        if response.body().content_length().is_some_and(|len| len != end - at) {
            return Ok(Err(wrong_size()));
        }
        let (start, mut body, mut buffer) =
            (at, response.into_body().into_reader(), vec![0; 1 << 20]);
        to.seek(io::SeekFrom::Start(at))?;
        loop {
            match body.read(&mut buffer) {
                Ok(0) if at == end => return Ok(Ok(())),
                Ok(len) if len > 0 && at + len as u64 <= end => {
                    to.write_all(&buffer[..len])?;
                    at += len as u64;
                    bar.set_position(at);
                }
                // An answer that ends cleanly at another length is no part of the file.
                Ok(_) => return to.seek(io::SeekFrom::Start(start)).map(|_| Err(wrong_size())),
                Err(cause) => return Ok(Err(Failure::transient(cause))),
            }
        }
    }

    /// Follows redirects, and gives the token to the Hub alone. A `HEAD` stops at a redirect that
    /// describes the file, as the Hub's redirect to its content network does.
    fn send(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let Settings { endpoint, token, head_timeout, download_timeout, .. } = &self.settings;
        let is_head = method == Method::HEAD;
        let (mut url, limit) =
            (url.to_owned(), Some(if is_head { *head_timeout } else { *download_timeout }));
        for _ in 0..MAX_REDIRECTS {
            let mut request =
                Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = token.as_ref().filter(|_| origin_of(&url) == origin_of(endpoint)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={range}"));
            }
            let request =
                self.agent.configure_request(request.body(()).map_err(Failure::permanent)?);
            let request =
                request.timeout_resolve(limit).timeout_connect(limit).timeout_per_read(limit);
            let response = self.agent.run(request.build()).map_err(Failure::transient)?;
            let describes = is_head && header_of(&response, "x-linked-size").is_some();
            url = match header_of(&response, "location") {
                _ if !response.status().is_redirection() || describes => return Ok(response),
                Some(path) if path.starts_with('/') => format!("{}{path}", origin_of(&url)),
                Some(elsewhere) => elsewhere.into(),
                None => return Err(Failure::of(response.status())),
            };
        }
        Err(Failure::permanent("it redirects without end"))
    }
}

/// Waits after `tries` have failed.
pub(super) fn pause(tries: u32) {
    std::thread::sleep(PAUSE * (1 << (tries - 1)));
}

fn header_of<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin_of(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}
