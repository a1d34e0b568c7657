//! ffmpeg's format `framecrc`: a few lines that describe the stream, and then one for each packet or frame.

use std::io::{BufRead, BufReader};
use std::process::ChildStdout;

use anyhow::{Context, Result};

pub struct Listing {
    lines: std::io::Lines<BufReader<ChildStdout>>,
    /// The unit of its times, in seconds.
    time_base: f64,
    pub codec: String,
    pub size: [usize; 2],
    pub pixel_aspect: f64,
}

impl Listing {
    pub fn new(pipe: ChildStdout) -> Self {
        let lines = BufReader::new(pipe).lines();
        Self { lines, time_base: 0., codec: String::new(), size: [0; 2], pixel_aspect: 1. }
    }

    /// When the next entry starts and ends, in seconds.
    pub fn next(&mut self) -> Result<Option<[f64; 2]>> {
        while let Some(line) = self.lines.next().transpose()? {
            let entry = self.parse(&line).with_context(|| format!("ffmpeg listed `{line}`"))?;
            if entry.is_some() {
                return Ok(entry);
            }
        }
        Ok(None)
    }

    fn parse(&mut self, line: &str) -> Option<Option<[f64; 2]>> {
        let pair = |text: &str, separator| {
            let (first, second) = text.split_once(separator)?;
            Some([first.parse::<usize>().ok()?, second.parse().ok()?])
        };
        let ratio = |[above, below]: [usize; 2]| match above {
            0 => 1.,
            _ => above as f64 / below as f64,
        };
        match line.split_once(": ") {
            Some(("#tb 0", value)) => self.time_base = ratio(pair(value, '/')?),
            Some(("#sar 0", value)) => self.pixel_aspect = ratio(pair(value, '/')?),
            Some(("#dimensions 0", value)) => self.size = pair(value, 'x')?,
            Some(("#codec_id 0", value)) => self.codec = value.into(),
            _ if line.starts_with('#') => {}
            _ => {
                let fields = Vec::from_iter(line.split(',').map(str::trim));
                let [decoded, shown, duration] =
                    [1, 2, 3].map(|at| fields.get(at)?.parse::<i64>().ok());
                // A cut that copied its packets keeps some from before its start, flagged to be discarded.
                let is_shown = !fields.iter().any(|field| ["F=0x4", "F=0x5"].contains(field));
                let start = shown.filter(|time| *time != i64::MIN).or(decoded)? as f64;
                let times = [start, start + duration? as f64].map(|time| time * self.time_base);
                return Some(is_shown.then_some(times));
            }
        }
        Some(None)
    }
}
