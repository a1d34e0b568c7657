//! `finetune --resume`, after a run that ended by itself.

use std::io::Write;

use crate::run::Run;
use crate::support::*;

#[test]
fn a_resumed_run_equals_an_unbroken_one_to_the_bit() {
    let cases = [
        (
            "wan",
            "--nproc 2 --lr 1e-2 --batch-size 3 --warmup-steps 4 --param-group *.bias,lr=1e-3 --ema-decay 0.5",
        ),
        ("llama-indexed", "--nproc 2 --lr 1e-2 --batch-size 3 --lora-rank 2 --no-sync"),
        // The scale is still falling at the checkpoint.
        (
            "llama-tied",
            "--nproc 3 --lr 1e-2 --batch-size 5 --param-dtype f16 --loss-scale 2097152 --async-checkpoints",
        ),
    ];
    for (case, flags) in cases {
        let [unbroken, resumed] = [(); 2].map(|()| Run::new(case, flags));
        unbroken.finish("--steps 8");
        assert_says(&resumed.finish("--steps 2 --resume"), &["starts afresh"]);
        let printed = resumed.finish("--steps 8 --resume");
        assert!(
            printed.contains("resuming after step 2") && !printed.contains("WARN"),
            "{printed}"
        );
        resumed.assert_equals(&unbroken);
        let skipped =
            Vec::from_iter(unbroken.result().0.iter().map(|line| line["skipped"] == true));
        assert_eq!([skipped[0], skipped[7]], [flags.contains("f16"), false]);
    }
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_its_metrics_are_dropped() {
    let run = Run::new(
        "llama-tied",
        "--nproc 2 --steps 7 --batch-size 2 --checkpoint-every 2 --keep-checkpoints 2",
    );
    run.finish("");
    let (want, saved) = (run.result(), run.saved());
    assert!(saved.len() == 2 && saved[0].ends_with('6') && saved[1].ends_with('7'), "{saved:?}");
    let damage = |name: &String| {
        let files =
            run.path("saved").join(name).read_dir().unwrap().map(|entry| entry.unwrap().path());
        let largest = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        std::fs::write(largest, "cut").unwrap();
    };
    damage(&saved[1]);
    let mut metrics =
        std::fs::File::options().append(true).open(run.path("metrics.jsonl")).unwrap();
    metrics.write_all(b"{\"step\":8,\"lo").unwrap();
    assert_says(&run.finish("--resume"), &["damaged", "resuming after step 6"]);
    assert!(run.result() == want);

    saved.iter().for_each(damage);
    assert_says(&fails(&mut run.command("--resume")), &["every checkpoint", "damaged"]);
    assert_eq!(run.logged_steps(), 7);
}

#[test]
fn other_settings_get_a_warning_and_apply_but_another_run_or_model_is_refused() {
    let run = Run::new("llama-tied", "--nproc 2 --steps 2 --batch-size 2 --lr 1e-3");
    run.finish("");
    let refused = |flags: &str, parts: &[&str]| {
        assert_says(&fails(&mut run.command(flags)), parts);
        assert_eq!(run.logged_steps(), 2);
    };
    refused("", &["checkpoints of an earlier run"]);
    refused("--resume --steps 1", &["end at step 1", "step 2"]);
    refused("--resume --random-init", &["other weights"]);
    refused(
        &format!("--resume --model {}", fixture("llama-indexed/model").display()),
        &["another model"],
    );

    let other_data = fixture("llama-indexed/rows.safetensors");
    let printed = run.finish(&format!(
        "--resume --steps 3 --lr 2e-3 --batch-size 3 --micro-batch-size 2 --data {}",
        other_data.display()
    ));
    assert_says(&printed, &["lr was 0.001 and is 0.002", "batch-size was 2 and is 3", "data was"]);
    assert!(
        printed.matches("settings differ").count() == 1 && !printed.contains("micro-batch"),
        "{printed}"
    );
    let last = &run.result().0[2];
    assert!(last["lr"] == 2e-3 && last["samples"] == 3, "{last}");
}

#[test]
fn weights_that_blow_up_do_not_replace_the_last_good_ones() {
    let run = Run::new(
        "llama-tied",
        "--nproc 2 --batch-size 2 --checkpoint-every 1 --keep-checkpoints 1",
    );
    run.finish("--steps 1");
    let good = (run.saved(), run.result().1);
    assert_says(
        &fails(&mut run.command("--resume --steps 2 --lr 1e38")),
        &["norm of the weights", "step 2"],
    );
    assert!((run.saved(), run.result().1) == good);
}
