//! From the choices made for a model to its units: which weights each gathers, and under which policy.

use candle_core::Result;

use super::modules::Role;
use super::patterns::check_patterns;
use super::spec::ModelSpec;
use crate::error::{Error, refuse};
use crate::shard::config::ResolvedPolicy;
use crate::shard::param::is_stack;
use crate::shard::runtime::{BindingSlot, UnitPlan};

/// Returns the units and, for each, the slot through which its module will find the engine.
pub(crate) fn plan_units(
    spec: &ModelSpec,
    roles: &[Role],
) -> Result<(Vec<UnitPlan>, Vec<BindingSlot>)> {
    let ModelSpec { config, mesh, modules, params, .. } = spec;
    let (mut units, mut bindings, mut unit_of) = (Vec::<UnitPlan>::new(), Vec::new(), Vec::new());
    let split = split_experts(spec)?;
    for (at, (module, role)) in modules.all.iter().zip(roles).enumerate() {
        unit_of
            .push((role.policy.is_some() || role.checkpointed || split[at]).then_some(units.len()));
        if unit_of[at].is_some() {
            // A unit that is only checkpointed gets no policies, so it casts nothing.
            let policies = role
                .policy
                .into_iter()
                .flat_map(|own| config.policies_of(&module.name).chain([own]));
            let policy = ResolvedPolicy::new(policies, at == 0, config, mesh).map_err(|error| {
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
                policy,
                experts: module.experts.clone().filter(|_| split[at]),
            });
            bindings.push(module.binding.clone());
        }
        let trains =
            module.has_variable || module.weights.iter().any(|weight| params[*weight].trainable);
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
        weights.sort_by_key(|weight| &params[*weight].name);
        weights.dedup();
    }
    check_patterns(spec, roles, &units)?;
    if config.offloads_activations && !units.iter().any(|unit| unit.checkpointed) {
        refuse!("only checkpointed units offload their activations, and there are none");
    }
    if config.token_tiles == Some(0) {
        refuse!("a tile needs at least one token");
    }
    Ok((units, bindings))
}

/// For each module, whether it is experts that are split over several ranks.
fn split_experts(ModelSpec { modules, params, mesh, .. }: &ModelSpec) -> Result<Vec<bool>> {
    let mut split = vec![false; modules.all.len()];
    for (at, module) in modules.all.iter().enumerate() {
        let Some(param) =
            module.weights.iter().map(|at| &params[*at]).find(|param| param.expert_dim.is_some())
        else {
            continue;
        };
        let Some(experts) = modules.lineage(at).find(|at| modules.all[*at].experts.is_some())
        else {
            refuse!(
                "the parallel plan splits `{}`, but nothing would send tokens to it; build its module with Unit::of_experts",
                param.name
            );
        };
        split[experts] = true;
    }
    for (at, module) in modules.all.iter().enumerate() {
        let mut whole_stacks = module
            .weights
            .iter()
            .map(|at| &params[*at])
            .filter(|param| is_stack(&param.name) && param.expert_dim.is_none());
        if let Some(param) = whole_stacks.next().filter(|_| modules.lineage(at).any(|at| split[at]))
        {
            refuse!(
                "the parallel plan splits the experts that `{}` belongs to, but not that stack, so ranks would take the wrong experts' rows of it",
                param.name
            );
        }
    }
    Ok(split.into_iter().map(|split| split && mesh.expert_group().size() > 1).collect())
}
