//! A run of `finetune` with checkpoints, in a folder of its own, for tests that stop and resume it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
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
        let mut command = program("finetune");
        command
            .current_dir(self.folder.path())
            .arg("--model")
            .arg(fixture(self.case).join("model"))
            .arg("--data")
            .arg(data_of(&fixture(self.case)))
            .args(
                "--checkpoint-dir saved --metrics metrics.jsonl --output out --save-dtype f32"
                    .split(' '),
            )
            .args(self.flags.split_whitespace().chain(more_flags.split_whitespace()));
        command
    }

    /// Returns what it printed.
    #[track_caller]
    pub fn finish(&self, more_flags: &str) -> String {
        succeeds(&mut self.command(more_flags))
    }

    pub fn start(&self, more_flags: &str) -> Started<'_> {
        let log = File::create(self.path("log")).unwrap();
        Started { run: self, launcher: self.command(more_flags).stderr(log).spawn().unwrap() }
    }

    pub fn logged_steps(&self) -> usize {
        let text = std::fs::read(self.path("metrics.jsonl")).unwrap_or_default();
        text.iter().filter(|byte| **byte == b'\n').count()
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

/// Dropping it kills the job.
pub struct Started<'a> {
    run: &'a Run,
    launcher: Child,
}

impl Started<'_> {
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
        self.wait_until(|job| job.run.logged_steps() >= step);
    }

    #[track_caller]
    pub fn end(mut self) -> (ExitStatus, String) {
        self.wait_until(|_| false);
        (self.launcher.wait().unwrap(), self.printed())
    }

    fn printed(&self) -> String {
        std::fs::read_to_string(self.run.path("log")).unwrap()
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}
