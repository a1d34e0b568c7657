//! Refusing patterns in a config that would do nothing.

use std::collections::BTreeSet;

use candle_core::Result;

use super::modules::Role;
use super::spec::ModelSpec;
use crate::error::{refuse, some_of};
use crate::pattern::{Patterns, lies_in, never_first};
use crate::shard::runtime::UnitPlan;

pub(super) fn check_patterns(spec: &ModelSpec, roles: &[Role], units: &[UnitPlan]) -> Result<()> {
    let config = &spec.config;
    let weights: Vec<&str> = spec.params.iter().map(|param| &*param.name).collect();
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
    let all_units = spec.modules.all.iter().skip(1).filter(|module| !module.is_layer);
    let all_units = Vec::from_iter(all_units.flat_map(|unit| [&*unit.name, unit.type_name]));
    config.blocks.iter().try_for_each(|blocks| check("ShardConfig::blocks", blocks, &all_units))?;
    let Some(lora) = &config.lora else { return Ok(()) };
    let with_ties = || tensors.iter().copied().chain(spec.ties.iter().map(|[_, second]| &**second));
    let is_idle = |module: &&String| !with_ties().any(|tensor| lies_in(module, tensor));
    if let Some(module) = lora.modules_to_save.iter().find(is_idle) {
        let modules = with_ties().filter_map(|tensor| tensor.rsplit('.').nth(1));
        refuse!(
            "`{module}` is to be trained in full, but the model has no such module; the names of those \
             with weights end in {}",
            some_of(&Vec::from_iter(BTreeSet::from_iter(modules)))
        );
    }
    // Merging the rows would change the table for its other users too.
    for table in spec.params.iter().filter_map(|param| Some(param.rows_of.as_ref()?.table)) {
        let mut users = spec.modules.all.iter().filter(|module| module.weights.contains(&table));
        if users.any(|module| !matches!(module.type_name, "Linear" | "Embedding")) {
            refuse!(
                "single rows of `{}` cannot be trained, since more than embeddings and linear layers use it",
                spec.params[table].name
            );
        }
    }
    // Merging the adapter would change the weight for those other users too.
    let others = spec.modules.all.iter().filter(|module| module.type_name != "Linear");
    if let Some(param) = others
        .flat_map(|module| &module.weights)
        .map(|at| &spec.params[*at])
        .find(|param| param.is_adapted)
    {
        refuse!(
            "`{}` cannot take an adapter, since more than linear layers use it; leave it out of Lora::target",
            param.name
        );
    }
    check("Lora::also_train", &lora.also_trained, &tensors)
}
