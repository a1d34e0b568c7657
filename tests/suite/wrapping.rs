//! Units that are chosen by a rule, to be sharded or checkpointed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_fsdp::{
    AutoWrap, Mesh, ModuleInfo, ShardConfig, Sharded, ShardedVarBuilder, Unit,
    check_against_unsharded, nn,
};
use candle_nn::VarBuilder;

use crate::support::*;

/// 4 parameters of its own, and layers of 36 and 32.
struct MlpBlock {
    gain: Tensor,
    up: nn::Linear,
    down: nn::Linear,
    runs: Arc<AtomicUsize>,
}

impl Module for MlpBlock {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.runs.fetch_add(1, Ordering::Relaxed);
        x + x.apply(&self.up)?.tanh()?.apply(&self.down)?.broadcast_mul(&self.gain)?
    }
}

/// It has no `FullyShard`. Its head is a clone of its table of 44, which no `VarBuilder` sees.
struct Model {
    table: nn::Embedding,
    blocks: Vec<Unit<MlpBlock>>,
    head: nn::Linear,
}

impl Model {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        let block = |vb: VarBuilder| {
            Ok(MlpBlock {
                gain: vb.get_with_hints(4, "gain", candle_nn::init::ONE)?,
                up: nn::linear_no_bias(4, 8, vb.pp("up"))?,
                down: nn::linear(8, 4, vb.pp("down"))?,
                runs: Arc::default(),
            })
        };
        let table = nn::embedding(11, 4, vb.pp("table"))?;
        Ok(Self {
            blocks: (0..3)
                .map(|at| Unit::new(vb.pp("blocks").pp(at), block))
                .collect::<Result<_, _>>()?,
            head: nn::Linear::new(table.embeddings().clone(), None),
            table,
        })
    }

    fn loss(&self, rank: usize) -> candle_core::Result<Tensor> {
        let ids = Tensor::new(&[rank as u32, 7, 3], &Device::Cpu)?;
        let hidden =
            self.blocks.iter().try_fold(ids.apply(&self.table)?, |x, block| x.apply(block))?;
        hidden.apply(&self.head)?.sin()?.sum_all()
    }
}

fn wrapped(mesh: &Mesh, rule: AutoWrap, config: ShardConfig) -> Result<Sharded<Model>> {
    Ok(ShardedVarBuilder::from_seed(0, mesh, config.prefetch(false))
        .build_auto(rule, Model::new)?)
}

#[test]
fn a_rule_picks_among_units_and_layers_children_first() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let rank = mesh.all().rank();
        // The gathers of a forward pass, and the most parameters that are whole at once.
        for (rule, gathers, peak) in [
            (AutoWrap::default(), 1, 44 + 3 * 72),
            (AutoWrap::by_size(45), 1 + 3, 44 + 72),
            (AutoWrap::by_own_size(45), 1, 44 + 3 * 72),
            (AutoWrap::by_size(36), 2 + 3 * 2, 72),
            (AutoWrap::by_own_size(36), 1 + 2 + 3, 3 * 36 + 44),
            (
                AutoWrap::when(|module| {
                    module.type_name == "MlpBlock" && module.name != "blocks.1"
                }),
                1 + 2,
                44 + 2 * 72,
            ),
            (AutoWrap::when(|module| module.type_name == "Embedding"), 1, 44 + 3 * 72),
        ] {
            let mut model = wrapped(mesh, rule.clone(), ShardConfig::new())?;
            model.run(|model| model.loss(rank))?;
            assert_eq!(
                (model.stats().gathers, model.stats().peak_gathered_bytes),
                (gathers, 4 * peak),
                "{rule:?}"
            );
            if gathers == 8 {
                check_against_unsharded(&mut model, Model::new, |model| model.loss(rank), 1e-5)?;
            }
        }
        Ok(())
    })?;
    let idle = on_mesh(1, 1, |mesh| {
        wrapped(mesh, AutoWrap::when(|_| false), ShardConfig::new()).map(drop)
    });
    assert_fails(idle, &["AutoWrap::when", "none"]);
    Ok(())
}

#[test]
fn a_unit_that_is_only_a_layer_stands_for_it() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let builder = ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new());
        let model = builder.build_auto(AutoWrap::by_size(1), |vb| {
            Unit::new(vb.pp("head"), |vb| nn::linear(3, 2, vb))
        })?;
        let sum = model.module().call((), |head, ()| head.weight().sum_all())?;
        assert_eq!(values(&sum), values(&model.full_tensor("head.weight")?.sum_all()?));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn checkpointing_takes_the_blocks_every_kth_or_what_a_test_passes_sharded_or_not() -> Result<()> {
    let last = |module: &ModuleInfo| module.name == "blocks.2";
    on_mesh(2, 2, |mesh| {
        let mut gradients = Vec::new();
        for rule in [AutoWrap::default(), AutoWrap::by_size(45), AutoWrap::by_own_size(30)] {
            for (config, runs) in [
                (ShardConfig::new(), [1, 1, 1]),
                (ShardConfig::new().activation_checkpointing(true), [2, 2, 2]),
                (ShardConfig::new().activation_checkpointing_every(2), [2, 1, 2]),
                (ShardConfig::new().activation_checkpointing_when(last), [1, 1, 2]),
            ] {
                let model = wrapped(mesh, rule.clone(), config)?;
                let store = model.run(|model| model.loss(mesh.all().rank()))?.backward()?;
                let ran =
                    |at: usize| model.module().blocks[at].module().runs.load(Ordering::Relaxed);
                assert_eq!([0, 1, 2].map(ran), runs);
                gradients.push(Tensor::cat(
                    &model.vars().iter().map(|shard| store.get(shard).unwrap()).collect::<Vec<_>>(),
                    0,
                )?);
            }
        }
        gradients
            .iter()
            .for_each(|gradient| assert_close(gradient, &gradients[0], 1e-6, "the gradient"));
        Ok(())
    })?;
    for (config, says) in [
        (ShardConfig::new().activation_checkpointing_every(0), "every 0th"),
        (ShardConfig::new().activation_checkpointing_when(|_| false), "no unit passes its test"),
    ] {
        assert_fails(
            on_mesh(1, 1, |mesh| wrapped(mesh, AutoWrap::default(), config.clone()).map(drop)),
            &[says],
        );
    }
    Ok(())
}
