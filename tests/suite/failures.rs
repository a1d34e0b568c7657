//! How a job of real processes ends: by a failure, by a signal, or to be started again.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::processes::{await_end_of, by_hand, is_running, rank};
use crate::support::*;

const KILLED: &str = "ended with signal: 9 (SIGKILL); the system may have run out of memory";

fn launched(flags: &[&str], scenario: &str) -> Command {
    let mut command = program("candle-fsdp-run");
    command.args(flags).arg(program("test-rank").get_program()).arg(scenario);
    command
}

/// A job in a process group of its own, as a shell would make it, whose ranks have printed their ids.
struct Running {
    launcher: Child,
    output: BufReader<ChildStdout>,
    ranks: Vec<String>,
}

impl Running {
    fn start(command: &mut Command, ranks: usize) -> Self {
        let mut launcher =
            command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(launcher.stdout.take().unwrap());
        let ids: Vec<String> = output.by_ref().lines().take(ranks).map(Result::unwrap).collect();
        assert!(ids.len() == ranks && ids.iter().all(|id| is_running(id)), "{ids:?}");
        Self { launcher, output, ranks: ids }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.launcher), signal).unwrap();
    }

    fn press_ctrl_c(&self) {
        kill_process_group(Pid::from_child(&self.launcher), Signal::INT).unwrap();
    }

    fn end(mut self) -> (ExitStatus, String) {
        await_end_of(&self.ranks);
        let mut printed = String::new();
        self.output
            .chain(self.launcher.stderr.take().unwrap())
            .read_to_string(&mut printed)
            .unwrap();
        (self.launcher.wait().unwrap(), printed)
    }
}

#[test]
fn a_rank_that_dies_ends_the_job_with_one_line_that_has_its_name_and_cause() {
    for (scenario, line) in [
        ("error", "error on rank 1: the disk is on fire\n".to_owned()),
        ("killed", format!("error: rank 1 {KILLED}\n")),
        ("exit", "error: rank 1 ended with exit status: 3\n".into()),
    ] {
        assert_eq!(fails(&mut rank(scenario, 3)), line);
        assert_eq!(fails(&mut launched(&["-n", "3"], scenario)), line);
    }
    for (scenario, parts) in [
        ("panic", &["error on rank 1: it panicked at tests/rank.rs:", "the disk is on fire"][..]),
        ("leave", &["rank 1 ended while", "a barrier"]),
        (
            "disagree",
            &["ranks disagree", "rank 1 is at an all-gather of [] f32", "is at a barrier"],
        ),
    ] {
        let printed = fails(&mut rank(scenario, 3));
        assert_says(&printed, parts);
        assert_eq!(printed.lines().count(), 1, "{printed}");
    }
}

/// Left alone, they would sleep for a minute.
#[test]
fn ranks_that_are_busy_when_another_dies_are_ended() {
    let jobs = [("killed-alone", KILLED), ("error-alone", "on rank 1: the disk is on fire")];
    for (job, cause) in jobs
        .map(|(scenario, cause)| (rank(scenario, 2).stderr(Stdio::piped()).spawn().unwrap(), cause))
    {
        await_end_of(&[job.id().to_string()]);
        let output = job.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_says(&String::from_utf8_lossy(&output.stderr), &[cause]);
    }
}

#[test]
fn a_death_is_noticed_without_a_launcher() {
    let mut doomed = by_hand(&mut rank("killed", 1), 1, 1).spawn().unwrap();
    assert_says(
        &fails(by_hand(&mut rank("killed", 1), 0, 1)),
        &["rank 1 ended while rank 0 was waiting for it"],
    );
    doomed.wait().unwrap();
}

#[test]
fn a_stalled_rank_trips_the_timeout_however_that_is_set() {
    let (mut typed, mut by_variable) = (rank("stall-in-unit", 2), rank("stall", 2));
    typed.env("JOB_TIMEOUT", "5").env("CANDLE_FSDP_TIMEOUT", "100");
    by_variable.env("CANDLE_FSDP_TIMEOUT", "5");
    let by_flag = launched(&["-n", "2", "--timeout", "5"], "stall");
    std::thread::scope(|scope| {
        for (mut job, place) in [
            (typed, "the call of unit `second`"),
            (by_variable, "a barrier"),
            (by_flag, "a barrier"),
        ] {
            scope.spawn(move || {
                assert_says(
                    &fails(&mut job),
                    &[&format!("rank 0 waited 5 s for rank(s) [1] in {place}")],
                )
            });
        }
    });
    assert_says(
        &fails(by_hand(&mut rank("sum", 1), 0, 2).env("CANDLE_FSDP_TIMEOUT", "0.2")),
        &["rank(s) [1] did not come"],
    );
    for bad in ["0", "-1", "nan", "soon"] {
        assert_says(
            &fails(&mut launched(&["-n", "2", &format!("--timeout={bad}")], "sum")),
            &["timeout"],
        );
    }
}

