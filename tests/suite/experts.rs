//! Qwen3-MoE against transformers.

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_fsdp::{Mesh, ShardConfig, ShardedVarBuilder, check_against_unsharded};
use candle_fsdp_models::qwen3_moe::{Qwen3Moe, Qwen3MoeConfig};
use candle_nn::VarBuilder;
use serde_json::{Value, json};

use crate::support::*;

fn config(changes: Value) -> serde_json::Result<Qwen3MoeConfig> {
    let mut config = read_json(&fixture("moe-balanced/model/config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(config)
}

/// The labels of the recorded batch that count.
const COUNTED: f64 = 2.;

#[test]
fn the_balancing_loss_and_every_gradient_are_transformers_and_idle_experts_get_zeros() -> Result<()>
{
    let (run, want) =
        (read_weights(&fixture("moe-balanced")), read_weights(&fixture("moe-balanced/gradients")));
    assert!(want.values().any(|gradient| values(gradient).iter().all(|value| *value == 0.)));
    let config = config(json!({}))?;
    let check = |mesh: &Mesh, sharding, shared_disk| {
        let builder =
            ShardedVarBuilder::from_folder(fixture("moe-balanced/model"), mesh, sharding)?
                .shared_disk(shared_disk);
        let model = builder.build(|vb| Qwen3Moe::new(&config, vb))?;
        let loss = (model.run(|qwen| qwen.loss_sum(&run["ids"], &run["labels"]))? / COUNTED)?;
        assert_close(&loss, &run["loss"], 1e-6, "the loss");
        let gradients = loss.backward()?;
        let mut names: Vec<String> =
            model.var_map().data().lock().unwrap().keys().cloned().collect();
        names.sort();
        for name in names {
            let layers =
                (0..config.experts()).map(|at| &want[&name.replace("{}", &at.to_string())]);
            let want = match name.contains("{}") {
                true => Tensor::stack(&layers.collect::<Vec<_>>(), 0)?,
                false => want[&name].clone(),
            };
            assert_close(&model.full_gradient(&gradients, &name)?.unwrap(), &want, 2e-5, &name);
        }
        Ok(())
    };
    on_mesh(1, 1, |mesh| check(mesh, ShardConfig::new(), false))?;
    on_mesh(3, 3, |mesh| check(mesh, ShardConfig::new().activation_checkpointing(true), false))?;
    // With 8 ranks and 8 experts, an idle expert leaves its rank with no rows.
    for (ranks, shard_size, experts, shared_disk) in
        [(2, 2, 2, false), (6, 6, 2, true), (4, 2, 2, false), (8, 8, 8, false)]
    {
        let sharding = ShardConfig::new()
            .activation_checkpointing(shared_disk)
            .parallel_plan(config.parallel_plan().unwrap());
        on_mesh(ranks, shard_size, |mesh| {
            check(&mesh.clone().with_experts(experts)?, sharding.clone(), shared_disk)
        })?;
    }
    Ok(())
}

#[test]
fn split_experts_train_as_the_unsharded_model_does_on_each_ranks_own_tokens() -> Result<()> {
    let config = config(
        json!({"num_hidden_layers": 1, "decoder_sparse_step": 1, "initializer_range": 0.3}),
    )?;
    let construct = |vb: VarBuilder| Qwen3Moe::new(&config, vb);
    on_mesh(4, 4, |mesh| {
        let sharding = ShardConfig::new().parallel_plan(config.parallel_plan().unwrap());
        let mut model = seeded(&mesh.clone().with_experts(2)?, sharding, construct)?;
        let rank = mesh.all().rank() as u32;
        let ids = Tensor::arange(5 * rank, 6 * rank + 3, &Device::Cpu)?.unsqueeze(0)?;
        let forward = |qwen: &mut Qwen3Moe| Ok((qwen.forward(&ids)?, qwen.loss_sum(&ids, &ids)?));
        Ok(check_against_unsharded(&mut model, construct, forward, 1e-4)?)
    })?;
    Ok(())
}

#[test]
fn the_balancing_loss_is_off_unless_the_config_or_the_caller_asks() -> Result<()> {
    let run = read_weights(&fixture("moe-balanced"));
    let [with, balancing] = ["loss", "balancing"].map(|name| values(&run[name])[0]);
    let unasked = || config(json!({"output_router_logits": false}));
    let configs = [
        (unasked()?, 0.),
        (unasked()?.with_load_balancing(2.)?, 2.),
        (config(json!({}))?.with_load_balancing(0.)?, 0.),
        // As transformers 4 writes it.
        (config(json!({"num_experts": 8, "num_local_experts": null, "sliding_window": 2}))?, 0.5),
    ];
    on_mesh(1, 1, |mesh| {
        for (config, factor) in &configs {
            let builder = ShardedVarBuilder::from_folder(
                fixture("moe-balanced/model"),
                mesh,
                ShardConfig::new(),
            )?;
            let model = builder.build(|vb| Qwen3Moe::new(config, vb))?;
            let loss =
                values(&model.run(|qwen| qwen.loss_sum(&run["ids"], &run["labels"]))?)[0] / COUNTED;
            assert!((loss - (with + (factor - 0.5) * balancing)).abs() < 1e-5, "{factor}: {loss}");
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_config_that_cannot_be_used_is_refused_by_name() -> Result<()> {
    for (option, value) in [
        ("num_experts", json!(4)),
        ("num_experts_per_tok", json!(9)),
        ("num_experts_per_tok", json!(0)),
        ("moe_intermediate_size", json!(1u64 << 40)),
        ("decoder_sparse_step", json!(0)),
        ("mlp_only_layers", json!("all")),
        ("router_aux_loss_coef", json!(-1)),
        ("use_sliding_window", json!("yes")),
    ] {
        assert_fails(config(json!({option: value})), &[option]);
    }
    assert_fails(config(json!({"num_local_experts": 1 << 20})), &["num_experts"]);
    let dense = config(json!({"mlp_only_layers": [1, 3]}))?;
    assert_fails(dense.with_load_balancing(1.), &["needs a model with experts"]);

    let more = config(json!({"num_local_experts": 9}))?;
    let loaded = on_mesh(1, 1, |mesh| {
        let builder = ShardedVarBuilder::from_folder(
            fixture("moe-balanced/model"),
            mesh,
            ShardConfig::new(),
        )?;
        Ok(builder.build(|vb| Qwen3Moe::new(&more, vb)).map(drop)?)
    });
    assert_fails(loaded, &["`model.layers.1.mlp.gate.weight` is [8, 12]"]);
    Ok(())
}
