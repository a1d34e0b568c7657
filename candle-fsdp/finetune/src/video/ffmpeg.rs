//! Running `ffmpeg`. It gets no shell, and never sees the name of a file that it reads.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};

/// The most bytes of ffmpeg's log that are read.
const LOG_BYTES: u64 = 1 << 20;

/// ffmpeg logs these for a file that is cut short, and may still exit with 0.
const CUT_SHORT: [&str; 4] =
    ["File ended prematurely", "partial file", "moov atom not found", "corrupt input packet"];

/// A running ffmpeg, which is killed when this is dropped.
pub struct Ffmpeg {
    child: Child,
    /// A file and not a pipe, so that ffmpeg never waits for us to read it.
    log: File,
}

pub fn command() -> Command {
    let mut command = Command::new("ffmpeg");
    command.args(["-nostdin", "-hide_banner", "-nostats", "-loglevel", "level+info", "-xerror"]);
    // Ctrl-C asks a run to stop in good order, so it must not reach ffmpeg. ffmpeg ends when its pipe closes.
    command.process_group(0).env("AV_LOG_FORCE_NOCOLOR", "1").env_remove("FFREPORT");
    command
}

/// The options with which ffmpeg neither drops nor repeats a frame. Version 5.1 renamed the first.
pub fn every_frame() -> Result<[&'static str; 4]> {
    static NAME: OnceLock<&str> = OnceLock::new();
    let name = match NAME.get() {
        Some(name) => name,
        None => {
            let help = command().args(["-h", "long"]).output().map_err(cannot_start)?;
            let said = String::from_utf8_lossy(&help.stderr);
            anyhow::ensure!(help.status.success(), "ffmpeg does not run: {}", said.trim());
            let help = String::from_utf8_lossy(&help.stdout);
            let is_old = help.contains("-vsync") && !help.contains("-fps_mode");
            NAME.get_or_init(|| if is_old { "-vsync" } else { "-fps_mode" })
        }
    };
    Ok([name, "passthrough", "-enc_time_base", "1:1000000"])
}

fn cannot_start(cause: std::io::Error) -> anyhow::Error {
    match cause.kind() {
        ErrorKind::NotFound => anyhow!(
            "videos and images need the `ffmpeg` program, which is not in PATH: install it, as with `apt install ffmpeg`"
        ),
        _ => anyhow!("cannot run ffmpeg: {cause}"),
    }
}

impl Ffmpeg {
    /// Starts a command that reads `file` as its standard input, and writes to the pipe that is returned.
    pub fn reading(command: &mut Command, file: File) -> Result<(Self, ChildStdout)> {
        let mut ffmpeg = Self::start(command.stdin(file).stdout(Stdio::piped()))?;
        let pipe = ffmpeg.child.stdout.take().context("ffmpeg has no output")?;
        Ok((ffmpeg, pipe))
    }

    /// Starts a command that reads the pipe that is returned.
    pub fn writing(command: &mut Command) -> Result<(Self, ChildStdin)> {
        let mut ffmpeg = Self::start(command.stdin(Stdio::piped()).stdout(Stdio::null()))?;
        let pipe = ffmpeg.child.stdin.take().context("ffmpeg has no input")?;
        Ok((ffmpeg, pipe))
    }

    fn start(command: &mut Command) -> Result<Self> {
        let log = tempfile::tempfile().context("cannot make a temporary file for ffmpeg's log")?;
        Ok(Self { child: command.stderr(log.try_clone()?).spawn().map_err(cannot_start)?, log })
    }

    /// Waits for ffmpeg to end, and returns its log if it did its work.
    pub fn finish(&mut self) -> Result<String> {
        let (status, mut bytes) = (self.child.wait()?, Vec::new());
        self.log.rewind()?;
        self.log.by_ref().take(LOG_BYTES).read_to_end(&mut bytes)?;
        let log = String::from_utf8_lossy(&bytes).into_owned();
        let message = |line: &str| {
            let after = ["[error] ", "[fatal] "].iter().find_map(|level| line.split_once(level));
            Some(after?.1.trim_start_matches("file:/dev/stdin: ").trim().to_owned())
        };
        let errors = Vec::from_iter(log.lines().filter_map(message));
        let has = |phrase: &str| errors.iter().any(|error| error.contains(phrase));
        if CUT_SHORT.into_iter().any(has) {
            bail!("it is truncated");
        }
        match errors.first() {
            _ if status.success() => Ok(log),
            _ if has("not on whitelist") => {
                bail!("it is a playlist, or in a format that is not read")
            }
            _ if has("matches no streams") => bail!("it has no video"),
            Some(error) => bail!("ffmpeg says: {error}"),
            None => bail!("ffmpeg ended with {status}"),
        }
    }
}

impl Drop for Ffmpeg {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
