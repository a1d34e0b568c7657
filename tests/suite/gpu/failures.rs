//! What goes wrong on a GPU host gives an error that says what to do, and never a hang.

use candle_core::Module;
use candle_fsdp::ShardConfig;

use crate::run::Run;
use crate::support::*;

fn job() -> Run {
    Run::new("llama-indexed", "--device cuda --nproc 2 --steps 3")
}

#[test]
fn a_host_that_cannot_train_says_what_to_do() {
    for (variable, value, advice) in [
        ("STAND_IN_DRIVER", "12040", &["supports CUDA 12.4", "update the driver"]),
        ("STAND_IN_COMPUTE_CAP", "75", &["cannot run candle's kernels", "CUDA_COMPUTE_CAP"]),
        ("STAND_IN_MEMORY", "30000", &["is out of memory", "--offload-activations"]),
        ("STAND_IN_GPUS", "1", &["Duplicate GPU", "NCCL"]),
    ] {
        let run = job();
        assert_says(&fails(run.command("").env(variable, value)), advice);
        assert_eq!(run.logged_steps(), 0);
    }
}

#[test]
fn a_run_says_once_which_attention_it_uses_and_why() {
    for (variable, value, why) in [
        ("STAND_IN_CUDNN", "91900", "fused by cuDNN"),
        ("STAND_IN_CUDNN", "91000", "is too old; put cuDNN 9.16 or later on LD_LIBRARY_PATH"),
        ("STAND_IN_CUDNN_ENGINES", "0", "cuDNN has no engine"),
        ("CANDLE_FSDP_CUDNN", "./no-such-library.so", "cuDNN cannot be loaded"),
        ("CANDLE_FSDP_CUDNN", "off", "CANDLE_FSDP_CUDNN is off"),
    ] {
        let printed = succeeds(job().command("").env(variable, value));
        assert_says(&printed, &[why]);
        assert_eq!(printed.matches(" attention ").count(), 1, "{printed}");
    }
}

/// An aborted collective leaves zeros behind, which nothing may log or save.
#[test]
fn a_collective_that_fails_or_stalls_ends_the_job_with_nothing_wrong_saved() {
    let unbroken = job();
    unbroken.finish("--deterministic");
    for (variable, cause) in
        [("STAND_IN_NCCL_FAILS", "link broke"), ("STAND_IN_NCCL_STALLS", "3 s")]
    {
        for number in ["2", "41", "45"] {
            let run = job();
            let flags = "--deterministic --checkpoint-every 1";
            let printed = fails(run.command(flags).args(["--timeout", "3"]).env(variable, number));
            assert_says(&printed, &[cause]);
            assert!(!run.path("out/model.safetensors").exists());
            run.finish("--deterministic --resume");
            run.assert_equals(&unbroken);
        }
    }
}

#[test]
fn a_rank_that_is_killed_ends_the_job() {
    let run = job();
    let mut started = run.start("--steps 100000");
    started.wait_for_step(2);
    assert!(started.signal_rank(1, rustix::process::Signal::KILL));
    let (status, printed) = started.end();
    assert!(!status.success());
    assert_says(&printed, &["rank 1"]);
}

#[test]
fn gpu_ranks_that_disagree_or_leave_get_an_error_not_a_hang() {
    let other_unit = on_gpus(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        let x = mesh.all().upload(&noise((1, 4), 0))?;
        Ok(model.run(|chain| chain.0[mesh.all().rank()].forward(&x)).map(drop)?)
    });
    assert_fails(
        other_unit,
        &["rank 0 is at the call of unit `0`", "rank 1 is at the call of unit `1`"],
    );

    let no_backward = on_gpus(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        let loss = model.forward(&mesh.all().upload(&noise((1, 4), 0))?)?.sum_all()?;
        if mesh.all().rank() == 1 {
            loss.backward()?;
        }
        Ok(())
    });
    assert_fails(
        no_backward,
        &["ranks disagree", "the end of its program", "all-gather of unit `1`"],
    );
}
