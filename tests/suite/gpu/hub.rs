//! A real model, which is downloaded. That is why `cargo test` leaves it to `.ci/cuda`.

use std::path::Path;

use crate::support::*;

#[test]
#[ignore = "downloads SmolLM2-135M"]
fn two_gpu_ranks_train_smollm2_with_the_cpus_losses() {
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/data/chandlery.txt");
    let [on_cpus, on_gpus] = ["cpu", "cuda"].map(|device| {
        let (metrics, mut finetune) =
            (tempfile::NamedTempFile::new().unwrap(), program("finetune"));
        let flags = "--model HuggingFaceTB/SmolLM2-135M --nproc 2 --param-dtype f32 --seq-len 16 \
                     --batch-size 2 --steps 2 --lr 1e-4";
        finetune.env_remove("HF_HUB_OFFLINE").args(flags.split(' ')).args(["--device", device]);
        succeeds(finetune.arg("--data").arg(&text).arg("--metrics").arg(metrics.path()));
        read_lines(metrics.path())
    });
    assert_eq!([on_cpus.len(), on_gpus.len()], [2, 2]);
    for (want, got) in on_cpus.iter().zip(&on_gpus) {
        for key in ["loss", "grad_norm"] {
            let [want, got] = [want, got].map(|step| step[key].as_f64().unwrap());
            assert!((got - want).abs() <= 1e-4 * want, "{key}: {got}, not {want}");
        }
    }
}
