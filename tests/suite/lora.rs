//! Adapters, against the same sums on candle's own ops.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::{
    AutoWrap, Lora, Mesh, MixedPrecision, ShardConfig, Sharded, ShardedVarBuilder, Unit, nn,
};
use candle_nn::{Optimizer, SGD, VarBuilder};

use crate::support::*;

struct Block(nn::Linear);

struct Model {
    block: Unit<Block>,
    stock: candle_nn::Linear,
    head: nn::Linear,
}

const SHAPES: [(&str, &[usize]); 4] = [
    ("block.weight", &[7, 5]),
    ("block.bias", &[7]),
    ("stock.weight", &[5, 5]),
    ("head.weight", &[9, 7]),
];

/// From bf16 weights.
fn build(mesh: &Mesh, config: ShardConfig, rule: AutoWrap) -> Result<Sharded<Model>> {
    let stored = SHAPES.iter().zip(1..).map(|((name, dims), seed)| {
        Ok((name.to_string(), noise(*dims, seed).to_dtype(DType::BF16)?))
    });
    let (folder, stored) = (tempfile::tempdir()?, stored.collect::<Result<HashMap<_, _>>>()?);
    candle_core::safetensors::save(&stored, folder.path().join("model.safetensors"))?;
    let construct = |vb: VarBuilder| {
        Ok(Model {
            block: Unit::new(vb.pp("block"), |vb| nn::linear(5, 7, vb).map(Block))?,
            stock: candle_nn::linear_no_bias(5, 5, vb.pp("stock"))?,
            head: nn::linear_no_bias(7, 9, vb.pp("head"))?,
        })
    };
    Ok(ShardedVarBuilder::from_folder(folder.path(), mesh, config)?.build_auto(rule, construct)?)
}

fn targets() -> Tensor {
    Tensor::new(&[8i64, nn::loss::IGNORED, 0], &Device::Cpu).unwrap()
}

fn loss(model: &Sharded<Model>, x: &Tensor) -> Result<Tensor> {
    Ok(model.run(|model| {
        let hidden = x.to_dtype(model.stock.weight().dtype())?.apply(&model.stock)?;
        let hidden = model.block.call_replayable(hidden, |block, x| block.0.forward(&x))?;
        model.head.cross_entropy_sum(&hidden.tanh()?, &targets())
    })?)
}

fn plain_loss(weights: &HashMap<String, Var>, x: &Tensor) -> Result<Tensor> {
    let adapted = |layer: &str| {
        let part = |name: &str| weights[&format!("{layer}.{name}")].as_tensor();
        (part("weight") + (part("lora_B.weight").matmul(part("lora_A.weight"))? * (6. / 2.))?)?.t()
    };
    let hidden = x
        .matmul(&weights["stock.weight"].t()?)?
        .matmul(&adapted("block")?)?
        .broadcast_add(&weights["block.bias"])?;
    let logs = candle_nn::ops::log_softmax(&hidden.tanh()?.matmul(&adapted("head")?)?, 1)?;
    Ok((logs.get(0)?.get(8)? + logs.get(2)?.get(0)?)?.neg()?)
}