#[test]
fn an_instruction_set_that_cannot_run_is_refused() {
    let said = fails(rank("sum", 2).env("CANDLE_FSDP_ISA", "avx1024"));
    assert_says(&said, &["CANDLE_FSDP_ISA is \"avx1024\"", "can run only portable"]);
}

#[test]
fn a_download_does_not_trip_the_timeout() {
    succeeds(rank("slow-download", 2).env("CANDLE_FSDP_TIMEOUT", "2"));
}

#[cfg(feature = "cuda")]
#[test]
fn a_download_does_not_trip_the_timeout_of_gpus_that_have_yet_to_connect() {
    let mut job = rank("slow-download-in-pairs", 4);
    succeeds(job.env("CANDLE_FSDP_TIMEOUT", "3").env("JOB_ON_GPUS", "1"));
}

#[test]
fn killing_the_launcher_kills_the_ranks() {
    let job = Running::start(&mut rank("linger", 2), 2);
    job.signal(Signal::KILL);
    assert_eq!(job.end().0.signal(), Some(Signal::KILL.as_raw()));
}

#[test]
fn no_rank_outlives_a_launcher_that_is_killed_as_it_starts_them() {
    let has_mark = |id: &String| {
        std::fs::read(format!("/proc/{id}/environ")).is_ok_and(|all| {
            all.split(|byte| *byte == 0)
                .any(|one| one == format!("TEST_OF={}", std::process::id()).as_bytes())
        })
    };
    for attempt in 0..100 {
        let mut command = rank("linger", 8);
        command
            .env("TEST_OF", std::process::id().to_string())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut launcher = command.spawn().unwrap();
        std::thread::sleep(Duration::from_micros(attempt * 200));
        launcher.kill().unwrap();
        launcher.wait().unwrap();
    }
    let ids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|entry| entry.file_name().into_string());
    await_end_of(&Vec::from_iter(ids.filter(has_mark)));
}

#[test]
fn a_signal_stops_every_rank_after_the_same_step() {
    let to_one_rank = |job: &Running| {
        kill_process(Pid::from_raw(job.ranks[0].parse().unwrap()).unwrap(), Signal::TERM).unwrap()
    };
    let ways: [fn(&Running); 4] = [
        |job| job.signal(Signal::TERM),
        |job| job.signal(Signal::INT),
        Running::press_ctrl_c,
        to_one_rank,
    ];
    let signals = [Signal::TERM, Signal::INT, Signal::INT, Signal::TERM];
    for ((send, ranks), signal) in ways.into_iter().zip([3, 1, 3, 3]).zip(signals) {
        let job = Running::start(&mut rank("steps", ranks), ranks);
        send(&job);
        let (status, printed) = job.end();
        let line = printed.split_inclusive('\n').next().unwrap_or_default();
        let is_stopped = status.code() == Some(128 + signal.as_raw());
        assert!(is_stopped && line.starts_with("stopped after step"), "{status}: {printed}");
        assert_eq!(printed, line.repeat(ranks));
    }
}

#[test]
fn a_second_ctrl_c_ends_the_job_at_once() {
    let job = Running::start(&mut rank("slow-steps", 2), 2);
    job.press_ctrl_c();
    std::thread::sleep(Duration::from_millis(500));
    assert!(job.ranks.iter().all(|id| is_running(id)));
    job.press_ctrl_c();
    assert_eq!(job.end().0.signal(), Some(Signal::INT.as_raw()));
}

#[test]
fn a_signal_ends_ranks_that_do_not_listen_and_they_are_not_restarted() {
    let job = Running::start(&mut launched(&["-n", "2", "--max-restarts", "1"], "linger"), 2);
    job.signal(Signal::TERM);
    let (status, printed) = job.end();
    assert!(status.code() == Some(143) && printed.lines().count() == 1, "{status}: {printed}");
    assert_says(&printed, &["SIGTERM"]);
}

#[test]
fn a_job_is_restarted_as_often_as_it_may_be_and_its_ranks_can_tell() {
    let story = [
        "the disk is on fire",
        "restart 1 of 3",
        KILLED,
        "restart 2 of 3",
        "resumed after 2 restarts",
    ];
    assert_says(
        &succeeds(&mut launched(&["-n", "2", "--max-restarts", "3"], "fails-twice")),
        &story,
    );
    for ranks in [1, 2] {
        assert_says(&succeeds(rank("fails-twice", ranks).env("JOB_MAX_RESTARTS", "3")), &story);
    }
    let too_few = fails(rank("fails-twice", 2).env("JOB_MAX_RESTARTS", "1"));
    assert!(too_few.ends_with(&format!("restart 1 of 1\nerror: rank 0 {KILLED}\n")), "{too_few}");
    let misplaced = fails(launched(&["-n", "2"], "sum").env("JOB_MAX_RESTARTS", "1"));
    assert_says(&misplaced, &["only the launcher", "--max-restarts"]);
}
