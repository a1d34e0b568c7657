//! The part of a Qwen3-MoE's config that is about its experts.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::limits::check_sizes;

/// The settings of the experts. A key that the config leaves out has transformers' default.
#[derive(Clone, Debug)]
pub(super) struct MixtureConfig {
    pub experts: usize,
    pub moe_intermediate_size: usize,
    pub num_experts_per_tok: usize,
    pub norm_topk_prob: bool,
    /// In transformers, this is what adds the load-balancing loss.
    pub output_router_logits: bool,
    pub router_aux_loss_coef: f64,
    decoder_sparse_step: usize,
    mlp_only_layers: Vec<usize>,
}

impl MixtureConfig {
    /// `None` if none of the `layers` has experts.
    pub fn from_json(json: &Map<String, Value>, layers: usize) -> Result<Option<Self>, String> {
        // transformers 4 writes `num_experts`, and transformers 5 writes `num_local_experts`.
        let experts = match (get(json, "num_experts")?, get(json, "num_local_experts")?) {
            (Some(a), Some(b)) if a != b => {
                return Err(format!("`num_experts` is {a}, but `num_local_experts` is {b}"));
            }
            (a, b) => a.or(b).unwrap_or(128),
        };
        if experts == 0 {
            return Ok(None);
        }
        let config = Self {
            experts,
            moe_intermediate_size: get(json, "moe_intermediate_size")?.unwrap_or(768),
            num_experts_per_tok: get(json, "num_experts_per_tok")?.unwrap_or(8),
            norm_topk_prob: get(json, "norm_topk_prob")?.unwrap_or(false),
            output_router_logits: get(json, "output_router_logits")?.unwrap_or(false),
            router_aux_loss_coef: get(json, "router_aux_loss_coef")?.unwrap_or(0.001),
            decoder_sparse_step: get(json, "decoder_sparse_step")?.unwrap_or(1),
            mlp_only_layers: get(json, "mlp_only_layers")?.unwrap_or_default(),
        };
        config.check()?;
        Ok((0..layers).any(|layer| config.is_sparse(layer)).then_some(config))
    }

    pub fn is_sparse(&self, layer: usize) -> bool {
        !self.mlp_only_layers.contains(&layer)
            && (layer + 1).is_multiple_of(self.decoder_sparse_step)
    }

    pub fn check(&self) -> Result<(), String> {
        let &Self { experts, num_experts_per_tok: chosen, router_aux_loss_coef: factor, .. } = self;
        let sizes = [
            ("moe_intermediate_size", self.moe_intermediate_size),
            ("decoder_sparse_step", self.decoder_sparse_step),
        ];
        check_sizes(("num_experts", experts), &sizes)?;
        if !(1..=experts).contains(&chosen) {
            return Err(format!(
                "`num_experts_per_tok` is {chosen}, but must be from 1 to the {experts} experts"
            ));
        }
        if !(0. ..f64::INFINITY).contains(&factor) {
            return Err(format!(
                "`router_aux_loss_coef` is {factor}, but must be finite and not negative"
            ));
        }
        Ok(())
    }
}

fn get<'a, T: Deserialize<'a>>(
    json: &'a Map<String, Value>,
    key: &str,
) -> Result<Option<T>, String> {
    let value = json.get(key).filter(|value| !value.is_null());
    value
        .map(|value| T::deserialize(value).map_err(|cause| format!("`{key}`: {cause}")))
        .transpose()
}