#[test]
fn adapters_train_as_the_plain_sum_does_in_any_wrapping_and_precision() -> Result<()> {
    let lora = Lora::new(2).alpha(6.).target("block").target("h*").also_train("stock.*");
    let config = ShardConfig::new().lora(lora);
    for (ranks, config, rule, limit) in [
        (1, config.clone(), AutoWrap::default(), 1e-5),
        (3, config.clone().activation_checkpointing(true), AutoWrap::by_size(1), 1e-5),
        (2, config.mixed_precision(MixedPrecision::bf16()), AutoWrap::by_size(50), 5e-2),
    ] {
        on_mesh(ranks, ranks, |mesh| {
            let (model, x) = (build(mesh, config.clone(), rule.clone())?, noise((3, 5), 0));
            let trained: Vec<String> =
                model.var_map().data().lock().unwrap().keys().cloned().collect();
            assert_eq!(trained.len(), 5);
            // `B` starts at zero, so `A` has a gradient only from the second step on.
            SGD::new(model.vars(), 0.05)?.backward_step(&loss(&model, &x)?)?;
            let weights = model.with_full_weights(|weights| {
                weights
                    .iter()
                    .map(|(name, weight)| Ok((name.clone(), Var::from_tensor(weight)?)))
                    .collect()
            })?;
            let (got, want) = (loss(&model, &x)?, plain_loss(&weights, &x)?);
            assert_close(&got, &want, limit, "the loss");
            let (got, want) = (got.backward()?, want.backward()?);
            for name in weights.keys().collect::<std::collections::BTreeSet<_>>() {
                match model.full_gradient(&got, name)? {
                    Some(got) => assert_close(&got, want.get(&weights[name]).unwrap(), limit, name),
                    None => assert!(!trained.contains(name)),
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_base_stays_in_its_stored_dtype_and_has_no_gradient_while_adapters_are_f32() -> Result<()> {
    let first = on_mesh(1, 1, |mesh| {
        let config = ShardConfig::new().mixed_precision(MixedPrecision::bf16());
        let [plain, model] = [config.clone(), config.lora(Lora::new(2))]
            .map(|config| build(mesh, config, AutoWrap::default()).unwrap());
        let (base, adapters) = (35 + 7 + 25 + 63, 2 * (5 + 7));
        assert!(
            model.vars().len() == 2 && model.vars().iter().all(|shard| shard.dtype() == DType::F32)
        );
        let adapted = loss(&model, &noise((3, 5), 0))?;
        assert_eq!(values(&adapted), values(&loss(&plain, &noise((3, 5), 0))?));
        model.accumulate(&adapted)?;
        assert_eq!(
            (model.stats().shard_bytes, model.stats().gradient_bytes),
            (2 * base + 4 * adapters, 4 * adapters)
        );
        Ok(values(&model.full_tensor("block.lora_A.weight")?))
    })?;
    let others = on_mesh(4, 2, |mesh| {
        Ok(values(
            &build(mesh, ShardConfig::new().lora(Lora::new(2)), AutoWrap::default())?
                .full_tensor("block.lora_A.weight")?,
        ))
    })?;
    assert!(others.iter().all(|other| *other == first[0]), "a new adapter depends on the mesh");
    assert!(first[0].iter().all(|value| *value != 0. && value.abs() <= 5f64.powf(-0.5)));
    Ok(())
}

#[test]
fn an_adapter_that_cannot_be_made_is_an_error() {
    for (lora, says) in [
        (Lora::new(2).target("stock"), ["`stock`", "candle_fsdp::nn::Linear"]),
        (Lora::new(2).target("block.weight"), ["`block.weight`", "matches nothing"]),
        (Lora::new(2).also_train("norm*"), ["`norm*`", "also_train"]),
        (Lora::new(0), ["rank", "not 0"]),
        (Lora::new(2).alpha(f64::NAN), ["alpha", "NaN"]),
    ] {
        assert_fails(
            on_mesh(1, 1, |mesh| {
                build(mesh, ShardConfig::new().lora(lora.clone()), AutoWrap::default()).map(drop)
            }),
            &says,
        );
    }
    assert_fails(
        on_mesh(1, 1, |mesh| {
            seeded(mesh, ShardConfig::new().lora(Lora::new(2)), linears(1)).map(drop)
        }),
        &["Lora::target"],
    );
    let tied = |vb: VarBuilder| {
        Ok(Whole((
            nn::linear_no_bias(3, 5, vb.pp("table"))?,
            candle_nn::embedding(5, 3, vb.pp("table"))?,
        )))
    };
    assert_fails(
        on_mesh(1, 1, |mesh| {
            seeded(mesh, ShardConfig::new().lora(Lora::new(2).target("*")), tied).map(drop)
        }),
        &["`table.weight` cannot take"],
    );
}
