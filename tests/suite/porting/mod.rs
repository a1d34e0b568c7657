//! The code of docs/porting.md.

mod after;
mod before;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::{Mesh, ShardConfig, ShardedVarBuilder, check_against_unsharded};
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
