//! The feed-forward half of a layer: one network, or a mixture of them.

use candle_core::{Result, Tensor};
use candle_fsdp::nn::{Linear, Routing, in_tiles, ops};
use candle_fsdp::{Experts, Sharder, Unit, stack};
use candle_nn::VarBuilder;

use super::DecoderConfig;
use super::config::Activation;
use super::layers::{initial, input_linear, output_linear};
use super::layout::MlpInput;
use super::mixture::MixtureConfig;
use super::samples::Context;

pub(super) enum Mlp {
    Dense(Dense),
    Sparse { gate: Linear, experts: Unit<SwiGlus>, config: MixtureConfig },
}

#[derive(Clone)]
pub(super) struct Dense {
    input: Input,
    activation: Activation,
    output: Linear,
}

/// The layers of an [`MlpInput`].
#[derive(Clone)]
enum Input {
    Gated(Linear, Linear),
    Fused(Linear),
    Ungated(Linear),
}

/// The experts of a layer, each weight as one stack.
pub(super) struct SwiGlus {
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
}

impl Mlp {
    pub fn new(config: &DecoderConfig, layer: usize, vb: VarBuilder) -> Result<Self> {
        let Some(mixture) = config.mixture.as_ref().filter(|mixture| mixture.is_sparse(layer))
        else {
            return Dense::new(config, vb).map(Self::Dense);
        };
        Ok(Self::Sparse {
            gate: input_linear(config, mixture.experts, false, vb.pp("gate"))?,
            experts: Unit::of_experts(vb.pp("experts"), |vb| SwiGlus::new(config, mixture, vb))?,
            config: mixture.clone(),
        })
    }

    /// Returns the output, and the experts' loads if the config has a load-balancing loss.
    pub fn forward(&self, x: Tensor, context: &Context) -> Result<(Tensor, Option<Tensor>)> {
        match self {
            Self::Dense(dense) => Ok((in_tiles(dense, x, (), Dense::forward)?, None)),
            Self::Sparse { gate, experts, config } => {
                let routing = Routing::top_k(
                    &x.apply(gate)?,
                    config.num_experts_per_tok,
                    config.norm_topk_prob,
                )?;
                let rows = experts.dispatch(&routing.permute(&x)?, routing.counts())?;
                let loads = || routing.loads_of(&context.balanced_in, context.balancing_losses);
                let loads = config.output_router_logits.then(loads);
                Ok((routing.combine(&rows)?, loads.transpose()?))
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

impl Dense {
    fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let (layout, inner, bias) = (&config.family.layout, config.mlp_width, config.biases.mlp);
        let linear = |outputs, name| input_linear(config, outputs, bias, vb.pp(name));
        let input = match layout.mlp_input {
            MlpInput::Gated(gate, up) => Input::Gated(linear(inner, gate)?, linear(inner, up)?),
            MlpInput::Fused(name) => Input::Fused(linear(2 * inner, name)?),
            MlpInput::Ungated(name) => Input::Ungated(linear(inner, name)?),
        };
        let output = output_linear(config, inner, bias, vb.pp(layout.mlp_output))?;
        Ok(Self { input, activation: config.activation, output })
    }

    fn forward(&self, x: Tensor, (): ()) -> Result<Tensor> {
        let inner = match &self.input {
            Input::Gated(gate, up) => gated(self.activation, &x.apply(gate)?, &x.apply(up)?)?,
            Input::Fused(both) => {
                let both = x.apply(both)?;
                let [gate, up] = ops::split(&both, [both.dim(2)? / 2; 2])?;
                drop(both);
                gated(self.activation, &gate, &up)?
            }
            Input::Ungated(up) if self.activation == Activation::GeluErf => {
                ops::gelu_erf(&x.apply(up)?)?
            }
            Input::Ungated(up) => ops::gelu(&x.apply(up)?)?,
        };
        inner.apply(&self.output)
    }
}

/// A config with a gate and the exact GELU is refused.
fn gated(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    if activation == Activation::Silu { ops::silu_mul(gate, up) } else { ops::gelu_mul(gate, up) }
}

impl SwiGlus {
    fn new(config: &DecoderConfig, mixture: &MixtureConfig, vb: VarBuilder) -> Result<Self> {
        let (width, inner) = (config.width, mixture.moe_intermediate_size);
        let stack = |shape, name| {
            stack(mixture.experts, shape, &format!("{{}}.{name}.weight"), initial(config), &vb)
        };
        let [gate, up, down] = config.family.layout.expert;
        Ok(Self {
            gate: stack((inner, width), gate)?,
            up: stack((inner, width), up)?,
            down: stack((width, inner), down)?,
            activation: config.activation,
        })
    }
}

impl Experts for SwiGlus {
    fn forward(&self, rows: &Tensor, counts: &[usize]) -> Result<Tensor> {
        let gate = ops::grouped_linear(rows, &self.gate, counts)?;
        let up = ops::grouped_linear(rows, &self.up, counts)?;
        ops::grouped_linear(&gated(self.activation, &gate, &up)?, &self.down, counts)
    }
}
