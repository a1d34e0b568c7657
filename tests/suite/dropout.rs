use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::nn::{self, Dropout, Linear, ops};
use candle_fsdp::{FullyShard, Mesh, RandomState, ShardConfig, Sharder, Unit};
use candle_nn::VarBuilder;

use crate::support::*;

fn mask() -> Result<Vec<f64>> {
    Ok(values(&ops::dropout(&Tensor::ones(64, DType::F32, &Device::Cpu)?, 0.5)?))
}

#[test]
fn it_drops_its_share_scales_the_rest_and_sends_the_gradient_the_same_way() -> Result<()> {
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        let x = Var::ones((300, 500), dtype, &Device::Cpu)?;
        let y = Dropout::new(0.75).forward(&x, true)?;
        let kept = values(&y);
        assert!(kept.iter().all(|value| [0., 4.].contains(value)));
        // Five standard deviations.
        assert!((kept.iter().sum::<f64>() / 150_000. - 1.).abs() < 0.023);
        assert_ne!(kept[..64], kept[1 << 16..][..64], "the pieces of a long mask repeat");
        assert_eq!(values(y.sum_all()?.backward()?.get(&x).unwrap()), kept);
        assert_eq!(values(&Dropout::new(0.75).forward(&x, false)?), values(&x));
    }
    for drop_p in [1., -0.1, f32::NAN] {
        assert_fails(ops::dropout(&noise(2, 0), drop_p), &["less than 1"]);
    }
    Ok(())
}

#[test]
fn masks_differ_by_call_step_seed_and_rank_and_repeat_from_a_saved_state() -> Result<()> {
    let masks = on_mesh(4, 2, |mesh| {
        seeded(mesh, ShardConfig::new(), linears(1))?;
        let mut masks = Vec::new();
        for state in [RandomState::new(1), RandomState::new(1).at_step(1), RandomState::new(2)] {
            state.install();
            masks.push(mask()?);
            let saved = serde_json::to_string(&RandomState::current())?;
            masks.push(mask()?);
            serde_json::from_str::<RandomState>(&saved)?.install();
            assert_eq!(Some(&mask()?), masks.last());
        }
        Ok(masks)
    })?
    .concat();
    assert!((0..24).all(|at| !masks[..at].contains(&masks[at])));
    Ok(())
}

struct InnerBlock(Linear);

impl Module for InnerBlock {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        ops::dropout(&x.apply(&self.0)?, 0.3)
    }
}

struct OuterBlock(Unit<InnerBlock>);

impl Module for OuterBlock {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let inner = ops::dropout(x, 0.3)?.apply(&self.0)?.apply(&self.0)?;
        x + ops::dropout(&inner, 0.3)?
    }
}

struct Nested(Chain<OuterBlock>);

impl FullyShard for Nested {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        self.0.0.iter().try_for_each(|outer| sharder.shard(&outer.module().0))?;
        self.0.fully_shard(sharder)
    }
}

#[test]
fn checkpointed_units_nested_and_called_twice_get_their_masks_again() -> Result<()> {
    let train = |mesh: &Mesh, checkpointing| -> Result<_> {
        let inner = |vb: VarBuilder| nn::linear(6, 6, vb).map(InnerBlock);
        let outer = |vb: VarBuilder| Unit::new(vb.pp("inner"), inner).map(OuterBlock);
        let config = ShardConfig::new().activation_checkpointing(checkpointing);
        let model = seeded(mesh, config, |vb| Chain::new(2, vb, outer).map(Nested))?;
        RandomState::new(5).install();
        let step = || -> Result<_> {
            let loss = || model.run(|model| model.0.forward(&noise((4, 6), 0)))?.sqr()?.sum_all();
            let gradients = (loss()? + loss()?)?.backward()?;
            Ok(model
                .vars()
                .iter()
                .map(|var| values(gradients.get(var).unwrap()))
                .collect::<Vec<_>>())
        };
        Ok((step()?, step()?, RandomState::current()))
    };
    on_mesh(2, 2, |mesh| {
        let (plain, recomputed) = (train(mesh, false)?, train(mesh, true)?);
        assert_ne!(plain.0, plain.1);
        assert_eq!(recomputed, plain);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_empty_view_leaves_its_tensor_whole() -> Result<()> {
    let rows = noise((3, 2), 0);
    assert_eq!(candle_fsdp::nn::ops::dropout(&rows.narrow(0, 0, 0)?, 0.5)?.dims(), [0, 2]);
    assert_eq!(values(&rows), values(&noise((3, 2), 0)));
    Ok(())
}
