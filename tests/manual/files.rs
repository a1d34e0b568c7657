//! The blocks that load, save and export.

use anyhow::Result;
use candle_fsdp::checkpoint::{self, Checkpoints, Import};
use candle_fsdp::optim::AdamW;
use candle_fsdp::{
    Export, Initial, Mesh, ModelFiles, Renaming, ShardConfig, Sharded, ShardedVarBuilder, Source,
    Strictness,
};
use candle_fsdp_models::wan::Wan;
use candle_nn::VarBuilder;
use serde_json::json;

fn checkpoints(
    mesh: Mesh,
    files: ModelFiles,
    settings: serde_json::Value,
    steps: u64,
    mut model: Sharded<Wan>,
    mut optimizer: AdamW,
) -> Result<()> {
    block!("checkpoints/checkpoints");
    Ok(())
}

fn export(mesh: Mesh, files: ModelFiles, model: Sharded<Wan>, mut optimizer: AdamW) -> Result<()> {
    block!("export/export-and-import");
    block!("export/import");
    Ok(())
}

fn existing_lora(
    mesh: Mesh,
    files: ModelFiles,
    sharding: ShardConfig,
    construct: fn(VarBuilder) -> candle_core::Result<Wan>,
) -> Result<()> {
    block!("lora/starting-from-an-existing-lora");
    Ok(())
}

fn new_head(mesh: Mesh, files: ModelFiles, sharding: ShardConfig) -> Result<()> {
    block!("loading/a-new-head");
    Ok(())
}

fn loading(mesh: Mesh, builder: ShardedVarBuilder) -> Result<()> {
    block!("loading/when-the-names-differ");
    block!("loading/weights-that-are-not-loaded");
    Ok(())
}
