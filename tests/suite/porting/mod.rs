//! The code of docs/porting.md.

mod after;
mod before;

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use candle_core::safetensors::save;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use candle_fsdp::train::Booster;
use candle_fsdp::{
    Mesh, ShardConfig, Sharded, ShardedVarBuilder, check_against_recorded, check_against_unsharded,
    nn,
};
use candle_nn::{VarBuilder, VarMap};

use self::after::Decoder;
use crate::support::*;

const GUIDE: &str = include_str!("../../../docs/porting.md");

fn block_of(language: &str) -> impl Iterator<Item = &'static str> {
    GUIDE
        .split(&format!("```{language}\n"))
        .nth(1)
        .unwrap()
        .lines()
        .take_while(|line| *line != "```")
}

fn batch(mesh: &Mesh) -> Result<(Tensor, Tensor)> {
    let ids = Tensor::new(&[[3, 1, 4, mesh.all().rank() as u32], [9, 2, 6, 5]], &Device::Cpu)?;
    Ok((ids, Tensor::tril2(4, DType::F32, &Device::Cpu)?.log()?))
}

#[test]
fn the_guide_shows_the_code_that_is_tested() {
    for (other_side, file) in [('+', include_str!("before.rs")), ('-', include_str!("after.rs"))] {
        let side = block_of("diff").filter(|line| !line.starts_with(other_side));
        assert!(
            side.map(|line| line.get(1..).unwrap_or("")).eq(file.lines()),
            "without {other_side}"
        );
    }
    assert!(block_of("rust").all(|line| include_str!("mod.rs").contains(line)));
}

#[test]
fn the_ported_model_computes_what_the_original_does_cache_and_all() -> Result<()> {
    let map = VarMap::new();
    let vb = || VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
    before::Decoder::new(vb())?;
    on_mesh(3, 3, |mesh| {
        let mut original = before::Decoder::new(vb())?;
        let mut model =
            ShardedVarBuilder::from_var_map(&map, mesh, ShardConfig::new()).build(Decoder::new)?;
        let next = (Tensor::new(&[[7u32], [8]], &Device::Cpu)?, Tensor::new(0f32, &Device::Cpu)?);
        for (ids, mask) in [batch(mesh)?, next] {
            let got = model.call_mut((), |decoder, ()| decoder.forward(&ids, &mask))?;
            assert_close(&got, &original.forward(&ids, &mask)?, 1e-5, "the logits");
        }
        Ok(())
    })?;
    Ok(())
}

fn check(mesh: &Mesh) -> Result<()> {
    let (ids, mask) = batch(mesh)?;
    let builder = ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new());
    let mut model = builder.build(Decoder::new)?;
    let forward = |decoder: &mut Decoder| decoder.forward(&ids, &mask);
    let agreement = check_against_unsharded(&mut model, Decoder::new, forward, 1e-4)?;
    assert!(agreement.worst_weight.is_some() && model.stats().reductions == 3);
    Ok(())
}

#[test]
fn the_ported_model_passes_the_check() -> Result<()> {
    on_mesh(4, 2, check).map(drop)
}

#[test]
fn a_recorded_result_passes_only_the_model_that_gives_it() -> Result<()> {
    let (map, folder) = (VarMap::new(), tempfile::tempdir()?);
    let mut original =
        before::Decoder::new(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    let (ids, mask) = on_mesh(1, 1, batch)?.remove(0);
    let (file, expected) =
        (folder.path().join("recorded.safetensors"), original.forward(&ids, &mask)?);
    save(&HashMap::from([("ids", ids), ("mask", mask), ("expected", expected)]), &file)?;
    on_mesh(2, 2, |mesh| {
        let builder = || ShardedVarBuilder::from_var_map(&map, mesh, ShardConfig::new());
        let mut model = builder().build(Decoder::new)?;
        check_against_recorded(
            &mut model,
            &file,
            |decoder, x| decoder.clone().forward(&x["ids"], &x["mask"]),
            1e-4,
        )?;
        let unmasked = |decoder: &mut Decoder, x: &HashMap<String, Tensor>| {
            decoder.forward(&x["ids"], &x["mask"].zeros_like()?)
        };
        assert_fails(
            check_against_recorded(&mut model, &file, unmasked, 1e-4),
            &["recorded.safetensors", "differs"],
        );
        Ok(())
    })
    .map(drop)
}

/// Rows of ids, each its own target.
struct Rows;

impl Dataset for Rows {
    type MicroBatch = Tensor;

    fn samples(&self) -> usize {
        4
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Tensor> {
        let rows = draws.iter().map(|draw| [1, 5, 2, 7].map(|id| id + draw.sample as u32).to_vec());
        Tensor::new(Vec::from_iter(rows), &Device::Cpu)
    }
}

#[test]
fn a_model_that_changes_itself_trains_as_a_clone_or_in_a_cell() -> Result<()> {
    fn losses<M: 'static>(
        model: Sharded<M>,
        forward: fn(&M, &Tensor, &Tensor) -> candle_core::Result<Tensor>,
    ) -> Result<Vec<f64>> {
        let (mask, ranks) = (batch(model.mesh())?.1, model.mesh().all().clone());
        let loader = DataLoader::new(Rows, Sampler::new(4, 4, LastBatch::Uneven)?, &ranks)?;
        let booster = Booster::new(nn::ParamsAdamW { lr: 0.05, ..Default::default() });
        let mut trainer = booster.boost(model, loader, move |model, ids| {
            nn::loss::cross_entropy(&model.run(|model| forward(model, &ids, &mask))?, &ids)
        })?;
        (0..8).map(|_| Ok(trainer.step()?.loss)).collect()
    }
    on_mesh(2, 2, |mesh| {
        let builder = || ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new());
        let cloned = losses(builder().build(Decoder::new)?, |decoder, ids, mask| {
            decoder.clone().forward(ids, mask)
        })?;
        let in_cell = losses(
            builder().build(|vb| Decoder::new(vb).map(RefCell::new))?,
            |cell, ids, mask| {
                // The cell keeps its cache, so the next batch needs an empty one.
                let empty = cell.borrow().clone();
                let logits = cell.borrow_mut().forward(ids, mask);
                cell.replace(empty);
                logits
            },
        )?;
        assert!(cloned == in_cell && cloned[7] < 0.5 * cloned[0], "{cloned:?} {in_cell:?}");
        Ok(())
    })
    .map(drop)
}
