//! `finetune` as real processes that are killed, signalled and stalled.

use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::{Signal, kill_process};

use crate::run::{Run, Started};
use crate::support::*;

const CASE: &str = "llama-tied";
const STEPS: usize = 6;
/// Only one checkpoint is kept, so pruning too early would lose the run.
const FLAGS: &str = "--steps 6 --batch-size 3 --lr 1e-2 --lr-schedule cosine --warmup-steps 1 --checkpoint-every 1 --keep-checkpoints 1";

/// Each moment is some time after a step's line of metrics: in its save, the next step or the export.
/// After "step 0" it is in starting up.
///
/// Returns how many kills fell in a save, and the longest that a job took to end.
fn kill_ranks(kills: usize, meshes: &[(usize, &str)]) -> (usize, Duration) {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let (mut in_a_save, mut slowest_end) = (0, Duration::ZERO);
    for (ranks, mesh) in meshes {
        let flags = format!("{FLAGS} --nproc {ranks} {mesh}");
        let unbroken = Run::new(CASE, &flags);
        let (mut job, start) = (unbroken.start(""), Instant::now());
        job.wait_for_step(1);
        let first_step = start.elapsed();
        job.wait_for_step(STEPS);
        let later_step = (start.elapsed() - first_step) / (STEPS as u32 - 1);
        assert!(job.end().0.success());

        let mut killed = 0;
        while killed < kills / meshes.len() {
            let (run, rank, step) = (
                Run::new(CASE, &flags),
                random.random_range(0..*ranks),
                random.random_range(0..=STEPS),
            );
            let mut job = run.start(if random.random() { "--async-checkpoints" } else { "" });
            job.wait_until(|job| job.ranks().len() == *ranks);
            job.wait_for_step(step);
            std::thread::sleep(
                if step == 0 { first_step } else { later_step }.mul_f64(random.random()),
            );
            job.signal_rank(rank, Signal::KILL);
            let start = Instant::now();
            let (status, printed) = job.end();
            if status.success() {
                // The rank had ended already.
                run.assert_equals(&unbroken);
                continue;
            }
            slowest_end = slowest_end.max(start.elapsed());
            assert_says(&printed, &["SIGKILL", "memory"]);
            in_a_save += usize::from(run.saved().iter().any(|name| !name.starts_with("step-")));

            // The line of step n is written after the save of step n - 2 has been waited for.
            let had_a_checkpoint = run.logged_steps() >= 3;
            let printed = run.finish("--resume");
            assert!(!had_a_checkpoint || printed.contains("resuming after"), "{printed}");
            assert!(!printed.contains("damaged"), "{printed}");
            run.assert_equals(&unbroken);
            assert_eq!(run.saved(), unbroken.saved());
            killed += 1;
        }
    }
    println!(
        "{kills} kills, {in_a_save} of them in a save; the slowest job took {slowest_end:.2?} to end"
    );
    (in_a_save, slowest_end)
}

#[test]
fn a_job_whose_rank_is_killed_ends_and_resumes_to_the_same_weights() {
    kill_ranks(6, &[(2, "")]);
}

#[test]
fn so_it_does_when_the_kill_falls_in_a_save() {
    let flags = "--steps 60 --batch-size 2 --nproc 2 --checkpoint-every 1 --keep-checkpoints 1";
    let is_saving = |run: &Run| run.saved().iter().any(|name| !name.starts_with("step-"));
    let unbroken = Run::new(CASE, flags);
    unbroken.finish("");
    // The job is frozen to be looked at, since a save takes less time than a kill.
    let run = Run::new(CASE, &format!("{flags} --resume"));
    let mut job = run.start("");
    job.wait_for_step(2);
    job.wait_until(|job| {
        job.signal_all(Signal::STOP);
        std::thread::sleep(Duration::from_millis(5));
        let is_hit =
            is_saving(&run) && job.signal_rank(0, Signal::KILL) && job.signal_rank(1, Signal::KILL);
        job.signal_all(Signal::CONT);
        is_hit
    });
    assert!(!job.end().0.success() && is_saving(&run), "no kill fell in a save");
    assert_says(&run.finish(""), &["resuming after"]);
    run.assert_equals(&unbroken);
    assert_eq!(run.saved(), unbroken.saved());
}

