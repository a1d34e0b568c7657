//! Every rank's spans and collectives, as one file in the Trace Event Format.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use super::collectives::Group;
use super::profile::{Event, Log};
use crate::error::{Error, Result};

/// What follows the last event. Each write replaces it, so the file is valid JSON between writes.
const END: &[u8] = b"\n]\n";
const TRACKS: [&str; 2] = ["compute", "collectives"];

/// A file that [Perfetto](https://ui.perfetto.dev) opens, with two tracks for each rank: the passes of
/// its units, and its collectives. [`Group::span`] adds to the first. Every rank must make the same calls.
///
/// Recording ends when this is dropped, and what has not been written by then is lost.
///
/// ```
/// use candle_fsdp::{Timeline, World};
///
/// let path = std::env::temp_dir().join(format!("timeline-{}.json", std::process::id()));
/// World::threads(2, |world| {
///     let mut timeline = Timeline::create(&path, world)?;
///     timeline.start()?;
///     for step in 1..=3 {
///         let span = world.span(|| format!("step {step}"));
///         world.barrier()?;
///         drop(span);
///         timeline.write()?;
///     }
///     candle_fsdp::Result::Ok(())
/// })?;
/// assert!(std::fs::read_to_string(&path)?.contains("step 3"));
/// # std::fs::remove_file(path)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Timeline {
    ranks: Group,
    path: PathBuf,
    /// The open file and the offset at which its events end. Only rank 0 has it.
    file: Option<(File, u64)>,
    origin: Option<Instant>,
}

impl Timeline {
    /// Rank 0 creates the file, or empties it. The other ranks need no disk.
    pub fn create(path: impl Into<PathBuf>, ranks: &impl AsRef<Group>) -> Result<Self> {
        let (path, ranks) = (path.into(), ranks.as_ref().clone());
        let mut timeline = Self { ranks: ranks.clone(), path, file: None, origin: None };
        ranks.share(|| {
            let path = &timeline.path;
            let file = std::fs::create_dir_all(path.parent().unwrap_or(path))
                .and_then(|()| File::create(path));
            timeline.file = Some((file.map_err(Error::io(path))?, 0));
            let names: Vec<String> = ranks.members().ranks.iter().flat_map(names_of).collect();
            timeline.append(format!("[\n{}", names.join(",\n")).as_bytes())
        })?;
        Ok(timeline)
    }

    /// Starts recording. The ranks count time from a barrier here, so their clocks need not agree.
    pub fn start(&mut self) -> Result<()> {
        self.ranks.barrier()?;
        let now = Instant::now();
        if self.ranks.recorder().switch(true) {
            return Err(Error::Invalid("a timeline of this rank is recording already".into()));
        }
        self.origin = Some(now);
        Ok(())
    }

    /// Sends what has been recorded to rank 0, which adds it to the file. Call it after each step: a
    /// rank keeps at most 131,072 events between writes, and warns of those that it drops.
    pub fn write(&mut self) -> Result<()> {
        let Some(origin) = self.origin else {
            return Err(Error::Invalid("the timeline has not been started".into()));
        };
        self.ranks.flush()?;
        let (Log { events, dropped }, members) =
            (self.ranks.recorder().take(), self.ranks.members());
        let rank = members.ranks[members.me];
        if dropped > 0 {
            crate::warn!("the timeline of rank {rank} had no room for {dropped} events");
        }
        let text: String =
            events.iter().map(|event| format!(",\n{}", slice_of(event, rank, origin))).collect();
        let mut counts = vec![0; members.size()];
        counts[0] = text.len();
        let own = Tensor::from_vec(text.into_bytes(), counts[0], &Device::Cpu)?;
        let all = self.ranks.all_to_all(&own, &counts)?.0.to_vec1::<u8>()?;
        self.ranks.clone().share(|| self.append(&all))
    }

    fn append(&mut self, text: &[u8]) -> Result<()> {
        let Some((file, end)) = &mut self.file else { return Ok(()) };
        let new_end = *end + text.len() as u64;
        let written = file.write_all_at(text, *end).and_then(|()| file.write_all_at(END, new_end));
        written.map(|()| *end = new_end).map_err(Error::io(&self.path))
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        if self.origin.is_some() {
            self.ranks.recorder().switch(false);
            let _ = self.ranks.flush();
            self.ranks.recorder().take();
        }
    }
}

/// Perfetto wants ids that differ between all processes and threads, and keeps 0 for the kernel.
fn ids(rank: usize, track: usize) -> (usize, usize) {
    let process = 1 + rank * TRACKS.len();
    (process, process + track)
}

fn names_of(rank: &usize) -> [String; 3] {
    let name = |kind: &str, track, name: &str| {
        let (pid, tid) = ids(*rank, track);
        json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}).to_string()
    };
    [
        name("process_name", 0, &format!("rank {rank}")),
        name("thread_name", 0, TRACKS[0]),
        name("thread_name", 1, TRACKS[1]),
    ]
}

fn slice_of(event: &Event, rank: usize, origin: Instant) -> Value {
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    let (pid, tid) = ids(rank, event.sent_bytes.is_some().into());
    let (start, length) = (event.start.duration_since(origin), event.end - event.start);
    let mut slice = json!({
        "ph": "X",
        "name": event.name,
        "pid": pid,
        "tid": tid,
        "ts": microseconds(start),
        "dur": microseconds(length),
    });
    if let Some(bytes) = event.sent_bytes {
        slice["args"] = json!({"sent_bytes": bytes});
    }
    slice
}
