//! Wan with `enable_mcp`.

use anyhow::Result;
use candle_core::Tensor;
use candle_fsdp::{Initial, Mesh, ShardConfig, ShardedVarBuilder, check_against_unsharded};
use candle_fsdp_models::wan::{Wan, WanConfig};
use serde_json::{Value, json};

use crate::support::*;

fn config(changes: Value) -> serde_json::Result<WanConfig> {
    let mut config = read_json(&fixture("wan/model/config.json"));
    let branches = json!({"enable_mcp": true, "num_mcp_modules": 2, "mcp_blocks_per_group": 1, "mcp_hidden_collect_layers": [0, 1]});
    for settings in [branches, changes] {
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    }
    serde_json::from_value(config)
}

/// The first of `latents` and `timesteps` is the backbone's, and so is the first of the result.
fn predict(
    wan: &Wan,
    latents: &Tensor,
    timesteps: &Tensor,
    text: &Tensor,
) -> candle_core::Result<Tensor> {
    let later = (1..latents.dim(0)?).map(|at| Ok((latents.get(at)?, timesteps.get(at)?)));
    let later = later.collect::<candle_core::Result<Vec<_>>>()?;
    let (first, rest) =
        wan.forward_with_branches(&latents.get(0)?, &timesteps.get(0)?, text, &later)?;
    Tensor::stack(&[vec![first], rest].concat(), 0)
}

#[test]
fn branches_added_to_a_pretrained_backbone_predict_what_diffusers_blocks_do() -> Result<()> {
    let (run, config) = (read_weights(&fixture("wan-branches")), config(json!({}))?);
    on_mesh(3, 3, |mesh| {
        let added = run.clone();
        let init = move |name: &str, _: &_| match name.splitn(4, '.').collect::<Vec<_>>()[..] {
            ["mcp_blocks", group, _, rest] => {
                Some(Initial::CopyOf(format!("blocks.{group}.{rest}")))
            }
            _ => added.get(name).cloned().map(|weight| Initial::computed(|_| Ok(weight))),
        };
        let builder =
            ShardedVarBuilder::from_folder(fixture("wan/model"), mesh, ShardConfig::new())?;
        let model = builder.init(init).build(|vb| Wan::new(&config, vb))?;
        let got =
            model.run(|wan| predict(wan, &run["latents"], &run["timesteps"], &run["text"]))?;
        assert_close(&got, &run["predictions"], 1e-5, "the predictions");
        let too_few = predict(
            model.module(),
            &run["latents"].narrow(0, 0, 2)?,
            &run["timesteps"],
            &run["text"],
        );
        assert_fails(too_few, &["2 branches"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn branches_are_sharded_and_checkpointed_and_train_as_they_do_unsharded() -> Result<()> {
    let config = config(
        json!({"num_layers": 1, "num_attention_heads": 1, "mcp_hidden_collect_layers": [0]}),
    )?;
    let inputs = |mesh: &Mesh| {
        let seed = 3 * mesh.all().rank() as u64;
        (noise((3, 1, 3, 1, 2, 4), seed), noise((3, 1), seed + 1), noise((1, 2, 10), seed + 2))
    };
    let reductions = |checkpointing| {
        on_mesh(2, 2, |mesh| {
            let sharding =
                ShardConfig::new().activation_checkpointing(checkpointing).prefetch(false);
            let mut model = seeded(mesh, sharding, |vb| Wan::new(&config, vb))?;
            let (latents, timesteps, text) = inputs(mesh);
            let forward = |wan: &mut Wan| predict(wan, &latents, &timesteps, &text);
            check_against_unsharded(&mut model, |vb| Wan::new(&config, vb), forward, 1e-4)?;
            Ok(model.stats().reductions)
        })
    };
    // Three blocks of four units, two projections, the fusing MLP, the root, the text's embedder, and the
    // timestep's projection for each of three chunks.
    assert_eq!([reductions(false)?[0], reductions(true)?[0]], [20, 20]);
    Ok(())
}

#[test]
fn branches_that_cannot_be_built_are_refused_by_name() {
    for (option, value) in [
        ("mcp_hidden_collect_layers", json!([0, 2])),
        ("mcp_hidden_collect_layers", json!([1, 1])),
        ("mcp_hidden_collect_layers", json!([])),
        ("num_mcp_modules", json!(0)),
        ("mcp_blocks_per_group", json!(1 << 20)),
    ] {
        assert_fails(config(json!({option: value})), &[option]);
    }
    assert_eq!(config(json!({"enable_mcp": false})).unwrap().branches(), 0);
}
