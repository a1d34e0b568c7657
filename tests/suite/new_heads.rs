//! A pretrained encoder that gets another head, and whose layers are not called blocks.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{
    AutoWrap, Export, Lora, Mesh, ModelFiles, ShardConfig, Sharded, ShardedVarBuilder, Source,
    Unit, nn,
};
use candle_nn::{Optimizer, SGD, VarBuilder};
use serde_json::json;

use crate::support::*;

struct EncoderLayer(nn::Linear);

impl Module for EncoderLayer {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.apply(&self.0)?.tanh()
    }
}

struct Classifier {
    layers: Vec<Unit<EncoderLayer>>,
    head: nn::Linear,
}

impl Classifier {
    fn new(layers: &[&str], classes: usize, vb: VarBuilder) -> candle_core::Result<Self> {
        let layer = |vb: VarBuilder| nn::linear_no_bias(4, 4, vb.pp("dense")).map(EncoderLayer);
        let layers = layers.iter().map(|name| Unit::new(vb.pp(name), layer));
        Ok(Self {
            layers: layers.collect::<Result<_, _>>()?,
            head: nn::linear(4, classes, vb.pp("classifier"))?,
        })
    }
}

impl Module for Classifier {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.layers.iter().try_fold(x.clone(), |x, layer| x.apply(layer))?.apply(&self.head)
    }
}

