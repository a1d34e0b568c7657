//! From a model's constructor to an engine.
//!
//! [`spec`] runs the constructor and notes its weights and [`modules`], [`base`] picks the form of the frozen
//! ones, and [`adapters`] and [`token_rows`] add LoRA. Once each module has a role, [`units`] groups the weights, [`shards`] places them, and the ranks reach [`agreement`].

mod adapters;
mod agreement;
mod base;
mod blocks;
mod modules;
mod patterns;
mod shards;
mod spec;
mod token_rows;
mod units;

use std::sync::Arc;

pub(crate) use modules::{Adapter, LinearLayer, ROOT, Role};
pub(crate) use spec::{ModelSpec, WeightSource};
pub(crate) use token_rows::{TOKEN_ROWS, TokenRows, start_token_rows};

use super::runtime::{Binding, Engine, ModelPlan, ParamStore, UNNAMED};
use crate::autograd::Switch;
use crate::error::Result;

/// Every rank must call this. The shards are still zeros; `origin` says what will fill them, for the ranks to compare.
pub(crate) fn build_engine(spec: ModelSpec, roles: &[Role], origin: &str) -> Result<Arc<Engine>> {
    let (units, slots) = units::plan_units(&spec, roles)?;
    let ModelSpec { config, mesh, params, buffers, variables, ties, .. } = spec;
    let gradients_wanted = Switch::default();
    let params = shards::place_weights(params, &units, &config, &mesh, &gradients_wanted)?;
    let fingerprint = agreement::agree_on_plan(&mesh, &config, &params, &units, origin)?;
    let store = ParamStore::new(params, buffers, variables.into_values(), mesh.all().place());
    let plan = ModelPlan {
        name: config.name.clone().unwrap_or(UNNAMED.into()),
        unit_names: units.iter().map(|unit| unit.name.clone()).collect(),
        lora: config.lora.clone(),
        unfused: config.unfused,
        offloads_activations: config.offloads_activations && mesh.all().place().gpu().is_some(),
        token_tiles: config.token_tiles,
        mesh,
        units,
        ties,
        fingerprint,
    };
    let engine = Arc::new(Engine::new(plan, store, &config, gradients_wanted));
    engine.make_root_token()?;
    for (unit, slot) in slots.iter().enumerate() {
        slot.get_or_init(|| Binding { engine: engine.clone(), unit });
    }
    Ok(engine)
}
