//! Models and calls that must work or be refused, and must never go wrong in silence.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::{
    AutoWrap, Error, Export, Lora, Mesh, RandomState, ShardConfig, Sharded, ShardedVarBuilder,
    Unit, World, nn,
};
use candle_nn::VarBuilder;

use crate::support::*;

type Op = fn(&Tensor) -> candle_core::Result<Tensor>;

/// Attention with a fused projection, beside a residual. Its type does not say that it is a block.
struct Layer {
    norm: Box<dyn Module + Send + Sync>,
    qkv: nn::Linear,
    softmax: Op,
}

impl Module for Layer {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let qkv = self
            .norm
            .forward(x)?
            .apply(&self.qkv)?
            .reshape(((), 3, 4))?
            .transpose(0, 1)?
            .contiguous()?;
        let scores = qkv.get(0)?.matmul(&qkv.get(1)?.t()?)?;
        x + (self.softmax)(&scores)?.matmul(&qkv.get(2)?)?
    }
}

#[derive(Clone, Copy)]
enum Norm {
    Ours,
    Fused,
    OfPlainOps,
}

fn layers(norm: Norm, softmax: Op) -> impl Fn(VarBuilder) -> candle_core::Result<Chain<Layer>> {
    let layer = move |vb: VarBuilder| {
        let stock = candle_nn::rms_norm(4, 1e-5, vb.pp("norm"))?;
        let norm: Box<dyn Module + Send + Sync> = match norm {
            Norm::Ours => Box::new(nn::RmsNorm::new(stock.weight().clone(), 1e-5)),
            Norm::Fused => Box::new(stock),
            Norm::OfPlainOps => Box::new(move |x: &Tensor| stock.forward_diff(x)),
        };
        Ok(Layer { norm, qkv: nn::linear(4, 12, vb.pp("qkv"))?, softmax })
    };
    move |vb| Chain::new(2, vb.pp("layers"), layer)
}

fn two_backwards(config: ShardConfig, norm: Norm, softmax: Op) -> Result<Vec<()>> {
    on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, config.clone(), layers(norm, softmax))?;
        (0..2).try_for_each(|seed| {
            Ok(model.forward(&noise((5, 4), seed))?.sqr()?.sum_all()?.backward().map(drop)?)
        })
    })
}

#[test]
fn a_cut_softmax_behind_a_fused_projection_and_a_cut_frozen_norm_are_errors() -> Result<()> {
    let (ours, cut) = (nn::ops::softmax_last_dim, candle_nn::ops::softmax_last_dim);
    for config in [ShardConfig::new(), ShardConfig::new().activation_checkpointing(true)] {
        let lora = config.clone().lora(Lora::new(2));
        assert_fails(
            two_backwards(config.clone(), Norm::Ours, cut),
            &["rows of `layers.1.qkv.weight`"],
        );
        assert_fails(
            two_backwards(lora.clone(), Norm::Ours, cut),
            &["rows of `layers.1.qkv.lora_B.weight`"],
        );
        for frozen in [lora, config.clone().freeze("*.norm.weight")] {
            assert_fails(
                two_backwards(frozen.clone(), Norm::Fused, ours),
                &["`layers.1.norm.weight`"],
            );
            two_backwards(frozen.clone().possibly_unused("*.norm.weight"), Norm::Fused, ours)?;
            two_backwards(frozen.clone(), Norm::Ours, ours)?;
            two_backwards(frozen, Norm::OfPlainOps, ours)?;
        }
        two_backwards(config.clone().possibly_unused("*.qkv.*"), Norm::Ours, cut)?;
        // Rows of zeros are no cut while the graph reaches them.
        two_backwards(config, Norm::Ours, |scores| (scores * scores.zeros_like()?)? + 1.)?;
    }
    Ok(())
}

#[test]
fn a_numbered_unit_is_a_block_beside_a_type_that_says_so() -> Result<()> {
    struct HeadBlock;
    let config = ShardConfig::new().activation_checkpointing(true).lora(Lora::new(2));
    let builder = ShardedVarBuilder::from_seed(0, &Mesh::sharded(&World::single()?)?, config);
    let model = builder.build_auto(AutoWrap::by_size(1), |vb| {
        let lone = Chain::new(1, vb.pp("projections"), |vb| nn::linear(4, 4, vb))?;
        let head =
            |vb: VarBuilder| Unit::new(vb, |vb| nn::linear(4, 4, vb.pp("out")).map(|_| HeadBlock));
        let stages = Chain::new(1, vb.pp("stages"), |vb| {
            Ok((nn::linear(4, 4, vb.pp("down"))?, head(vb.pp("head"))?))
        })?;
        Ok((layers(Norm::Ours, nn::ops::softmax_last_dim)(vb)?, lone, stages))
    })?;
    let mut adapted = Vec::from_iter(
        model
            .var_map()
            .data()
            .lock()
            .unwrap()
            .keys()
            .filter_map(|name| name.strip_suffix(".lora_A.weight").map(String::from)),
    );
    adapted.sort();
    assert_eq!(adapted, ["layers.0.qkv", "layers.1.qkv", "stages.0.head.out"]);
    let recomputed =
        model.units().into_iter().filter(|unit| unit.checkpointed).map(|unit| unit.name);
    assert_eq!(Vec::from_iter(recomputed), ["stages.0.head", "layers.0", "layers.1"]);
    Ok(())
}