/// A model of two classes, whose head has no bias.
fn pretrained(folder: &Path) -> Result<()> {
    let shapes =
        [("h0.dense.weight", (4, 4)), ("h1.dense.weight", (4, 4)), ("classifier.weight", (2, 4))];
    let tensors =
        shapes.into_iter().zip(1..).map(|((name, shape), seed)| (name, noise(shape, seed)));
    std::fs::create_dir(folder)?;
    candle_core::safetensors::save(&HashMap::from_iter(tensors), folder.join("model.safetensors"))?;
    Ok(std::fs::write(folder.join("config.json"), r#"{"architectures": ["Encoder"], "width": 4}"#)?)
}

fn of_three_classes(builder: ShardedVarBuilder) -> candle_fsdp::Result<Sharded<Classifier>> {
    builder.build_auto(AutoWrap::by_size(1), |vb| Classifier::new(&["h0", "h1"], 3, vb))
}

#[test]
fn a_head_of_another_size_starts_afresh_and_is_saved_with_the_adapter_and_the_config() -> Result<()>
{
    let (folder, x) = (tempfile::tempdir()?, noise((5, 4), 9));
    let at = |name: &str| folder.path().join(name);
    pretrained(&at("base"))?;
    on_mesh(3, 3, |mesh| {
        let files =
            ModelFiles::open(Source::new(at("base")), mesh.all())?.edit_config(|config| {
                config["architectures"] = json!(["EncoderForSequenceClassification"]);
            })?;
        let builder = |config| ShardedVarBuilder::from_files(&files, mesh, config);
        let new_head = |config| builder(config).ignore_mismatched_sizes("classifier.*");
        assert_fails(of_three_classes(builder(ShardConfig::new())), &["[2, 4]", "[3, 4]"]);
        let idle = new_head(ShardConfig::new()).ignore_mismatched_sizes("head.*");
        assert_fails(of_three_classes(idle), &["`head.*`", "matches nothing"]);

        // A new head that stays frozen is in no file either, so it is saved too.
        for lora in [Lora::new(2), Lora::new(2).modules_to_save("classifier")] {
            let model = of_three_classes(new_head(ShardConfig::new().lora(lora)))?;
            let report = model.load_report();
            assert_eq!(
                json!([&report.mismatched, &report.missing, &report.unexpected]),
                json!([["classifier.weight"], ["classifier.bias"], []])
            );
            assert_eq!(values(&model.full_tensor("h1.dense.weight")?), values(&noise((4, 4), 2)));
            SGD::new(model.vars(), 0.5)?.backward_step(&model.forward(&x)?.sqr()?.mean_all()?)?;
            let want = model.forward(&x)?;
            Export::like(&files, at("adapter"))?.save_adapter(&model)?;
            Export::like(&files, at("merged"))?.save(&model)?;

            let adapters = Adapters::open(Source::new(at("adapter")), &files)?;
            let again =
                of_three_classes(new_head(ShardConfig::new().lora(adapters.lora())).seed(1))?;
            adapters.load(&again)?;
            assert_eq!(values(&again.forward(&x)?), values(&want));
            let merged = ShardedVarBuilder::from_folder(at("merged"), mesh, ShardConfig::new())?;
            assert_close(&of_three_classes(merged)?.forward(&x)?, &want, 1e-6, "the logits");
        }
        Ok(())
    })?;
    let config = read_json(&at("adapter/adapter_config.json"));
    assert_eq!(
        json!([&config["task_type"], &config["modules_to_save"]]),
        json!(["SEQ_CLS", ["classifier"]])
    );
    let want = json!({"architectures": ["EncoderForSequenceClassification"], "width": 4});
    assert_eq!(read_json(&at("merged/config.json")), want);
    assert_eq!(read_json(&at("base/config.json"))["architectures"][0], "Encoder");
    Ok(())
}

#[test]
fn blocks_are_numbered_or_repeated_or_declared() -> Result<()> {
    let blocks = |mesh: &Mesh, layers: &[&str], config: ShardConfig| {
        let config = config.activation_checkpointing(true).lora(Lora::new(1));
        let model = ShardedVarBuilder::from_seed(0, mesh, config)
            .build_auto(AutoWrap::default(), |vb| Classifier::new(layers, 2, vb))?;
        let units = model.units().into_iter().filter(|unit| unit.checkpointed);
        let names = Vec::from_iter(units.map(|unit| unit.name));
        assert_eq!(model.vars().len(), 2 * names.len());
        anyhow::Ok(names)
    };
    on_mesh(1, 1, |mesh| {
        let usual = ShardConfig::new;
        assert_eq!(blocks(mesh, &["layer.0", "layer.1", "last"], usual())?, ["layer.0", "layer.1"]);
        assert_eq!(blocks(mesh, &["first", "second"], usual())?, ["first", "second"]);
        assert_fails(blocks(mesh, &["only"], usual()), &["no block"]);
        assert_eq!(blocks(mesh, &["only"], usual().blocks("EncoderLayer"))?, ["only"]);
        assert_eq!(blocks(mesh, &["layer.0", "last"], usual().blocks("last"))?, ["last"]);
        assert_fails(
            blocks(mesh, &["a"], usual().blocks("a").blocks("b")),
            &["`b` of ShardConfig::blocks"],
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_adapters_dropout_is_that_of_the_plain_sum_and_is_replayed() -> Result<()> {
    let x = candle_core::Var::from_tensor(&noise((6, 4), 1))?;
    for recomputed in [false, true] {
        on_mesh(1, 1, |mesh| {
            let lora = Lora::new(2).alpha(4.).dropout(0.25);
            let config = ShardConfig::new().lora(lora).activation_checkpointing(recomputed);
            let model = ShardedVarBuilder::from_seed(0, mesh, config)
                .build_auto(AutoWrap::default(), |vb| Classifier::new(&["h.0"], 3, vb))?;
            let up = model.var_map().data().lock().unwrap()["h.0.dense.lora_B.weight"].clone();
            up.set(&noise(8, 2))?;
            let names = [
                "h.0.dense.lora_A.weight",
                "h.0.dense.lora_B.weight",
                "h.0.dense.weight",
                "classifier.weight",
                "classifier.bias",
            ];
            let [a, b, weight, head, bias] = names.map(|name| {
                candle_core::Var::from_tensor(&model.full_tensor(name).unwrap()).unwrap()
            });
            let random = candle_fsdp::RandomState::current();
            let mask = nn::ops::dropout(&Tensor::ones((6, 4), x.dtype(), &Device::Cpu)?, 0.25)?;
            assert!(values(&mask).contains(&0.));
            let update = ((x.as_tensor() * mask)?.matmul(&a.t()?)?.matmul(&b.t()?)? * 2.)?;
            let hidden = (x.matmul(&weight.t()?)? + update)?.tanh()?;
            let want = hidden.matmul(&head.t()?)?.broadcast_add(&bias)?;
            random.install();
            let got = model.forward(&x)?;
            assert_close(&got, &want, 1e-6, "the outputs");
            let [got, want] =
                [got, want].map(|y| y.sqr().unwrap().sum_all().unwrap().backward().unwrap());
            assert_close(got.get(&x).unwrap(), want.get(&x).unwrap(), 1e-5, "the input's gradient");
            for (name, matrix) in names.iter().zip([a, b]) {
                assert_close(
                    &model.full_gradient(&got, name)?.unwrap(),
                    want.get(&matrix).unwrap(),
                    1e-5,
                    name,
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}
