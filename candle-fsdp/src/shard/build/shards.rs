//! Choosing each weight's layout, and making its shard.

use candle_core::Result;
use candle_fsdp_kernels::Code;
use candle_fsdp_kernels::memory::ledger;

use crate::autograd::Switch;
use crate::error::refuse;
use crate::mesh::Mesh;
use crate::shard::config::{Placement, ShardConfig};
use crate::shard::param::{Layout, Param, ParamSpec};
use crate::shard::runtime::UnitPlan;

/// Gives each weight its shard, of zeros.
pub(crate) fn place_weights(
    params: Vec<ParamSpec>,
    units: &[UnitPlan],
    config: &ShardConfig,
    mesh: &Mesh,
    wanted: &Switch,
) -> Result<Vec<Param>> {
    let mut owners: Vec<Option<&UnitPlan>> = vec![None; params.len()];
    for unit in units {
        for &weight in &unit.params {
            let first = owners[weight].get_or_insert(unit);
            let kept = |unit: &UnitPlan| {
                (
                    unit.policy.replicated,
                    unit.policy.transfer_options(),
                    unit.policy.reduce_dtype,
                    unit.policy.divisor,
                )
            };
            if kept(first) != kept(unit) {
                refuse!(
                    "units `{}` and `{}` share `{}`, but their policies would keep it in different places, or send or reduce it differently",
                    first.name,
                    unit.name,
                    params[weight].name
                );
            }
        }
    }
    let place = |(param, owner): (ParamSpec, Option<&UnitPlan>)| {
        let (policy, shape) =
            (owner.ok_or(candle_core::Error::UnwrapNone)?.policy, param.unsharded.shape());
        let placement = config
            .placement
            .as_ref()
            .map_or(Placement::default(), |choose| choose.0(&param.name, &param.shape));
        let placement = match placement {
            Placement::Elements if param.code.is_some() => Placement::Blocks(Code::BLOCK),
            placement => placement,
        };
        let layout = match (param.expert_dim, policy.replicated) {
            (None, false) => Layout::new(&param.name, shape, mesh, placement)?,
            (None, true) => Layout::new(&param.name, shape, &mesh.replicated(), placement)?,
            (Some(dim), false) => Layout::of_experts(&param.name, shape, dim, mesh, placement)?,
            (Some(dim), true) => {
                Layout::of_experts(&param.name, shape, dim, mesh, Placement::Replicated)?
            }
        };
        if param.code.is_some() && !layout.has_whole_blocks(Code::BLOCK) {
            refuse!(
                "`{}` is held in blocks of {} codes, which its placement or the parallel plan would cut through",
                param.name,
                Code::BLOCK
            );
        }
        Ok((param, layout, policy))
    };
    let placed = params.into_iter().zip(owners).map(place).collect::<Result<Vec<_>>>()?;
    let on_host = placed.iter().filter(|(.., policy)| {
        policy.transfer_options().home(mesh.all().place()).device().is_cpu()
    });
    check_room(
        on_host
            .map(|(param, layout, _)| {
                param.code.map_or(layout.shard_len(), |_| Code::words(layout.shard_len()))
                    * param.master.size()
            })
            .fold(0, usize::saturating_add),
    )?;
    placed
        .into_iter()
        .map(|(param, layout, policy)| Param::new(param, layout, policy, wanted))
        .collect()
}

/// Tries the size on a mapping first. A failed allocation would abort the process, but a mapping is only refused.
fn check_room(bytes: usize) -> Result<()> {
    if !ledger::is_kept()
        && let Err(cause) = memmap2::MmapMut::map_anon(bytes)
    {
        refuse!(
            "this rank's shards of the weights alone need {:.1} GiB, which its host does not have ({cause}); check the model's sizes, or shard over more ranks on more hosts",
            bytes as f64 / f64::from(1 << 30)
        );
    }
    Ok(())
}
