//! Each family of decoders against transformers, as `fixtures/record_families.py` recorded it.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp::{
    Mesh, MixedPrecision, ModelFiles, RandomState, ShardConfig, Sharded, ShardedVarBuilder, Source,
    Strictness, eval_mode,
};
use candle_fsdp_models::decoder::{self, Cache, Decoder, DecoderConfig};
use serde_json::{Value, json};

use crate::support::*;

pub const FAMILIES: [&str; 13] = [
    "qwen2",
    "qwen3",
    "mistral",
    "ministral",
    "mixtral",
    "gemma2",
    "gemma3_text",
    "gemma3",
    "phi3",
    "smollm3",
    "olmo2",
    "granite",
    "gpt2",
];
/// The samples that were run one by one. The recorded ids and labels have them in one row.
const LENGTHS: [usize; 3] = [11, 3, 8];

struct Case {
    family: &'static str,
    config: DecoderConfig,
    recorded: HashMap<String, Tensor>,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        FAMILIES.into_iter().map(|family| Self::new(family, "model/config.json"))
    }

    fn new(family: &'static str, config: &str) -> Self {
        let folder = fixture("families").join(family);
        let config = serde_json::from_value(read_json(&folder.join(config))).unwrap();
        Self { family, config, recorded: read_weights(&folder) }
    }

    fn build(&self, mesh: &Mesh, sharding: ShardConfig) -> Result<Sharded<Decoder>> {
        let source = Source::new(fixture("families").join(self.family).join("model"));
        let (files, _) = decoder::open(ModelFiles::open(source, mesh.all())?)?;
        let builder =
            ShardedVarBuilder::from_files(&files, mesh, sharding).strictness(Strictness::Strict);
        let builder = decoder::LEFTOVERS.iter().copied().fold(builder, ShardedVarBuilder::leftover);
        Ok(builder.build(|vb| Decoder::new(&self.config, vb))?)
    }

    /// The ids and the labels of each sample.
    fn samples(&self) -> impl Iterator<Item = [Tensor; 2]> {
        (0..LENGTHS.len()).map(|at| {
            let start = LENGTHS[..at].iter().sum();
            ["ids", "labels"].map(|name| self.recorded[name].narrow(1, start, LENGTHS[at]).unwrap())
        })
    }

    fn packed_loss(&self, model: &Sharded<Decoder>) -> candle_core::Result<Tensor> {
        let (ids, labels) = (&self.recorded["ids"], &self.recorded["labels"]);
        model.run(|decoder| decoder.packed_loss_sum(ids, labels, &LENGTHS))
    }

    fn padded_loss(&self, model: &Sharded<Decoder>) -> candle_core::Result<Tensor> {
        let rows = |part: usize, filler: i64| {
            let row = |sample: [Tensor; 2]| {
                let mut row = sample[part].flatten_all()?.to_vec1()?;
                row.resize(LENGTHS[0], filler);
                Ok(row)
            };
            Tensor::new(
                self.samples().map(row).collect::<candle_core::Result<Vec<_>>>()?,
                &Device::Cpu,
            )
        };
        let (ids, labels) = (rows(0, 0)?, rows(1, IGNORED)?);
        model.run(|decoder| decoder.padded_loss_sum(&ids, &labels, &LENGTHS))
    }

    #[track_caller]
    fn assert_is_recorded(&self, model: &Sharded<Decoder>, loss: &Tensor) -> Result<()> {
        assert_close(loss, &self.recorded["loss"], 1e-6, self.family);
        let gradients = loss.backward()?;
        for name in model.records().into_iter().map(|record| record.name) {
            let of_expert = |at: usize| &self.recorded[&name.replace("{}", &at.to_string())];
            let want = match name.contains("{}") {
                true => {
                    Tensor::stack(&Vec::from_iter((0..self.config.experts()).map(of_expert)), 0)?
                }
                false => self.recorded[&name].clone(),
            };
            let got = model.full_gradient(&gradients, &name)?.unwrap();
            assert_close(&got, &want, 2e-5, &format!("{}: {name}", self.family));
        }
        Ok(())
    }
}

