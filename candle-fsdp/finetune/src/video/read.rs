//! Reading the frames of a video or an image.
//!
//! ffmpeg first lists a file's frames with their times. We choose among them, and later have it decode them again.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ChildStdout;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::ffmpeg::{self, Ffmpeg};
use super::format::Format;
use super::frame::Frame;
use super::listing::Listing;
use super::resample::Filter;

/// The containers that are read. None of them can make ffmpeg open another file, as a playlist does.
const CONTAINERS: &str = "mov,matroska,avi,gif,apng,asf,flv,mpeg,mpegts,ogg";
/// ffmpeg opens this anew, so it can seek in the file.
const INPUT: [&str; 4] = ["-i", "file:/dev/stdin", "-map", "0:V:0"];
/// A container may have rounded a time down by this many seconds.
const ROUNDING: f64 = 1e-3;
/// The most frames of one video: three days of them at 16 a second.
const MAX_FRAMES: usize = 1 << 22;
/// How many times as wide as it is high, or the reverse, a pixel may be.
const MAX_PIXEL_ASPECT: f64 = 8.;

/// A video or an image that has been checked. Its frames are upright, have square pixels, and are laid over white.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Video {
    path: PathBuf,
    format: Format,
    /// The decoder, if ffmpeg's own choice would lose the alpha channel.
    decoder: Option<String>,
    /// The size of the frames that ffmpeg gives, and the width over the height of their pixels.
    stored_size: [usize; 2],
    pixel_aspect: f64,
    seconds: f64,
    rate: f64,
    /// For each of our frames, its number in the file.
    picks: Vec<usize>,
}

impl Video {
    /// Checks a file, and finds up to `most` frames from its start: `rate` of them a second, or each of the file's
    /// own. An image has one frame.
    pub fn open(path: &Path, rate: Option<f64>, most: usize) -> Result<Self> {
        ffmpeg::every_frame()?;
        let open = || {
            let mut video = Self {
                path: path.into(),
                format: Format::of(&open_file(path)?)?,
                decoder: None,
                stored_size: [0; 2],
                pixel_aspect: 1.,
                seconds: 0.,
                rate: 1.,
                picks: Vec::new(),
            };
            if !video.is_image() {
                video.list_packets()?;
            }
            video.pick_frames(rate.filter(|_| !video.is_image()), most.clamp(1, MAX_FRAMES + 1))?;
            ensure!(!video.picks.is_empty(), "it has no frames");
            ensure!(video.picks.len() <= MAX_FRAMES, "it has more than {MAX_FRAMES} frames");
            Ok(video)
        };
        open().with_context(|| cannot_read(path))
    }

    /// An image, or the first frame of a video.
    pub fn first_frame(path: &Path) -> Result<Frame> {
        Self::open(path, None, 1)?.frames()?.next().with_context(|| cannot_read(path))?
    }

    /// Whether the file is one picture, in a format such as JPEG.
    pub fn is_image(&self) -> bool {
        matches!(self.format, Format::Still { .. })
    }

    /// The width and the height of a frame.
    pub fn size(&self) -> [usize; 2] {
        let [width, height] = self.stored_size;
        [((width as f64 * self.pixel_aspect).round() as usize).max(1), height]
    }

    /// How many frames [`open`](Self::open) found.
    pub fn frame_count(&self) -> usize {
        self.picks.len()
    }

    /// How long the whole file plays.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// How many of the frames that were found play in a second, on average.
    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// Keeps this `share` of the frames, evenly and from the first.
    pub(crate) fn thinned(mut self, share: f64) -> Self {
        let period = |nth: usize| (nth as f64 * share + 1e-9) as usize;
        let kept = (0..self.picks.len()).filter(|nth| *nth == 0 || period(*nth) > period(nth - 1));
        (self.picks, self.rate) = (kept.map(|nth| self.picks[nth]).collect(), self.rate * share);
        self
    }

    /// The numbers that these frames have in the file.
    pub(crate) fn numbers(&self, frames: std::ops::Range<usize>) -> &[usize] {
        &self.picks[frames]
    }