#[test]
fn only_a_network_that_is_named_ema_is_left_unsharded() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let bytes = |name: &str| {
            anyhow::Ok(
                seeded(mesh, ShardConfig::new().named(name), linears(1))?.stats().shard_bytes,
            )
        };
        assert_eq!([bytes("email")?, bytes("ema")?, bytes("ema_2")?], [40, 80, 80]);
        Ok(())
    })?;
    Ok(())
}

/// A matrix that is used through a view, as GPT-2's are.
struct ViewBlock(nn::Linear);

fn of_a_view(mesh: &Mesh, config: ShardConfig, view: Op) -> Result<Sharded<Chain<ViewBlock>>> {
    let weight = move |vb: VarBuilder| {
        view(&vb.get_with_hints((5, 7), "weight", candle_nn::init::DEFAULT_KAIMING_NORMAL)?)
    };
    seeded(mesh, config, |vb| {
        Chain::new(1, vb, |vb| Ok(ViewBlock(nn::Linear::new(weight(vb)?, None))))
    })
}

fn check_views(mesh: &Mesh) -> Result<()> {
    let views: [Op; 2] = [Tensor::t, |weight| weight.narrow(1, 1, 5)];
    let (device, targets) =
        (mesh.all().device(), Tensor::new(&[0i64, 4, 2], &candle_core::Device::Cpu)?);
    for view in views {
        let (model, x) = (
            of_a_view(mesh, ShardConfig::new(), view)?,
            Var::from_tensor(&noise((3, 5), 1).to_device(&device)?)?,
        );
        let loss = model.call(x.as_tensor().clone(), |chain, x| {
            chain.0[0].call(x, |block, x| {
                let experts = block.0.weight().unsqueeze(0)?;
                let rows = (block.0.forward(&x)? * nn::ops::grouped_linear(&x, &experts, &[3])?)?;
                rows.sum_all()? + block.0.cross_entropy_sum(&x, &targets)?
            })
        })?;
        let got = loss.backward()?;
        let [weight, own] = [model.full_tensor("0.weight")?, x.detach()].map(|tensor| {
            Var::from_tensor(&tensor.to_device(&candle_core::Device::Cpu).unwrap()).unwrap()
        });
        let y = own.matmul(&view(&weight)?.t()?.contiguous()?)?;
        let want = (y.sqr()?.sum_all()? + (candle_nn::loss::cross_entropy(&y, &targets)? * 3.)?)?
            .backward()?;
        assert_close(got.get(&x).unwrap(), want.get(&own).unwrap(), 1e-5, "the input's gradient");
        assert_close(
            &model.full_gradient(&got, "0.weight")?.unwrap(),
            want.get(&weight).unwrap(),
            1e-5,
            "the weight's",
        );
    }
    Ok(())
}

#[test]
fn layers_take_a_view_of_a_weight() -> Result<()> {
    on_mesh(2, 2, check_views).map(drop)
}

#[cfg(feature = "cuda")]
#[test]
fn layers_take_a_view_of_a_weight_on_gpus() -> Result<()> {
    on_gpus(2, 2, check_views).map(drop)
}

#[test]
fn a_transposed_matrix_takes_an_adapter_that_merges_and_another_view_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let outputs = on_mesh(2, 2, |mesh| {
        let config = || ShardConfig::new().lora(Lora::new(2).alpha(3.));
        assert_fails(
            of_a_view(mesh, config(), |weight| weight.narrow(0, 0, 4)),
            &["`0.weight`", "Lora::target"],
        );
        let model = of_a_view(mesh, config(), Tensor::t)?;
        model.vars().iter().try_for_each(|shard| shard.set(&noise(shard.shape(), 3)))?;
        Export::new(folder.path(), mesh.all())?.save(&model)?;
        Export::new(folder.path().join("adapter"), mesh.all())?.save_adapter(&model)?;
        Ok(model
            .run(|chain| chain.0[0].call(noise((3, 5), 1), |block, x| block.0.forward(&x)))?
            .detach())
    })?;
    assert_close(
        &noise((3, 5), 1).matmul(&read_weights(folder.path())["0.weight"])?,
        &outputs[0],
        1e-5,
        "merged",
    );
    assert_eq!(
        read_json(&folder.path().join("adapter/adapter_config.json"))["fan_in_fan_out"],
        true
    );
    Ok(())
}