#[test]
fn the_logits_the_loss_and_every_gradient_are_transformers_from_either_versions_config()
-> Result<()> {
    on_mesh(1, 1, |mesh| {
        let _evaluating = eval_mode();
        for case in Case::all().chain(FAMILIES.map(|family| Case::new(family, "config-5.json"))) {
            let model = case.build(mesh, ShardConfig::new())?;
            let loss = model.run(|decoder| {
                let losses = case.samples().map(|[ids, labels]| decoder.loss_sum(&ids, &labels));
                Tensor::stack(&losses.collect::<Result<Vec<_>, _>>()?, 0)?.sum_all()
            })?;
            case.assert_is_recorded(&model, &loss)?;
            let logits = model.forward(&case.recorded["ids"].i((.., ..LENGTHS[0]))?)?;
            assert_close(&logits, &case.recorded["logits"], 3e-6, case.family);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn packed_and_padded_samples_are_as_if_alone_on_three_ranks_that_may_share_them() -> Result<()> {
    let lean =
        ShardConfig::new().activation_checkpointing(true).keep_attention(true).token_tiles(3);
    for (degree, sharding) in [(1, lean.clone()), (3, ShardConfig::new()), (3, lean)] {
        on_mesh(3, 3, |mesh| {
            let (mesh, _evaluating) = (mesh.clone().with_sequence(degree)?, eval_mode());
            for case in Case::all() {
                let model = match case.config.parallel_plan() {
                    Some(plan) => case.build(
                        &mesh.clone().with_experts(3)?,
                        sharding.clone().parallel_plan(plan),
                    ),
                    None => case.build(&mesh, sharding.clone()),
                }?;
                case.assert_is_recorded(&model, &case.packed_loss(&model)?)?;
                // Padded rows have one load-balancing loss between them.
                if !case.config.balances_load() {
                    case.assert_is_recorded(&model, &case.padded_loss(&model)?)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Between them these families use every op that a Llama does not.
#[cfg(feature = "cuda")]
#[test]
fn gpu_ranks_that_share_packed_samples_get_transformers_gradients() -> Result<()> {
    on_gpus(2, 2, |mesh| {
        let (shared, _evaluating) = (mesh.clone().with_sequence(2)?, eval_mode());
        for family in ["gemma2", "phi3", "mixtral", "gpt2"] {
            let case = Case::new(family, "config-5.json");
            let model = case.build(&shared, ShardConfig::new())?;
            case.assert_is_recorded(&model, &case.packed_loss(&model)?)?;

            let (model, mut cache) = (case.build(mesh, ShardConfig::new())?, Cache::default());
            let ids = case.recorded["ids"].i((0, ..LENGTHS[0]))?.to_dtype(DType::U32)?.to_vec1()?;
            model.run(|decoder| decoder.next_logits(&ids[..10], &mut cache))?;
            let logits = model.run(|decoder| decoder.next_logits(&ids, &mut cache))?;
            assert_close(&logits, &case.recorded["logits"].i((0, 10))?, 1e-5, family);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_loss_in_bf16_is_close() -> Result<()> {
    on_mesh(1, 1, |mesh| {
        let _evaluating = eval_mode();
        for case in Case::all() {
            let model = case.build(
                mesh,
                ShardConfig::new().mixed_precision(MixedPrecision::new(DType::BF16)),
            )?;
            let loss = case.packed_loss(&model)?;
            assert_close(&loss, &case.recorded["loss"], 5e-3, case.family);
            loss.backward()?;
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_cache_gives_the_logits_of_the_whole_text_also_past_windows_and_long_ropes_limit() -> Result<()>
{
    on_mesh(1, 1, |mesh| {
        for case in Case::all() {
            let (model, mut cache) = (case.build(mesh, ShardConfig::new())?, Cache::default());
            let ids = case.recorded["ids"].i(0)?.to_dtype(DType::U32)?;
            // The last two do not continue the text before them.
            for range in [0..2, 0..3, 0..6, 0..7, 0..8, 0..9, 0..10, 0..11, 0..11, 4..9] {
                let text = ids.i(range.clone())?;
                let got = model.run(|decoder| decoder.next_logits(&text.to_vec1()?, &mut cache))?;
                let _modes = (eval_mode(), candle_fsdp::no_grad());
                let want = model.forward(&text.unsqueeze(0)?)?.i((0, range.len() - 1))?;
                assert_close(&got, &want, 1e-5, &format!("{}, {range:?}", case.family));
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn changed(family: &str, changes: Value) -> serde_json::Result<DecoderConfig> {
    let mut config = read_json(&fixture("families").join(family).join("model/config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(config)
}

#[test]
fn each_dropout_of_a_config_acts_in_training_and_alike_when_a_layer_is_recomputed() -> Result<()> {
    let only = |key: &str| {
        let mut dropouts = json!({"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0});
        dropouts[key] = 0.3.into();
        dropouts
    };
    let of_gpt2 = ["embd_pdrop", "attn_pdrop", "resid_pdrop"].map(|key| ("gpt2", only(key)));
    let changes =
        Vec::from_iter(of_gpt2.into_iter().chain([("qwen3", json!({})), ("phi3", json!({}))]));
    on_mesh(1, 1, |mesh| {
        for (family, changes) in &changes {
            let case = Case {
                config: changed(family, changes.clone())?,
                ..Case::new(family, "config-5.json")
            };
            let run = |recomputes| -> Result<_> {
                let model =
                    case.build(mesh, ShardConfig::new().activation_checkpointing(recomputes))?;
                RandomState::new(1).install();
                let (loss, table) =
                    (case.packed_loss(&model)?, case.config.embedding_name() + ".weight");
                Ok((model.full_gradient(&loss.backward()?, &table)?.unwrap(), loss))
            };
            let (kept, recomputed) = (run(false)?, run(true)?);
            assert!(distance(&kept.1, &case.recorded["loss"]) > 0.01, "{family} with {changes}");
            assert_close(&recomputed.0, &kept.0, 1e-6, family);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_key_that_cannot_be_honoured_is_refused_by_name() {
    for (family, key, value) in [
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "sliding_window", json!(null)),
        ("gemma3_text", "sliding_window_pattern", json!(0)),
        ("gemma3_text", "rope_parameters", json!({"rope_theta": 5})),
        ("gemma2", "hidden_activation", json!("relu")),
        ("gemma2", "final_logit_softcapping", json!(0)),
        ("gemma2", "layer_types", json!(["full_attention"])),
        ("gemma3", "quantization_config", json!({"bits": 4})),
        ("gemma3", "text_config", json!({"model_type": "llama"})),
        ("qwen2", "layer_types", json!(["full_attention", "linear_attention"])),
        ("qwen2", "partial_rotary_factor", json!(0.5)),
        ("qwen2", "sliding_window", json!(0)),
        ("qwen3", "attention_dropout", json!(1)),
        ("olmo2", "rope_parameters", json!({"full_attention": {}})),
        ("olmo2", "sliding_window", json!(4)),
        ("mixtral", "router_jitter_noise", json!(0.01)),
        ("mixtral", "layer_types", json!(["sliding_attention", "full_attention"])),
        ("phi3", "partial_rotary_factor", json!(1.5)),
        ("smollm3", "no_rope_layers", json!([1])),
        ("granite", "logits_scaling", json!(0)),
        ("gpt2", "add_cross_attention", json!(true)),
        ("gpt2", "activation_function", json!("relu")),
        ("gpt2", "n_head", json!(4)),
        ("gpt2", "hidden_size", json!(12)),
        ("gpt2", "n_layer", json!(1_000_000_000)),
    ] {
        assert_fails(changed(family, json!({key: value})), &[key]);
    }
    for (rope, named) in [
        (json!({"type": "dynamic", "factor": 2}), "dynamic"),
        (json!({"type": "linear"}), "factor"),
        (json!({"type": "longrope", "short_factor": [1, 1, 1], "long_factor": [1]}), "long_factor"),
    ] {
        assert_fails(changed("phi3", json!({"rope_scaling": rope})), &[named]);
    }
}

#[test]
fn samples_that_do_not_fit_are_errors() -> Result<()> {
    let case = Case::new("gpt2", "config-5.json");
    let run = |documents: &[usize]| {
        on_mesh(1, 1, |mesh| {
            let (model, ids) = (case.build(mesh, ShardConfig::new())?, &case.recorded["ids"]);
            Ok(model.run(|gpt2| gpt2.packed_loss_sum(ids, ids, documents)).map(drop)?)
        })
    };
    assert_fails(run(&[12, 10]), &["12 tokens", "11 positions"]);
    assert_fails(run(&[11, 10]), &["21 tokens", "[1, 22]"]);
    run(&[11, 0, 10, 1]).map(drop)
}
