//! Writing frames as an mp4, a GIF or a PNG.

use std::ffi::OsString;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ChildStdin;

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::ffmpeg::{self, Ffmpeg};
use super::frame::Frame;

/// H.264 as every player takes it: 4:2:0, which needs even sides, converted to BT.709 and tagged so.
const MP4: &str = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2,scale=out_color_matrix=bt709:out_range=tv -pix_fmt yuv420p \
    -colorspace bt709 -color_primaries bt709 -color_trc bt709 -color_range tv -crf 16 -qscale:v 2 \
    -movflags +faststart -f mp4";
const GIF: &str =
    "-filter_complex split[a][b];[a]palettegen=reserve_transparent=0[p];[b][p]paletteuse -f gif";
/// With one frame, this is a plain PNG.
const PNG: &str = "-plays 0 -f apng";

/// Writes frames of one size to a file, which appears only when it is whole.
pub struct VideoWriter {
    path: PathBuf,
    options: &'static str,
    rate: f64,
    /// ffmpeg starts at the first frame, whose size it needs. It must end before the draft is removed.
    running: Option<(Ffmpeg, ChildStdin, [usize; 2])>,
    draft: NamedTempFile,
}

impl VideoWriter {
    /// Checks that `path` can be written, at `rate` frames a second. Its extension is `.mp4`, `.gif`, or `.png`,
    /// which is lossless, and animated if it gets several frames.
    pub fn create(path: &Path, rate: f64) -> Result<Self> {
        let create = || {
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            let options = match extension.to_str() {
                Some("mp4") => MP4,
                Some("gif") => GIF,
                Some("png") => PNG,
                _ => bail!("its name does not end in .mp4, .gif or .png"),
            };
            ensure!(rate.is_finite() && rate > 0., "{rate} is not a rate of frames");
            ensure!(!path.is_dir(), "it is a folder");
            ffmpeg::every_frame()?;
            let folder = std::path::absolute(path)?.with_file_name("");
            std::fs::create_dir_all(&folder)?;
            let usual = Permissions::from_mode(0o666);
            let draft = tempfile::Builder::new().permissions(usual).tempfile_in(folder)?;
            Ok(Self { path: path.into(), options, rate, running: None, draft })
        };
        create().with_context(|| cannot_write(path))
    }

    /// Adds a frame.
    pub fn push(&mut self, frame: &Frame) -> Result<()> {
        self.send(frame).with_context(|| cannot_write(&self.path))
    }

    /// Completes the file. A writer that is dropped without this leaves nothing.
    pub fn finish(self) -> Result<()> {
        let finish = || {
            let (mut ffmpeg, pipe, _) = self.running.context("there are no frames")?;
            drop(pipe);
            ffmpeg.finish()?;
            self.draft.as_file().sync_all()?;
            anyhow::Ok(self.draft.persist(&self.path).map(drop)?)
        };
        finish().with_context(|| cannot_write(&self.path))
    }

    fn send(&mut self, frame: &Frame) -> Result<()> {
        let (ffmpeg, pipe, size) = match &mut self.running {
            Some(running) => running,
            None => self.running.insert(self.start(frame.size())?),
        };
        ensure!(*size == frame.size(), "a frame of {:?} follows one of {size:?}", frame.size());
        pipe.write_all(frame.rgb()).or_else(|cause| ffmpeg.finish().and(Err(cause.into())))
    }

    fn start(
        &self,
        size @ [width, height]: [usize; 2],
    ) -> Result<(Ffmpeg, ChildStdin, [usize; 2])> {
        // With this prefix, ffmpeg takes no part of the path for an option or a protocol.
        let mut output = OsString::from("file:");
        output.push(self.draft.path());
        let mut command = ffmpeg::command();
        command.args(["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", &format!("{width}x{height}")]);
        command.args(["-framerate", &self.rate.to_string(), "-i", "pipe:0"]);
        command.args(self.options.split_whitespace()).arg("-y").arg(output);
        let (ffmpeg, pipe) = Ffmpeg::writing(&mut command)?;
        Ok((ffmpeg, pipe, size))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
