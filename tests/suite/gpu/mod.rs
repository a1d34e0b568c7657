//! The GPU path. All but this file need the `cuda` build and the stand-ins, which `.ci/cuda` gives them.

#[cfg(feature = "cuda")]
mod failures;
#[cfg(feature = "cuda")]
mod hub;
#[cfg(feature = "cuda")]
mod machine_code;
#[cfg(feature = "cuda")]
mod peaks;
#[cfg(feature = "cuda")]
mod plans;
#[cfg(feature = "cuda")]
mod planted;
#[cfg(feature = "cuda")]
mod steps;
#[cfg(feature = "cuda")]
mod trace;
#[cfg(feature = "cuda")]
mod training;

use candle_core::{Device, Tensor};

use crate::support::*;

#[test]
fn without_a_gpu_the_programs_fail_and_say_why() {
    let why = if cfg!(feature = "cuda") { "no GPU can be used" } else { "--features cuda" };
    assert_says(&fails(program("gpu-check").env("CUDA_VISIBLE_DEVICES", "")), &["FAIL", why]);
    let mut finetune = program("finetune");
    finetune
        .args(["--device", "cuda", "--data", "x.txt", "--model", "./x"])
        .env("CUDA_VISIBLE_DEVICES", "");
    assert_says(&fails(&mut finetune), &[why]);
}

#[test]
fn the_switch_to_candles_ops_trains_alike() {
    for (case, data) in [("wan", "clips"), ("llama-tied", "rows.safetensors")] {
        let norms = |kernels: &str| {
            let (metrics, case) = (tempfile::NamedTempFile::new().unwrap(), fixture(case));
            let mut finetune = program("finetune");
            finetune
                .args(["--nproc", "2", "--steps", "3", "--lr", "1e-3", "--weight-decay", "1"])
                .env("CANDLE_FSDP_KERNELS", kernels);
            succeeds(
                finetune
                    .arg("--model")
                    .arg(case.join("model"))
                    .arg("--data")
                    .arg(case.join(data))
                    .arg("--metrics")
                    .arg(metrics.path()),
            );
            Tensor::from_iter(
                read_lines(metrics.path()).iter().filter_map(|step| step["grad_norm"].as_f64()),
                &Device::Cpu,
            )
            .unwrap()
        };
        let (ours, candles) = (norms(""), norms("candle"));
        assert_ne!(values(&ours), values(&candles), "the switch did nothing");
        assert_close(&candles, &ours, 1e-4, "the gradient norms");
    }
}
