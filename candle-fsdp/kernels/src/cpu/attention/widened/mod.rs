//! Attention on the f32 tile, for inputs of any float type.

mod backward;
mod forward;

use super::{Head, Inputs, Method, Outputs, Segment};
use crate::cpu::Isa;

#[derive(Clone, Copy)]
pub(super) struct Widened(pub Isa);

impl Method for Widened {
    fn attend(self, segment: &Segment, inputs: Inputs, head: Head) -> [Vec<f32>; 2] {
        forward::attend(self.0, segment, inputs, head)
    }

    fn differentiate(
        self,
        segment: &Segment,
        inputs: Inputs,
        head: Head,
        outputs: Outputs,
    ) -> [Vec<f32>; 4] {
        backward::differentiate(self.0, segment, inputs, head, outputs)
    }
}
