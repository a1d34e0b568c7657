//! From the choices made for a model to what the engine runs: which weights each unit gathers, by which
//! rules, and where their shards live.

use std::ops::Range;
use std::sync::Weak;

use candle_core::Result;
use candle_fsdp_kernels::memory::ledger;

use super::config::Rules;
use super::param::ParamSpec;
use super::sharder::Role;
use super::stack::is_stack;
use super::unit::Slot;
use super::{Experts, Layout, ModelSpec, Param, Placement, ShardConfig};
use crate::autograd::Switch;
use crate::error::{Error, refuse};
use crate::mesh::Mesh;
use crate::pattern::{Patterns, never_first};

/// A module that is sharded, checkpointed or split experts. Each is followed by those inside it, and the root is first.
pub(super) struct UnitPlan {
    pub name: String,
    /// The weights that it gathers, in the order of their names.
    pub params: Vec<usize>,
    /// All that are used inside it.
    pub subtree: Vec<usize>,
    /// Itself and the units inside it.
    pub units: Range<usize>,
    /// Whether anything inside it is trainable.
    pub trains: bool,
    pub checkpointed: bool,
    /// Whether its second run reuses the attention of its first.
    pub keeps_attention: bool,
    pub may_ignore_inputs: bool,
    pub rules: Rules,
    /// Its module, if that is experts which are split over several ranks.
    pub experts: Option<Weak<dyn Experts>>,
}

/// The units, and where the binding of each goes.
pub(super) fn plan_units(spec: &ModelSpec, roles: &[Role]) -> Result<(Vec<UnitPlan>, Vec<Slot>)> {
    let ModelSpec { config, mesh, modules, drafts, .. } = spec;
    let (mut units, mut bindings, mut unit_of) = (Vec::<UnitPlan>::new(), Vec::new(), Vec::new());
    let split = split_experts(spec)?;
    for (at, (module, role)) in modules.all.iter().zip(roles).enumerate() {
        unit_of
            .push((role.policy.is_some() || role.checkpointed || split[at]).then_some(units.len()));
        if unit_of[at].is_some() {
            // A unit that is not sharded casts nothing.
            let policies = role
                .policy
                .into_iter()
                .flat_map(|own| config.policies_of(&module.name).chain([own]));
            let rules = Rules::new(policies, at == 0, config, mesh).map_err(|error| {
                Error::Invalid(format!(
                    "the policy of unit `{}` cannot be used: {error}",
                    module.name
                ))
            })?;
            units.push(UnitPlan {
                name: module.name.clone(),
                params: Vec::new(),
                subtree: Vec::new(),
                units: units.len()..units.len(),
                trains: false,
                checkpointed: role.checkpointed,
                keeps_attention: config.keeps_attention,
                may_ignore_inputs: config.possibly_unused.matches(&module.name),
                rules,
                experts: module.experts.clone().filter(|_| split[at]),
            });
            bindings.push(module.binding.clone());
        }
        let trains =
            module.has_variable || module.weights.iter().any(|weight| drafts[*weight].trainable);
        let (owner, end) =
            (modules.lineage(at).find(|around| roles[*around].policy.is_some()), units.len());
        for around in modules.lineage(at) {
            let Some(unit) = unit_of[around].map(|unit| &mut units[unit]) else { continue };
            (unit.trains, unit.units.end) = (unit.trains || trains, end);
            unit.subtree.extend(&module.weights);
            unit.params.extend(module.weights.iter().filter(|_| owner == Some(around)));
        }
    }
    for weights in units.iter_mut().flat_map(|unit| [&mut unit.params, &mut unit.subtree]) {
        weights.sort_by_key(|weight| &drafts[*weight].name);
        weights.dedup();
    }
    check_patterns(spec, roles, &units)?;
    Ok((units, bindings))
}

