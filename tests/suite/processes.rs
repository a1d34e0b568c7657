//! Ranks as real processes.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::support::*;

pub fn rank(scenario: &str, nproc: usize) -> Command {
    let mut command = program("test-rank");
    command.args([scenario, &nproc.to_string()]);
    command
}

/// A rank of two, as another launcher would start it. `port` only names the job.
pub fn by_hand(command: &mut Command, rank: usize, port: usize) -> &mut Command {
    let job = std::process::id().to_string();
    command
        .env("RANK", rank.to_string())
        .env("WORLD_SIZE", "2")
        .env("MASTER_PORT", port.to_string())
        .env("TORCHELASTIC_RUN_ID", job)
}

/// What srun sets for a task of two. `step` only names the job.
pub fn srun_variables(
    local_id: usize,
    tasks_per_node: &str,
    step: usize,
) -> [(&'static str, String); 6] {
    [
        ("SLURM_STEP_NUM_TASKS", "2".into()),
        ("SLURM_STEP_TASKS_PER_NODE", tasks_per_node.into()),
        ("SLURM_NODEID", "0".into()),
        ("SLURM_LOCALID", local_id.to_string()),
        ("SLURM_JOB_ID", std::process::id().to_string()),
        ("SLURM_STEP_ID", step.to_string()),
    ]
}

pub fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
pub fn await_end_of(pids: &[impl AsRef<str>]) {
    let start = Instant::now();
    while pids.iter().any(|pid| is_running(pid.as_ref())) {
        assert!(start.elapsed() < Duration::from_secs(30), "the ranks are still running");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn processes_conform() {
    assert_eq!(succeeds(&mut rank("conform", 4)).matches("conforms").count(), 4);
}

#[test]
fn the_tasks_of_srun_on_one_host_are_one_job() {
    let second =
        rank("sum", 1).envs(srun_variables(1, "2", 1)).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(succeeds(rank("sum", 1).envs(srun_variables(0, "2", 1))), "rank 0 of 2 has 3\n");
    assert_eq!(second.wait_with_output().unwrap().stdout, b"rank 1 of 2 has 3\n");
}

#[test]
fn the_launcher_of_one_host_among_several_numbers_its_ranks_after_the_others() {
    let script =
        r#"echo "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT""#;
    let launcher = |flags: &str| {
        let mut command = program("candle-fsdp-run");
        command.args(["--nproc", "2"]).args(flags.split(' ')).args(["sh", "-c", script]);
        command
    };
    assert_says(
        &succeeds(&mut launcher("--nnodes 3 --node-rank 1 --master-addr head")),
        &["2/6 0/2 head:29500", "3/6 1/2 head:29500"],
    );
    assert_says(&succeeds(&mut launcher("--master-port 1234")), &["1/2 1/2 127.0.0.1:1234"]);
    assert_says(&fails(&mut launcher("--nnodes 2")), &["needs a master address"]);
    assert_says(&fails(&mut launcher("--node-rank 1")), &["more than 1 node(s)"]);
}

#[test]
fn the_launcher_runs_any_program_with_torchruns_variables() {
    let script = r#"echo "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR ${MASTER_PORT:+port} $1""#;
    let output = succeeds(program("candle-fsdp-run").args([
        "--nproc",
        "2",
        "sh",
        "-c",
        script,
        "sh",
        "--nproc; $x",
    ]));
    assert_says(
        &output,
        &["0/2 0/2 127.0.0.1 port --nproc; $x", "1/2 1/2 127.0.0.1 port --nproc; $x"],
    );

    let script = r#"[ "$RANK" = 2 ] && exit 3; exec sleep 60"#;
    assert_says(
        &fails(program("candle-fsdp-run").args(["-n", "3", "sh", "-c", script])),
        &["rank 2 ended with exit status: 3"],
    );
    assert_says(
        &fails(program("candle-fsdp-run").args(["-n", "2", "no-such-program"])),
        &["no-such-program"],
    );
    assert_says(&fails(program("candle-fsdp-run").args(["-n", "0", "true"])), &["1 to 256 ranks"]);
}

#[test]
fn an_nproc_under_a_launcher_is_honoured_or_refused() {
    let launched = |nproc: &str| {
        let mut command = program("candle-fsdp-run");
        command.args(["-n", "3"]).arg(program("test-rank").get_program()).args(["sum", nproc]);
        command
    };
    for nproc in ["1", "3"] {
        assert_says(&succeeds(&mut launched(nproc)), &["rank 0 of 3 has 6", "rank 2 of 3 has 6"]);
    }
    let refused = fails(&mut launched("2"));
    assert!(refused.contains("started 3 processes") && refused.lines().count() == 1, "{refused}");

    let both = ["rank 0 of 2 has 3", "rank 1 of 2 has 3"];
    assert_says(&succeeds(rank("sum", 2).envs([("WORLD_SIZE", "1"), ("RANK", "0")])), &both);
    let pod = [
        ("WORLD_SIZE", "2"),
        ("RANK", "0"),
        ("PET_NNODES", "1"),
        ("PET_NODE_RANK", "0"),
        ("PET_NPROC_PER_NODE", "2"),
    ];
    assert_says(&succeeds(rank("sum", 1).envs(pod)), &both);
    assert_says(&fails(rank("sum", 3).envs(pod)), &["PET_NPROC_PER_NODE is 2"]);
    let mut launcher = program("candle-fsdp-run");
    assert_says(
        &succeeds(launcher.envs(pod).arg(program("test-rank").get_program()).arg("sum")),
        &both,
    );
    // One task on each of two nodes starts that node's ranks, which then find that CPUs need MPI.
    let mut task = rank("sum", 2);
    task.envs(srun_variables(0, "1(x2)", 9)).env("SLURM_STEP_NODELIST", "localhost");
    assert_says(&fails(&mut task), &["2 of this job's 4 ranks"]);
}

#[test]
fn a_job_needs_no_room_in_dev_shm_and_leaves_no_file() {
    if !Command::new("unshare").args(["-rm", "true"]).status().is_ok_and(|status| status.success())
    {
        return eprintln!("skipped: this user cannot make a mount namespace");
    }
    let temporary = tempfile::tempdir().unwrap();
    let script = r#"mount -t tmpfs -o size=64k tmpfs /dev/shm && "$1" sum 2 && echo "left: [$(ls -A /dev/shm)]""#;
    let mut command = Command::new("unshare");
    command
        .args(["-rm", "sh", "-c", script, "sh"])
        .arg(program("test-rank").get_program())
        .env("TMPDIR", temporary.path());
    assert_says(&succeeds(&mut command), &["rank 1 of 2 has 3", "left: []"]);
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_rank_of_another_user_is_turned_away() {
    const NOBODY: u32 = 65534;
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can start a process as another user");
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let copy = folder.path().join("test-rank");
    // By another process: a file that this one has open for writing may be busy when it is run.
    succeeds(Command::new("cp").arg(program("test-rank").get_program()).arg(&copy));

    let first = by_hand(&mut rank("sum", 1), 0, 3).stdout(Stdio::piped()).spawn().unwrap();
    assert_says(
        &fails(by_hand(Command::new(copy).arg("sum").uid(NOBODY), 1, 3)),
        &["belongs to another user"],
    );
    succeeds(by_hand(&mut rank("sum", 1), 1, 3));
    assert_eq!(first.wait_with_output().unwrap().stdout, b"rank 0 of 2 has 3\n");
}

#[test]
fn a_job_that_cannot_be_joined_is_refused_not_run_as_copies() {
    assert_says(&fails(rank("sum", 1).env("PMI_SIZE", "2")), &["one of 2 processes"]);
    if !cfg!(feature = "mpi") {
        assert_says(
            &fails(rank("sum", 1).envs(srun_variables(0, "1(x2)", 2))),
            &["--features mpi"],
        );
    }
    assert_says(
        &fails(by_hand(&mut rank("sum", 1), 0, 4).env("LOCAL_WORLD_SIZE", "1")),
        &["between hosts"],
    );
    assert_says(&fails(by_hand(&mut rank("sum", 1), 2, 4)), &["RANK is 2"]);
}
