//! A small residual network, with an activation that is a fused op of its own.

use candle_core::{Module, Result, Tensor};
use candle_fsdp::nn::{Function, Linear, linear, linear_no_bias};
use candle_fsdp::{FullyShard, Sharder, Unit};
use candle_nn::{Init, VarBuilder};

pub const WIDTH: usize = 7;
const HIDDEN: usize = 13;

/// `relu(x + bias)²`, for `x` of `[rows, width]`. It saves its two inputs, where candle's ops would keep
/// every intermediate result too.
struct BiasSquaredRelu;

impl Function for BiasSquaredRelu {
    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Vec<Tensor>)> {
        Ok((inputs[0].broadcast_add(&inputs[1])?.relu()?.sqr()?, inputs.to_vec()))
    }

    fn backward(
        &self,
        saved: &[Tensor],
        dy: &Tensor,
        needs_grad: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        // The bias was freed after the forward pass, and its unit has gathered it again.
        let dx = ((saved[0].broadcast_add(&saved[1])?.relu()? * dy)? * 2.)?;
        let d_bias = needs_grad[1].then(|| dx.sum(0)).transpose()?;
        Ok(vec![Some(dx), d_bias])
    }
}

struct Block {
    up: Linear,
    bias: Tensor,
    down: Linear,
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            up: linear_no_bias(WIDTH, HIDDEN, vb.pp("up"))?,
            bias: vb.get_with_hints(HIDDEN, "bias", Init::Const(0.1))?,
            down: linear(HIDDEN, WIDTH, vb.pp("down"))?,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = BiasSquaredRelu.apply(&[&x.apply(&self.up)?, &self.bias])?;
        x + (hidden.apply(&self.down)? * 0.25)?
    }
}

pub struct Net(Vec<Unit<Block>>);

impl Net {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        (0..2)
            .map(|at| Unit::new(vb.pp("blocks").pp(at), Block::new))
            .collect::<Result<_>>()
            .map(Self)
    }
}

impl Module for Net {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(x.clone(), |x, block| x.apply(block))
    }
}

impl FullyShard for Net {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.0.iter().try_for_each(|block| sharder.shard(block))
    }
}