/// For each module, whether it is experts that are split over several ranks.
fn split_experts(ModelSpec { modules, drafts, mesh, .. }: &ModelSpec) -> Result<Vec<bool>> {
    let mut split = vec![false; modules.all.len()];
    for (at, module) in modules.all.iter().enumerate() {
        let Some(draft) =
            module.weights.iter().map(|at| &drafts[*at]).find(|draft| draft.expert_dim.is_some())
        else {
            continue;
        };
        let Some(experts) = modules.lineage(at).find(|at| modules.all[*at].experts.is_some())
        else {
            refuse!(
                "the parallel plan splits `{}`, but nothing would send tokens to it; build its module with Unit::of_experts",
                draft.name
            );
        };
        split[experts] = true;
    }
    for (at, module) in modules.all.iter().enumerate() {
        let mut whole_stacks = module
            .weights
            .iter()
            .map(|at| &drafts[*at])
            .filter(|draft| is_stack(&draft.name) && draft.expert_dim.is_none());
        if let Some(draft) = whole_stacks.next().filter(|_| modules.lineage(at).any(|at| split[at]))
        {
            refuse!(
                "the parallel plan splits the experts that `{}` belongs to, but not that stack, so ranks would take the wrong experts' rows of it",
                draft.name
            );
        }
    }
    Ok(split.into_iter().map(|split| split && mesh.expert_group().size() > 1).collect())
}

fn check_patterns(spec: &ModelSpec, roles: &[Role], units: &[UnitPlan]) -> Result<()> {
    let config = &spec.config;
    let weights: Vec<&str> = spec.drafts.iter().map(|draft| &*draft.name).collect();
    let buffers: Vec<&str> = spec.buffers.keys().map(|name| &**name).collect();
    let tensors = [&*weights, &buffers].concat();
    // Adapters are always f32.
    let asked_for: Vec<&str> =
        spec.tensors().filter(|(.., is_new)| !is_new).map(|(name, ..)| &**name).collect();
    let sharded = spec.modules.all.iter().zip(roles).filter(|(_, role)| role.policy.is_some());
    let sharded: Vec<&str> = sharded.map(|(module, _)| &*module.name).collect();
    let with_units: Vec<&str> =
        tensors.iter().copied().chain(units.iter().map(|unit| &*unit.name)).collect();
    let check = |option: &str, patterns: &Patterns, names: &[&str]| match patterns.idle(names) {
        Some(pattern) => refuse!(
            "the pattern `{pattern}` of {option} matches nothing; it must cover a whole name"
        ),
        None => Result::Ok(()),
    };
    check("ShardConfig::freeze", &config.frozen, &tensors)?;
    check("ShardConfig::ignore", &config.ignored, &buffers)?;
    check("ShardConfig::buffer", &config.buffers, &buffers)?;
    check("ShardConfig::possibly_unused", &config.possibly_unused, &with_units)?;
    check(
        "ShardConfig::keep_f32 or compute_dtype",
        &Patterns::keys(&config.compute_dtypes),
        &asked_for,
    )?;
    check("ShardConfig::policy_for", &Patterns::keys(&config.unit_policies), &sharded)?;
    check("the parallel plan", &Patterns::keys(&config.parallel_plan.0), &weights)?;
    let dtypes = Vec::from_iter(config.compute_dtypes.iter().rev().map(|(pattern, _)| &**pattern));
    let splits = Vec::from_iter(config.parallel_plan.0.iter().map(|(pattern, _)| &**pattern));
    for (option, patterns, names, winner) in [
        ("ShardConfig::keep_f32 or compute_dtype", dtypes, &asked_for, "a later"),
        ("the parallel plan", splits, &weights, "an earlier"),
    ] {
        if let Some(pattern) = never_first(&patterns, names) {
            refuse!(
                "the pattern `{pattern}` of {option} does nothing, as {winner} one wins wherever it matches"
            );
        }
    }
    let Some(lora) = &config.lora else { return Ok(()) };
    let linears: Vec<&str> = spec.linears.iter().map(|(name, _)| &**name).collect();
    const KIND: &str = "a `candle_fsdp::nn::Linear` whose weight is a whole matrix, or its transpose, and no embedding's";
    for targets in lora.targets.iter() {
        check(&format!("Lora::target, which needs the name of {KIND},"), targets, &linears)?;
    }
    if !spec.linears.iter().any(|(_, is_adapted)| *is_adapted) {
        refuse!("LoRA is on, but no block holds {KIND}; name the layers with Lora::target");
    }
    // Merging the adapter would change the weight for those other users too.
    let others = spec.modules.all.iter().filter(|module| module.type_name != "Linear");
    if let Some(draft) = others
        .flat_map(|module| &module.weights)
        .map(|at| &spec.drafts[*at])
        .find(|draft| draft.is_adapted)
    {
        refuse!(
            "`{}` cannot take an adapter, since more than linear layers use it; leave it out of Lora::target",
            draft.name
        );
    }
    check("Lora::also_train", &lora.also_trained, &tensors)
}