#[test]
#[ignore = "takes minutes"]
fn so_it_does_at_200_moments() {
    let (in_a_save, slowest_end) = kill_ranks(
        200,
        &[
            (2, ""),
            (3, ""),
            (4, "--shard-size 2"),
            (2, "--param-dtype f16 --activation-checkpointing"),
        ],
    );
    assert!(in_a_save > 0, "no kill fell in a save");
    assert!(slowest_end < Duration::from_secs(5), "a job took {slowest_end:?} to end");
}

/// A job that has made two steps, and goes on until it is stopped.
fn endless(run: &Run, flags: &str) -> Started {
    let mut job = run.start(&format!("--steps 1000000 {flags}"));
    job.wait_for_step(2);
    job
}

#[test]
fn a_signal_to_the_launcher_or_to_one_rank_saves_the_step_and_stops() {
    let run = Run::new(CASE, "--nproc 2 --batch-size 2 --lr 1e-3 --resume");
    let mut stopped_at = 0;
    for to_launcher in [true, false] {
        let mut job = endless(&run, "--async-checkpoints");
        job.wait_for_step(stopped_at + 1);
        match to_launcher {
            true => kill_process(job.launcher(), Signal::TERM).unwrap(),
            false => assert!(job.signal_rank(1, Signal::INT)),
        }
        let (status, printed) = job.end();
        stopped_at = run.logged_steps();
        assert_eq!(status.code(), Some(if to_launcher { 143 } else { 130 }), "{printed}");
        assert_says(&printed, &[&format!("saved step {stopped_at};")]);
        assert!(read_weights(&run.path("out")).is_empty(), "an unfinished model was exported");
    }
    let steps = format!("--steps {}", stopped_at + 1);
    assert_says(&run.finish(&steps), &[&format!("resuming after step {stopped_at}\n")]);
    let unbroken = Run::new(CASE, "--nproc 2 --batch-size 2 --lr 1e-3");
    unbroken.finish(&steps);
    run.assert_equals(&unbroken);
}

#[test]
fn a_failed_job_is_started_again_from_its_checkpoint_as_often_as_allowed() {
    let run = Run::new(CASE, "--nproc 2 --batch-size 2 --checkpoint-every 1");
    let mut job = endless(&run, "--max-restarts 1");
    for _ in 0..2 {
        assert!(job.signal_rank(1, Signal::KILL));
        job.wait_for_step(run.logged_steps() + 3);
    }
    let (status, printed) = job.end();
    assert!(!status.success());
    assert_eq!(printed.matches("resuming after step").count(), 1, "{printed}");
    let lines = read_lines(&run.path("metrics.jsonl"));
    assert!(lines.len() >= 5 && lines.iter().zip(1..).all(|(line, step)| line["step"] == step));
}

#[test]
fn a_stalled_rank_trips_the_timeout_flag() {
    // The timeout covers starting up too, for which a loaded machine can need a longer one.
    for seconds in [2, 8, 32] {
        let run = Run::new(CASE, "--nproc 2 --batch-size 2");
        let job = endless(&run, &format!("--timeout {seconds}"));
        if run.logged_steps() >= 2 {
            assert!(job.signal_rank(1, Signal::STOP));
            let (status, printed) = job.end();
            assert!(!status.success());
            return assert_says(&printed, &[&format!("rank 0 waited {seconds} s"), "[1]"]);
        }
    }
    panic!("the job never made two steps");
}

#[test]
fn memory_stays_flat_over_2000_steps_with_checkpoints() {
    let run = Run::new("wan", "--nproc 2 --batch-size 2 --checkpoint-every 10 --async-checkpoints");
    let mut job = endless(&run, "");
    let mut resident_after = |step| {
        job.wait_for_step(step);
        let kibibytes = job.ranks().into_iter().map(|id| {
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", id.as_raw_nonzero())).unwrap();
            let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
        });
        kibibytes.sum::<u64>()
    };
    let resident = Vec::from_iter((1..=10).map(|tenth| resident_after(200 * tenth)));
    println!("KiB resident in both ranks, every 200 steps: {resident:?}");
    assert!(resident[0] > 0 && resident[9] as f64 <= 1.02 * resident[0] as f64);
}
