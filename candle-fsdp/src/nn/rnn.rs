//! Recurrent layers, with `candle_nn`'s configs, states and weights, on our linear layers.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::ops::sigmoid;
pub use candle_nn::rnn::{Direction, GRUConfig, GRUState, LSTMConfig, LSTMState, RNN};
use candle_nn::{Init, VarBuilder};

use super::Linear;
use super::operand::full_precision;

/// The products of the input and of the hidden state, each for all of a layer's gates at once.
#[derive(Clone, Debug)]
struct Gates {
    of_input: Linear,
    of_hidden: Linear,
    hidden: usize,
    dtype: DType,
    device: Device,
}

impl Gates {
    /// `suffix` ends the name of each weight. The pairs of hints are for the input and for the hidden state.
    fn new(
        [count, inputs, hidden]: [usize; 3],
        suffix: &str,
        [of_input, of_hidden]: [(Init, Option<Init>); 2],
        vb: VarBuilder,
    ) -> Result<Self> {
        let linear = |name, inputs, (weight, bias): (Init, Option<Init>)| {
            let weight = vb.get_with_hints(
                (count * hidden, inputs),
                &format!("weight_{name}_{suffix}"),
                weight,
            )?;
            let bias = bias.map(|init| {
                vb.get_with_hints(count * hidden, &format!("bias_{name}_{suffix}"), init)
            });
            Result::Ok(Linear::new(weight, bias.transpose()?))
        };
        let (of_input, of_hidden) =
            (linear("ih", inputs, of_input)?, linear("hh", hidden, of_hidden)?);
        Ok(Self { of_input, of_hidden, hidden, dtype: vb.dtype(), device: vb.device().clone() })
    }

    /// Both products, in f32, in which the gates are computed.
    fn forward(&self, input: &Tensor, hidden: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.of_input.forward(&widened(input)?)?, self.of_hidden.forward(&widened(hidden)?)?))
    }

    fn zeros(&self, batch: usize) -> Result<Tensor> {
        Tensor::zeros((batch, self.hidden), self.dtype, &self.device)
    }
}

fn widened(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(full_precision(x.dtype()))
}

/// PyTorch's `LSTM` of one layer and one direction.
#[derive(Clone, Debug)]
pub struct LSTM {
    gates: Gates,
    config: LSTMConfig,
}

impl LSTM {
    /// Asks for the weights that `candle_nn::LSTM` would.
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: LSTMConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let direction =
            if matches!(config.direction, Direction::Backward) { "_reverse" } else { "" };
        let hints = [(config.w_ih_init, config.b_ih_init), (config.w_hh_init, config.b_hh_init)];
        let suffix = format!("l{}{direction}", config.layer_idx);
        Ok(Self { gates: Gates::new([4, in_dim, hidden_dim], &suffix, hints, vb)?, config })
    }

    /// The config that it was made with.
    pub fn config(&self) -> &LSTMConfig {
        &self.config
    }
}

impl RNN for LSTM {
    type State = LSTMState;

    fn zero_state(&self, batch_dim: usize) -> Result<LSTMState> {
        Ok(LSTMState::new(self.gates.zeros(batch_dim)?, self.gates.zeros(batch_dim)?))
    }

    fn step(&self, input: &Tensor, state: &LSTMState) -> Result<LSTMState> {
        let gates = self.gates.forward(input, &state.h).and_then(|(own, past)| own + past)?;
        let gate = |at: usize| gates.narrow(1, at * self.gates.hidden, self.gates.hidden);
        let written = (sigmoid(&gate(0)?)? * gate(2)?.tanh()?)?;
        let cell = (written + sigmoid(&gate(1)?)? * widened(&state.c)?)?;
        let hidden = (sigmoid(&gate(3)?)? * cell.tanh()?)?;
        Ok(LSTMState::new(hidden.to_dtype(input.dtype())?, cell.to_dtype(input.dtype())?))
    }

    fn states_to_tensor(&self, states: &[LSTMState]) -> Result<Tensor> {
        Tensor::stack(&Vec::from_iter(states.iter().map(LSTMState::h)), 1)
    }
}

/// PyTorch's `GRU` of one layer and one direction.
#[derive(Clone, Debug)]
pub struct GRU {
    gates: Gates,
    config: GRUConfig,
}

impl GRU {
    /// Asks for the weights that `candle_nn::GRU` would.
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: GRUConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let hints = [(config.w_ih_init, config.b_ih_init), (config.w_hh_init, config.b_hh_init)];
        Ok(Self { gates: Gates::new([3, in_dim, hidden_dim], "l0", hints, vb)?, config })
    }

    /// The config that it was made with.
    pub fn config(&self) -> &GRUConfig {
        &self.config
    }
}

impl RNN for GRU {
    type State = GRUState;

    fn zero_state(&self, batch_dim: usize) -> Result<GRUState> {
        Ok(GRUState { h: self.gates.zeros(batch_dim)? })
    }

    fn step(&self, input: &Tensor, state: &GRUState) -> Result<GRUState> {
        let (own, past) = self.gates.forward(input, &state.h)?;
        let (own, past) = (own.chunk(3, 1)?, past.chunk(3, 1)?);
        let gate = |at: usize| sigmoid(&(&own[at] + &past[at])?);
        let candidate = (&own[2] + gate(0)? * &past[2])?.tanh()?;
        let hidden = (&candidate + gate(1)? * (widened(&state.h)? - &candidate)?)?;
        Ok(GRUState { h: hidden.to_dtype(input.dtype())? })
    }

    /// As in `candle_nn`, the states are joined, not stacked.
    fn states_to_tensor(&self, states: &[GRUState]) -> Result<Tensor> {
        Tensor::cat(&Vec::from_iter(states.iter().map(GRUState::h)), 1)
    }
}

/// [`LSTM::new`].
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    LSTM::new(in_dim, hidden_dim, config, vb)
}

/// [`GRU::new`].
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    GRU::new(in_dim, hidden_dim, config, vb)
}
