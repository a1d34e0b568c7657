//! Ranks under Open MPI's mpirun. Those on two hosts need root, so only `.ci/hosts` asks for them.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::parity::check_runs;
use crate::processes::await_end_of;
use crate::support::*;

fn launcher(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env("RUST_BACKTRACE", "0").env("CANDLE_FSDP_TIMEOUT", "60").stdin(Stdio::null());
    command
}

fn mpirun(ranks: usize, scenario: &str) -> Command {
    let mut command = launcher("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", &ranks.to_string()]);
    command.arg(program("test-rank").get_program()).arg(scenario);
    command
}

/// Two ranks on each, dealt out in turn, which is the mapping that a hybrid mesh least wants.
fn two_hosts() -> Command {
    let mut command = launcher(concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/two-hosts"));
    command.args(["2", "unlimited", "--map-by", "node"]);
    command
}

fn on_two_hosts(scenario: &str) -> Command {
    let mut command = two_hosts();
    command.arg(program("test-rank").get_program()).arg(scenario);
    command
}

/// mpirun exits as the first rank to fail did, and adds words of its own.
#[track_caller]
fn assert_reported_once(command: &mut Command, parts: &[&str]) {
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    let reports: Vec<&str> = printed.lines().filter(|line| line.starts_with("error")).collect();
    assert!(!output.status.success() && reports.len() == 1, "{}: {printed}", output.status);
    assert_says(reports[0], parts);
}

#[test]
fn mpi_conforms() {
    for ranks in [2, 3, 4] {
        assert_eq!(succeeds(&mut mpirun(ranks, "conform")).matches("conforms").count(), ranks);
    }
    assert_says(&succeeds(&mut mpirun(3, "sum")), &["rank 0 of 3 has 6", "rank 2 of 3 has 6"]);
}

#[test]
fn every_option_trains_over_mpi() {
    assert_eq!(succeeds(&mut mpirun(4, "options")).matches("has every option").count(), 4);
}

#[test]
fn a_failure_ends_the_job_and_is_reported_once() {
    assert_reported_once(&mut mpirun(3, "error"), &["on rank 1: the disk is on fire"]);
    assert_reported_once(&mut mpirun(3, "panic"), &["on rank 1: it panicked"]);
    assert_reported_once(&mut mpirun(3, "disagree"), &["ranks disagree", "all-gather", "barrier"]);
    assert_reported_once(&mut mpirun(3, "leave"), &["rank 1 ended while"]);
}

#[test]
fn a_stalled_rank_trips_the_timeout_but_a_download_neither_does_nor_burns_a_core() {
    assert_reported_once(
        mpirun(3, "stall").env("CANDLE_FSDP_TIMEOUT", "2"),
        &["waited 2 s for rank(s) [1] in a barrier"],
    );
    succeeds(mpirun(2, "slow-download").env("CANDLE_FSDP_TIMEOUT", "2"));
}

#[test]
fn processes_that_mpi_does_not_join_are_not_run_as_copies() {
    let mut command = program("test-rank");
    command.arg("sum").envs(crate::processes::srun_variables(0, "1(x2)", 0));
    command.env("OMPI_MCA_ess_singleton_isolated", "1").env_remove("SLURM_JOB_ID");
    assert_says(&fails(&mut command), &["2 ranks were started, but MPI has joined 1"]);
}

#[test]
#[ignore = "needs root"]
fn two_hosts_conform_and_have_a_shard_group_each() {
    assert_eq!(succeeds(&mut on_two_hosts("conform")).matches("conforms").count(), 4);
    let hosts = ["0 is on first", "1 is on first", "2 is on second", "3 is on second"];
    assert_says(&succeeds(&mut on_two_hosts("host")), &hosts);
}

#[test]
#[ignore = "needs root"]
fn two_hosts_train_like_pytorch_from_files_that_only_rank_0_sees() {
    const HIDE: &str =
        r#"[ "$OMPI_COMM_WORLD_RANK" = 0 ] || mount -t tmpfs none "$0" || exit; exec "$@""#;
    let finetune = |hidden: &str| {
        let mut command = two_hosts();
        command.args(["unshare", "--mount", "sh", "-c", HIDE]).arg(fixture(hidden));
        command.arg(program("finetune").get_program());
        command
    };
    // Every rank reads its own clips, but only rank 0 reads a language model's data.
    for (case, hidden) in [("wan", "wan/model"), ("llama-indexed", "llama-indexed")] {
        check_runs(case, &["--shard-size 4", "--shard-size 2"], || finetune(hidden));
    }
    let mut each_reads = finetune("wan/model");
    each_reads.arg("--shared-disk").arg("--model").arg(fixture("wan/model"));
    assert_reported_once(each_reads.arg("--data").arg(fixture("wan/clips")), &["No such file"]);
}

#[test]
#[ignore = "needs root"]
fn two_hosts_both_stop_when_a_rank_of_either_fails_or_is_killed() {
    assert_reported_once(&mut on_two_hosts("last-fails"), &["on rank 3: the disk is on fire"]);
    for victim in [0, 3] {
        let mut job =
            on_two_hosts("toil").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
        let line = lines.next().unwrap();
        let ranks: Vec<&str> = line.split(' ').collect();
        assert_eq!(ranks.len(), 4, "{line}");
        kill_process(Pid::from_raw(ranks[victim].parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        await_end_of(&ranks);
        let mut printed = String::new();
        job.stderr.take().unwrap().read_to_string(&mut printed).unwrap();
        assert!(!job.wait().unwrap().success());
        assert_says(&printed, &["signal 9"]);
    }
}
