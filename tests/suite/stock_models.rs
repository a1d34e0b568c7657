//! Models of candle-transformers as they are.

use candle_core::{Device, Tensor};
use serde_json::Value;

use crate::support::*;

#[test]
fn a_convmixer_trains_as_one_unit() {
    let output = succeeds(program("stock-models").args(["train", "--nproc", "2", "--steps", "1"]));
    let losses: Vec<f64> =
        output.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert!(losses[1] < 0.99 * losses[0], "{output}");
}

#[test]
fn a_frozen_bert_gives_transformers_embeddings_from_sharded_weights() {
    let (want, texts) = (read_weights(&fixture("bert")), ["bad", "cede", "a"]);
    let encode = || {
        let mut command = program("stock-models");
        command.args(["encode", "--nproc", "2"]).arg(fixture("bert/model"));
        command
    };
    let output = succeeds(encode().args(texts));
    let lines: Vec<Value> =
        output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert_eq!(lines.len(), texts.len(), "{output}");
    for (line, text) in lines.iter().zip(texts) {
        let got: Vec<f32> = serde_json::from_value(line["embedding"].clone()).unwrap();
        assert_close(&Tensor::new(got, &Device::Cpu).unwrap(), &want[text], 1e-5, text);
    }
    assert_says(&fails(encode().args(["a", "abcdeabcde"])), &["10 tokens", "1 to 8"]);
}
