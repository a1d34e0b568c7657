//! Attention on the f32 tile, for inputs of any float type.

mod backward;
mod forward;

use super::{Attention, Head, Inputs, Method, Outputs};
use crate::cpu::Isa;

#[derive(Clone, Copy)]
pub(super) struct Widened(pub Isa);

impl Method for Widened {
    fn attend(self, attention: &Attention, inputs: Inputs, head: Head) -> [Vec<f32>; 2] {
        forward::attend(self.0, attention, inputs, head)
    }

    fn differentiate(
        self,
        attention: &Attention,
        inputs: Inputs,
        head: Head,
        outputs: Outputs,
    ) -> [Vec<f32>; 3] {
        backward::differentiate(self.0, attention, inputs, head, outputs)
    }
}
