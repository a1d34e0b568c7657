//! The blocks that build and call models and layers.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::{Linear, Routing, ops};
use candle_fsdp::{
    Experts, Mesh, ParallelPlan, ShardConfig, Sharded, ShardedVarBuilder, Source, Unit, World,
    check_against_unsharded, stack,
};
use candle_fsdp_models::decoder::{self, DecoderConfig};
use candle_fsdp_models::wan::{self, Wan};
use candle_nn::{Init, VarBuilder};

use self::ported::Decoder;

#[path = "../suite/porting/after.rs"]
mod ported;

fn readme() {
    block!("readme/your-own-model");
}

fn allocator() {
    block!("layers/the-allocator");
}

fn recorded(mut model: candle_fsdp::Sharded<Decoder>, mask: Tensor) -> Result<()> {
    use candle_fsdp::check_against_recorded;
    block!("porting/checking-it-2");
    Ok(())
}

fn porting(mesh: &Mesh, ids: Tensor, mask: Tensor) -> Result<()> {
    block!("porting/checking-it");
    Ok(())
}

fn expert_parallelism(world: World, id: &str, config: DecoderConfig) -> Result<()> {
    use decoder::Decoder;
    block!("experts/experts");
    Ok(())
}

fn layer_of_experts(
    vb: VarBuilder,
    (width, init): (usize, Init),
    (router, k, normalize): (Linear, usize, bool),
    x: Tensor,
) -> Result<()> {
    block!("experts/writing-a-layer");
    Ok(())
}

fn language_models(mesh: Mesh, sharding: ShardConfig, [ids, labels]: [Tensor; 2]) -> Result<()> {
    use candle_fsdp::ModelFiles;
    use decoder::Decoder;
    block!("models/language-models");
    Ok(())
}

fn kinds_of_wan(
    mesh: Mesh,
    sharding: ShardConfig,
    [latents, timestep, text, clip_tokens]: [Tensor; 4],
) -> Result<()> {
    block!("models/kinds-of-wan");
    Ok(())
}

fn vaes(
    mesh: Mesh,
    frames: Vec<Tensor>,
    mut show: impl FnMut(Tensor) -> candle_fsdp::Result<()>,
) -> Result<()> {
    block!("models/wan-s-vaes");
    Ok(())
}

fn branches(
    model: Sharded<Wan>,
    [latents, timestep, text, next_latents, next_timestep]: [Tensor; 5],
) -> Result<()> {
    block!("models/wan-with-branches");
    Ok(())
}
