//! One decoder layer.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::{Attention, Dropout, Linear, in_tiles, ops};
use candle_nn::VarBuilder;

use super::DecoderConfig;
use super::cache::LayerCache;
use super::layers::{Norm, output_linear};
use super::mlp::Mlp;
use super::projections::Projections;
use super::rope::Tables;
use super::samples::Context;

pub(super) struct Block {
    /// The index of the model's rope that this layer takes, if it takes one.
    pub rope: Option<usize>,
    projections: Projections,
    attention: Attention,
    attention_output: Linear,
    after_attention: Norm,
    before_mlp: Norm,
    pub mlp: Mlp,
    after_mlp: Norm,
    dropout: Dropout,
    branch_factor: f64,
}

impl Block {
    pub fn new(config: &DecoderConfig, layer: usize, vb: VarBuilder) -> Result<Self> {
        let (layout, own, scales) = (&config.family.layout, config.layers[layer], config.scales);
        let depth = if scales.scores_by_depth { layer + 1 } else { 1 };
        let attention = Attention::new(config.head_dim)
            .causal(true)
            .scale(scales.scores / depth as f64)
            .window(own.window)
            .cap(scales.score_cap)
            .dropout(config.dropouts.attention);
        let norm = |name| Norm::new(config, config.width, name, &vb);
        Ok(Self {
            rope: own.has_rope.then(|| own.window.map_or(0, |_| config.ropes.len() - 1)),
            projections: Projections::new(config, &vb)?,
            attention,
            attention_output: output_linear(
                config,
                config.heads * config.head_dim,
                config.biases.attention_output,
                vb.pp(layout.attention).pp(layout.attention_output),
            )?,
            after_attention: norm(layout.attention_norms[1])?,
            before_mlp: norm(layout.mlp_norms[0])?,
            mlp: Mlp::new(config, layer, vb.pp(layout.mlp))?,
            after_mlp: norm(layout.mlp_norms[1])?,
            dropout: Dropout::new(config.dropouts.branches),
            branch_factor: scales.branches,
        })
    }

    /// Returns the layer's output, and the loads of its experts if the config has a load-balancing loss.
    pub fn forward(
        &self,
        (x, tables): (Tensor, Option<Tables>),
        context: &Context,
        cache: Option<&mut LayerCache>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let [q, mut k, mut v] =
            in_tiles(&self.projections, (x.clone(), tables), (), Projections::forward)?;
        if let Some(cache) = cache {
            [k, v] = cache.append([k, v])?;
        }
        let attended = self.attention.forward_masked(&q, &k, &v, &context.mask)?;
        drop((q, k, v));
        let x = self.add(&x, attended.apply(&self.attention_output)?, &self.after_attention)?;

        let (fed, loads) = self.mlp.forward(x.apply(&self.before_mlp)?, context)?;
        Ok((self.add(&x, fed, &self.after_mlp)?, loads))
    }

    fn add(&self, residual: &Tensor, branch: Tensor, norm: &Norm) -> Result<Tensor> {
        let branch = self.dropout.forward(&branch.apply(norm)?, true)?;
        ops::add(residual, &ops::scale(&branch, self.branch_factor)?)
    }
}
