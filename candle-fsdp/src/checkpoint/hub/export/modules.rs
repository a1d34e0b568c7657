//! The modules that an adapter holds whole, as PEFT's `modules_to_save`.

use std::collections::BTreeSet;

use super::plan::{Item, Sources};
use crate::checkpoint::format::{NetworkInfo, adapted_module};
use crate::error::{Error, Result, some_of};
use crate::pattern::lies_in;

/// The names of the modules with a weight that differs from the base's files, and all their tensors.
pub(super) fn saved_whole(sources: &Sources) -> Result<(Vec<String>, Vec<Item>)> {
    let network = sources.network()?;
    let own = network.weights.iter().filter(|(name, _)| adapted_module(name).is_none());
    let differing = own.filter(|(_, weight)| weight.changed || weight.drawn).map(|(name, _)| name);
    let mut modules = BTreeSet::new();
    for name in differing.chain(&network.trained_buffers) {
        for name in names_of(name, network) {
            let Some((module, _)) = name.rsplit_once('.') else {
                return Err(cannot_hold(&[name], "it is in no module"));
            };
            modules.insert(module.to_owned());
        }
    }
    let is_inner = |module: &&String| modules.iter().any(|outer| lies_in(outer, module));
    let modules = Vec::from_iter(modules.iter().filter(|module| !is_inner(module)).cloned());

    // PEFT matches the end of a name, and asks the file for every tensor of what it has matched.
    let (mut items, mut adapted, mut stacks) = (Vec::new(), Vec::new(), Vec::new());
    for own_name in network.weights.keys().chain(&network.buffers) {
        for name in names_of(own_name, network) {
            let Some(module) = modules.iter().find(|module| lies_in(module, name)) else {
                continue;
            };
            let weight = network.weights.get(own_name);
            if adapted_module(name).is_some() {
                adapted.push(module);
            } else if weight.is_some_and(|weight| !weight.file_tensors.is_empty()) {
                stacks.push(name);
            } else {
                let item = weight.map_or_else(
                    || sources.item(own_name),
                    |weight| Ok(sources.weight(own_name, weight)),
                )?;
                items.push(item.renamed(|_| name.clone()));
            }
        }
    }
    adapted.dedup();
    if !adapted.is_empty() {
        return Err(cannot_hold(&adapted, "it holds a module either whole or with adapters"));
    }
    if !stacks.is_empty() {
        return Err(cannot_hold(&stacks, "PEFT has other names for a stack of experts"));
    }
    Ok((modules, items))
}

/// A tensor's name and, if it is tied, its other names.
fn names_of<'a>(name: &'a String, network: &'a NetworkInfo) -> BTreeSet<&'a String> {
    let tied = network.ties.iter().filter(|[first, _]| first == name);
    tied.map(|[_, second]| second).chain([name]).collect()
}

fn cannot_hold(names: &[&String], why: &str) -> Error {
    Error::Invalid(format!(
        "the adapters alone would leave out what is trained in {}, and PEFT's file cannot hold that, as {why}; save the merged model",
        some_of(names)
    ))
}