#[test]
fn a_pattern_that_never_wins_is_refused() -> Result<()> {
    let mesh = Mesh::sharded(&World::single()?)?;
    let config = ShardConfig::new().keep_f32("0.bias").compute_dtype("0.*", DType::BF16);
    assert_fails(seeded(&mesh, config, linears(1)), &["`0.bias`", "a later one wins"]);
    let config: candle_fsdp_models::qwen3_moe::Qwen3MoeConfig =
        serde_json::from_value(read_json(&fixture("moe/model/config.json")))?;
    let plan = ShardConfig::new()
        .parallel_plan(config.parallel_plan().unwrap().shard("*.experts.*.up_proj.weight", 1));
    let built = seeded(&mesh, plan, |vb| candle_fsdp_models::qwen3_moe::Qwen3Moe::new(&config, vb));
    assert_fails(built, &["up_proj.weight`", "an earlier one wins"]);
    Ok(())
}

#[test]
fn a_second_thread_is_refused_during_a_pass_and_welcome_after_it() -> Result<()> {
    let model = seeded(&Mesh::sharded(&World::single()?)?, ShardConfig::new(), linears(1))?;
    let elsewhere = || {
        std::thread::scope(|scope| scope.spawn(|| model.forward(&noise((1, 4), 0))).join().unwrap())
    };
    model.run(|_| {
        assert_fails(elsewhere(), &["while another is in its forward or backward pass"]);
        Ok(())
    })?;
    Ok(elsewhere().map(drop)?)
}

#[test]
fn a_caught_panic_leaves_nothing_behind_on_its_thread() -> Result<()> {
    let mesh = Mesh::sharded(&World::single()?)?;
    let build = || {
        seeded(&mesh, ShardConfig::new(), |_| -> candle_core::Result<Whole<()>> {
            panic!("in a constructor")
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(build)).is_err());
    // While a thread builds a sharded model, a stack is asked for in one piece.
    let parts = [("0.w".to_owned(), noise(2, 0))].into();
    candle_fsdp::stack(
        1,
        2,
        "{}.w",
        Default::default(),
        &VarBuilder::from_tensors(parts, DType::F32, &candle_core::Device::Cpu),
    )?;

    let model = seeded(
        &mesh,
        ShardConfig::new().activation_checkpointing(true),
        layers(Norm::Ours, Tensor::tanh),
    )?;
    let has_run = std::sync::atomic::AtomicBool::new(false);
    let output = model.run(|chain| {
        chain.0[0].call_replayable(noise((5, 4), 0), move |layer, x| {
            assert!(!has_run.swap(true, std::sync::atomic::Ordering::Relaxed), "in a second run");
            layer.forward(&x)
        })
    })?;
    RandomState::new(9).install();
    assert!(catch_unwind(AssertUnwindSafe(|| output.sum_all()?.backward())).is_err());
    assert_eq!(RandomState::current(), RandomState::new(9));
    assert_fails(model.forward(&noise((5, 4), 0)), &["panicked part of the way"]);
    Ok(())
}

#[test]
fn an_error_keeps_its_variant_through_a_unit_and_on_other_ranks() -> Result<()> {
    let (folder, alone) = (tempfile::tempdir()?, World::single()?);
    let _busy = Checkpoints::open(folder.path(), &alone)?;
    on_mesh(2, 2, |mesh| {
        assert!(matches!(Checkpoints::open(folder.path(), mesh.all()), Err(Error::Checkpoint(_))));
        let failed = Checkpoints::open("/dev/null/run", mesh.all());
        assert!(
            matches!(failed, Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotADirectory)
        );
        let built = ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new().freeze("absent"))
            .build(linears(1));
        assert!(matches!(built, Err(Error::Invalid(_))));
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        // Rank 1 leaves here.
        if mesh.all().rank() == 0 {
            let error = Error::from(model.forward(&noise((1, 4), 0)).unwrap_err());
            assert!(matches!(error, Error::PeerGone { peer: 1, .. }), "{error:?}");
        }
        Ok(())
    })?;
    let model = seeded(&Mesh::sharded(&alone)?, ShardConfig::new(), linears(1))?;
    let failed =
        model.run(|_| -> candle_core::Result<()> { Err(Error::Checkpoint("full".into()).into()) });
    assert!(
        matches!(failed.map_err(Error::from), Err(Error::Checkpoint(text)) if text == "in unit `root`: full")
    );
    Ok(())
}
