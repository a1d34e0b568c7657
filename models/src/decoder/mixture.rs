//! The part of a config that is about its experts.

use super::keys::Keys;
use crate::limits::check_sizes;

/// The settings of the experts.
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
    pub fn new(keys: &Keys, layers: usize) -> Result<Option<Self>, String> {
        let experts = if keys.reads("num_experts") { keys.required("num_experts")? } else { 0 };
        if experts == 0 {
            return Ok(None);
        }
        let config = Self {
            experts,
            moe_intermediate_size: keys.size("moe_intermediate_size")?,
            num_experts_per_tok: keys.required("num_experts_per_tok")?,
            // A family without the key always normalises.
            norm_topk_prob: !keys.reads("norm_topk_prob") || keys.flag("norm_topk_prob")?,
            output_router_logits: keys.flag("output_router_logits")?,
            router_aux_loss_coef: keys.required("router_aux_loss_coef")?,
            decoder_sparse_step: keys.size_or("decoder_sparse_step", 1)?,
            mlp_only_layers: keys.optional("mlp_only_layers")?.unwrap_or_default(),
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
        check_sizes(("num_experts", experts), &[])?;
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
