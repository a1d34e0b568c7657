//! The feed-forward half of a layer: one gated network, or a mixture of them.

use candle_core::{Module, Result, Tensor};
use candle_fsdp::nn::{Linear, Routing, in_tiles, ops};
use candle_fsdp::{Experts, Sharder, Unit, stack};
use candle_nn::VarBuilder;

use super::DecoderConfig;
use super::layers::{initial, linear};
use super::mixture::MixtureConfig;

pub(super) enum Mlp {
    /// The projections to the gate, up and down.
    Dense([Linear; 3]),
    Sparse {
        gate: Linear,
        experts: Unit<SwiGlus>,
        config: MixtureConfig,
    },
}

/// The experts of a layer, each weight as one stack.
pub(super) struct SwiGlus {
    gate_proj: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
}

impl Mlp {
    pub fn new(config: &DecoderConfig, layer: usize, vb: VarBuilder) -> Result<Self> {
        let (json, width) = (&config.json, config.json.hidden_size);
        if let Some(mixture) = config.mixture.as_ref().filter(|mixture| mixture.is_sparse(layer)) {
            return Ok(Self::Sparse {
                gate: linear(config, width, mixture.experts, false, vb.pp("gate"))?,
                experts: Unit::of_experts(vb.pp("experts"), |vb| {
                    SwiGlus::new(config, mixture, vb)
                })?,
                config: mixture.clone(),
            });
        }
        let dense =
            |inputs, outputs, name| linear(config, inputs, outputs, json.mlp_bias, vb.pp(name));
        Ok(Self::Dense([
            dense(width, json.intermediate_size, "gate_proj")?,
            dense(width, json.intermediate_size, "up_proj")?,
            dense(json.intermediate_size, width, "down_proj")?,
        ]))
    }

    /// Returns the output, and the experts' load from the `counted` tokens if the config has a load-balancing loss.
    pub fn forward(&self, x: Tensor, counted: &[bool]) -> Result<(Tensor, Option<Tensor>)> {
        match self {
            Self::Dense(projections) => {
                let fed = in_tiles(projections, x, (), |[gate, up, down], x, ()| {
                    down.forward(&ops::silu_mul(&x.apply(gate)?, &x.apply(up)?)?)
                });
                Ok((fed?, None))
            }
            Self::Sparse { gate, experts, config } => {
                let routing = Routing::top_k(
                    &x.apply(gate)?,
                    config.num_experts_per_tok,
                    config.norm_topk_prob,
                )?;
                let rows = experts.dispatch(&routing.permute(&x)?, routing.counts())?;
                let load = config.output_router_logits.then(|| routing.load_of(counted));
                Ok((routing.combine(&rows)?, load.transpose()?))
            }
        }
    }

    pub fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        match self {
            Self::Dense(_) => Ok(()),
            Self::Sparse { experts, .. } => sharder.shard(experts),
        }
    }
}

impl SwiGlus {
    fn new(config: &DecoderConfig, mixture: &MixtureConfig, vb: VarBuilder) -> Result<Self> {
        let (width, inner) = (config.json.hidden_size, mixture.moe_intermediate_size);
        let stack = |shape, name| stack(mixture.experts, shape, name, initial(config), &vb);
        Ok(Self {
            gate_proj: stack((inner, width), "{}.gate_proj.weight")?,
            up_proj: stack((inner, width), "{}.up_proj.weight")?,
            down_proj: stack((width, inner), "{}.down_proj.weight")?,
        })
    }
}

impl Experts for SwiGlus {
    fn forward(&self, rows: &Tensor, counts: &[usize]) -> Result<Tensor> {
        let gate = ops::grouped_linear(rows, &self.gate_proj, counts)?;
        let up = ops::grouped_linear(rows, &self.up_proj, counts)?;
        ops::grouped_linear(&ops::silu_mul(&gate, &up)?, &self.down_proj, counts)
    }
}
