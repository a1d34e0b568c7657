//! Checking that every rank has built the same model.

use crate::error::{Error, Result};
use crate::hash::stable_hash;
use crate::mesh::Mesh;
use crate::shard::config::ShardConfig;
use crate::shard::param::Param;
use crate::shard::runtime::UnitPlan;

/// Fails unless every rank has built the same model, and returns a hash of it.
pub(crate) fn agree_on_plan(
    mesh: &Mesh,
    config: &ShardConfig,
    params: &[Param],
    units: &[UnitPlan],
    origin: &str,
) -> Result<u64> {
    let mut lines = vec![
        origin.into(),
        format!("a network named {:?}", config.name),
        format!("a shard size of {}", mesh.shard_group().size()),
        format!("an expert-parallel size of {}", mesh.expert_group().size()),
        format!("a sequence-parallel size of {}", mesh.sequence_group().size()),
        format!("a base dtype of {:?}", config.base_dtype),
        format!("{:?}", config.parallel_plan),
        format!("fusion and overlap {}", if config.unfused { "off" } else { "on" }),
        format!("a budget of {} gathered bytes", config.gathered_budget),
        format!("a LoRA scale of {:?}", config.lora.as_ref().map(|lora| lora.scale())),
        format!("a LoRA dropout of {:?}", config.lora.as_ref().map(|lora| lora.dropout)),
    ];
    let rows = params.iter().filter_map(|param| param.rows_of.as_ref());
    lines.extend(rows.map(|rows| format!("the trained tokens {:?}", rows.ids)));
    for unit in units {
        lines.push(format!(
            "unit `{}`{}",
            unit.name,
            if unit.checkpointed { ", checkpointed" } else { "" }
        ));
        let describe = |(option, value)| format!("unit `{}` with {option}: {value:?}", unit.name);
        lines.extend(unit.policy.options().map(describe));
        lines.extend(unit.params.iter().map(|&at| {
            let Param { name, unsharded, layout, .. } = &params[at];
            let frozen = if params[at].is_trainable() { "" } else { ", frozen" };
            format!(
                "weight {at}, `{name}` {:?} {:?}{frozen}, placed by {:?}",
                layout.shape,
                unsharded.dtype(),
                layout.placement
            )
        }));
    }
    lines.push("the end of the model".into());
    let (all, plan) = (mesh.all(), lines.join("\n"));
    let first =
        all.broadcast_unsized("the plan of a sharded model", 0, false, plan.clone().into_bytes())?;
    if let Some((ours, theirs)) =
        plan.lines().zip(String::from_utf8_lossy(&first).lines()).find(|(a, b)| a != b)
    {
        let error =
            Error::Mismatch { rank: all.rank(), ours: ours.into(), peer: 0, theirs: theirs.into() };
        all.abort(&error);
        return Err(error);
    }
    all.barrier()?;
    Ok(stable_hash(first))
}