    /// Decodes the frames, one at a time.
    pub fn frames(&self) -> Result<Frames<'_>> {
        let decoding = self.decode(&["-pix_fmt", "rgba", "-f", "rawvideo"]);
        let (ffmpeg, pipe) = decoding.with_context(|| cannot_read(&self.path))?;
        let rgba = vec![0; 4 * self.stored_size[0] * self.stored_size[1]];
        Ok(Frames { video: self, ffmpeg, pipe, rgba, decoded: 0, next: 0 })
    }

    /// Reads the whole file without decoding it, which shows its length and whether it is truncated.
    fn list_packets(&mut self) -> Result<()> {
        let (mut ffmpeg, pipe) = self.start(&["-c", "copy", "-f", "framecrc"])?;
        let (mut listing, mut start, mut end) = (Listing::new(pipe), f64::MAX, f64::MIN);
        let mut count = 0.;
        while let Some([from, to]) = listing.next()? {
            (start, end, count) = (start.min(from), end.max(to), count + 1.);
        }
        self.seconds = (end - start).max(ROUNDING);
        self.rate = count / self.seconds;
        let log = ffmpeg.finish()?.to_lowercase();
        self.decoder = match &*listing.codec {
            "vp8" if log.contains("alpha_mode") => Some("libvpx".into()),
            "vp9" if log.contains("alpha_mode") => Some("libvpx-vp9".into()),
            _ => None,
        };
        if log.contains("/smpte2084") || log.contains("/arib-std-b67") {
            let path = self.path.display();
            candle_fsdp::warn!("{path} is HDR, so its colours will be dull: convert it to SDR");
        }
        Ok(())
    }

    /// Each period of `1 / rate` seconds takes the first frame that starts in it, or else the one that is on show.
    fn pick_frames(&mut self, rate: Option<f64>, most: usize) -> Result<()> {
        let (mut ffmpeg, pipe) = self.decode(&["-f", "framecrc"])?;
        let (mut listing, mut start, mut count) = (Listing::new(pipe), None, 0usize);
        let period = |time: f64| rate.map(|rate| (((time + ROUNDING) * rate) as usize).min(most));
        let picks = &mut self.picks;
        while picks.len() < most {
            let Some([time, _]) = listing.next()? else {
                ffmpeg.finish()?;
                if let Some(last) = count.checked_sub(1) {
                    picks.resize(period(self.seconds).unwrap_or(0).max(picks.len()), last);
                }
                break;
            };
            let own = period(time - *start.get_or_insert(time)).unwrap_or(count);
            if own >= picks.len() {
                picks.resize(own, count.saturating_sub(1));
                picks.push(count);
            }
            count += 1;
        }
        picks.truncate(most);
        self.rate = rate.unwrap_or(self.rate);
        ensure!(
            (1. / MAX_PIXEL_ASPECT..=MAX_PIXEL_ASPECT).contains(&listing.pixel_aspect),
            "it says that its pixels are {} times as wide as they are high",
            listing.pixel_aspect
        );
        // Viewers ignore the densities of an image, from which ffmpeg takes an aspect.
        let aspect = if self.is_image() { 1. } else { listing.pixel_aspect };
        (self.stored_size, self.pixel_aspect) = (listing.size, aspect);
        Ok(())
    }

    fn decode(&self, output: &[&str]) -> Result<(Ffmpeg, ChildStdout)> {
        let mut options = Vec::from(ffmpeg::every_frame()?);
        if let Format::Still { orientation, .. } = self.format {
            let turn = match orientation {
                2 => "format=rgba,hflip",
                3 => "format=rgba,hflip,vflip",
                4 => "format=rgba,vflip",
                5 => "format=rgba,transpose=cclock_flip",
                6 => "format=rgba,transpose=clock",
                7 => "format=rgba,transpose=clock_flip",
                8 => "format=rgba,transpose=cclock",
                _ => "format=rgba",
            };
            // This interpolates the colours of a JPEG, as viewers do.
            options.extend(["-sws_flags", "bilinear+full_chroma_int+accurate_rnd", "-vf", turn]);
        }
        self.start(&[&options, output].concat())
    }

    fn start(&self, output: &[&str]) -> Result<(Ffmpeg, ChildStdout)> {
        let mut command = ffmpeg::command();
        command.args(["-protocol_whitelist", "file"]);
        match &self.format {
            Format::Still { codec, .. } => command
                .args(["-f", "image2", "-pattern_type", "none", "-c:v", codec])
                .args(["-noautorotate", "-err_detect", "explode"]),
            Format::Moving => command.args(["-format_whitelist", CONTAINERS]),
        };
        command.args(self.decoder.iter().flat_map(|decoder| ["-c:v", decoder]));
        Ffmpeg::reading(command.args(INPUT).args(output).arg("pipe:1"), open_file(&self.path)?)
    }
}

fn open_file(path: &Path) -> Result<File> {
    // Opening a named pipe would wait for ever.
    ensure!(path.metadata()?.is_file(), "it is not a file");
    Ok(File::open(path)?)
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// The frames of a [`Video`]. Those that [`Iterator::nth`] passes over cost only their decoding.
pub struct Frames<'a> {
    video: &'a Video,
    ffmpeg: Ffmpeg,
    pipe: ChildStdout,
    /// The last frame that ffmpeg gave, and how many it has given.
    rgba: Vec<u8>,
    decoded: usize,
    next: usize,
}

impl Frames<'_> {
    fn read(&mut self, number: usize) -> Result<Frame> {
        while self.decoded <= number {
            if self.pipe.read_exact(&mut self.rgba).is_err() {
                self.ffmpeg.finish()?;
                return Err(anyhow!("it has changed since it was opened"));
            }
            self.decoded += 1;
        }
        let (frame, size) =
            (Frame::over_white(self.video.stored_size, &self.rgba), self.video.size());
        Ok(if size == frame.size() { frame } else { frame.resized(size, Filter::Lanczos) })
    }
}

impl Iterator for Frames<'_> {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Result<Frame>> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<Result<Frame>> {
        let at = self.next.saturating_add(skipped);
        self.next = at.saturating_add(1);
        let frame = self.read(*self.video.picks.get(at)?);
        Some(frame.with_context(|| cannot_read(&self.video.path)))
    }
}
