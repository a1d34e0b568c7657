//! A run of `finetune` with checkpoints, in a folder of its own, for tests that stop and resume it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// What takes longer than this has hung.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Run {
    folder: TempDir,
    case: &'static str,
    flags: String,
}

impl Run {
    pub fn new(case: &'static str, flags: &str) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), case, flags: flags.into() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, more_flags: &str) -> Command {
        let (mut command, case) = (program("finetune"), fixture(self.case));
        let data = data_of(&case);
        let usual = "--checkpoint-dir saved --metrics metrics.jsonl --output out --save-dtype f32";
        let flags = [usual, &self.flags, more_flags].into_iter().flat_map(str::split_whitespace);
        command
            .current_dir(self.folder.path())
            .arg("--model")
            .arg(case.join("model"))
            .args(with_last_data(["--data", data.to_str().unwrap()].into_iter().chain(flags)));
        command
    }

    /// Returns what it printed.
    #[track_caller]
    pub fn finish(&self, more_flags: &str) -> String {
        succeeds(&mut self.command(more_flags))
    }

    pub fn start(&self, more_flags: &str) -> Started {
        Started::new(&mut self.command(more_flags), self.folder.path())
    }

    pub fn logged_steps(&self) -> usize {
        logged_steps(self.folder.path())
    }

    /// The names in the folder of checkpoints, but for its lock.
    pub fn saved(&self) -> Vec<String> {
        let entries = self.path("saved").read_dir().into_iter().flatten().map(Result::unwrap);
        let folders = entries.filter(|entry| entry.path().is_dir());
        let mut names: Vec<_> =
            folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The metrics but for what the steps cost, and the trained weights.
    pub fn result(&self) -> (Vec<Value>, BTreeMap<String, Vec<f64>>) {
        let mut lines = read_lines(&self.path("metrics.jsonl"));
        for line in &mut lines {
            (line["seconds"], line["sent_bytes"]) = (Value::Null, Value::Null);
        }
        let mut weights = read_weights(&self.path("out"));
        if self.path("out/ema").exists() {
            weights.extend(
                read_weights(&self.path("out/ema"))
                    .into_iter()
                    .map(|(name, weight)| (format!("ema/{name}"), weight)),
            );
        }
        assert!(!weights.is_empty());
        (lines, weights.into_iter().map(|(name, weight)| (name, values(&weight))).collect())
    }

    #[track_caller]
    pub fn assert_equals(&self, unbroken: &Self) {
        let (got, want) = (self.result(), unbroken.result());
        assert_eq!(got.0, want.0);
        assert!(got.1 == want.1, "the weights differ");
    }
}

fn logged_steps(folder: &Path) -> usize {
    let text = std::fs::read(folder.join("metrics.jsonl")).unwrap_or_default();
    text.iter().filter(|byte| **byte == b'\n').count()
}

/// Dropping it kills the job.
pub struct Started {
    folder: PathBuf,
    launcher: Child,
}

impl Started {
    /// A job in a process group of its own, which writes `metrics.jsonl` in `folder`.
    pub fn new(command: &mut Command, folder: &Path) -> Self {
        let log = File::create(folder.join("log")).unwrap();
        Self::as_it_is(command.stderr(log), folder)
    }

    /// The same, for a command that has a stderr of its own.
    pub fn as_it_is(command: &mut Command, folder: &Path) -> Self {
        Self { folder: folder.into(), launcher: command.process_group(0).spawn().unwrap() }
    }

    pub fn signal_all(&self, signal: Signal) {
        kill_process_group(self.launcher(), signal).unwrap();
    }

    pub fn logged_steps(&self) -> usize {
        logged_steps(&self.folder)
    }

    pub fn launcher(&self) -> Pid {
        Pid::from_child(&self.launcher)
    }

    /// The launcher's children, in the order in which it started them.
    pub fn ranks(&self) -> Vec<Pid> {
        let path = format!("/proc/{0}/task/{0}/children", self.launcher.id());
        let ids = std::fs::read_to_string(path).unwrap_or_default();
        ids.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
    }

    /// Whether there was such a rank.
    pub fn signal_rank(&self, rank: usize, signal: Signal) -> bool {
        self.ranks().get(rank).is_some_and(|id| kill_process(*id, signal).is_ok())
    }

    /// Returns once `condition` holds or the job has ended.
    #[track_caller]
    pub fn wait_until(&mut self, condition: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !condition(self) && self.launcher.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < PATIENCE, "the job hangs: {}", self.printed());
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[track_caller]
    pub fn wait_for_step(&mut self, step: usize) {
        self.wait_until(|job| job.logged_steps() >= step);
    }

    #[track_caller]
    pub fn end(mut self) -> (ExitStatus, String) {
        self.wait_until(|_| false);
        (self.launcher.wait().unwrap(), self.printed())
    }

    fn printed(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}
