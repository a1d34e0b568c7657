//! `--plan` against the most memory that the stand-ins' allocator has handed out.

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::trace;
use crate::support::*;

/// The planned peak of a Llama of this width on rows of `tokens`, and the counted one.
fn peaks(width: usize, tokens: usize, flags: &str) -> [f64; 2] {
    let folder = Folder::with("llama-tied");
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 4, "vocab_size": 32, "hidden_size": width,
        "intermediate_size": 4 * width, "num_attention_heads": width / 32
    });
    folder.write("model/config.json", config.to_string());
    let ids = Tensor::ones((1, tokens), DType::I64, &Device::Cpu).unwrap();
    ids.save_safetensors("input_ids", folder.path("rows.safetensors")).unwrap();
    let flags = format!("--device cuda --random-init {flags}");
    let plan: Value =
        serde_json::from_str(&succeeds(&mut folder.finetune(&format!("{flags} --plan json"))))
            .unwrap();
    succeeds(folder.finetune(&format!("{flags} --steps 2")).env("STAND_IN_TRACE", folder.path("")));
    let events = trace::read(&folder.path(""), 0);
    let in_use = events
        .iter()
        .filter(|event| event.kind == "allocation")
        .map(|event| event.name.parse().unwrap());
    [plan["peak"]["total"].as_f64().unwrap(), in_use.fold(0., f64::max)]
}

#[test]
fn each_way_to_save_memory_and_all_together() {
    const ROWS: &str = "--batch-size 4 --micro-batch-size 4";
    const BASE: &str = "--lora-rank 4 --base-dtype int8";
    const SHARED: &str = "--nproc 2 --sequence-parallel 2";
    let mut faults = Vec::new();
    for (width, tokens, flags) in [
        (64, 128, format!("{ROWS} {SHARED}")),
        (64, 128, format!("{ROWS} --offload-activations")),
        (64, 128, format!("{ROWS} --token-tiles 64")),
        (128, 2, format!("--batch-size 1 {BASE}")),
        (128, 2, "--batch-size 1 --optimizer adamw-8bit".into()),
        (
            64,
            128,
            format!(
                "{ROWS} {SHARED} {BASE} --offload-activations --token-tiles 64 --optimizer adamw-8bit"
            ),
        ),
    ] {
        let [planned, counted] = peaks(width, tokens, &flags);
        println!("{flags}: {planned} bytes planned, {counted} counted");
        faults.extend(
            ((planned / counted - 1.).abs() > 0.1)
                .then(|| format!("{flags}: {planned} planned, {counted} counted")),
        );
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
