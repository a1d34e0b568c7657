//! That the flags of `finetune` which leave the result alone reach the library, and what the others change.

use serde_json::Value;

use crate::run::Run;
use crate::support::*;

fn first_step(case: &'static str, flags: &str) -> Value {
    let run = Run::new(case, "--steps 1 --no-shuffle");
    run.finish(flags);
    read_lines(&run.path("metrics.jsonl")).remove(0)
}

#[test]
fn flags_that_save_traffic_do() {
    let sent = |case, flags: &str| {
        first_step(case, &format!("--nproc 2 {flags}"))["sent_bytes"].as_u64().unwrap()
    };
    let usual = sent("moe", "");
    for flags in [
        "--sharding-strategy grad-op",
        "--sharding-strategy none",
        "--reshard-after-forward no",
        "--gathered-budget 1",
        "--no-sync",
        "--reduce-dtype bf16",
        "--lora-rank 1 --lora-target *.q_proj",
    ] {
        let fewer = sent("moe", flags);
        assert!(0 < fewer && fewer < usual * 9 / 10, "{flags}: {fewer} bytes, against {usual}");
    }
}

#[test]
fn fp8_saves_traffic_on_large_weights_and_rounds_the_gradient() {
    let wide = tempfile::tempdir().unwrap();
    let mut config = read_json(&fixture("llama-indexed/model/config.json"));
    (config["num_hidden_layers"], config["intermediate_size"]) = (1.into(), 4096.into());
    std::fs::write(wide.path().join("config.json"), config.to_string()).unwrap();
    let step = |flags: &str| {
        let step = first_step(
            "llama-indexed",
            &format!(
                "--nproc 2 --batch-size 2 --random-init --model {} {flags}",
                wide.path().display()
            ),
        );
        ["sent_bytes", "grad_norm"].map(|key| step[key].as_f64().unwrap())
    };
    let (exact, e4m3, e5m2) =
        (step(""), step("--fp8-communication"), step("--fp8-communication e5m2"));
    for [bytes, norm] in [e4m3, e5m2] {
        assert!(bytes < 0.4 * exact[0] && norm != exact[1] && (norm / exact[1] - 1.).abs() < 0.1);
    }
    assert_ne!(e4m3, e5m2);
}

#[test]
fn parallel_experts_change_nothing_in_bf16_either() {
    let [apart, together] = ["--expert-parallel 2", ""].map(|flags| {
        first_step(
            "moe",
            &format!("--nproc 2 --param-dtype bf16 --activation-checkpointing {flags}"),
        )
    });
    for key in ["loss", "grad_norm"] {
        assert!(
            (apart[key].as_f64().unwrap() / together[key].as_f64().unwrap() - 1.).abs() < 1e-5,
            "{apart} {together}"
        );
    }
    assert_ne!(apart["sent_bytes"], together["sent_bytes"]);
}

#[test]
fn the_balancing_loss_is_added_by_its_factor() {
    let loss =
        |factor| first_step("moe", &format!("--load-balancing {factor}"))["loss"].as_f64().unwrap();
    let (without, once, thrice) = (loss(0), loss(1), loss(3));
    assert!(once > without + 0.5 && ((thrice - without) / (once - without) - 3.).abs() < 1e-4);
}

#[test]
fn lora_has_a_default_rate_of_its_own() {
    let rate = |flags| first_step("llama-tied", flags)["lr"].as_f64().unwrap();
    assert_eq!(
        [rate(""), rate("--lora-rank 2"), rate("--lora-rank 2 --lr 0.5")],
        [2e-5, 1e-4, 0.5]
    );
}
