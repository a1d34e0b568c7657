use super::rank::{LauncherKind, RankEnv};
use super::variables::Variables;
use crate::error::Result;

const SRUN: &str = "SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x2),3 SLURM_NODEID=2 \
    SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-09] SLURM_JOB_ID=41 SLURM_STEP_ID=0";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1";
const MPICH: &str = "PMI_SIZE=6 PMI_RANK=3 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=0";
const TORCHRUN: &str =
    "WORLD_SIZE=16 RANK=9 LOCAL_WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500";

const POD: &str = "WORLD_SIZE=16 RANK=1 MASTER_ADDR=master-0 MASTER_PORT=23456 PET_NNODES=2 \
    PET_NODE_RANK=1 PET_NPROC_PER_NODE=8";
const PTY: &str = "SLURM_PTY_PORT=1 SLURM_TASK_PID=1 TERMINAL=yes";

/// Reads `NAME=value` settings as the environment. Later settings win.
fn rank_env(settings: &[&str]) -> Result<Option<RankEnv>> {
    let value = |name: &str| {
        let mut all = settings.iter().flat_map(|some| some.split_whitespace()).rev();
        all.find_map(|one| Some(one.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    Variables { value_of: &value, at_a_terminal: value("TERMINAL").is_some() }.rank_env()
}

fn placed(settings: &[&str]) -> RankEnv {
    rank_env(settings).unwrap().unwrap()
}

#[test]
fn the_innermost_launcher_places_a_rank() {
    for (settings, launcher, numbers) in [
        (&[SRUN, "PMI_SIZE=7"][..], LauncherKind::Srun, [5, 7, 1, 3]),
        (&[SRUN, OPEN_MPI], LauncherKind::Mpirun, [3, 4, 1, 2]),
        (&[SRUN, MPICH], LauncherKind::Mpirun, [3, 6, 0, 3]),
        (&[SRUN, OPEN_MPI, TORCHRUN], LauncherKind::Torchrun, [9, 16, 1, 8]),
        (&[SRUN, "WORLD_SIZE=7"], LauncherKind::Srun, [5, 7, 1, 3]),
        (
            &[SRUN, "WORLD_SIZE=7 RANK=5 MASTER_ADDR=a MASTER_PORT=1"],
            LauncherKind::Srun,
            [5, 7, 1, 3],
        ),
        (&[SRUN, "SLURM_PTY_PORT=1"], LauncherKind::Srun, [5, 7, 1, 3]),
        (
            &[SRUN, PTY, &format!("SLURM_TASK_PID={}", std::process::id())],
            LauncherKind::Srun,
            [5, 7, 1, 3],
        ),
        (&[POD], LauncherKind::Kubeflow { nproc: Some(8) }, [1, 2, 0, 1]),
        (&[POD, "PET_NPROC_PER_NODE=auto"], LauncherKind::Kubeflow { nproc: None }, [1, 2, 0, 1]),
        (&[POD, TORCHRUN], LauncherKind::Torchrun, [9, 16, 1, 8]),
    ] {
        let got = placed(settings);
        assert_eq!(got.launcher, launcher);
        assert_eq!([got.rank, got.size, got.local_rank, got.local_size], numbers);
    }
    assert!(rank_env(&[]).unwrap().is_none());
    assert!(rank_env(&[SRUN, PTY, "PMI_SIZE=7"]).unwrap().is_none());
    assert!(rank_env(&["SLURM_STEP_NUM_TASKS=1"]).unwrap().is_none());
}

#[test]
fn a_job_has_a_name_and_a_place_to_meet() {
    let (step, next) = (placed(&[SRUN]), placed(&[SRUN, "SLURM_STEP_ID=1"]));
    assert_eq!(step.first_host.as_deref(), Some("gpu07"));
    assert!(step.job != next.job && step.port != next.port);
    assert_eq!(placed(&[SRUN, "CANDLE_FSDP_TOKEN=secret"]).token.unwrap(), "secret");
    for launcher in [TORCHRUN, MPICH] {
        assert_ne!(placed(&[launcher]).job, placed(&[launcher, "SLURM_JOB_ID=7"]).job);
    }
    assert_eq!(placed(&[TORCHRUN]).job, placed(&[TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"]).job);
    let chosen = placed(&[SRUN, "MASTER_ADDR=gpu07-ib MASTER_PORT=1234"]);
    assert_eq!((chosen.first_host.as_deref(), chosen.port), (Some("gpu07-ib"), 1234));

    let agent = "TORCHELASTIC_USE_AGENT_STORE=True";
    assert_eq!(placed(&[TORCHRUN]).port, 29500);
    assert_eq!(placed(&[TORCHRUN, agent]).port, 30500);
    assert_eq!(placed(&[TORCHRUN, agent, "MASTER_PORT=65000"]).port, 64000);
}

#[test]
fn variables_that_do_not_add_up_are_named() {
    for (settings, message) in [
        (&["WORLD_SIZE=2"][..], "RANK is not set"),
        (&[TORCHRUN, "LOCAL_WORLD_SIZE="], "may span hosts"),
        (&["PMI_SIZE=2"], "unknown launcher"),
        (&[TORCHRUN, "LOCAL_RANK=8"], "local rank 8 of 8"),
        (&[TORCHRUN, "LOCAL_WORLD_SIZE=0"], "not 0"),
        (&[TORCHRUN, "MASTER_PORT=70000"], "MASTER_PORT is \"70000\""),
        (&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE="], "LOCAL_SIZE is not set"),
        (&[SRUN, "SLURM_NODEID=3"], "does not place node 3"),
    ] {
        let error = rank_env(settings).err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
    }
}