/// Gives each weight its shard, of zeros.
pub(super) fn place_weights(
    drafts: Vec<ParamSpec>,
    units: &[UnitPlan],
    config: &ShardConfig,
    mesh: &Mesh,
    wanted: &Switch,
) -> Result<Vec<Param>> {
    let mut owners: Vec<Option<&UnitPlan>> = vec![None; drafts.len()];
    for unit in units {
        for &weight in &unit.params {
            let first = owners[weight].get_or_insert(unit);
            let kept = |unit: &UnitPlan| {
                (
                    unit.rules.replicated,
                    unit.rules.transfer_options(),
                    unit.rules.wire,
                    unit.rules.divisor,
                )
            };
            if kept(first) != kept(unit) {
                refuse!(
                    "units `{}` and `{}` share `{}`, but their policies would keep it in different places, or send or reduce it differently",
                    first.name,
                    unit.name,
                    drafts[weight].name
                );
            }
        }
    }
    let place = |(draft, owner): (ParamSpec, Option<&UnitPlan>)| {
        let (rules, shape) =
            (owner.ok_or(candle_core::Error::UnwrapNone)?.rules, draft.whole.shape());
        let placement = config
            .placement
            .as_ref()
            .map_or(Placement::default(), |choose| choose.0(&draft.name, &draft.shape));
        let layout = match (draft.expert_dim, rules.replicated) {
            (None, false) => Layout::new(&draft.name, shape, mesh, placement)?,
            (None, true) => Layout::new(&draft.name, shape, &mesh.replicated(), placement)?,
            (Some(dim), false) => Layout::of_experts(&draft.name, shape, dim, mesh, placement)?,
            (Some(dim), true) => {
                Layout::of_experts(&draft.name, shape, dim, mesh, Placement::Replicated)?
            }
        };
        Ok((draft, layout, rules))
    };
    let placed = drafts.into_iter().zip(owners).map(place).collect::<Result<Vec<_>>>()?;
    let on_host = placed
        .iter()
        .filter(|(.., rules)| rules.transfer_options().home(mesh.all().place()).device().is_cpu());
    check_room(
        on_host
            .map(|(draft, layout, _)| layout.shard_len() * draft.master.size())
            .fold(0, usize::saturating_add),
    )?;
    placed
        .into_iter()
        .map(|(draft, layout, rules)| Param::new(draft, layout, rules, wanted))
        .collect()
}

/// A failed allocation aborts the process, but a mapping that the host could never back is only refused.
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

/// Fails unless every rank has built the same model, and returns a hash of it.
pub(super) fn agree_on_plan(
    mesh: &Mesh,
    config: &ShardConfig,
    params: &[Param],
    units: &[UnitPlan],
    origin: &str,
) -> crate::error::Result<u64> {
    let mut lines = vec![
        origin.into(),
        format!("a network named {:?}", config.name),
        format!("a shard size of {}", mesh.shard_group().size()),
        format!("an expert-parallel size of {}", mesh.expert_group().size()),
        format!("{:?}", config.parallel_plan),
        format!("fusion and overlap {}", if config.unfused { "off" } else { "on" }),
        format!("a budget of {} gathered bytes", config.gathered_budget),
        format!("a LoRA scale of {:?}", config.lora.as_ref().map(|lora| lora.scale())),
    ];
    for unit in units {
        lines.push(format!(
            "unit `{}`{}",
            unit.name,
            if unit.checkpointed { ", checkpointed" } else { "" }
        ));
        let rules = format!("{:#?}", unit.rules).replace("\n        ", "").replace(",\n    )", ")");
        lines.extend(
            rules
                .lines()
                .map(|rule| format!("unit `{}` with {}", unit.name, rule.trim_matches([' ', ',']))),
        );
        lines.extend(unit.params.iter().map(|&at| {
            let Param { name, whole, layout, .. } = &params[at];
            let frozen = if params[at].is_trainable() { "" } else { ", frozen" };
            format!(
                "weight {at}, `{name}` {:?} {:?}{frozen}, placed by {:?}",
                layout.shape,
                whole.dtype(),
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
    Ok(crate::hash::stable_hash(first))
}
