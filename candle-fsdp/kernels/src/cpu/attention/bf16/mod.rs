//! Attention of bf16 inputs on a matrix unit. The weights and the scores' gradients are rounded to bf16
//! before they are multiplied, as in PyTorch; the softmax and all sums are in f32.

mod backward;
mod forward;
mod tiles;

use self::backward::Backward;
use self::forward::Forward;
use super::{Attention, Head, Inputs, Method, Outputs};
use crate::cpu::bf16::{Machine, SIDE};

#[derive(Clone, Copy)]
pub(super) struct OnMatrixUnit<M>(pub M);

impl<M: Machine> Method for OnMatrixUnit<M> {
    fn attend(self, attention: &Attention, inputs: Inputs, head: Head) -> [Vec<f32>; 2] {
        self.0.run(Forward { attention, inputs, head })
    }

    fn differentiate(
        self,
        attention: &Attention,
        inputs: Inputs,
        head: Head,
        outputs: Outputs,
    ) -> [Vec<f32>; 3] {
        self.0.run(Backward { attention, inputs, head, outputs })
    }
}

impl Attention {
    /// How many strips of keys a strip of queries sees. It may count strips past the last key.
    #[inline(always)]
    fn strips_seen_by(&self, strip: usize) -> usize {
        self.seen_by(strip * SIDE + SIDE - 1).div_ceil(SIDE)
    }
}
